"""Reports what became of each key of a foreign recipe."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from treadle.recipe.importers.key_tracker import EMPTY, REPLACED, KeyEntry, KeyStatus
from treadle.runtime.terminal import printable

MAX_REFUSALS_SHOWN = 30


@dataclass(frozen=True)
class KeyReport:
    """The outcome of an import, key by key."""

    tool: str
    entries: dict[str, KeyEntry]
    defaults: frozenset[str]  # the keys of `entries` that the file does not have

    def refusal(self) -> str:
        """Return the error that lists the refused keys, or an empty string if there are none."""
        if not (lines := self._notes("refused")):
            return ""
        shown = [f"{_shortened(keys)}: {note}" for keys, note in lines[:MAX_REFUSALS_SHOWN]]
        if len(lines) > len(shown):
            shown.append(f"and {len(lines) - len(shown):,} more")
        return "\n  ".join([f"this {self.tool} recipe cannot be imported:", *shown])

    def brief(self) -> str:
        """Return a summary: what makes the result differ, and the names of the dropped keys."""
        lines = [f"{keys}: {note}" for keys, note in self._notes("approximated")]
        lines += [f"{_shortened(keys)}: {note}" for keys, note in self._notes("dropped") if note == REPLACED]
        if dropped := [keys for keys, note in self._notes("dropped") if note not in (EMPTY, REPLACED)]:
            lines.append(_shortened(f"Dropped: {', '.join(dropped)}"))
        return "\n  ".join([f"{self._counts()} `treadle import` explains each.", *lines])

    def comments(self) -> str:
        """Return the whole report as YAML comments."""
        mapped = [
            f"{key} -> {', '.join(entry.ours)}" for key, entry in self.entries.items() if entry.status == "mapped"
        ]
        parts = {
            "Approximated": [f"{keys}: {note}" for keys, note in self._notes("approximated")],
            "Dropped": [f"{keys}: {note}" for keys, note in self._notes("dropped")],
            "Mapped": mapped,
        }
        lines = [self._counts(), f"Where the file is silent, the settings above are {self.tool}'s defaults."]
        for title, part in parts.items():
            if part:
                lines += ["", f"{title}:"]
            for line in part:
                lines += textwrap.wrap(line, 116, initial_indent="  ", subsequent_indent="      ")
        return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)

    def traced(self, message: str) -> str:
        """Return an error about treadle's settings, with the foreign keys that each line's settings came from."""
        lines = []
        for line in message.splitlines():
            named = set(re.findall(r"[a-z_]+(?:\.[a-z_]+)+", line))
            sources = [key for key, entry in self.entries.items() if named & set(entry.ours)]
            lines.append(f"{line} (from {self.tool}'s {', '.join(sources[:6])})" if sources else line)
        return "\n".join(lines)

    def _counts(self) -> str:
        counts = Counter(entry.status for key, entry in self.entries.items() if key not in self.defaults)
        statuses: tuple[KeyStatus, ...] = ("mapped", "approximated", "dropped")
        totals = ", ".join(f"{counts[status]} {status}" for status in statuses)
        return f"Imported from {self.tool}. Keys: {totals}."

    def _notes(self, status: KeyStatus) -> list[tuple[str, str]]:
        """Return a (keys, note) pair for each distinct note of the keys with this status."""
        grouped: dict[str, list[str]] = {}
        for key, entry in self.entries.items():
            if entry.status == status:
                absent = key in self.defaults and status != "refused"
                grouped.setdefault(entry.note, []).append(f"{key} (its default)" if absent else key)
        return [(", ".join(keys), note) for note, keys in grouped.items()]


def _shortened(keys: str) -> str:
    return keys if len(keys) <= 240 else f"{keys[:236].rsplit(' ', 1)[0]} ..."
