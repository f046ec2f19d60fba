"""Generating tokens: the `Sampler` protocol, the built-in engine, the block decoder and the vLLM client."""
