"""Checkpoints: their format, and saving, keeping and resuming from them."""
