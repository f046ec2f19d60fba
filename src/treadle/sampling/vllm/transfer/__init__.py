"""Sending new weights to vLLM servers: an adapter, or whole weights through a folder or over NCCL."""
