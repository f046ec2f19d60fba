"""Which split a data file belongs to, going by its name. The words are those of the `datasets` library."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from treadle.recipe.sections.data import DataFile
from treadle.runtime.errors import InputError

KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
SPLIT_OF = {word: split for split, words in KEYWORDS.items() for word in words}
WORD_BREAK = re.compile(r"[-._ 0-9/]+")
# As `push_to_hub` writes them. The split may have any name, such as `train_sft`.
HUB_SHARD = re.compile(r"data/(?P<split>[^/]+)-\d{5}-of-\d{5}[^/]*")


def split_name(file: DataFile) -> str | None:
    """Return the split that the recipe asks for, without its slice."""
    return None if file.split is None else file.split.partition("[")[0]


def choose_split(file: DataFile, key: str, splits: list[str]) -> str:
    """Pick one of a data set's splits. Held-out rows have no default, since that would be the training rows."""
    defaults_to_train = key == "data.train" or (len(splits) == 1 and bool(file.files))
    name = split_name(file)
    if not name and defaults_to_train:
        name = "train"
    if name is None or name not in splits:
        raise no_such_split(file, key, splits)
    return name


def no_such_split(file: DataFile, key: str, splits: Iterable[str]) -> InputError:
    """Return the error for a path that needs a split, with the splits that it has."""
    return InputError(f"{key}: give {file.path} a split, as in {{path: ..., split: ...}}: {', '.join(splits)}")


def by_split(names: list[PurePath]) -> dict[str, list[PurePath]]:
    """Group relative paths by the splits that they are named for. A path that names none is in no group."""
    splits: dict[str, list[PurePath]] = {}
    for name in names:
        if shard := HUB_SHARD.fullmatch(name.as_posix()):
            splits.setdefault(shard["split"], []).append(name)
    if splits:
        return splits
    for name in names:
        if split := _split_of(name):
            splits.setdefault(split, []).append(name)
    return splits


def _split_of(name: PurePath) -> str | None:
    """Return the split of a path's last split word. A folder that is called just `test` or the like keeps its files."""
    held_out = [folder for folder in map(str.lower, name.parts[:-1]) if SPLIT_OF.get(folder, "train") != "train"]
    named = [SPLIT_OF[word] for word in _words(name.as_posix()) if word in SPLIT_OF]
    if held_out and named[-1] == "train":
        return SPLIT_OF[held_out[-1]]
    return named[-1] if named else None


def in_split(names: list[PurePath], split: str) -> list[PurePath]:
    """Return the paths that are named for a split. Any word of a name can serve as one, such as `dev` or `holdout`."""
    splits = by_split(names)
    if split in splits or split in KEYWORDS:
        return splits.get(split, [])
    if split in SPLIT_OF:
        names = splits.get(SPLIT_OF[split], names)
    word = re.compile(rf"(?<![^-._ 0-9/]){re.escape(split)}(?![^-._ 0-9/])", re.IGNORECASE)
    return [name for name in names if word.search(name.with_suffix("").as_posix())]


def unnamed(names: list[PurePath]) -> list[PurePath]:
    """Return the paths that are named for no split."""
    named = {name for group in by_split(names).values() for name in group}
    return [name for name in names if name not in named]


def split_root(name: PurePath) -> PurePath:
    """Return the folder in which a path's split lies: `en` for both `en/train/0.jsonl` and `en/train.jsonl`."""
    return PurePath(*name.parts[: name.parts.index(_naming_part(name))])


def _naming_part(name: PurePath) -> str:
    """Return the first folder that is named for a split, or else the file's own name."""
    return next((folder for folder in name.parts[:-1] if SPLIT_OF.keys() & _words(folder)), name.name)


def _words(part: str) -> list[str]:
    return WORD_BREAK.split(part.lower())
