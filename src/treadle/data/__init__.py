"""Files to rows to conversations to samples to packs."""
