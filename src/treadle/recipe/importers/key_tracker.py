"""Tracks the keys of a foreign recipe during its translation, so that none is silently ignored.

Throughout the importers, `theirs` is a foreign key, or several spellings of one with spaces between, and `ours` is a
dotted treadle key.
"""

import difflib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from treadle.recipe.importers.value_types import Converter, text
from treadle.recipe.parse import read_mapping
from treadle.runtime.errors import InputError

KeyStatus = Literal["mapped", "approximated", "dropped", "refused"]
NoteTable = Mapping[str, str]  # a note, and the keys or patterns that get it, with spaces between

OFF = ("false", "none", "no")  # not 0, which may be a seed, a layer or a rate
EMPTY = "empty, so not set"
REPLACED = "replaced on the command line"
NO_EFFECT = "no effect with the recipe's other keys"
SPEED = "only speed or memory, which treadle settles itself"
LOGGING = "only logging or saving; see metrics.jsonl and report.html in the run folder"
UNSUPPORTED = "it changes the result, and treadle has no such setting"


class KeyRule(NamedTuple):
    """A foreign key that is copied into one treadle setting."""

    theirs: str
    ours: str
    convert: Converter
    default: Any = None  # the other tool's default


@dataclass(frozen=True)
class KeyEntry:
    """What became of one foreign key."""

    status: KeyStatus
    ours: tuple[str, ...] = ()
    note: str = ""
    unless: tuple[str, ...] = ()  # of a refusal: an override of any one of these settings lifts it


