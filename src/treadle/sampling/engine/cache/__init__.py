"""The paged KV cache. `storage.py` has its tensors, and the other files decide on the host what each page holds."""
