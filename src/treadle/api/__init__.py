"""The Python API. Each function does what the command of its name does, and imports torch only when called."""
