"""Starting one process for each rank on this machine, and ending them all together."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from treadle.background import end_with_parent
from treadle.errors import InputError, Stopped, TreadleError
from treadle.parallel.cluster import STORE
from treadle.signals import on_signals, stop_now

GRACE = 2.0  # seconds between the first failure and the end of the other ranks


def launch(module: str, job: str, processes: int) -> None:
    """Run `python -m module`, which calls `serve`, as each rank. Raises the error that was the cause, once."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as name:
        folder = Path(name)
        (folder / "job").write_text(job, encoding="utf-8")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        shared = {
            "OMP_NUM_THREADS": str(max(1, cores // processes)),
            **os.environ,
            STORE: str(folder / "store"),
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
        }
        ranks: list[subprocess.Popen[bytes]] = []

        def forward(number: int) -> None:
            for process in ranks:
                process.send_signal(number)

        try:
            for rank in range(processes):
                env = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                # In a session of its own, so that the terminal's Ctrl-C reaches it once, through us.
                # -P: a torch.py in the user's folder must not stand in for the real one.
                command = [sys.executable, "-P", "-m", module]
                ranks.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True))
            with on_signals(forward):
                statuses = _watch(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
        if any(statuses):
            raise _cause(folder, statuses)


def _watch(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE)
        time.sleep(0.05)
    return statuses


def _cause(folder: Path, statuses: list[int | None]) -> TreadleError | Stopped:
    """A rank that died without a word, or else the first to fail: the others only lost their connection to it."""
    reports = {int(path.stem): json.loads(path.read_bytes()) for path in folder.glob("*.error")}
    for rank, status in enumerate(statuses):
        if status and rank not in reports:
            if -status in (signal.SIGINT, signal.SIGTERM):
                return Stopped(-status)
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            advice = " Running out of memory is a common cause." if status == -signal.SIGKILL else ""
            return TreadleError(f"Rank {rank} {how}.{advice}")
    _, status, message = min(reports.values())
    if status > 128:
        return Stopped(status - 128, message)
    return InputError(message) if status == InputError.status else TreadleError(message)


def serve(work: Callable[[str], object]) -> NoReturn:
    """One rank's side of `launch`."""
    folder, rank = Path(os.environ[STORE]).parent, os.environ["RANK"]
    end_with_parent()
    status = 0
    try:
        with on_signals(stop_now):
            work((folder / "job").read_text(encoding="utf-8"))
    except BaseException as error:
        if isinstance(error, TreadleError | Stopped):
            status, message = error.status, error.detail if isinstance(error, Stopped) else str(error)
        else:
            status, message = 1, f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        (folder / f"{rank}.tmp").write_text(json.dumps([time.time(), status, message]))
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.error")
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # an orderly exit could wait for a collective that will never finish
