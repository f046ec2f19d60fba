"""Kernel slots and their entries."""
