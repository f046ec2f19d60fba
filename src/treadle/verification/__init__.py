"""Checks of a recipe that come before a run."""
