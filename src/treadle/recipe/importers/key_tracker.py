"""A foreign recipe while it is translated. A key cannot be read without saying what becomes of it."""

import difflib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from treadle.recipe.importers.value_types import Kind, text
from treadle.recipe.parse import read_mapping
from treadle.runtime.errors import InputError

Fate = Literal["mapped", "approximated", "dropped", "refused"]
Table = Mapping[str, str]  # a note, and the keys or patterns that get it, with spaces between

OFF = ("false", "none", "no")  # not 0, which may be a seed, a layer or a rate
EMPTY = "empty, so not set"
REPLACED = "replaced on the command line"
IDLE = "no effect with the recipe's other keys"
SPEED = "only speed or memory, which treadle settles itself"
LOGGING = "only logging or saving; see metrics.jsonl and report.html in the run folder"
LACKING = "it changes the result, and treadle has no such setting"


class KeyRule(NamedTuple):
    theirs: str  # a key, or several spellings of one with spaces between
    ours: str
    kind: Kind
    default: Any = None  # the other tool's


@dataclass(frozen=True)
class KeyEntry:
    fate: Fate
    ours: tuple[str, ...] = ()
    note: str = ""
    unless: tuple[str, ...] = ()  # of a refusal: an override of any one of these settings lifts it


class KeyTracker:
    def __init__(self, tool: str, tree: Mapping[str, Any], folder: Path) -> None:
        self.tool = tool
        self.tree = tree  # as it was written, with its empty values
        self.folder = folder
        self.given: dict[str, Any] = {}  # by dotted key; a list of mappings has its positions in them
        self.written: list[str] = []  # the empty ones too
        self.entries: dict[str, KeyEntry] = {}
        self.settings: dict[str, Any] = {}  # ours, by dotted key
        self.known: set[str] = set()  # spellings to suggest
        self._add(tree, "")

    def take(self, theirs: str, ours: str, kind: Kind, default: Any = None) -> Any:
        """The value of a key that goes into the setting `ours`, if any. A bad one is refused, and gives the default."""
        self.known.update(theirs.split())
        values: dict[str, Any] = {}
        for key in (key for key in theirs.split() if key in self.given):
            entry = self.entries.get(key, KeyEntry("mapped"))
            self.entries[key] = replace(entry, ours=tuple(dict.fromkeys([*entry.ours, *ours.split()])))
            try:
                value = kind(self.given[key])
            except ValueError as problem:
                self.refuse(key, str(problem))
                continue
            if value is not None:
                if other := next((other for other in values if values[other] != value), None):
                    self.refuse(key, f"contradicts {other}")
                values[key] = value
        return next(iter(values.values()), default)

    def take_mapping(self, theirs: str, ours: str) -> dict[str, Any]:
        """Return a free-form mapping whole, with its nulls, but for the keys that were taken from it already."""
        self.known.add(theirs)
        mapping: Any = self.tree
        for name in theirs.split("."):
            mapping = mapping.get(name) if isinstance(mapping, Mapping) else None
        if not isinstance(mapping, Mapping):
            return {}
        taken = {name for name in mapping if self.entries.get(f"{theirs}.{name}", KeyEntry("mapped")).ours}
        rest = {name: value for name, value in mapping.items() if name not in taken}
        for key, _ in flattened(rest, f"{theirs}."):
            self.entries[key] = KeyEntry("mapped", (ours,))
        return rest

    def copy(self, theirs: str, ours: str, kind: Kind, default: Any = None) -> Any:
        if (value := self.take(theirs, ours, kind, default)) is not None:
            self.settings[ours] = value
        return value

    def apply(self, rules: Iterable[KeyRule]) -> None:
        for rule in rules:
            self.copy(*rule)

    def require(self, theirs: str, ours: str, kind: Kind, stand_in: Any) -> Any:
        """`stand_in` lets the translation go on, so that all that is wrong is said at once."""
        if not self.has(theirs):
            self.refuse(theirs.split()[0], "is required", ours)
        return self.take(theirs, ours, kind, stand_in)

    def has(self, theirs: str) -> bool:
        return any(key in self.given for key in theirs.split())

    def inside(self, section: str) -> list[str]:
        """The names directly inside a mapping, or the positions in a list of mappings."""
        below = (key.removeprefix(f"{section}.") for key in self.given if key.startswith(f"{section}."))
        return list(dict.fromkeys(key.partition(".")[0] for key in below))

    def approximate(self, theirs: str, note: str) -> None:
        self._mark(theirs, "approximated", note)

    def drop(self, theirs: str, note: str) -> None:
        if self.has(theirs):
            self._mark(theirs, "dropped", note)

    def refuse(self, theirs: str, note: str, *unless: str) -> None:
        """An override of a setting in `unless`, or of all that the key was taken for, lifts the refusal."""
        self._mark(theirs, "refused", note, *unless)

    def fix(self, values: Mapping[str, Any]) -> None:
        """Keys of which treadle has only one value."""
        self.known.update(values)
        for key, only in values.items():
            if key in self.given and key not in self.entries:
                if _spelling(self.given[key]) == _spelling(only):
                    self.drop(key, "treadle does the same")
                else:
                    self.refuse(key, f"treadle can import only {_spelling(only)}")

    def settle(self, fate: Fate, table: Table) -> None:
        """For keys that nothing has taken. A pattern also covers the keys inside those that it matches."""
        for note, listed in table.items():
            patterns = listed.split()
            self.known.update(pattern for pattern in patterns if "*" not in pattern)
            for key in [key for key in self.given if key not in self.entries]:
                itself = any(fnmatchcase(key, pattern) for pattern in patterns)
                if itself or any(fnmatchcase(key, f"{pattern}.*") for pattern in patterns):
                    off = itself and fate != "dropped" and _spelling(self.given[key]) in OFF
                    self.entries[key] = KeyEntry("dropped", note="switched off") if off else KeyEntry(fate, note=note)

    def close(self, ours: Iterable[str]) -> None:
        """What is left is unknown, and might change the result."""
        known = sorted({*self.known, *ours})
        for number, key in enumerate([key for key in self.given if key not in self.entries]):
            note = "unknown key"
            if key in self.known or any(other.startswith(f"{key}.") for other in self.known):
                note = "should be a mapping of keys, or a list of such"
            elif number < 50 and (close := difflib.get_close_matches(key[:100].lower(), known, 1, 0.65)):
                note += f"; did you mean {close[0]}?"
            self.entries[key] = KeyEntry("refused", note=note)

    def find(self, path: str) -> str | None:
        """These tools start from the working directory. The recipe's folder is tried next."""
        for base in (Path.cwd(), self.folder):
            whole = os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (never raises)
            if os.path.exists(whole) or ("*" in path and any(glob.iglob(path, root_dir=base))):  # noqa: PTH110, PTH207
                return whole
        return None

    def path(self, value: Any) -> str:
        """The kind of a path. One that is not there may be a hub name, or be there when the run starts."""
        return self.find(given := text(value)) or given

    def include(self, key: str, ours: str) -> bool:
        """Read the JSON or YAML file that a key names, as if it were written there. False if there is no such file."""
        if not (path := self.take(key, ours, text)) or not (found := self.find(path)):
            return False
        try:
            self._add(read_mapping(Path(found)), f"{key}.")
        except InputError as error:
            self.refuse(key, str(error))
        return True

    def _add(self, tree: Mapping[str, Any], prefix: str) -> None:
        for key, value in flattened(tree, prefix):
            self.written.append(key)
            if value in (None, "", [], {}):
                self.entries[key] = KeyEntry("dropped", note=EMPTY)
            else:
                self.given[key] = value

    def _mark(self, theirs: str, fate: Fate, note: str, *unless: str) -> None:
        """A key that is absent can be marked too: the tool's default is then meant."""
        for key in [key for key in theirs.split() if key in self.given] or theirs.split()[:1]:
            if (entry := self.entries.get(key, KeyEntry("mapped"))).fate != "refused":
                notes = dict.fromkeys([entry.note, note] if entry.fate == fate else [note])
                self.entries[key] = KeyEntry(fate, entry.ours, "; ".join(notes), unless)


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + "".join(c if c.isprintable() and c != " " else repr(c) for c in str(name))
        if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{key}.")
        else:
            yield key, list(value) if isinstance(value, tuple) else value


def _spelling(value: Any) -> str:
    try:
        return str(value).lower() if isinstance(value, bool) else f"{float(value):g}"
    except (ValueError, TypeError, OverflowError):
        return str(value).lower()
