"""What stands around the built-in loop: opening a run, its bookkeeping, its checkpoints and its stops."""
