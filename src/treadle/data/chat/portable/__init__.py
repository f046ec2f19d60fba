"""treadle's prompt as templates that other programs run: Jinja for transformers and llama.cpp, and Go for Ollama."""
