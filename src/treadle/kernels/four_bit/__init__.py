"""Weights in 4 bits: their layout in memory, their decoding, and matmuls that decode them as they go."""
