"""The built-in inference engine: continuous batching, the KV cache and the block decoder."""
