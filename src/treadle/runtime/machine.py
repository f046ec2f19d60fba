"""What this process can learn of its machine without importing torch."""

import os
import re
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")


def cores(sharers: int) -> int:
    """Return one rank's share of the CPU cores that this process may use, if `sharers` ranks divide them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, count // sharers)


def memory_limit() -> int | None:
    """Return the bytes that this process's control groups allow, as a container or a Slurm job sets them, or None."""
    paths = {"": "/", "memory": "/"}  # of its group, in cgroup v2 and in the memory controller of v1
    with suppress(OSError):
        paths |= dict(re.findall(r"^\d+:(|memory):(.*)$", OWN_CGROUPS.read_text(), re.MULTILINE))
    limits = []
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path(paths[controller].lstrip("/"))
        for folder in (group, *group.parents):  # a job's limit is on a group above those of its tasks
            with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
                limits.append(int((CGROUPS / controller / folder / name).read_text()))
    return min(limits, default=None)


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
