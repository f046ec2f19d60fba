"""From rows to samples, through the model's chat template and tokenizer."""
