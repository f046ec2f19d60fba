"""Resolves a recipe's data paths to files. It imports nothing heavy, so that a wrong path is refused at once."""

import glob
import json
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from treadle.data.readers import splits
from treadle.data.readers.hub_files import hub_files
from treadle.recipe.dataset_info import INFO, described, read_info
from treadle.recipe.sections.data import HUB_NAME, OTHER_SUFFIXES, SUFFIXES, DataFile
from treadle.runtime.errors import InputError

METADATA = {INFO, "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}
# Beside a folder's own data files, only these sub-folders are searched. Others may hold runs or old versions.
SPLIT_FOLDERS = {"data"}.union(*splits.KEYWORDS.values())


@dataclass(frozen=True)
class FoundFiles:
    """The files that one of the recipe's paths names and that share the settings in `file`."""

    file: DataFile
    paths: tuple[str, ...]  # on this machine, or hf:// addresses
    left_out: tuple[str, ...] = ()  # data files beside them that are not of the split
    hub_names: dict[str, str] = field(default_factory=dict)  # `owner/name/file`, for each path from the hub

    def identity(self, path: str) -> str:
        """Return a name that is the same for all ways to one file, such as links."""
        if path in self.hub_names:
            return self.hub_names[path]
        status = Path(path).stat()
        return f"{status.st_dev}:{status.st_ino}" if status.st_ino else str(Path(path).resolve())


def check_files(files: tuple[DataFile, ...], key: str) -> None:
    """Refuse a path that names no file that we can read. The hub is not asked yet."""
    for file in files:
        for entry in _entries(file):
            if not on_hub(entry.path):
                _local_files(entry, key)


def find(file: DataFile, key: str, download: bool = True) -> list[FoundFiles]:
    """List the files that one of the recipe's paths names. Without `download`, the hub's are left where they are."""
    found = []
    for entry in _entries(file):
        if on_hub(entry.path):
            names = hub_files(entry, key, download)
            found.append(FoundFiles(entry, tuple(names), hub_names=names))
            continue
        paths, others = _local_files(entry, key)
        left_out = tuple(map(str, others))
        has_mapping = entry is not file or file.columns or file.keys
        per_path = [entry if has_mapping else _as_listed(path, entry) for path in paths]
        if all(settings is entry for settings in per_path):
            found.append(FoundFiles(entry, tuple(map(str, paths)), left_out))
        else:
            for settings, path in zip(per_path, paths, strict=True):
                found.append(FoundFiles(settings, (str(path),), left_out))
    return found


def on_hub(path: str) -> bool:
    """Return whether a path is a hub name. A loaded recipe's local paths are absolute, so they never look like one."""
    return bool(HUB_NAME.fullmatch(path)) and not Path(path).exists()


def _has_suffix(path: str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES | OTHER_SUFFIXES


def _entries(file: DataFile) -> list[DataFile]:
    """Expand a `dataset_info.json` into the data sets that it lists. Any other path stands for itself."""
    info = Path(file.path)
    if info.name != INFO:
        return [file]
    names = [file.subset] if file.subset else list(read_info(info))
    if not names:
        raise InputError(f"{info} has no entry with a file_name or an hf_hub_url")
    return [described(info, name, file) for name in names]


def _as_listed(path: Path, file: DataFile) -> DataFile:
    """Return `file` with the columns and tags that a `dataset_info.json` beside `path` gives it, if any."""
    info = path.with_name(INFO)
    entries = read_info(info) if info.is_file() else {}
    names = [name for name, entry in entries.items() if entry.get("file_name") == path.name]
    if len(names) != 1 or not entries[names[0]].keys() & {"columns", "tags"}:
        return file
    listed = described(info, names[0], file)
    return file.model_copy(update={"columns": listed.columns, "keys": listed.keys})


def _local_files(file: DataFile, key: str) -> tuple[list[Path], list[Path]]:
    """Return the data files of a file, folder or glob in order of name, and those that its split leaves out."""
    path = Path(file.path)
    if hub_only := file.changed("subset", "revision"):
        raise InputError(f"{key}: {path} is not on the hub, so it has no {hub_only[0]}")
    try:
        if (path / "dataset_dict.json").is_file():
            saved = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
            path /= splits.choose_split(file, key, saved)
            file = file.model_copy(update={"split": None})
        if path.is_dir() and not file.files:
            root = path
            names = _in_folder(path, key)
            selected = _split_of_folder(names, file, key)
        else:
            root, names = _matching_files(path, file.files, key)
            selected = _split_of_glob(names, file, key)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key}: cannot look at {path}: {getattr(error, 'strerror', error)}") from None
    for name in selected:
        if (suffix := name.suffix.lower()) in OTHER_SUFFIXES:
            raise InputError(f"{key}: {root / name} is a {suffix} file; unpack it, or save it as CSV, JSONL or Parquet")
    return sorted(root / name for name in selected), sorted(root / name for name in set(names) - set(selected))


def _in_folder(folder: Path, key: str) -> list[PurePath]:
    """List a folder's data files, and those in the sub-folders that may hold its splits."""
    found = _directly_in(folder)
    below = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith((".", "__"))]
    for child in [child for child in below if not found or child.name.lower() in SPLIT_FOLDERS]:
        for inner in glob.glob("./**/", root_dir=child, recursive=True):  # noqa: PTH207 (it skips hidden folders)
            found += _directly_in(child / inner)
    if not found:
        raise InputError(f"{key}: the folder {folder} has no data file")
    return sorted(path.relative_to(folder) for path in found)


