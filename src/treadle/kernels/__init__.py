"""Kernels. A slot is one operation, such as attention. Each has a plain reference and faster back ends."""
