"""Writes the lines of a Go template.

All text is written as quoted strings, so no whitespace of the template is printed and no text is read as an action.
"""

from collections.abc import Iterable

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def quoted(text: str) -> str:
    """Return text as a Go string. Ollama drops unprintable characters from a Modelfile, so these are escaped too."""
    characters = (_ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return f'"{"".join(characters)}"'


def action(*codes: str) -> str:
    """Return a line that runs these in turn."""
    return "{{- " + " }}{{ ".join(codes) + " }}"


def block(opening: str, lines: Iterable[str]) -> list[str]:
    """Return the lines of an `if`, a `range` or a `define`."""
    return [action(opening), *indented(lines), action("end")]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def refusal(reason: str) -> str:
    """Return an action that fails the request. Go has no way to raise, but its error names a missing template."""
    return action(f"template {quoted(reason)} .")
