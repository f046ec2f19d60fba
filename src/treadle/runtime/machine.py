"""What this process can learn of its machine without importing torch."""

import os
import re
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")


def cores(sharers: int) -> int:
    """One rank's share of those that it may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, count // sharers)


def processor_info(field: str) -> str:
    """What Linux says of the first processor. Elsewhere it is empty."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((found[1] for line in lines if (found := re.match(rf"{field}\s*: (.*)", line))), "")
    return ""


def rank_among(scope: str) -> int:
    """Among the ranks of the `run`, or of the `machine`."""
    torchrun, slurm = {"run": ("RANK", "SLURM_PROCID"), "machine": ("LOCAL_RANK", "SLURM_LOCALID")}[scope]
    return int(os.environ.get(torchrun) or os.environ.get(slurm) or 0)
