"""From the paths in a recipe to the files that they name. Light, so that a wrong path is refused at once."""

import glob
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError, first_line
from treadle.extras import require
from treadle.recipe.data import HUB_NAME, OTHER_SUFFIXES, SPLIT, SUFFIXES, DataFile
from treadle.recipe.dataset_info import INFO, described, read_info

METADATA = {INFO, "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class Found:
    """Files that are read in one way."""

    file: DataFile
    paths: tuple[str, ...]  # on this machine, or hf:// addresses


def check_files(files: tuple[DataFile, ...], key: str) -> None:
    """Refuse a path that names no file that we can read. The hub is not asked yet."""
    for file in files:
        for entry in _entries(file):
            if not on_hub(entry.path):
                _local(entry, key)


def find(file: DataFile, key: str, download: bool = True) -> list[Found]:
    found = []
    for entry in _entries(file):
        if on_hub(entry.path):
            found.append(Found(entry, _from_hub(entry, key, download)))
            continue
        paths = _local(entry, key)
        plain = entry is not file or file.columns or file.keys
        own = [entry if plain else _as_listed(path, entry) for path in paths]
        if all(other is entry for other in own):
            found.append(Found(entry, tuple(map(str, paths))))
        else:
            found += [Found(other, (str(path),)) for other, path in zip(own, paths, strict=True)]
    return found


def on_hub(path: str) -> bool:
    """A loaded recipe's local paths are absolute."""
    return bool(HUB_NAME.fullmatch(path)) and not Path(path).exists()


def _has_suffix(path: str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES | OTHER_SUFFIXES


def _entries(file: DataFile) -> list[DataFile]:
    if (info := Path(file.path)).name != INFO:
        return [file]
    if not (names := [file.subset] if file.subset else list(read_info(info))):
        raise InputError(f"{info} has no entry with a file_name or an hf_hub_url")
    return [described(info, name, file) for name in names]


def _as_listed(path: Path, file: DataFile) -> DataFile:
    """With the columns and tags that a `dataset_info.json` beside it gives it, if any."""
    entries = read_info(info) if (info := path.with_name(INFO)).is_file() else {}
    names = [name for name, entry in entries.items() if entry.get("file_name") == path.name]
    if len(names) != 1 or not entries[names[0]].keys() & {"columns", "tags"}:
        return file
    listed = described(info, names[0], file)
    return file.model_copy(update={"columns": listed.columns, "keys": listed.keys})


def _split(file: DataFile, key: str, splits: list[str]) -> str:
    """Held-out rows have no default, which would be the training rows."""
    match = SPLIT.fullmatch(file.split or "train" * (key == "data.train" or len(splits) == 1 == bool(file.files)))
    if not match or match[1] not in splits:
        raise InputError(f"{key}: give {file.path} a split, as in {{path: ..., split: ...}}: {', '.join(splits)}")
    return match[1]


def _local(file: DataFile, key: str) -> list[Path]:
    """The file itself, or the data files in a folder or glob, sorted by name."""
    path, named = Path(file.path), (file.split or "train").partition("[")[0]
    if idle := file.changed("subset", "revision"):
        raise InputError(f"{key}: {path} is not on the hub, so it has no {idle[0]}")
    try:
        if (path / "dataset_dict.json").is_file():
            path, named = path / _split(file, key, json.loads((path / "dataset_dict.json").read_bytes())["splits"]), ""
        if named not in ("", "train"):
            raise InputError(f"{key}: {path} has no splits; name the file of {named} itself")
        if file.files:
            found = [p for pattern in file.files for p in _matches(path / pattern) if _is_data(p)]
        elif path.is_file():
            found = [path]
        elif path.is_dir():
            saved = (path / "state.json").is_file() and any(path.glob("data-*.arrow"))  # beside it lie old caches
            found = [p for p in path.glob("data-*.arrow" if saved else "*") if _is_data(p) and _has_suffix(p.name)]
            if not found:
                raise InputError(f"{key}: the folder {path} has no data file directly inside it")
        elif path.exists():
            raise InputError(f"{key}: {path} is not a regular file")
        else:
            found = [p for p in _matches(path) if _is_data(p)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key}: cannot look at {path}: {getattr(error, 'strerror', error)}") from None
    if not found:
        raise InputError(f"{key}: no file matches {path.joinpath(*file.files[:1])}")
    for one in sorted(found):
        if (suffix := one.suffix.lower()) in OTHER_SUFFIXES:
            raise InputError(f"{key}: {one} is a {suffix} file; unpack it, or save it as CSV, JSONL or Parquet")
    return sorted(set(found))


def _matches(pattern: Path) -> list[Path]:
    # Folders that exist are taken literally: the recipe's own may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    return [root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207


def _is_data(path: Path) -> bool:
    name = path.name.lower()
    return path.is_file() and name not in METADATA and not name.startswith((".", "readme", "license"))


def _from_hub(file: DataFile, key: str, download: bool) -> tuple[str, ...]:
    """The datasets library only names the files. Its reader would pass JSON through Arrow, which changes rows."""
    require("datasets", f"{key}: {file.path}, as a hub name,")
    from datasets import load_dataset_builder
    from huggingface_hub import HfFileSystem, hf_hub_download

    try:
        builder = load_dataset_builder(
            file.path, file.subset, revision=file.revision, data_files=list(file.files) or None
        )
        splits = {str(name): list(urls) for name, urls in builder.config.data_files.items()}
        if builder.name not in ("json", "csv", "text", "parquet", "arrow"):
            raise InputError(f"{key}: {file.path} is a {builder.name} data set, and not one of rows in files")
        urls = splits[_split(file, key, list(splits))]
        if not download:
            return tuple(urls)
        places: Any = map(HfFileSystem().resolve_path, urls)
        return tuple(
            hf_hub_download(p.repo_id, p.path_in_repo, repo_type="dataset", revision=p.revision) for p in places
        )
    except InputError:
        raise
    except Exception as error:  # two libraries and the network
        raise InputError(f"{key}: {file.path} is no file, and the hub did not give it: {first_line(error)}") from None
