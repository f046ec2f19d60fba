"""The importer of LLaMA-Factory's recipes."""
