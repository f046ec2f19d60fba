"""Finding this process's place among the ranks, whoever started them: treadle, torchrun, Slurm or the caller."""

import itertools
import math
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlsplit

import psutil

from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime.errors import InputError

STORE = "TREADLE_STORE"  # set by our own launcher: a file through which its ranks meet, so no port is opened for it
ADDRESS = "TREADLE_ADDRESS"  # set by it too, if they meet other launchers' ranks, and so not through that file
START_TIMEOUT = timedelta(minutes=30)  # for the last rank to start

_runs = itertools.count()


@dataclass(frozen=True)
class Place:
    """A rank's number and the number of ranks, both in the whole run and on its own machine."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    address: str | None = None  # where the ranks meet; None if nobody started any


@dataclass(frozen=True)
class SlurmTask:
    """One of several tasks that `srun` has started."""

    index: int
    count: int
    node: int
    step: str  # a unique name of the job step
    gpus: int | None  # of its own, with --gpus-per-task
    host: str | None  # where the tasks meet; None if all are on this node
    port: int  # 0 is any free one


def find_place(env: Mapping[str, str] = os.environ) -> Place:
    """Return this process's place. A Slurm task gets its place among the tasks, which are not yet ranks."""
    if "RANK" in env and "WORLD_SIZE" in env:
        rank = int(env["RANK"])
        world = int(env["WORLD_SIZE"])
        default = f"file://{env[STORE]}" if STORE in env else "env://"
        address = env.get(ADDRESS) or default
        return Place(rank, world, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)), address)
    if task := find_slurm_task(env):
        local_world = math.ceil(task.count / int(env.get("SLURM_STEP_NUM_NODES", 1)))
        return Place(task.index, task.count, int(env["SLURM_LOCALID"]), local_world)
    return Place()


def find_slurm_task(env: Mapping[str, str] = os.environ) -> SlurmTask | None:
    """Return this process's Slurm task, or None if no other task runs the same command, as in a batch script."""
    count = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if count == 1 or _runs_alone(env):
        return None
    index = int(env["SLURM_PROCID"])
    host = None
    port = int(env.get("MASTER_PORT") or 0)
    if int(env.get("SLURM_STEP_NUM_NODES", 1)) > 1:
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        port = port or 20000 + int(env["SLURM_JOB_ID"]) % 10000
    gpus = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # such as 4, or a100:4
    return SlurmTask(
        index=index,
        count=count,
        node=int(env.get("SLURM_NODEID") or index - int(env["SLURM_LOCALID"])),
        step=f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}",
        gpus=int(gpus) if gpus.isdigit() else None,
        host=host,
        port=port,
    )


def _runs_alone(env: Mapping[str, str]) -> bool:
    """Return whether the step's variables are only inherited, from the shell of `srun --pty`, which is its task 0.

    SLURM_PTY_PORT alone does not tell, since the tasks of an `srun` in that shell inherit it too.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        if task.pid == os.getpid():
            return False
        # A script that srun has started has no terminal, and its parent's title names a step by number.
        daemon = task.parent()
        if daemon and not task.terminal() and re.match(r"slurmstepd: \[\d+\.\d", " ".join(daemon.cmdline())):
            return False
    return True


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list: `gpu[03-05,07],other` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def on_loopback() -> dict[str, str]:
    """Return the variables that keep one machine's ranks on its loopback interface. The user's values win."""
    name = next((name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d?", name)), "lo")
    keys = [f"{backend}_SOCKET_IFNAME" for backend in ("GLOO", "NCCL", "HCCL")]
    return {key: os.environ.get(key, name) for key in keys}


@contextmanager
def process_group(place: Place, backend: str | None, settings: ParallelSettings) -> Iterator[None]:
    """Create the run's process group, and destroy it afterwards. One that the caller has made is used as it is."""
    import torch.distributed as dist
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    if dist.is_initialized() or (place.world == 1 and not settings.offload):
        yield
        return
    if backend is None:
        raise InputError("train.device: mps runs in one process, without parallel.offload")
    if place.world == place.local_world:
        os.environ.update(on_loopback())
    store: dist.Store = dist.HashStore()
    if place.world > 1 and place.address:
        address = urlsplit(place.address)
        if address.scheme == "tcp":  # Slurm's first task serves it, and the path names the run
            store = dist.TCPStore(str(address.hostname), int(address.port or 0), timeout=START_TIMEOUT)
            run = address.path
        else:
            store = next(dist.rendezvous(place.address, place.rank, place.world, timeout=START_TIMEOUT))[0]
            # torchrun's store outlives a run, and a restart.
            run = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}"
        store = dist.PrefixStore(f"treadle/{run}", store)
        store.set(f"ready/{place.rank}", "")
        store.wait([f"ready/{rank}" for rank in range(place.world)], START_TIMEOUT)
    timeout = timedelta(seconds=settings.timeout)
    _clear_sharding_prop_cache()  # or DTensor hands out an earlier run's equal mesh, whose groups are destroyed
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world, timeout=timeout)
    try:
        yield
    except BaseException:
        if place.world == 1:  # with peers, the process is about to end, and a shutdown could wait for them
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
