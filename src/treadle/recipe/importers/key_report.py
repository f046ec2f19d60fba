"""What became of each key of a foreign recipe, in words."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from treadle.recipe.importers.key_tracker import EMPTY, REPLACED, Fate, KeyEntry
from treadle.runtime.terminal import printable

SHOWN = 30  # refusals


@dataclass(frozen=True)
class KeyReport:
    tool: str
    entries: dict[str, KeyEntry]
    defaults: frozenset[str]  # those of the entries that the file does not have

    def refusal(self) -> str:
        if not (lines := self._notes("refused")):
            return ""
        more = [f"and {len(lines) - SHOWN:,} more"] * (len(lines) > SHOWN)
        shown = (f"{_shortened(keys)}: {note}" for keys, note in lines[:SHOWN])
        return "\n  ".join([f"this {self.tool} recipe cannot be imported:", *shown, *more])

    def brief(self) -> str:
        """What makes the result differ, and the names of what was dropped."""
        lines = [f"{keys}: {note}" for keys, note in self._notes("approximated")]
        lines += [f"{_shortened(keys)}: {note}" for keys, note in self._notes("dropped") if note == REPLACED]
        if dropped := [keys for keys, note in self._notes("dropped") if note not in (EMPTY, REPLACED)]:
            lines.append(_shortened(f"Dropped: {', '.join(dropped)}"))
        return "\n  ".join([f"{self._counts()} `treadle import` explains each.", *lines])

    def comments(self) -> str:
        mapped = [f"{key} -> {', '.join(entry.ours)}" for key, entry in self.entries.items() if entry.fate == "mapped"]
        noted: tuple[Fate, ...] = ("approximated", "dropped")
        parts = {fate.title(): [": ".join(pair) for pair in self._notes(fate)] for fate in noted} | {"Mapped": mapped}
        lines = [self._counts(), f"Where the file is silent, the settings above are {self.tool}'s defaults."]
        for title, part in parts.items():
            lines += ["", f"{title}:"] * bool(part)
            for line in part:
                lines += textwrap.wrap(line, 116, initial_indent="  ", subsequent_indent="      ")
        return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)

    def traced(self, message: str) -> str:
        """An error about our settings, with the keys that they came from."""
        lines = []
        for line in message.splitlines():
            named = set(re.findall(r"[a-z_]+(?:\.[a-z_]+)+", line))
            sources = [key for key, entry in self.entries.items() if named & set(entry.ours)]
            lines.append(f"{line} (from {self.tool}'s {', '.join(sources[:6])})" if sources else line)
        return "\n".join(lines)

    def _counts(self) -> str:
        counts = Counter(entry.fate for key, entry in self.entries.items() if key not in self.defaults)
        fates: tuple[Fate, ...] = ("mapped", "approximated", "dropped")
        return f"Imported from {self.tool}. Keys: {', '.join(f'{counts[fate]} {fate}' for fate in fates)}."

    def _notes(self, fate: Fate) -> list[tuple[str, str]]:
        """Each note, after the keys that have it."""
        grouped: dict[str, list[str]] = {}
        for key, entry in self.entries.items():
            if entry.fate == fate:
                absent = key in self.defaults and fate != "refused"
                grouped.setdefault(entry.note, []).append(key + " (its default)" * absent)
        return [(", ".join(keys), note) for note, keys in grouped.items()]


def _shortened(keys: str) -> str:
    return keys if len(keys) <= 240 else f"{keys[:236].rsplit(' ', 1)[0]} ..."
