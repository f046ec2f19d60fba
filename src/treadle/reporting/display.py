"""What the user sees of a run: a live line on a terminal, and plain lines elsewhere."""

import statistics
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from treadle.runs.folder import Metrics
from treadle.runs.held_out_scores import is_unscored_count, score_text
from treadle.runtime import terminal

HELD_OUT_SCORES = ("loss", "reward", "rewards/accuracies", "rouge-l", "bleu-4", "exact_match")


class Display:
    """A run's terminal output. Every rank has one, and only one that `speaks` prints."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks  # on rank 0 alone
        self.facts: list[tuple[str, str]] = []  # the topic and text of each, for the report
        self._bar: Progress | None = None
        self._step_seconds: deque[float] = deque(maxlen=20)

    def say(self, text: str) -> None:
        """Print one line, with its control characters spelt out."""
        if self.speaks:
            terminal.say(terminal.printable(text))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def tell(self, lines: str) -> None:
        """Print any number of lines. An empty text prints nothing."""
        for line in lines.splitlines():
            self.say(line)

    def interject(self, text: str) -> None:
        """Print from a signal handler, which may have interrupted a `print`."""
        if self.speaks:
            terminal.interject(text)

    def fact(self, topic: str, text: str) -> None:
        """Print a fact about the run's set-up under its topic, and keep it for the report."""
        same_topic = bool(self.facts) and self.facts[-1][0] == topic
        label = "" if same_topic else topic
        self.say(f"{label:<10}{text}")
        self.facts.append((topic, text))

    @contextmanager
    def live(self, done: int, total: int) -> Iterator[None]:
        """Show steps on a progress bar within this context, if the output is a terminal."""
        if not (self.speaks and terminal.is_terminal(sys.stdout)):
            yield
            return
        console = Console(file=cast(TextIO, terminal.BestEffortStream(sys.stdout)))
        columns = [BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)]
        with Progress(*columns, console=console, refresh_per_second=2) as bar:
            bar.add_task(f"step {done}/{total}", total=total, completed=done)
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def step(self, row: Metrics, total: int) -> None:
        """Show a step's loss, speed and held-out scores, and the estimated time left."""
        self._step_seconds.append(row["seconds"])
        left = timedelta(seconds=round(statistics.median(self._step_seconds) * (total - row["step"])))
        rate = row["tokens"] / row["seconds"]
        reward = f"  reward {row['reward']:.3f}" if "reward" in row else ""
        line = f"step {row['step']}/{total}  loss {row['loss']:.4f}{reward}  {rate:,.0f} tokens/s  {left} left"
        if "eval/initial_reward" in row:
            self.say(f"before training  held-out reward {score_text(row, 'eval/initial_reward', '.4f')}")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=row["step"], description=line)
        else:
            self.say(line)
        if row.get("skipped"):
            self.say(f"step {row['step']} was skipped: its loss or gradient is not finite")
        if held_out := _held_out(row):
            self.say(f"step {row['step']}/{total}  held-out {', '.join(held_out)}")


def _held_out(row: Metrics) -> list[str]:
    """Return the main held-out scores and those of the user's scorers, each with its name."""
    names = [f"eval/{name}" for name in HELD_OUT_SCORES if f"eval/{name}" in row]
    names += [name for name in row if name.startswith("eval/scores/") and not is_unscored_count(name)]
    return [f"{name.removeprefix('eval/')} {score_text(row, name, '.4f')}" for name in names]
