"""Assembling a run, the loop, checkpoints, metrics and the report. Start at `loop.py`."""
