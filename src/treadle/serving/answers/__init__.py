"""From sampled tokens to the answers that clients get. Start at `choices.py`."""
