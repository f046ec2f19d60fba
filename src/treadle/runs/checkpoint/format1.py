"""Opening run folders and checkpoints of format 1. It imports nothing heavy."""

import filecmp
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.runs.checkpoint.files import STATE, saved_steps
from treadle.runs.ownership import ANY_CONTENTS, CARD, PRIVATE, OwnFiles, files_under, fingerprint
from treadle.runtime.file_names import EXPORT_STAMP

# The keys whose default has changed since. A run goes on with the values that it recorded.
CHANGED_DEFAULTS = (
    "model.extra_tensors",
    "lora.untrained_tokens",
    "data.overlong",
    "data.control_tokens",
    "objective.beta",
    "objective.reference",
    "optimizer.lr",
)
WITH_REFERENCE = ("asft", "dpo", "ipo", "kto", "grpo", "custom")

COPY_SECONDS = 1.0  # how far apart the times of files may be after a plain copy of their folder
# The weights of an export, with the files that only describe them.
WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?|(adapter_config|base_quantization|treadle)\.json")
# What format 1 wrote into `tokenizer/` and into an export.
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+|-trained|-spare)?\.safetensors(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.(json|jinja|txt)"
    r"|(treadle|template_args|media|diffusion|base_quantization)\.json"
    r"|merges\.txt|[\w.]+\.(model|tiktoken)"
)


def upgraded_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a `state.json` in today's format. Each new key of the recipe gets the value that format 1 acted on."""
    recipe = saved["inputs"]["recipe"]
    recipe["model"]["extra_tensors"] = ["*"]
    recipe["data"]["control_tokens"] = "keep"
    if recipe["lora"]:
        recipe["lora"]["untrained_tokens"] = "freeze"
    if recipe["objective"]["name"] in WITH_REFERENCE:
        recipe["objective"]["reference"] = "base"
    return saved | {"first_format": 1}


def recorded_defaults(run: Path, objective: str) -> dict[str, Any]:
    """Return the values of `CHANGED_DEFAULTS` in a run of this objective that began in format 1, or else nothing."""
    for folder in reversed(saved_steps(run / "checkpoints").values()):
        with suppress(OSError, ValueError, KeyError, TypeError):  # a resume will report the damage
            saved = json.loads((folder / STATE).read_bytes())
            if saved["format"] == 1:
                saved = upgraded_state(saved)
            recipe = saved["inputs"]["recipe"]
            if saved["first_format"] != 1 or recipe["objective"]["name"] != objective:
                return {}
            values = {}
            for key in CHANGED_DEFAULTS:
                section, name = key.split(".")
                if name in (recipe[section] or {}):
                    values[key] = recipe[section][name]
            return values
    return {}


def record_files(own: OwnFiles, is_run: bool) -> None:
    """Make the records of what treadle wrote in a folder that has none. A file that is in doubt is the user's."""
    scratch = OwnFiles(own.root / PRIVATE / "upgrade")
    shutil.rmtree(scratch.root, ignore_errors=True)
    scratch.records.mkdir(parents=True)
    for path, grows in _written(own.root, is_run):
        if path.is_file() and not path.is_symlink():
            scratch.record(scratch.root / path.relative_to(own.root), ANY_CONTENTS if grows else fingerprint(path))
    scratch.records.rename(own.records)
    shutil.rmtree(scratch.root)


def _written(run: Path, is_run: bool) -> Iterator[tuple[Path, bool]]:
    """Yield each file that format 1 will have written, and whether it is a log."""
    evaluated = is_evaluation(run / "eval.json")
    if evaluated:
        yield run / "eval.json", False
    if (is_run or evaluated) and _first_keys(run / "generated_predictions.jsonl") == {"prompt", "predict", "label"}:
        yield run / "generated_predictions.jsonl", False
    if not is_run:
        return
    yield run / "metrics.jsonl", True
    if not _has_comments(run / "recipe.yaml"):
        yield run / "recipe.yaml", False
    if {"step", "completion"} <= _first_keys(run / "completions.jsonl"):
        yield run / "completions.jsonl", True
    if {"id", "facts"} <= _first_keys(run / "report.json"):
        yield run / "report.json", False
    for path in run.glob("profiles/step-*-rank-*.json.gz"):
        yield path, False
    for folder in (run / "tokenizer", run / "model", *run.glob("exports/step-*")):
        for path in files_under(folder):
            if path.is_file() and _has_our_name(path, folder) and not _is_edited(path, folder, run / "tokenizer"):
                yield path, False


def _is_edited(path: Path, folder: Path, tokenizer: Path) -> bool:
    """Return whether the user has changed or added a file since its export was written."""
    original = tokenizer / path.relative_to(folder)
    if original.is_file():
        return not filecmp.cmp(path, original, shallow=False)
    if not (folder / EXPORT_STAMP).is_file() or WEIGHTS.fullmatch(path.name):
        return False
    # The stamp was written last. A plain copy of the folder gives new times, in any order, but close together.
    written = max(file.stat().st_mtime for file in folder.iterdir() if WEIGHTS.fullmatch(file.name))
    slack = COPY_SECONDS if path.name == "config.json" else 0  # another file that is left in place does no harm
    return path.stat().st_mtime > written + slack


def _has_our_name(path: Path, folder: Path) -> bool:
    if path == folder / CARD:
        return (folder / EXPORT_STAMP).is_file()
    if path.parent == folder / "additional_chat_templates":
        return path.suffix == ".jinja"
    return path.parent == folder and bool(MODEL_FILE.fullmatch(path.name))


def _has_comments(recipe: Path) -> bool:
    """Return whether the user has added comments below the first line, which is treadle's."""
    return b"#" in recipe.read_bytes().partition(b"\n")[2]


def is_evaluation(path: Path) -> bool:
    """Return whether a file is an `eval.json` that treadle wrote."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        if path.stat().st_size < 1 << 20:
            names = json.loads(path.read_bytes()).keys()
            return "step" in names and len(names) > 1 and all(name.startswith("eval/") for name in names - {"step"})
    return False


def _first_keys(path: Path) -> set[str]:
    """Return the keys of the JSON object on a file's first line."""
    with suppress(OSError, ValueError, AttributeError), path.open("rb") as file:
        return set(json.loads(file.readline(1 << 24)).keys())
    return set()
