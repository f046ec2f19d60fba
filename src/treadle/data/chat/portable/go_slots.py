"""Finds the places in a rendered prompt where a probe's values were printed, and the Go that prints them likewise."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle.data.chat.portable.go_syntax import WHITESPACE, JsonLayout, Trim, action, quoted

MARKER = "Zq7"  # in every value of a probe, so that one which was printed in an unknown form is noticed
# More line breaks than any template writes itself, and a tab. What is left of them shows how text was trimmed.
PADDING = "\n" * 6 + "\t"
TRIMMED = {PADDING: "", "\t": "\n", "": WHITESPACE}
LAYOUTS = (JsonLayout(), JsonLayout(spaces=False), *(JsonLayout(n, depth) for n in (2, 4) for depth in (0, 1)))

# Ollama would print a schema's `required` before its `properties`, which is not the usual order.
_FUNCTION = (
    r'(printf "{\"name\":%s,\"description\":%s,\"parameters\":{\"type\":%s,\"properties\":%s%s}}" '
    "(json $tool.Function.Name) (json $tool.Function.Description) (json $schema.Type) $schema.Properties $required)"
)
_TOOL = r'(printf "{\"type\":\"function\",\"function\":%s}" $function)'


@dataclass(frozen=True)
class Code:
    """Lines of a Go template, and the named template that they call."""

    lines: tuple[str, ...]
    calls: Trim | JsonLayout | None = None

    @classmethod
    def of(cls, code: str) -> "Code":
        return cls((action(code),))

    @classmethod
    def calling(cls, named: Trim | JsonLayout, argument: str) -> "Code":
        return cls((action(f"template {quoted(named.name)} {argument}"),), named)


@dataclass(frozen=True)
class Slot:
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
        yield from exact_slots(prompt, as_json, Code.calling(JsonLayout(), f"(json {variable})"))
        return
    for match in re.finditer(f"({PADDING}|\t|){word}({PADDING[::-1]}|\t|)", prompt):
        trim = Trim(TRIMMED[match[1]], TRIMMED[match[2][::-1]])
        yield Slot(*match.span(), Code.calling(trim, variable) if trim.start or trim.end else Code.of(variable))


def exact_slots(prompt: str, text: str, code: Code) -> Iterator[Slot]:
    return (Slot(*match.span(), code) for match in re.finditer(re.escape(text), prompt))


def json_slots(prompt: str, value: Any, variable: str) -> Iterator[Slot]:
    """Find a value that was printed as JSON."""
    for layout in LAYOUTS:
        yield from exact_slots(prompt, layout.dumps(value), Code.calling(layout, f"(print {variable})"))


def tools_slot(prompt: str, tools: tuple[dict[str, Any], ...]) -> Iterator[Slot]:
    """Find two tools that were printed as JSON, whole or only their functions, and what comes between them."""
    for argument, values in ((_TOOL, tools), ("$function", [tool["function"] for tool in tools])):
        for layout in LAYOUTS:
            first, second = map(layout.dumps, values)
            before, _, rest = prompt.partition(first)
            between, found, _ = rest.partition(second)
            if found and MARKER not in between:
                end = len(before + first + between + second)
                yield Slot(len(before), end, Code(_tools_loop(between, Code.calling(layout, argument)), layout))
                return


def _tools_loop(between: str, printing: Code) -> tuple[str, ...]:
    return (
        "{{- range $t, $tool := $.Tools }}",
        f"  {{{{- if $t }}}}{{{{ {quoted(between)} }}}}{{{{ end }}}}",
        '  {{- $schema := $tool.Function.Parameters }}{{ $required := "" }}',
        r'  {{- if ne (json $schema.Required) "null" }}{{ $required = print ",\"required\":" (json $schema.Required) }}'
        "{{ end }}",
        r'  {{- if $schema.Defs }}{{ $required = print $required ",\"$defs\":" (json $schema.Defs) }}{{ end }}',
        f"  {{{{- $function := {_FUNCTION} }}}}",
        f"  {printing.lines[0]}",
        "{{- end }}",
    )
