"""Reinforcement learning as a source of steps: prompts -> sampler -> rewards -> advantages."""
