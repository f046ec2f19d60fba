"""Which held-out set each evaluation was made on, and the files that keep an evaluation's results."""

import filecmp
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from treadle.recipe.sections.data import DataFile, DataSettings
from treadle.recipe.settings import Recipe
from treadle.runs.folder import EVALUATION, PREDICTIONS, Metrics, RunFolder, finite
from treadle.runs.ownership import NotOurs

EVALUATIONS = "evaluations"
UNKNOWN = "unknown"  # the rows of a format-1 run whose `data.eval` has changed since


@dataclass(frozen=True)
class HeldOutSet:
    """The rows that an evaluation measures, and how answers to them are generated."""

    rows: str  # a digest
    generation: str  # a digest of the settings that change a score of the same model on the same rows
    name: str  # as shown to the user

    @classmethod
    def of(cls, recipe: Recipe, rows: str) -> Self:
        settings = recipe.eval.model_dump(mode="json", include={"rows", "max_tokens", "temperature", "threshold"})
        settings["scorers"] = [scorer.args for scorer in recipe.eval.scorers if scorer.args]
        settings["completions"] = recipe.objective.eval_generations
        generation = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        name = ", ".join(Path(file.path).name for file in recipe.data.eval or ()) or "the rows of data.held_out"
        return cls(rows, generation, name)

    @property
    def id(self) -> str:
        """A short name for files."""
        return hashlib.sha256(f"{self.rows} {self.generation}".encode()).hexdigest()[:8]

    def same_for(self, other: "HeldOutSet", metric: str) -> bool:
        """Return whether this metric's scores on the two sets can be compared. A loss needs no generation."""
        return self.rows == other.rows and (metric.endswith("loss") or self.generation == other.generation)


@dataclass(frozen=True)
class SetHistory:
    """The held-out sets of a run, each with the first step that it may have measured."""

    spans: tuple[tuple[int, HeldOutSet], ...] = ()

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return cls(tuple((span["from_step"], HeldOutSet(**span["set"])) for span in folder.note("held-out") or ()))

    def write(self, folder: RunFolder) -> None:
        folder.write_note("held-out", [{"from_step": step, "set": asdict(held)} for step, held in self.spans])

    def at(self, step: int) -> HeldOutSet | None:
        """Return the set on which this step was measured, if that is known."""
        return next((held for first, held in reversed(self.spans) if first <= step), None)

    def continued(self, logged: int, now: HeldOutSet | None, before: Recipe | None, recipe: Recipe) -> "SetHistory":
        """Return the history of a run that goes on after step `logged`. `before` is the recipe of those steps."""
        spans = [(first, held) for first, held in self.spans if first <= logged]
        if now is None:
            return SetHistory(tuple(spans))
        if not spans and before and before.data.evaluates:  # format 1 recorded the paths alone
            same_rows = _same_held_out(before.data, recipe.data)
            spans.append((1, HeldOutSet.of(before, now.rows if same_rows else UNKNOWN)))
        if not spans or spans[-1][1].id != now.id:
            spans.append((logged + 1, now))
        return SetHistory(tuple(spans))


def _same_held_out(old: DataSettings, new: DataSettings) -> bool:
    """Return whether two recipes hold out the same rows, judging by their settings and paths."""
    before = old.eval or ()
    after = new.eval or ()
    return old.held_out == new.held_out and len(before) == len(after) and all(map(_same_file, before, after))


def _same_file(old: DataFile, new: DataFile) -> bool:
    """Two files are compared by their bytes. Otherwise, as when the old one is gone, the same name means a move."""
    if old.model_copy(update={"path": new.path}) != new:
        return False
    before = Path(old.path)
    after = Path(new.path)
    if before.is_file() and after.is_file():
        return filecmp.cmp(before, after, shallow=False)
    return before.name == after.name


def _file_stem(step: int, held: HeldOutSet) -> str:
    return f"{EVALUATIONS}/step-{step}-{held.id}"


def keep_evaluation(
    folder: RunFolder, step: int, held: HeldOutSet, metrics: Metrics, answers: Sequence[dict[str, Any]]
) -> Path:
    """Write an evaluation's metrics and answers under the name of its step and set. Returns the metrics' file."""
    stem = _file_stem(step, held)
    if answers:
        folder.write(f"{stem}.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in answers))
    labelled = {"step": step, "data": held.name, **metrics}
    folder.write(f"{stem}.json", json.dumps(finite(labelled), indent=2) + "\n")
    return folder.path / f"{stem}.json"


def feature_predictions(folder: RunFolder, step: int, held: HeldOutSet) -> None:
    """Show a kept evaluation's answers, if it has any, in `generated_predictions.jsonl` and the report."""
    name = f"{_file_stem(step, held)}.jsonl"
    note = {"file": name, "label": f"step {step:,}, on {held.name}"}
    if not (folder.path / name).is_file():
        return
    text = (folder.path / name).read_bytes().decode(errors="replace")
    featured = folder.path / PREDICTIONS
    if note == folder.note("predictions") and featured.is_file() and featured.read_bytes() == text.encode():
        return
    folder.write_note("predictions", note)
    try:
        folder.write(PREDICTIONS, text)
    except NotOurs:  # the same rows are in `evaluations/`
        return


def report_evaluation(
    folder: RunFolder, step: int, held: HeldOutSet, metrics: Metrics, answers: Sequence[dict[str, Any]], featured: bool
) -> str:
    """Write the results of `treadle eval`, and return a message that says where they are."""
    kept = keep_evaluation(folder, step, held, metrics, answers)
    if featured:
        feature_predictions(folder, step, held)
    results = finite({"step": step, **metrics})
    folder.write_note("evaluation", results)
    lines = [f"The answers are in {kept.with_suffix('.jsonl')}"] if answers else []
    try:
        folder.write(EVALUATION, json.dumps(results, indent=2) + "\n")
    except NotOurs:
        lines.append(f"{folder.path / EVALUATION} is yours, so it stays as it is. The metrics are in {kept}")
    return "\n".join(lines)


def forget_evaluations(folder: RunFolder, after: int) -> None:
    """Delete the evaluations of steps that a resume will train again."""
    own = folder.own_files()
    own.remove([path for path in own.under(folder.path / EVALUATIONS) if int(path.name.split("-")[1]) > after])
