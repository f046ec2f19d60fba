"""Named Go templates that do what Jinja's `trim` and `tojson` do, since Ollama has no such functions.

They go through a string byte by byte. Go's templates have no arithmetic, so the place after a byte is taken from the
loop's next turn.
"""

import json
from dataclasses import dataclass
from string import Template
from typing import Any

from treadle.data.chat.portable.go_syntax import quoted

WHITESPACE = " \t\n\r\v\f"


class _GoSource(Template):
    """Go source with @names to fill in, since braces and dollars are Go's own."""

    delimiter = "@"


_TRIM = _GoSource("""\
{{- $start := len $ }}{{ $end := 0 }}{{ $kept := false }}
{{- range $i := len $ }}
  {{- if $kept }}{{ $end = $i }}{{ end }}
  {{- $kept = @kept_at_end }}
  {{- if and (lt $i $start) (@kept_at_start) }}{{ $start = $i }}{{ end }}
{{- end }}
{{- if $kept }}{{ $end = len $ }}{{ end }}
{{- if lt $start $end }}{{ slice $ $start $end }}{{ end }}""")

_JSON = _GoSource(r"""{{- $text := print $ " " }}{{ $at := 0 }}{{ $margin := @margin }}
{{- $inString := false }}{{ $escape := "" }}{{ $opened := false }}
{{- range $next := len $text }}
  {{- $c := slice $text $at $next }}{{ $at = $next }}
  {{- if or $escape (eq $c "\\") }}
    {{- $escape = print $escape $c }}
    {{- if or (eq (len $escape) 6) (and (eq (len $escape) 2) (ne $c "u")) }}
      {{- if eq $escape "\\u003c" }}<{{ else if eq $escape "\\u003e" }}>
      {{- else if eq $escape "\\u0026" }}&{{ else if eq $escape "\\u2028" }}{{ "\u2028" }}
      {{- else if eq $escape "\\u2029" }}{{ "\u2029" }}{{ else }}{{ $escape }}{{ end }}
      {{- $escape = "" }}
    {{- end }}
  {{- else if $inString }}{{ $c }}{{ $inString = ne $c "\"" }}
  {{- else if eq $c "}" "]" }}
    {{- $margin = slice $margin 0 (len (slice $margin (len @step))) }}
    {{- if not $opened }}{{ $margin }}{{ end }}{{ $c }}{{ $opened = false }}
  {{- else }}
    {{- if $opened }}{{ $margin }}{{ end }}{{ $c }}
    {{- $inString = eq $c "\"" }}{{ $opened = eq $c "{" "[" }}
    {{- if $opened }}{{ $margin = print $margin @step }}
    {{- else if eq $c "," }}{{ or $margin @space }}
    {{- else if eq $c ":" }}{{ @space }}{{ end }}
  {{- end }}
{{- end }}""")

# Ollama's own JSON has a schema's `required` before its `properties`, which is not the usual order.
_TOOLS = _GoSource(r"""{{- range $i, $tool := $ }}
  {{- if $i }}{{ @between }}{{ end }}
  {{- $schema := $tool.Function.Parameters }}
  {{- $json := printf "\"type\":%s,\"properties\":%s" (json $schema.Type) $schema.Properties }}
  {{- $required := json $schema.Required }}
  {{- if ne $required "null" }}{{ $json = printf "%s,\"required\":%s" $json $required }}{{ end }}
  {{- if $schema.Defs }}{{ $json = printf "%s,\"$defs\":%s" $json (json $schema.Defs) }}{{ end }}
  {{- $json = printf "\"description\":%s,\"parameters\":{%s}" (json $tool.Function.Description) $json }}
  {{- $json = printf "{\"name\":%s,%s}" (json $tool.Function.Name) $json }}
  {{- template @layout (printf @wrapper $json) }}
{{- end }}""")


@dataclass(frozen=True)
class Trim:
    """Prints text without these characters at its start and at its end."""

    start: str
    end: str

    @property
    def name(self) -> str:
        words = {WHITESPACE: "space", "\n": "newlines", "": "nothing"}
        return f"trim {words[self.start]} before and {words[self.end]} after"

    def source(self) -> str:
        def is_kept(trimmed: str) -> str:
            return f"not (eq (index $ $i) {' '.join(str(ord(each)) for each in trimmed)})" if trimmed else "true"

        return _TRIM.substitute(kept_at_start=is_kept(self.start), kept_at_end=is_kept(self.end))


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

    def source(self) -> str:
        step = " " * (self.indent or 0)
        space = " " if self.spaces else ""
        return _JSON.substitute(margin=quoted(self._margin), step=quoted(step), space=quoted(space))

    def dumps(self, value: Any) -> str:
        """Return what it prints for a value."""
        separators = None if self.spaces else (",", ":")
        text = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)
        return text.replace("\n", self._margin)

    @property
    def _margin(self) -> str:
        return "\n" + " " * self.indent * self.depth if self.indent else ""


@dataclass(frozen=True)
class ToolList:
    """Prints the definitions of tools as JSON."""

    layout: JsonLayout
    between: str
    whole: bool  # or else only each tool's function

    @property
    def name(self) -> str:
        return f"{'tools' if self.whole else 'functions'} as {self.layout.name}, joined by {self.between!r}"

    def source(self) -> str:
        wrapper = '{"type":"function","function":%s}' if self.whole else "%s"
        return _TOOLS.substitute(between=quoted(self.between), layout=quoted(self.layout.name), wrapper=quoted(wrapper))


Macro = Trim | JsonLayout | ToolList
