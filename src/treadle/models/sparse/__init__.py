"""Sparse attention's indexers and compressors, run on packs."""
