"""From the body of an HTTP request to its calls. Start at `parsing.py`."""
