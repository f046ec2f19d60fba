"""What interrupts a run: a signal, a time limit, a callback, a step that hangs, or the clock asking for a save."""

import faulthandler
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle.parallel.launch.launcher import stack_file
from treadle.parallel.mesh import Mesh
from treadle.reporting.display import Display
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.runs.folder import Metrics
from treadle.runtime import api_functions
from treadle.runtime.errors import Stopped, TreadleError
from treadle.runtime.signals import STOPPING

REASONS = (*STOPPING, signal.SIGALRM)  # the last stands for the time limit
MARGIN = 10  # seconds, for the process to start and to end


class Stop:
    """Collects the reasons to stop. One may reach a single rank; all act on it after a step that can be saved."""

    def __init__(
        self,
        mesh: Mesh,
        display: Display,
        saver: CheckpointSaver,
        deadline: float | None,
        save_interval: float,
        callbacks: Sequence[str],
        overwrites: bool,
    ) -> None:
        self._resume_command = "the same command without --overwrite" if overwrites else "the same command"
        self.mesh = mesh
        self.display = display
        self.saver = saver
        self.deadline = deadline
        self.callbacks = [api_functions.find(path, "callbacks") for path in callbacks]
        self.received: int | None = None  # the signal that this rank has got
        self._agreed_signal: int | None = None
        self._callback_result: str | None = None  # by a callback: "stop", or how it failed
        self._received_at = 0.0
        self._step_began = time.time()
        self._longest_step = 0.0
        self.save_interval = save_interval
        self.overdue = False  # by the clock of any rank, a checkpoint is due
        self._saved_at = time.time()

    @property
    def wanted(self) -> bool:
        """Whether all ranks have agreed to stop."""
        return bool(self._agreed_signal or self._callback_result)

    def take(self, number: int) -> None:
        """Handle a signal: ask for a stop after this step, or on a second Ctrl-C stop at once."""
        if self.received is None:
            self.received = number
            self._received_at = time.monotonic()
            self.display.interject("Saving after this step. Press Ctrl-C again to stop at once.")
        elif number == signal.SIGINT and time.monotonic() > self._received_at + 0.2:  # torchrun passes on a second copy
            raise Stopped(number, "The steps since the last checkpoint are not saved.")

    def flags(self, last: bool) -> list[bool]:
        """Return this rank's flags: one for each reason to stop, then whether the clock asks for a save.

        To go on, a run needs time for another step and a save, each with a margin.
        """
        now = time.time()
        needed = 2 * max(self._longest_step, now - self._step_began) + 2 * self.saver.seconds + MARGIN
        late = self.deadline is not None and now + needed > self.deadline and not last
        overdue = now - self._saved_at >= self.save_interval
        return [*(self.received == number for number in STOPPING), late, overdue]

    def agree(self, flags_by_rank: Sequence[Sequence[bool]]) -> None:
        """Take in the flags of all ranks. One rank's reason is enough."""
        *stops, overdue = map(any, zip(*flags_by_rank, strict=True))
        self._agreed_signal = next(
            (reason for reason, flag in zip(REASONS, stops, strict=True) if flag), self._agreed_signal
        )
        self.overdue = overdue

    def saved_now(self) -> None:
        """Start the interval between saves again."""
        self._saved_at = time.time()

    def after_step(self, metrics: Metrics, saveable: bool) -> None:
        """Call the callbacks, and time the stretch since the last step that could be saved."""
        if self.callbacks and not self._callback_result:
            self._callback_result = self.mesh.on_rank0(lambda: self._call_back(metrics))
        if saveable:
            now = time.time()
            self._longest_step = max(self._longest_step, now - self._step_began)
            self._step_began = now

    def _call_back(self, metrics: Metrics) -> str | None:
        try:
            answers = [callback(dict(metrics)) for callback in self.callbacks]
        except Exception:
            return traceback.format_exc().rstrip()
        return "stop" if any(isinstance(answer, str) and answer == "stop" for answer in answers) else None

    def end(self, step: int) -> None:
        """Raise the reason for the stop, once the step is saved. Only a callback's "stop" lets the run export."""
        saved = f"Step {step} is saved; {self._resume_command} goes on from there."
        if self._callback_result not in (None, "stop"):
            raise TreadleError(f"A callback failed:\n{self._callback_result}\n{saved}")
        if self._agreed_signal:
            raise Stopped(self._agreed_signal, saved)
        self.display.say(f"A callback has stopped the run. {saved}")


@contextmanager
def watchdog(seconds: float | None) -> Iterator[Callable[[], None]]:
    """Yield a heartbeat to call at each step. If it is late, the process writes its stack and exits.

    faulthandler's thread needs no Python lock, so this works however the process is stuck.
    """
    if seconds is None:
        yield lambda: None
        return
    with stack_file() as file:

        def heartbeat() -> None:
            faulthandler.dump_traceback_later(seconds, file=file, exit=True)

        heartbeat()
        try:
            yield heartbeat
        finally:
            faulthandler.cancel_dump_traceback_later()
