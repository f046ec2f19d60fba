"""Finding this process's place among the ranks, whoever started them: treadle, torchrun, Slurm or the caller."""

import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from treadle.errors import InputError
from treadle.recipe.settings import ParallelSettings

STORE = "TREADLE_STORE"  # set by our own launcher: a file through which its ranks meet, so no port is opened for it
START = timedelta(minutes=30)  # for the last rank to start

_runs = itertools.count()


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    address: str | None = None  # where the ranks meet; None if nobody started any


def find_place(env: Mapping[str, str] = os.environ) -> Place:
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world = int(env["RANK"]), int(env["WORLD_SIZE"])
        address = f"file://{env[STORE]}" if STORE in env else "env://"
        return Place(rank, world, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)), address)
    # Only under srun: a batch script is one process that has the whole job's variables.
    if (world := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000
        local = -(-world // int(env.get("SLURM_STEP_NUM_NODES", 1)))
        return Place(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), local, f"tcp://{host}:{port}")
    return Place()


def first_host(nodes: str) -> str:
    """`gpu[03-05,07],other` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def on_loopback() -> dict[str, str]:
    """The variables that keep one machine's ranks off its other interfaces, unless the user has set them."""
    name = next((name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d?", name)), "lo")
    keys = [f"{backend}_SOCKET_IFNAME" for backend in ("GLOO", "NCCL", "HCCL")]
    return {key: os.environ.get(key, name) for key in keys}


@contextmanager
def joined(place: Place, backend: str | None, settings: ParallelSettings) -> Iterator[None]:
    """A process group for the run. One that the caller has made is used as it is."""
    import torch.distributed as dist

    if dist.is_initialized() or (place.world == 1 and not settings.offload):
        yield
        return
    if backend is None:
        raise InputError("train.device: mps runs in one process, without parallel.offload")
    if place.world == place.local_world:
        os.environ.update(on_loopback())
    store: dist.Store = dist.HashStore()
    if place.world > 1 and place.address:
        store = next(dist.rendezvous(place.address, place.rank, place.world, timeout=START))[0]
        # torchrun's store outlives a run, and a restart.
        store = dist.PrefixStore(f"treadle/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", store)
        store.set(f"ready/{place.rank}", "")
        store.wait([f"ready/{rank}" for rank in range(place.world)], START)
    timeout = timedelta(seconds=settings.timeout)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world, timeout=timeout)
    try:
        yield
    except BaseException:
        if place.world == 1:  # with peers, the process is about to end, and a shutdown could wait for them
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