class KeyTracker:
    """A foreign recipe's keys, what has become of each, and the treadle settings that they have given so far."""

    def __init__(self, tool: str, tree: Mapping[str, Any], folder: Path) -> None:
        self.tool = tool
        self.tree = tree  # as it was written, with its empty values
        self.folder = folder
        self.given: dict[str, Any] = {}  # the values that are not empty, by dotted key, such as `datasets.0.path`
        self.written: list[str] = []  # every key of the file, in order, also the empty ones
        self.entries: dict[str, KeyEntry] = {}
        self.settings: dict[str, Any] = {}  # the result: treadle's settings, by dotted key
        self.known: set[str] = set()  # spellings to suggest
        self._add(tree, "")

    def take(self, theirs: str, ours: str, convert: Converter, default: Any = None) -> Any:
        """Return a key's converted value, and record that it goes into the setting `ours`.

        An absent key gives `default`. So does a bad value, which is also recorded as refused.
        """
        self.known.update(theirs.split())
        values: dict[str, Any] = {}
        for key in self._present(theirs):
            entry = self.entries.get(key, KeyEntry("mapped"))
            self.entries[key] = replace(entry, ours=tuple(dict.fromkeys([*entry.ours, *ours.split()])))
            try:
                value = convert(self.given[key])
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

    def copy(self, theirs: str, ours: str, convert: Converter, default: Any = None) -> Any:
        """Take a key, write its value into the setting `ours` unless it is None, and return it."""
        if (value := self.take(theirs, ours, convert, default)) is not None:
            self.settings[ours] = value
        return value

    def apply(self, rules: Iterable[KeyRule]) -> None:
        """Copy each rule's key."""
        for rule in rules:
            self.copy(*rule)

    def require(self, theirs: str, ours: str, convert: Converter, placeholder: Any) -> Any:
        """Take a key that must be there. If it is not, return `placeholder`, so that the import finds all faults."""
        if not self.has(theirs):
            self.refuse(theirs.split()[0], "is required", ours)
        return self.take(theirs, ours, convert, placeholder)

    def has(self, theirs: str) -> bool:
        return bool(self._present(theirs))

    def inside(self, section: str) -> list[str]:
        """Return the names directly inside a mapping, or the indices of a list of mappings."""
        below = (key.removeprefix(f"{section}.") for key in self.given if key.startswith(f"{section}."))
        return list(dict.fromkeys(key.partition(".")[0] for key in below))

    def approximate(self, theirs: str, note: str) -> None:
        """Record that treadle does something close to what the key asks."""
        self._mark(theirs, "approximated", note)

    def drop(self, theirs: str, note: str) -> None:
        """Record that the key, if it is there, has no effect."""
        if self.has(theirs):
            self._mark(theirs, "dropped", note)

    def refuse(self, theirs: str, note: str, *unless: str) -> None:
        """Record that the key stops the import.

        An override of a setting in `unless`, or of all settings that the key was taken for, lifts the refusal.
        """
        self._mark(theirs, "refused", note, *unless)

    def allow_only(self, values: Mapping[str, Any]) -> None:
        """Drop keys that have the one value that treadle supports, and refuse them with any other."""
        self.known.update(values)
        for key, only in values.items():
            if key in self.given and key not in self.entries:
                if _spelling(self.given[key]) == _spelling(only):
                    self.drop(key, "treadle does the same")
                else:
                    self.refuse(key, f"treadle can import only {_spelling(only)}")

    def mark_remaining(self, status: KeyStatus, table: NoteTable) -> None:
        """Give a status to the remaining keys that the table matches, and to the keys inside those."""
        for note, listed in table.items():
            patterns = listed.split()
            self.known.update(pattern for pattern in patterns if "*" not in pattern)
            for key in self._remaining():
                itself = any(fnmatchcase(key, pattern) for pattern in patterns)
                if itself or any(fnmatchcase(key, f"{pattern}.*") for pattern in patterns):
                    off = itself and status != "dropped" and _spelling(self.given[key]) in OFF
                    self.entries[key] = KeyEntry("dropped", note="switched off") if off else KeyEntry(status, note=note)

    def refuse_remaining(self, ours: Iterable[str]) -> None:
        """Refuse every remaining key, since it might change the result. `ours` are further spellings to suggest."""
        known = sorted({*self.known, *ours})
        for number, key in enumerate(self._remaining()):
            note = "unknown key"
            if key in self.known or any(other.startswith(f"{key}.") for other in self.known):
                note = "should be a mapping of keys, or a list of such"
            elif number < 50 and (similar := difflib.get_close_matches(key[:100].lower(), known, 1, 0.65)):
                note += f"; did you mean {similar[0]}?"
            self.entries[key] = KeyEntry("refused", note=note)

    def find(self, path: str) -> str | None:
        """Look for a path in the working directory, as these tools do, and then in the recipe's folder."""
        for base in (Path.cwd(), self.folder):
            whole = os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (never raises)
            if os.path.exists(whole) or ("*" in path and any(glob.iglob(path, root_dir=base))):  # noqa: PTH110, PTH207
                return whole
        return None

    def path(self, value: Any) -> str:
        """Convert a value to a path. One that is not found stays as given: it may be a hub name, or appear later."""
        given = text(value)
        return self.find(given) or given

    def include(self, key: str, ours: str) -> bool:
        """Read the JSON or YAML file that a key names as if it were written there. Return False if there is none."""
        path = self.take(key, ours, text)
        found = self.find(path) if path else None
        if not found:
            return False
        try:
            self._add(read_mapping(Path(found)), f"{key}.")
        except InputError as error:
            self.refuse(key, str(error))
        return True

    def _present(self, theirs: str) -> list[str]:
        return [key for key in theirs.split() if key in self.given]

    def _remaining(self) -> list[str]:
        return [key for key in self.given if key not in self.entries]

    def _add(self, tree: Mapping[str, Any], prefix: str) -> None:
        for key, value in flattened(tree, prefix):
            self.written.append(key)
            if value in (None, "", [], {}):
                self.entries[key] = KeyEntry("dropped", note=EMPTY)
            else:
                self.given[key] = value

    def _mark(self, theirs: str, status: KeyStatus, note: str, *unless: str) -> None:
        """Set a key's status. Marking an absent key refers to the tool's default for it."""
        for key in self._present(theirs) or theirs.split()[:1]:
            entry = self.entries.get(key, KeyEntry("mapped"))
            if entry.status != "refused":
                notes = dict.fromkeys([entry.note, note] if entry.status == status else [note])
                self.entries[key] = KeyEntry(status, entry.ours, "; ".join(notes), unless)


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a tree with its dotted key. A list of mappings is entered by index."""
    for name, value in tree.items():
        key = prefix + "".join(c if c.isprintable() and c != " " else repr(c) for c in str(name))
        if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{key}.")
        else:
            yield key, list(value) if isinstance(value, tuple) else value


def _spelling(value: Any) -> str:
    """Return a value as text in which `1`, `1.0` and `'1'` are equal."""
    try:
        return str(value).lower() if isinstance(value, bool) else f"{float(value):g}"
    except (ValueError, TypeError, OverflowError):
        return str(value).lower()
