"""Every GPU test and benchmark. `benchmarks/gpu.sh` runs it, and `parts.py` lists what it does."""
