"""Replacements of a stock model's modules, on the instance."""
