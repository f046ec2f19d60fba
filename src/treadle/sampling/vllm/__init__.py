"""vLLM servers as the sampler."""
