"""A vLLM server as the sampler."""
