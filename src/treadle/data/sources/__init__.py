"""From samples to optimizer steps: the token cache, epochs and streams."""
