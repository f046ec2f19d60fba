"""The run folder. Only rank 0 changes it, apart from each rank's part of a checkpoint."""

import errno
import fcntl
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Checkpoint, flush, saved_steps

HEADER = "# Written by treadle: every setting of this run.\n"
METRICS, COMPLETIONS = "metrics.jsonl", "completions.jsonl"
EVALUATION, PREDICTIONS = "eval.json", "generated_predictions.jsonl"
REPORT, OVERVIEW = "report.html", "report.json"  # the page, and what it shows beyond the logs
OURS = ("recipe.yaml", METRICS, COMPLETIONS, "checkpoints", "tokenizer", "model", "exports", REPORT, OVERVIEW)

Metrics = dict[str, Any]


def replace_text(path: Path, text: str) -> None:
    """Readers see the old text or the new, never half."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def with_speed(row: Metrics) -> Metrics:
    tokens, seconds = row.get("tokens"), row.get("seconds")
    timed = isinstance(tokens, int) and isinstance(seconds, int | float) and seconds > 0
    return row | {"tokens/s": row["tokens"] / row["seconds"]} if timed else row


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, recipe: Recipe) -> "RunFolder":
        return cls(Path(recipe.output.dir).absolute())

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tokenizer(self) -> Path:
        """With the template and stop tokens used in training, for exports."""
        return self.path / "tokenizer"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._refuse_strangers()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"output.dir: cannot write to {self.path}: {error.strerror}") from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network disks have no locks at all
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise InputError(f"output.dir: another run is using {self.path}") from None
            yield

    def _refuse_strangers(self) -> None:
        recipe = self.path / "recipe.yaml"
        if recipe.is_file() and recipe.read_bytes().startswith(HEADER.encode()):
            if self.model.exists() and not saved_steps(self.checkpoints):
                raise InputError(f"output.dir: {self.path} has a model but no checkpoint to go on from; choose another")
        elif taken := [name for name in OURS if (self.path / name).exists()]:
            raise InputError(f"output.dir: {self.path} has a {taken[0]} that is not from a run; choose another")

    def open(self, step: int | None = None) -> Checkpoint | None:
        """The latest checkpoint, unless a step is named."""
        steps = saved_steps(self.checkpoints)
        if step is not None and step not in steps:
            raise InputError(
                f"{self.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps)) or 'none'}"
            )
        return Checkpoint.open(steps[max(steps) if step is None else step]) if steps else None

    def tidy(self, step: int) -> list[str]:
        """Clear away unfinished checkpoints, and the damaged ones that follow `step`. Returns what was done."""
        done = []
        for folder in sorted(self.checkpoints.glob("step-*.partial")):
            shutil.rmtree(folder)
            done.append(f"Removed {folder.name}, a checkpoint that was not finished.")
        for folder in (folder for number, folder in saved_steps(self.checkpoints).items() if number > step):
            shutil.rmtree(aside := folder.with_suffix(".damaged"), ignore_errors=True)
            done.append(f"Set {folder.name} aside as {folder.rename(aside).name}, which you may delete.")
        return done

    def begin(self, recipe: Recipe, step: int) -> None:
        """Go back to the end of `step`."""
        settings = recipe.model_dump(mode="json")
        replace_text(self.path / "recipe.yaml", HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        for name in (METRICS, COMPLETIONS) if (self.path / COMPLETIONS).exists() else (METRICS,):
            replace_text(
                self.path / name, "".join(json.dumps(row) + "\n" for row in self.read(name) if row["step"] <= step)
            )

    def metrics(self) -> list[Metrics]:
        return [row for row in self.read(METRICS) if isinstance(row.get("step"), int)]

    def overview(self) -> dict[str, Any]:
        return next(iter(self.read(OVERVIEW)), {})

    def flush_logs(self) -> None:
        """Before a checkpoint, so that after a power cut they reach as far as it does."""
        for name in (METRICS, COMPLETIONS):
            with suppress(OSError):  # the save will tell of a disk that has failed
                flush(self.path / name)

    def read(self, name: str, last_bytes: int = 0) -> list[dict[str, Any]]:
        """A log's rows, or only those at its end. One that a crash cut short is left out."""
        rows = []
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - last_bytes) if last_bytes else 0)
            for line in file:
                with suppress(ValueError):
                    rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict)]

    def append(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            with (self.path / name).open("a") as file:
                file.writelines(json.dumps(finite(row)) + "\n" for row in rows)


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
