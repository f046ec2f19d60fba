"""Typed settings, YAML and overrides. Nothing here imports torch."""
