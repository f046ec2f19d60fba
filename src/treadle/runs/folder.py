"""The run folder. Only rank 0 changes it, apart from each rank's part of a checkpoint."""

import copy
import errno
import fcntl
import functools
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint import files, format1
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.format import Checkpoint, DamagedCheckpoint
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runs.checkpoint.resume import RESTART_ADVICE
from treadle.runs.ownership import PRIVATE, REPORT, SHADOWING, NotOurs, OwnFiles, flush, write_private
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import ADAPTER_CONFIG, EXPORT_STAMP

HEADER = "# Written by treadle: every setting of this run.\n"
RECIPE = "recipe.yaml"
METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
EVALUATION = "eval.json"
PREDICTIONS = "generated_predictions.jsonl"
OVERVIEW = "report.json"  # what the report shows beyond the logs

# A run needs these names, so a new one does not start where any is taken.
RESERVED = (RECIPE, METRICS, COMPLETIONS, "checkpoints", "tokenizer", "model", "exports", REPORT, OVERVIEW)
# What transformers' Trainer, TRL, LLaMA-Factory, axolotl, VeOmni and verl leave in their output folder.
OTHER_TRAINERS = (
    ADAPTER_CONFIG,
    "adapter_model.*",
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin",
    "trainer_state.json",
    "trainer_log.jsonl",
    "training_args.bin",
    "all_results.json",
    "checkpoint-[0-9]*",
    "global_step_[0-9]*",
)

Metrics = dict[str, Any]
LEADING_METRICS = ("step", "loss", "grad_norm", "lr", "tokens", "trained_tokens", "seconds", "peak_memory_mb", "flops")


def leading_first(metrics: Metrics) -> Metrics:
    """Return a step's metrics in the order of a line of `metrics.jsonl`."""
    return {name: metrics[name] for name in LEADING_METRICS if name in metrics} | metrics


def with_speed(row: Metrics) -> Metrics:
    """Return a step's metrics with `tokens/s`, if the step was timed."""
    tokens = row.get("tokens")
    seconds = row.get("seconds")
    timed = isinstance(tokens, int) and isinstance(seconds, int | float) and seconds > 0
    return row | {"tokens/s": row["tokens"] / row["seconds"]} if timed else row


