"""Metrics on their way to the terminal, the trackers and the report."""