def _directly_in(folder: Path) -> list[Path]:
    saved = (folder / "state.json").is_file() and any(folder.glob("data-*.arrow"))  # by `save_to_disk`, among caches
    return [path for path in folder.glob("data-*.arrow" if saved else "*") if _has_suffix(path.name) and _is_data(path)]


def _split_of_folder(names: list[PurePath], file: DataFile, key: str) -> list[PurePath]:
    """Choose the files of the split. Where none is named for training, those that are named for no split are."""
    named = splits.by_split(names)
    direct = [name for name in names if len(name.parts) == 1]
    split = splits.split_name(file)
    if not split:
        split = "train" if key == "data.train" else None
    if split is None:  # a folder that is held out as a whole
        mixed = any("train" in name for name in named) or (not direct and len(named) > 1)
        selected = [] if mixed else direct or names
    else:
        selected = splits.in_split(direct, split) or splits.in_split(names, split)
    if not selected and split == "train" and not any("train" in name for name in named):
        selected = splits.unnamed(direct) or splits.unnamed(names)
    if not selected:
        raise splits.no_such_split(file, key, named or ["train"])
    if len(roots := sorted(set(map(splits.split_root, selected)))) > 1:
        folder = Path(file.path)
        raise InputError(
            f"{key}: {folder} holds several data sets; name one, or list those to read: "
            + ", ".join(str(folder / split_root) for split_root in roots[:5])
        )
    return selected


def _matching_files(path: Path, patterns: tuple[str, ...], key: str) -> tuple[Path, list[PurePath]]:
    """List the files that a file's name, a glob or the `files` of a folder match, and the folder they start from."""
    if path.is_file() and not patterns:
        return path.parent, [PurePath(path.name)]
    if path.exists() and not patterns:
        raise InputError(f"{key}: {path} is not a regular file")
    root = path if path.is_dir() else _fixed_part(path)
    matches = {match for pattern in patterns or ["."] for match in _matches(path / pattern) if _is_data(match)}
    if not matches:
        raise InputError(f"{key}: no file matches {path.joinpath(*patterns[:1])}")
    return root, sorted(match.relative_to(root) if match.is_relative_to(root) else match for match in matches)


def _split_of_glob(names: list[PurePath], file: DataFile, key: str) -> list[PurePath]:
    """Choose among files that were asked for by name. All of them are read, unless the recipe gives a split."""
    split = splits.split_name(file)
    if split is None:
        return names
    if split == "train":  # also the way to slice any file, as in `train[:5%]`
        return sorted({*splits.in_split(names, split), *splits.unnamed(names)}) or names
    if not (selected := splits.in_split(names, split)):
        raise InputError(f"{key}: no file of {file.path} is named for the split {split}; name that file, with no split")
    return selected


def _fixed_part(pattern: Path) -> Path:
    """Return the last folder that exists. It is taken literally, since it may have brackets in its name."""
    return next(parent for parent in pattern.parents if parent.is_dir())


def _matches(pattern: Path) -> list[Path]:
    root = _fixed_part(pattern)
    return [root / name for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207


def _is_data(path: Path) -> bool:
    name = path.name.lower()
    return path.is_file() and name not in METADATA and not name.startswith((".", "readme", "license"))
