"""Starting one process for each rank on this machine, ending them all together, and starting them again."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from treadle.parallel.launch.cluster import ADDRESS, STORE, Place
from treadle.runtime import api_functions, terminal
from treadle.runtime.errors import MEMORY_ADVICE, InputError, LeanerRestart, RankError, Stopped, TreadleError
from treadle.runtime.machine import cores
from treadle.runtime.signals import STOPPING, on_signals, stop_now
from treadle.runtime.workers.process import end_with_parent

GRACE = 2.0  # seconds between the first failure and the end of the other ranks
SAVING_GRACE = 900.0  # in place of GRACE, while one of the other ranks is writing a checkpoint
CRASHED = 0  # in a rank's report, in place of the status of an error that treadle raised
LEANER = 75  # likewise, for a `LeanerRestart`

Statuses = dict[int, int | None]  # by rank; None while it runs


class _Restartable(TreadleError):
    """A rank was killed, crashed or hung, which need not happen again."""


def launch(module: str, job: str, places: Sequence[Place], restarts: int = 0) -> None:
    """Run `python -m module`, which calls `serve`, as the rank at each place, and wait for them all.

    If they fail, raise the error that was the cause. After a crash or a hang they start again, up to `restarts` times.
    They also do when one asks for a `LeanerRestart`, unless some of the run's ranks are another launcher's.
    """
    crashes = 0
    while True:
        signals: list[int] = []
        try:
            return _attempt(module, job, places, signals)
        except LeanerRestart as error:
            if len(places) < places[0].world or signals:
                raise
            terminal.say(f"treadle: {error}", err=True)
        except _Restartable as error:
            crashes += 1
            if crashes > restarts or signals:
                raise RankError(str(error)) from None
            terminal.say(f"treadle: {error}\nStarting again: restart {crashes} of {restarts}.", err=True)


def _attempt(module: str, job: str, places: Sequence[Place], signals: list[int]) -> None:
    """Run the ranks once. The stop signals that were forwarded to them are appended to `signals`."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-")))
        (folder / "job").write_text(job, encoding="utf-8")
        env = {**os.environ, **stack.enter_context(api_functions.serving(folder)), STORE: str(folder / "store")}
        if len(places) > 1:
            env.setdefault("OMP_NUM_THREADS", str(cores(len(places))))
        ranks: dict[int, subprocess.Popen[bytes]] = {}

        def forward(number: int) -> None:
            signals.append(number)
            for process in ranks.values():
                process.send_signal(number)

        try:
            for place in places:
                ranks[place.rank] = _start(module, env | _variables(place))
            with on_signals(forward):
                statuses = _watch(ranks, folder)
        finally:
            for process in ranks.values():
                process.kill()
                process.communicate()
        if any(statuses.values()):
            raise _cause(folder, statuses)


def _variables(place: Place) -> dict[str, str]:
    """Return the variables from which `find_place` reads this place."""
    return {
        "RANK": str(place.rank),
        "WORLD_SIZE": str(place.world),
        "LOCAL_RANK": str(place.local_rank),
        "LOCAL_WORLD_SIZE": str(place.local_world),
        ADDRESS: place.address or "",
    }


def _start(module: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # In a session of its own, so that the terminal's Ctrl-C reaches it once, through us.
    # -P: a torch.py in the user's folder must not stand in for the real one.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module], env=env, stdin=subprocess.PIPE, start_new_session=True
    )


def _watch(ranks: Mapping[int, subprocess.Popen[bytes]], folder: Path) -> Statuses:
    """Wait until all ranks have ended, or one has failed and the others' grace is over. Return their statuses."""
    failed_at = None
    deadline = float("inf")
    while True:
        statuses = {rank: process.poll() for rank, process in ranks.items()}
        running = [rank for rank, status in statuses.items() if status is None]
        now = time.monotonic()
        if failed_at is None and any(statuses.values()):
            failed_at = now
            deadline = now + GRACE
        if failed_at is not None and any((folder / f"{rank}.saving").exists() for rank in running):
            deadline = min(now + GRACE, failed_at + SAVING_GRACE)
        if not running or now >= deadline:
            return statuses
        time.sleep(0.05)


