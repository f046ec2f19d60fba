"""What the machine has, and its own ceilings, against which the other results are to be read."""

import importlib
import importlib.metadata
import os
import platform
import runpy
import sys
import time
from pathlib import Path

import torch

PACKAGES = ("torch", "transformers", "triton", "peft", "pytest-xdist")
OPTIONAL = ("liger-kernel", "bitsandbytes", "flash-attn", "torchao")
REPEATS = 10


def version_of(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe(bench):
    """Report the device and the packages. This fails where no job could run, and the command then ends at once."""
    if not bench.rehearsal and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA device; --rehearse tries the scripts on a CPU")
    importlib.import_module("treadle.training.rank")  # which needs all that treadle depends on
    from treadle.parallel import devices

    device = torch.device(bench.device)
    bench.report(
        device=devices.describe(device),
        python=platform.python_version(),
        cuda=torch.version.cuda,
        cores=os.cpu_count(),
        packages={package: version_of(package) for package in (*PACKAGES, *OPTIONAL)},
        missing=[package for package in OPTIONAL if not version_of(package)],
    )
    size = 64 if bench.rehearsal else 8192
    matrix = torch.randn(size, size, device=device).bfloat16()
    large = torch.randn(8 * size, size, device=device)
    bench.report(
        matmul_teraflops=round(2 * size**3 / _seconds(lambda: matrix @ matrix.T) / 1e12, 3),
        copy_gb_per_second=round(2 * large.nbytes / _seconds(large.clone) / 1e9, 1),
    )


def _seconds(work):
    """Return the mean time of a call that gives a matrix. Reading an element of it waits for the device."""
    work()[0, 0].item()
    began = time.perf_counter()
    for _ in range(REPEATS):
        result = work()
    result[0, 0].item()
    return (time.perf_counter() - began) / REPEATS


def muon_step(bench):
    """Run the benchmark of Muon's step, whose table is then this job's `output`."""
    size = ["--model", "8b", "--layers", "8"]
    if bench.rehearsal:
        size = ["--model", "smollm2", "--layers", "1", "--steps", "1", "--skip-rivals"]
    sys.argv[1:] = [*size, "--device", bench.device, "--measure-perf"]
    runpy.run_path(str(Path(__file__).parents[1] / "muon.py"), run_name="__main__")
