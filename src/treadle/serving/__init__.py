"""The OpenAI protocol over any sampler. The `serve` command and agent RL both use it."""
