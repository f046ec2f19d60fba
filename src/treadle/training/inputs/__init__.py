"""What is read before the model is built: the source model, the tokenizer and the samples."""
