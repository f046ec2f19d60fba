"""Writing trained tensors as a transformers or PEFT folder."""
