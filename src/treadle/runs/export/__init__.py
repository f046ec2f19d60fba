"""Exporting a checkpoint, with its model card."""
