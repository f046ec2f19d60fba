"""Doing a step again, with leaner settings, after it has run out of memory. Start at `memory_retry.py`."""
