"""Stored weights: finding, decoding and loading a source model's tensors."""
