"""Devices, launch, the mesh, and one file for each kind of parallelism."""