def _cause(folder: Path, statuses: Statuses) -> TreadleError | Stopped:
    """Return the error that caused the failure, since most ranks only lost their connection to the one that failed.

    A rank that hung or died without a report is the cause. Otherwise it is the first to have reported an error.
    """
    stacks = {int(path.stem): path.read_text() for path in folder.glob("*.stack")}
    if any(stacks.values()):
        where = [f"  rank {rank}: {_innermost(stacks.get(rank, ''))}" for rank in statuses]
        return _Restartable("\n".join(["A step took longer than recovery.step_timeout. The ranks were here:", *where]))
    reports = {int(path.stem): json.loads(path.read_bytes()) for path in folder.glob("*.error")}
    for rank, status in statuses.items():
        if status and rank not in reports:
            return _unreported_death(rank, status)
    _, status, message = min(reports.values())
    if status == CRASHED:
        silent = [str(rank) for rank, status in statuses.items() if status is None and rank not in reports]
        if silent and re.search(r"Timed out waiting|collective operation timeout", message):  # Gloo's and NCCL's
            return _Restartable(f"Rank {', '.join(silent)} hung: the others waited for longer than parallel.timeout.")
        return _Restartable(message)
    if status == LEANER:
        return LeanerRestart(message)
    if status > 128:
        return Stopped(status - 128, message)
    return InputError(message) if status == InputError.status else RankError(message)


def _unreported_death(rank: int, status: int) -> TreadleError | Stopped:
    """Return the error for a rank that ended without a report. A negative status is a signal's number."""
    if status > 0:
        return _Restartable(f"Rank {rank} ended with status {status}.")
    if -status in STOPPING:
        return Stopped(-status)
    message = f"Rank {rank} was killed by {signal.Signals(-status).name}."
    if -status == signal.SIGKILL:
        message += f" The kernel does that when memory runs out. {MEMORY_ADVICE}"
    return _Restartable(message)


def _innermost(stacks: str) -> str:
    """Return the main thread's innermost calls from a dump by faulthandler, which lists that thread last."""
    calls = re.findall(r'File ".*?([^/]*/[^/]*)", line (\d+) in (.*)', stacks.rpartition("\nThread ")[2])
    return ", from ".join(f"{name} ({file}:{line})" for file, line, name in calls[:4]) or "not known"


def stack_file() -> IO[bytes]:
    """Open the file for the stacks of a rank that hangs: one that `launch` reads, or else standard error."""
    if STORE not in os.environ:
        return os.fdopen(os.dup(2), "wb")
    return Path(os.environ[STORE]).with_name(f"{os.environ['RANK']}.stack").open("wb")


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Tell the launcher that this rank is writing a checkpoint, so that another rank's failure does not end it yet.

    It does nothing in a rank that `launch` did not start.
    """
    if STORE not in os.environ:
        yield
        return
    marker = Path(os.environ[STORE]).with_name(f"{os.environ['RANK']}.saving")
    with contextlib.suppress(OSError):  # a full temporary folder must not prevent the save
        marker.touch()
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)


def serve(run_job: Callable[[str], object]) -> NoReturn:
    """Run the job as one rank of `launch`, report any error to the launcher, and exit."""
    folder = Path(os.environ[STORE]).parent
    rank = os.environ["RANK"]
    end_with_parent()
    status = 0
    try:
        with on_signals(stop_now):
            run_job((folder / "job").read_text(encoding="utf-8"))
    except BaseException as error:
        if isinstance(error, TreadleError | Stopped):
            status = LEANER if isinstance(error, LeanerRestart) else error.status
            message = error.detail if isinstance(error, Stopped) else str(error)
        else:
            status = CRASHED
            message = f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        try:
            (folder / f"{rank}.tmp").write_text(json.dumps([time.time(), status, message]))
            (folder / f"{rank}.tmp").rename(folder / f"{rank}.error")
        except OSError:  # a full disk
            terminal.say(message, err=True)
        status = status or 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # an orderly exit could wait for a collective that will never finish
