"""Held-out loss, and generated answers with their scores."""
