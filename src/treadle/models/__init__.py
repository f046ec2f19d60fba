"""Stock transformers models: loading, attention, the head, adapters and export."""
