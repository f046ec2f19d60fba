"""What the report reads from run folders, and its tables of results and settings, as plain text."""

import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from treadle.reporting.charts import COLOURS, format_number
from treadle.runs.best import ResultStep, result_of
from treadle.runs.export.shared_settings import reported_settings
from treadle.runs.folder import METRICS, RECIPE, Metrics, RunFolder, with_speed
from treadle.runs.held_out import SetHistory
from treadle.runs.held_out_scores import is_unscored_count, score_text
from treadle.runtime.errors import InputError

Table = list[list[str]]  # each line is a label, and then a cell for each run


@dataclass(frozen=True)
class ReportedRun:
    """One run, as the report shows it."""

    name: str
    colour: str
    folder: RunFolder
    rows: list[Metrics]
    overview: dict[str, Any]
    settings: dict[str, Any]  # all of them; only `reported_settings` may be shown
    result: ResultStep | None
    sets: SetHistory

    def points(self, metric: str) -> list[tuple[int, float]]:
        """Return the step and value of each finite value of a metric."""
        points = []
        for row in self.rows:
            value = row.get(metric)
            if isinstance(value, int | float) and math.isfinite(value):
                points.append((row["step"], value))
        return points


def read_runs(folders: Sequence[RunFolder]) -> list[ReportedRun]:
    """Read the run folders, and give each a colour and a name that tells it from the others."""
    names = [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        common = os.path.commonpath([folder.path.parent for folder in folders])
        names = [str(folder.path.relative_to(common)) for folder in folders]
    runs = []
    for index, (name, folder) in enumerate(zip(names, folders, strict=True)):
        recipe = folder.path / RECIPE
        if not (folder.path / METRICS).is_file() or not recipe.is_file():
            raise InputError(f"{folder.path} is not a run folder: that has a {RECIPE} and a {METRICS}")
        settings = folder.settings()
        if not settings:
            raise InputError(f"{recipe} is not as treadle wrote it")
        rows = [with_speed(row) for row in folder.metrics()]
        colour = COLOURS[index % len(COLOURS)]
        sets = SetHistory.read(folder)
        runs.append(ReportedRun(name, colour, folder, rows, folder.overview(), settings, result_of(folder), sets))
    return runs


def comparison(folders: Sequence[RunFolder]) -> Table:
    """Return the report's tables as one table for a terminal, below a line of the runs' names."""
    runs = read_runs(folders)
    heading = ["", *(run.name for run in runs)]
    return [heading, *results_table(runs), *differing_settings(runs)]


def results_table(runs: Sequence[ReportedRun]) -> Table:
    """Return a line for each result that any of the runs has."""
    names = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    scorers = [name for name in names if name.startswith("eval/scores/") and not is_unscored_count(name)]
    columns = [_results(run, ["eval/loss", "eval/reward", *scorers]) for run in runs]
    table = []
    for label in columns[0]:
        cells = [column[label] for column in columns]
        if any(cells):
            table.append([label, *cells])
    return table


def _results(run: ReportedRun, scores: Sequence[str]) -> dict[str, str]:
    """Return one run's results by label. A result that it lacks is empty."""

    def reduced(metric: str, reduce: Callable[[list[float]], float], show: Callable[[float], object]) -> str:
        values = [value for _, value in run.points(metric)]
        return str(show(reduce(values))) if values else ""

    def recent_mean(values: list[float]) -> float:
        return statistics.fmean(values[-10:])

    done = run.rows[-1]["step"] if run.rows else 0
    return {
        "steps": f"{done:,} of {run.overview['total']:,}" if "total" in run.overview else f"{done:,}",
        "result": str(run.result or ""),
        "loss, last 10 steps": reduced("loss", recent_mean, format_number),
        "reward, last 10 steps": reduced("reward", recent_mean, format_number),
        **{f"held-out {name.removeprefix('eval/')}": _held_out_score(run, name) for name in scores},
        "tokens": reduced("tokens", sum, "{:,.0f}".format),
        "time": reduced("seconds", sum, lambda seconds: timedelta(seconds=round(seconds))),
        "median tokens/s": reduced("tokens/s", statistics.median, "{:,.0f}".format),
        "median FLOP/s": reduced("time/flops_per_second", statistics.median, format_number),
        "median share of the peak": reduced("time/mfu", statistics.median, "{:.1%}".format),
        "peak memory": reduced("peak_memory_mb", max, "{:,.0f} MiB".format),
        "skipped steps": reduced("skipped", len, format_number),
    }


def _held_out_score(run: ReportedRun, name: str) -> str:
    """Return a held-out score of the run's result, or else the latest one, with its step and its set."""
    measured = [row for row in run.rows if name in row]
    if not measured:
        return ""
    result_step = run.result.step if run.result else None
    row = next((row for row in measured if row["step"] == result_step), measured[-1])
    text = f"{score_text(row, name, '.4g')} at step {row['step']:,}"
    held_out = run.sets.at(row["step"])
    return f"{text}, on {held_out.name}" if held_out else text


def differing_settings(runs: Sequence[ReportedRun]) -> Table:
    """Return a line for each setting in which the runs differ. A private one shows only which runs agree."""
    private = [dict(_flattened(run.settings)) for run in runs]
    public = [dict(_flattened(reported_settings(run.settings))) for run in runs]
    table = []
    for key in dict.fromkeys(key for settings in private for key in settings):
        values = [settings.get(key, "") for settings in private]
        variants = list(dict.fromkeys(values))
        if len(variants) == 1 or key == "output.dir":
            continue
        cells = [settings.get(key, "") for settings in public]
        if len(set(cells)) < len(variants):
            cells = [f"private value {variants.index(value) + 1}" if value else "" for value in values]
        table.append([key, *cells])
    return table


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting under its dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value, 1))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}".lstrip("."))
    elif value not in (None, []):
        yield key, str(value)
