"""From the paths in a recipe to the files that they name. Light, so that a wrong path is refused at once."""

import glob
from pathlib import Path

from treadle.errors import InputError
from treadle.recipe.settings import DataFile

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
OTHER_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".bz2", ".xz", ".xls", ".xlsx"}
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def check_files(files: tuple[DataFile, ...], key: str) -> None:
    """Refuse a path that names no file that we can read."""
    for file in files:
        find_files(file.path, key)


def find_files(pattern: str, key: str) -> list[Path]:
    """The file itself, or the data files in a folder or glob, sorted by name."""
    path = Path(pattern)
    try:
        if path.is_file():
            found = [path]
        elif path.is_dir():
            found = [p for p in path.iterdir() if _is_data(p) and p.suffix.lower() in JSON_SUFFIXES | OTHER_SUFFIXES]
            if not found:
                raise InputError(f"{key}: the folder {path} has no .json or .jsonl file directly inside it")
        elif path.exists():
            raise InputError(f"{key}: {path} is not a regular file")
        else:
            found = [p for p in _matches(path) if _is_data(p)]
            if not found:
                raise InputError(f"{key}: no file matches {path}")
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot look at {path}: {getattr(error, 'strerror', error)}") from None
    for file in sorted(found):
        if (suffix := file.suffix.lower()) in OTHER_SUFFIXES:
            raise InputError(f"{key}: {file} is a {suffix} file, and only JSON and JSONL are read; convert it to JSONL")
    return sorted(found)


def _matches(pattern: Path) -> list[Path]:
    # Folders that exist are taken literally: the recipe's own may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    return [root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207


def _is_data(path: Path) -> bool:
    name = path.name.lower()
    return path.is_file() and name not in METADATA and not name.startswith((".", "readme", "license"))
