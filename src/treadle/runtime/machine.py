"""What this process can learn of its machine without importing torch."""

import os
import re
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")


def cores(sharers: int) -> int:
    """Return one rank's share of the CPU cores that this process may use, if `sharers` ranks divide them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, count // sharers)


def cpu_info(field: str) -> str:
    """Return a field of /proc/cpuinfo for the first CPU. It is empty except on Linux."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if found := re.match(rf"{field}\s*: (.*)", line):
                return found[1]
    return ""


def rank_among(scope: str) -> int:
    """Return this process's rank in the "run" or on the "machine", from the variables of torchrun or Slurm."""
    torchrun, slurm = {"run": ("RANK", "SLURM_PROCID"), "machine": ("LOCAL_RANK", "SLURM_LOCALID")}[scope]
    return int(os.environ.get(torchrun) or os.environ.get(slurm) or 0)
