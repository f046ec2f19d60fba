"""LoRA: adding, reading and merging adapters."""
