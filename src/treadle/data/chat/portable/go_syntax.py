"""Writes the parts of a Go template for Ollama, whose functions can neither trim text nor lay out JSON.

All text is written as quoted strings, so no whitespace of the template is printed and no text is read as an action.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
WHITESPACE = " \t\n\r\v\f"


def quoted(text: str) -> str:
    """Return text as a Go string. Ollama drops unprintable characters from a Modelfile, so these are escaped too."""
    characters = (_ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return f'"{"".join(characters)}"'


def action(code: str) -> str:
    return f"{{{{- {code} }}}}"


def block(opening: str, lines: Iterable[str]) -> list[str]:
    """Return the lines of an `if`, a `range` or a `define`."""
    return [action(opening), *indented(lines), action("end")]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def refusal(reason: str) -> str:
    """Return an action that fails the request. Go has no way to raise, but its error names a missing template."""
    return action(f"template {quoted(reason)} .")


@dataclass(frozen=True)
class Trim:
    """Prints text without these characters at its start and at its end."""

    start: str
    end: str

    @property
    def name(self) -> str:
        words = {WHITESPACE: "space", "\n": "newlines", "": "nothing"}
        return f"trim {words[self.start]} and {words[self.end]}"

    def definition(self) -> list[str]:
        def is_kept(trimmed: str) -> str:
            return f"not (eq (index $ $i) {' '.join(str(ord(each)) for each in trimmed)})" if trimmed else "true"

        # There is no arithmetic, so the place after a byte is taken from the loop's next turn.
        return f"""\
{{{{- $start := len $ }}}}{{{{ $end := 0 }}}}{{{{ $kept := false }}}}
{{{{- range $i := len $ }}}}
  {{{{- if $kept }}}}{{{{ $end = $i }}}}{{{{ end }}}}
  {{{{- $kept = {is_kept(self.end)} }}}}
  {{{{- if and (lt $i $start) ({is_kept(self.start)}) }}}}{{{{ $start = $i }}}}{{{{ end }}}}
{{{{- end }}}}
{{{{- if $kept }}}}{{{{ $end = len $ }}}}{{{{ end }}}}
{{{{- if lt $start $end }}}}{{{{ slice $ $start $end }}}}{{{{ end }}}}""".splitlines()


@dataclass(frozen=True)
class JsonLayout:
    """Prints Go's JSON as Python lays it out. Go's has no spaces, and escapes the characters of HTML."""

    indent: int | None = None
    depth: int = 0  # how many lists the value lies in
    spaces: bool = True

    @property
    def name(self) -> str:
        if self.indent:
            return f"JSON indented by {self.indent} at depth {self.depth}"
        return "JSON with spaces" if self.spaces else "JSON without spaces"

    def dumps(self, value: Any) -> str:
        """Return what the definition prints for a value."""
        separators = None if self.spaces else (",", ":")
        text = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)
        return text.replace("\n", self._margin)

    @property
    def _margin(self) -> str:
        return "\n" + " " * self.indent * self.depth if self.indent else ""

    def definition(self) -> list[str]:
        step = " " * (self.indent or 0)
        space = " " if self.spaces else ""
        after_comma = "$margin" if self.indent else quoted(space)
        # The loop runs one byte behind, since a byte can only be cut out with the place after it.
        return rf"""{{{{- $text := print $ " " }}}}{{{{ $at := 0 }}}}{{{{ $margin := {quoted(self._margin)} }}}}
{{{{- $inString := false }}}}{{{{ $escape := "" }}}}{{{{ $opened := false }}}}
{{{{- range $next := len $text }}}}
  {{{{- $c := slice $text $at $next }}}}{{{{ $at = $next }}}}
  {{{{- if or $escape (eq $c "\\") }}}}
    {{{{- $escape = print $escape $c }}}}
    {{{{- if or (eq (len $escape) 6) (and (eq (len $escape) 2) (ne $c "u")) }}}}
      {{{{- if eq $escape "\\u003c" }}}}<{{{{ else if eq $escape "\\u003e" }}}}>
      {{{{- else if eq $escape "\\u0026" }}}}&{{{{ else if eq $escape "\\u2028" }}}}{{{{ "\u2028" }}}}
      {{{{- else if eq $escape "\\u2029" }}}}{{{{ "\u2029" }}}}{{{{ else }}}}{{{{ $escape }}}}{{{{ end }}}}
      {{{{- $escape = "" }}}}
    {{{{- end }}}}
  {{{{- else if $inString }}}}{{{{ $c }}}}{{{{ $inString = ne $c "\"" }}}}
  {{{{- else if eq $c "}}" "]" }}}}
    {{{{- $margin = slice $margin 0 (len (slice $margin {len(step)})) }}}}
    {{{{- if not $opened }}}}{{{{ $margin }}}}{{{{ end }}}}{{{{ $c }}}}{{{{ $opened = false }}}}
  {{{{- else }}}}
    {{{{- if $opened }}}}{{{{ $margin }}}}{{{{ end }}}}{{{{ $c }}}}
    {{{{- $inString = eq $c "\"" }}}}{{{{ $opened = eq $c "{{" "[" }}}}
    {{{{- if $opened }}}}{{{{ $margin = print $margin "{step}" }}}}
    {{{{- else if eq $c "," }}}}{{{{ {after_comma} }}}}
    {{{{- else if eq $c ":" }}}}{{{{ "{space}" }}}}{{{{ end }}}}
  {{{{- end }}}}
{{{{- end }}}}""".splitlines()
