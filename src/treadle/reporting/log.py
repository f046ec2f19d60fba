"""Where each step's metrics go: the run folder, the screen, the trackers and the report. Rank 0 alone has one."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treadle.recipe.settings import Recipe
from treadle.reporting.alarms import Alarms
from treadle.reporting.display import Display
from treadle.reporting.report import REFRESH, page
from treadle.reporting.trackers import TrackedRun, Trackers
from treadle.runs.export.shared_settings import MetricNames, shared_settings
from treadle.runs.folder import COMPLETIONS, METRICS, OVERVIEW, Metrics, RunFolder, with_speed
from treadle.runs.ownership import REPORT
from treadle.runtime.errors import RankError

PATIENCE = 60  # seconds for the trackers to finish


@dataclass(frozen=True)
class RunOverview:
    """What the log must know of a run's inputs."""

    total: int  # steps
    excerpts: list[list[tuple[str, bool]]]  # of the first samples: stretches of text, and whether each is supervised
    train_sets: list[str]  # the names of the data sources
    held_out_sets: list[str]


class Log:
    """Writes each step's metrics to the run folder, the terminal and the trackers, and keeps the report fresh."""

    def __init__(self, recipe: Recipe, overview: RunOverview, display: Display) -> None:
        """Take up the run's logs, which `RunFolder.begin` must have made."""
        self.folder = RunFolder.of(recipe)
        self.display = display
        self.total = overview.total
        self._alarms = Alarms()
        history = self.folder.metrics()
        for row in history:
            self._alarms.see(row)
        earlier_id = self.folder.overview().get("id") if history else None
        run_id = earlier_id or secrets.token_hex(4)
        self._overview = {"id": run_id, "total": self.total, "facts": display.facts, "excerpts": overview.excerpts}
        self._experts: Tensor | None = None  # [layers, experts], their tokens since the last report
        self._next_report = 0.0  # on the monotonic clock
        self._closed = False
        self._warned = False
        done = history[-1]["step"] if history else 0
        settings = shared_settings(recipe.model_dump(mode="json"))
        tracked = TrackedRun(self.folder.path, run_id, recipe.output.project, recipe.output.entity, settings, done)
        self._names = MetricNames(recipe, overview.train_sets, overview.held_out_sets)
        self._trackers = Trackers(recipe.output.trackers, tracked, display.warn)

    def count_experts(self, counts: Tensor) -> None:
        """Add a step's tokens per expert, [layers, experts], to the report's heat map."""
        if counts.numel():
            self._experts = counts + (0 if self._experts is None else self._experts)

    def step(self, row: Metrics, completions: Sequence[Mapping[str, Any]]) -> None:
        """Log one step, and write the report if that is due."""
        try:
            self.folder.append(COMPLETIONS, [{"step": row["step"], **completion} for completion in completions])
            self.folder.append(METRICS, [row])
        except OSError as error:
            raise RankError(f"Step {row['step']} could not be logged: {error}. The checkpoints are intact.") from None
        self.display.step(row, self.total)
        for warning in self._alarms.see(row):
            self.display.warn(warning)
        self._trackers.send(self._shareable(with_speed(row)))
        if row["step"] < self.total and time.monotonic() > self._next_report:
            self._report(running=True)

    def close(self, patience: float = PATIENCE) -> None:
        """Write the report once more, now that the last step is saved, and let the trackers finish."""
        if not self._closed:
            self._closed = True
            self._report(running=False)
        self._trackers.close(patience)

    def _shareable(self, metrics: Metrics) -> Metrics:
        """Return the metrics that may leave the run folder, under the names that they have outside it."""
        shareable = {}
        for name, value in metrics.items():
            if shared_name := self._names.shared(name):
                shareable[shared_name] = value
        return shareable

    def _report(self, running: bool) -> None:
        began = time.monotonic()
        if self._experts is not None:
            self._overview["experts"] = self._experts.tolist()
            self._experts = None
        try:
            self.folder.write(OVERVIEW, json.dumps({**self._overview, "running": running}) + "\n")
            self.folder.write(REPORT, page([self.folder]))
        except Exception as error:  # no page is worth a run
            if not self._warned:
                self.display.warn(f"{REPORT} could not be written: {error}. Training goes on.")
            self._warned = True
        # The page of a long run is slow to make, and may take no more than a two-hundredth of the time.
        self._next_report = time.monotonic() + max(REFRESH, 200 * (time.monotonic() - began))
