"""The rendezvous of a Slurm step's tasks, which divide the ranks among them by the devices that each has."""

import concurrent.futures
import functools
import itertools
import json
import os
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch.distributed as dist

from treadle.parallel import devices
from treadle.parallel.launch.cluster import START_TIMEOUT, Place, SlurmTask
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime import terminal
from treadle.runtime.errors import InputError, RankError, first_line
from treadle.runtime.threads import in_thread

NOTICE_AFTER = 20  # seconds for which a task waits for the others before it says so
LOOPBACK = "127.0.0.1"

_runs = itertools.count()  # a script may train several times


@dataclass(frozen=True)
class Offer:
    """The devices that a task can use. Each task sends this to all the others."""

    node: int
    visible: int  # the devices that it sees
    exclusive: bool  # Slurm hides them from the node's other tasks


def places_of(task: SlurmTask, settings: ParallelSettings, kind: str) -> list[Place]:
    """Wait for the step's other tasks. Return the places of the ranks that this task is to run."""
    # On Ascend a given number is trusted, because counting can fail there.
    visible = settings.processes if kind == "npu" and settings.processes != "auto" else devices.count(kind)
    offer = Offer(task.node, visible, exclusive=visible == task.gpus)
    meeting = in_thread(_meet, task, offer, f"run-{next(_runs)}")  # in a thread, so that Ctrl-C ends the wait
    if concurrent.futures.wait([meeting], NOTICE_AFTER).not_done:
        terminal.say(
            f"Task {task.index} is waiting for the rest of this Slurm step's {task.count} tasks to start treadle. "
            "If they will not, put `env -u SLURM_STEP_NUM_TASKS` before the command, and this one runs alone.",
            err=True,
        )
    try:
        address, offers = meeting.result()
    except (OSError, dist.DistError) as error:
        raise RankError(
            f"The {task.count} tasks of this Slurm step could not meet: {first_line(error)}. "
            "If another program has their port, set MASTER_PORT to a free one."
        ) from None
    return places_for(task.index, offers, settings, kind, address)


def places_for(index: int, offers: Sequence[Offer], settings: ParallelSettings, kind: str, address: str) -> list[Place]:
    """Return the places of task `index`. Ranks are numbered by task, both in the run and on each node."""
    counts = _rank_counts(offers, settings, kind)
    neighbours = [task for task, offer in enumerate(offers) if offer.node == offers[index].node]
    first = sum(counts[:index])
    local_first = sum(counts[task] for task in neighbours if task < index)
    local_world = sum(counts[task] for task in neighbours)
    return [Place(first + n, sum(counts), local_first + n, local_world, address) for n in range(counts[index])]


def _rank_counts(offers: Sequence[Offer], settings: ParallelSettings, kind: str) -> list[int]:
    """Return each task's number of ranks: one for each of its devices, unless the settings ask for another number."""
    tasks = len(offers)
    has_devices = kind in ("cuda", "npu")
    sharers = [1 if offer.exclusive else sum(other.node == offer.node for other in offers) for offer in offers]
    device_counts = [max(1, offer.visible // count) for offer, count in zip(offers, sharers, strict=True)]
    if settings.processes != "auto":
        wanted = settings.processes
    elif settings.shard == "auto":
        wanted = max(sum(device_counts), settings.fewest)
    else:
        wanted = max(tasks, settings.fewest)
    if wanted == sum(device_counts):
        return device_counts
    if wanted % tasks == 0 and (not has_devices or wanted // tasks <= min(device_counts)):
        return [wanted // tasks] * tasks
    devices_given = f", with {sum(device_counts)} devices" if has_devices else ""
    raise InputError(
        f"parallel.processes: the layout needs {wanted} ranks, and Slurm started {tasks} tasks{devices_given}. "
        f"Give srun --ntasks={wanted}{' and a device for each' if has_devices else ''}, "
        "or leave the sizes in parallel at their defaults."
    )


def _meet(task: SlurmTask, offer: Offer, run: str) -> tuple[str, list[Offer]]:
    """Return the address at which this run's ranks meet, and every task's offer."""
    store = _open_store(task)
    keys = [f"{run}/offer/{index}" for index in range(task.count)]
    store.set(keys[task.index], json.dumps(asdict(offer)))
    offers = [Offer(**json.loads(store.get(key))) for key in keys]
    # Task 0 may refuse the layout and end, with the store, so it waits until the others have read the offers.
    store.set(f"{keys[task.index]}/read", "")
    if task.index == 0:
        store.wait([f"{key}/read" for key in keys], START_TIMEOUT)
    return f"tcp://{store.host}:{store.port}/{run}", offers


@functools.cache
def _open_store(task: SlurmTask) -> dist.TCPStore:
    """Return the tasks' store. Task 0 serves it for as long as it lives, and the others connect to it."""
    if task.host is not None:
        return dist.TCPStore(
            task.host, task.port, is_master=task.index == 0, timeout=START_TIMEOUT, wait_for_workers=False
        )
    if task.index:
        return dist.TCPStore(LOOPBACK, task.port or _ask_for_port(task), timeout=START_TIMEOUT)
    listener = socket.create_server((LOOPBACK, task.port))  # torch's own would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=START_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    if not task.port:
        _tell_port(task, port)
    return store


def _socket_name(task: SlurmTask) -> str:
    """Return the name of an abstract Unix socket. It has no file, so a killed run leaves nothing behind."""
    return f"\0treadle-{os.getuid()}-{task.step}"


def _tell_port(task: SlurmTask, port: int) -> None:
    """Send the store's port to each of the other tasks, which are all on this node."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(_socket_name(task))
        server.listen(task.count)
        server.settimeout(START_TIMEOUT.total_seconds())
        told = 0
        while told < task.count - 1:
            with server.accept()[0] as connection:
                if _is_same_user(connection):
                    connection.sendall(str(port).encode())
                    told += 1


def _ask_for_port(task: SlurmTask) -> int:
    deadline = time.monotonic() + START_TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(_socket_name(task)) == 0:
                if not _is_same_user(connection):
                    raise PermissionError("another user's program answers in place of task 0")
                if port := connection.recv(16):
                    return int(port)
        time.sleep(0.1)
    raise TimeoutError("task 0 did not start")


def _is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack(
        "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    )
    return bool(user == os.getuid())
