"""Finds the places in a rendered prompt where a probe's values were printed, and the Go that prints them likewise."""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from treadle.data.chat.portable.go_macros import WHITESPACE, JsonLayout, Macro, ToolList, Trim
from treadle.data.chat.portable.go_syntax import quoted

MARKER = "Zq7"  # in every value of a probe, so that one which was printed in an unknown form is noticed
# More line breaks than any template writes itself, and a tab. What is left of them shows how text was trimmed.
PADDING = "\n" * 6 + "\t"
TRIMMED = {PADDING: "", "\t": "\n", "": WHITESPACE}
LAYOUTS = (JsonLayout(), JsonLayout(spaces=False), *(JsonLayout(n, depth) for n in (2, 4) for depth in (0, 1)))


class Code(NamedTuple):
    """An action of a Go template, and the macros that it needs."""

    text: str
    macros: tuple[Macro, ...] = ()


class Slot(NamedTuple):
    """A stretch of a rendered prompt, and the code that prints it."""

    start: int
    end: int
    code: Code


def padded(word: str) -> str:
    """Return a probe's text."""
    return PADDING + word + PADDING[::-1]


def text_slots(prompt: str, text: str, variable: str) -> Iterator[Slot]:
    """Find a padded text: as it is, trimmed, or as a JSON string."""
    word = text.strip()
    if not word:
        return
    as_json = json.dumps(text)
    if as_json in prompt:
        yield from exact_slots(prompt, as_json, _calling(JsonLayout(), f"(json {variable})"))
        return
    for match in re.finditer(f"({PADDING}|\t|){word}({PADDING[::-1]}|\t|)", prompt):
        trim = Trim(TRIMMED[match[1]], TRIMMED[match[2][::-1]])
        yield Slot(*match.span(), _calling(trim, variable) if trim.start or trim.end else Code(variable))


def exact_slots(prompt: str, text: str, code: Code) -> Iterator[Slot]:
    return (Slot(*match.span(), code) for match in re.finditer(re.escape(text), prompt))


def json_slots(prompt: str, value: Any, variable: str) -> Iterator[Slot]:
    """Find a value that was printed as JSON."""
    for layout in LAYOUTS:
        if (text := layout.dumps(value)) in prompt:
            yield from exact_slots(prompt, text, _calling(layout, f"(print {variable})"))
            return


def tools_slot(prompt: str, tools: tuple[dict[str, Any], ...]) -> Iterator[Slot]:
    """Find two tools that were printed as JSON, whole or only their functions, and what comes between them."""
    for whole, layout in product((True, False), LAYOUTS):
        first, second = (layout.dumps(tool if whole else tool["function"]) for tool in tools)
        before, _, rest = prompt.partition(first)
        between, found, after = rest.partition(second)
        if found and MARKER not in between:
            yield Slot(
                len(before), len(prompt) - len(after), _calling(ToolList(layout, between, whole), "$.Tools", layout)
            )
            return


def _calling(macro: Macro, argument: str, *needed: Macro) -> Code:
    return Code(f"template {quoted(macro.name)} {argument}", (macro, *needed))
