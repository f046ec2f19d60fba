"""The run folder, the checkpoint format and exports."""
