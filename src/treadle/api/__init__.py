"""The Python API. Each function does what the command of its name does."""
