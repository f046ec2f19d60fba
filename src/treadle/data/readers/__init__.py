"""Finds the files that a recipe's data paths name, and reads their rows."""