@dataclass(frozen=True)
class RunFolder:
    """A run's `output.dir`: its paths, its lock, its recipe and its logs."""

    path: Path

    @classmethod
    def of(cls, recipe: Recipe) -> "RunFolder":
        return cls(Path(recipe.output.dir).absolute())

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tokenizer(self) -> Path:
        """The folder of the tokenizer, with the template and stop tokens used in training, for exports."""
        return self.path / "tokenizer"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def is_run(self) -> bool:
        """Whether treadle has begun a run here."""
        recipe = self.path / RECIPE
        if OwnFiles(self.path).recorded(recipe):
            return True
        return recipe.is_file() and recipe.read_bytes().startswith(HEADER.encode())

    @property
    def upload_scratch(self) -> Path:
        """Where a save is exported for `output.hub.every_save`."""
        return self.path / PRIVATE / "upload"

    def own_files(self) -> OwnFiles:
        """Return the record of which files here treadle wrote, through which all changes go."""
        own = OwnFiles(self.path)
        if not own.records.is_dir():
            format1.record_files(own, self.is_run)
        return own

    def write(self, name: str, text: str) -> None:
        """Replace the text of one of the run's files. Raises `NotOurs` if a file of the user's has that name."""
        self.own_files().write(self.path / name, text)

    def note(self, name: str) -> Any:
        """Return one of the JSON notes that treadle keeps for itself, or None."""
        with suppress(OSError, ValueError):
            return json.loads((self.path / PRIVATE / f"{name}.json").read_bytes())
        return None

    def write_note(self, name: str, value: Any) -> None:
        """Replace one of the JSON notes that treadle keeps for itself."""
        if value != self.note(name):
            write_private(self.path / PRIVATE / f"{name}.json", json.dumps(value) + "\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder, which is made if need be."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"output.dir: cannot write to {self.path}: {error.strerror}") from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network disks have no locks at all
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    advice = "Wait for it to end; if it is a Trainer of this program, close() it."
                    raise InputError(f"output.dir: another run is using {self.path}. {advice}") from None
            yield

    def refuse_foreign_files(self) -> None:
        """Refuse a folder in which another program has left results, or files with the names that a run needs."""
        advice = "Choose another output.dir, or move that away; --overwrite clears only what treadle wrote."
        results = [path for pattern in OTHER_TRAINERS for path in sorted(self.path.glob(pattern))]
        results = [path for path in results if not (path / EXPORT_STAMP).is_file()]  # unless `Trainer.export` made it
        if not self.is_run and self._has_foreign_predictions():
            results.append(self.path / PREDICTIONS)
        if results:
            raise InputError(f"output.dir: {self.path} holds another program's results ({results[0].name}). {advice}")
        taken = [name for name in RESERVED if os.path.lexists(self.path / name)]
        if taken and not self.is_run:
            raise InputError(f"output.dir: {self.path} has a {taken[0]} that is not from a run. {advice}")

    def refuse_orphaned_model(self) -> None:
        """Refuse a result whose checkpoints are gone, which a new run would be mistaken for."""
        if any((self.model / name).exists() for name in (EXPORT_STAMP, *SHADOWING)):
            raise InputError(f"output.dir: {self.path} has a model but no checkpoint to go on from; {RESTART_ADVICE}")

    def _has_foreign_predictions(self) -> bool:
        """Return whether another program wrote the predictions file here.

        LLaMA-Factory uses the same name, and `treadle eval` writes ours even where no run has begun.
        """
        own = OwnFiles(self.path)
        if own.records.is_dir():
            return own.is_foreign(self.path / PREDICTIONS)
        return os.path.lexists(self.path / PREDICTIONS) and not format1.is_evaluation(self.path / EVALUATION)

    def open(self, step: int | None = None) -> Checkpoint | None:
        """Open the checkpoint of a step, or else the latest."""
        steps = saved_steps(self.checkpoints)
        if step is not None and step not in steps:
            raise InputError(
                f"{self.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps)) or 'none'}"
            )
        return Checkpoint.open(steps[max(steps) if step is None else step]) if steps else None

    def recorded_inputs(self) -> InputRecord | None:
        """Return what the latest checkpoint records of the run's inputs, or None if none can be read."""
        try:
            checkpoint = self.open()
        except (InputError, DamagedCheckpoint):
            return None
        return checkpoint.state.inputs if checkpoint else None

    def tidy(self, step: int) -> list[str]:
        """Clear away unfinished checkpoints, and the damaged ones that follow `step`. Returns what was done."""
        done = []
        for folder in sorted(self.checkpoints.glob("step-*.partial")):
            files.erase(folder)
            done.append(f"Removed {folder.name}, a checkpoint that was not finished.")
        for number, folder in saved_steps(self.checkpoints).items():
            if number > step:
                aside = folder.with_suffix(".damaged")
                files.erase(aside)
                files.move(folder, aside)
                done.append(f"Set {folder.name} aside as {aside.name}, which you may delete.")
        for pattern in (f"{PRIVATE}-*.partial", f"evaluations/{PRIVATE}-*.partial"):
            for staged in filter(Path.is_file, self.path.glob(pattern)):  # a kill came before its rename
                staged.unlink(missing_ok=True)
        shutil.rmtree(self.upload_scratch, ignore_errors=True)
        return done

    def begin(self, recipe: Recipe, step: int) -> None:
        """Record the recipe, and truncate the logs to the end of `step`."""
        self.write_recipe(recipe)
        own = self.own_files()
        logs = [METRICS]
        if recipe.objective.sampling:
            logs.append(COMPLETIONS)
        for name in logs:
            rows = [row for row in self.read(name) if isinstance(row.get("step"), int) and row["step"] <= step]
            own.write(self.path / name, "".join(json.dumps(row) + "\n" for row in rows), grows=True)

    def write_recipe(self, recipe: Recipe) -> None:
        """Write `recipe.yaml`. One that the user has edited stays if it says the same, and else is set aside."""
        settings = recipe.model_dump(mode="json")
        path = self.path / RECIPE
        if self.own_files().is_foreign(path):
            if self.settings() == settings:
                return
            if not self.is_run:
                raise NotOurs(path)
            spare_names = (path.with_name(f"recipe.edited-{number}.yaml") for number in itertools.count(1))
            path.rename(next(name for name in spare_names if not os.path.lexists(name)))
        self.write(RECIPE, HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def settings(self) -> dict[str, Any]:
        """Return the contents of `recipe.yaml`, unchecked, or nothing if it cannot be read."""
        with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            return copy.deepcopy(_parse_settings((self.path / RECIPE).read_bytes()))
        return {}

    def best_metric(self) -> str | None:
        """Return the run's own `eval.best`."""
        section = self.settings().get("eval")
        return section.get("best") if isinstance(section, dict) else None

    def metrics(self) -> list[Metrics]:
        """Return each logged step's metrics."""
        return [row for row in self.read(METRICS) if isinstance(row.get("step"), int)]

    def overview(self) -> dict[str, Any]:
        """Return what the report shows beyond the logs."""
        return next(iter(self.read(OVERVIEW)), {})

    def predictions(self) -> tuple[str, list[dict[str, Any]]]:
        """Return the step and data set that `generated_predictions.jsonl` is of, in words, and its rows."""
        if note := self.note("predictions"):
            return note["label"], self.read(note["file"])
        return "an evaluation whose step was not recorded", self.read(PREDICTIONS)

    def flush_logs(self) -> None:
        """Flush the logs to disk before a checkpoint, so that after a power cut they reach as far as it does."""
        for name in (METRICS, COMPLETIONS):
            with suppress(OSError):  # the save will report a disk that has failed
                flush(self.path / name)

    def read(self, name: str, last_bytes: int = 0) -> list[dict[str, Any]]:
        """Return a log's rows, or only those in its `last_bytes`. A row that a crash cut short is left out."""
        rows = []
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            if last_bytes:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - last_bytes))
            for line in file:
                with suppress(ValueError):
                    rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict)]

    def append(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        """Add rows to a log that `begin` has made."""
        if rows:
            with (self.path / name).open("a") as file:
                file.writelines(json.dumps(finite(row)) + "\n" for row in rows)


@functools.lru_cache(maxsize=8)  # a run reads its recipe for each report, and the parser is slow
def _parse_settings(text: bytes) -> dict[str, Any]:
    # A few aliases can stand for billions of values, and treadle writes none.
    if b"*" in text and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
        return {}
    settings = yaml.safe_load(text)
    return settings if isinstance(settings, dict) else {}


def finite(value: Any) -> Any:
    """Return the value with None for each NaN or infinity in it, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
