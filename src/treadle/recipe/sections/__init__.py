"""The settings of each section of a recipe."""
