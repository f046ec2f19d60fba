"""What is special about a model family."""
