"""Learns Ollama's Go template from the prompts that treadle builds.

The prompts of many probes are cut into pieces (`go_probes.py`). For each kind of step, a decision tree over what Go can
test picks the piece. If two probes need different pieces where Go sees no difference, the feature that they use cannot
be expressed, and the template refuses requests that use it.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from treadle.data.chat.portable.go_probes import ODD_CHATS, Facts, Inexpressible, Piece, Probe, pieces, probes
from treadle.data.chat.portable.go_slots import MARKER
from treadle.data.chat.portable.go_syntax import action, block, indented, quoted, refusal
from treadle.data.rows import BadRow

Cases = dict[Facts, Piece]
Render = Callable[[Probe], str]  # raises BadRow for a request that treadle refuses


@dataclass(frozen=True)
class Feature:
    """Something that a request may use."""

    words: str
    condition: str | None = None  # in Go, whether a message uses it. None if the order of the messages tells
    needs: str | None = None  # another feature, without which the order of the messages is refused


# Each is tried together with those before it that can be expressed.
FEATURES = {
    "questions": Feature("a question"),
    "system": Feature("a system message", "$hasSystem"),
    "turns": Feature("several turns"),
    "greeting": Feature("a greeting from the assistant"),
    "reasoning": Feature("the reasoning of earlier answers", "$message.Thinking"),
    "tools": Feature("tools"),
    "text with calls": Feature("text beside a tool call", "and $message.ToolCalls $message.Content", "tools"),
    "parallel calls": Feature("several tool calls at once", "gt (len $message.ToolCalls) 1", "tools"),
}
# The Go that runs each kind of step for a message.
STEPS = {
    "reasoning": "if $message.Thinking",
    "text": "if or $message.Content (not $message.ToolCalls)",
    "call": "range $call := $message.ToolCalls",
}
HEADER = """\
{{- $messages := .Messages }}
{{- if and $messages (eq (index $messages 0).Role "system" "developer") }}
  {{- $hasSystem = true }}{{ $system = (index $messages 0).Content }}{{ $messages = slice $messages 1 }}
{{- end }}
{{- $before := "start" }}{{ $previous := "start" }}"""
# Places among the messages that a template may test. Each is the last message for which its condition holds.
PLACES = {
    "$last": "true",
    "$firstQuestion": 'and (eq $message.Role "user") (lt $firstQuestion 0)',
    "$lastQuestion": 'eq $message.Role "user"',
}
EACH_MESSAGE = "range $i, $message := $messages"
KIND = '{{- $kind := $message.Role }}{{ if $message.ToolCalls }}{{ $kind = "call" }}{{ end }}'
# Ollama drops the first messages of a chat that is too long, which may leave the rest of an exchange.
SKIP_LEFTOVER = '{{- if and (eq $before "start") (eq $kind "assistant" "call" "tool") }}{{ continue }}{{ end }}'
WRONG_ORDER = refusal("this model's template does not take messages of these roles in this order")
END = " then end"


@dataclass(frozen=True)
class GoTemplate:
    """What was learned about a model's prompts."""

    cases: dict[str, Cases] = field(default_factory=dict)  # for each kind of step
    neighbours: frozenset[str] = frozenset()  # the kinds of message that may follow each other
    features: tuple[str, ...] = ()  # those that it renders
    inexpressible: tuple[str, ...] = ()  # those that treadle renders, and it does not
    call_tag: str = ""  # what the model writes before a tool call's JSON
    think_tags: tuple[str, str] | None = None

    @classmethod
    def learn(cls, render: Render, think_tags: tuple[str, str] | None) -> Self:
        """Probe a model's prompts. `think_tags` are what it writes around its reasoning, if it reasons."""
        learned = cls()
        every_probe = probes(thinks=think_tags is not None)
        for name in (*FEATURES, *ODD_CHATS):
            usable = {name, *learned.features}
            chosen = [probe for probe in every_probe if name in probe.uses and probe.uses <= usable]
            prompts = dict(_rendered(chosen, render))
            if not prompts or (name == "tools" and not _prints_tools(prompts)):
                continue
            try:
                learned = learned._with(name, prompts)
            except Inexpressible:
                if name in FEATURES:
                    learned = replace(learned, inexpressible=(*learned.inexpressible, name))
        call_tag = _call_tag(render) if learned.prints_calls else ""
        return replace(learned, call_tag=call_tag, think_tags=think_tags if "reasoning" in learned.features else None)

    @property
    def prints_calls(self) -> bool:
        return any(self.cases.get("call", {}).values())

    def text(self, system: str | None = None) -> str:
        """Return the template. `system` is the system message of a request that has none."""
        if "questions" not in self.features:
            # Ollama appends to a template that does not name `.Messages`.
            return "\n".join(block("if .Messages", [refusal("Ollama cannot write this model's prompt. Use llama.cpp")]))
        body = [KIND, *self._refusals()]
        for kind, opening in STEPS.items():
            if any(self.cases.get(kind, {}).values()):
                body += block(opening, _tree(self.cases[kind]))
        body.append(action("$before = $kind"))
        last_kinds = [pair.removesuffix(END) for pair in self.neighbours if pair.endswith(END)]
        ending = [*block(_unless_among("$before", last_kinds), [WRONG_ORDER]), *_tree(self.cases["end"])]
        lines = [
            *self._tags(),
            action(f"$hasSystem := {'true' if system else 'false'}", f"$system := {quoted(system or '')}"),
            HEADER,
            *_places("\n".join(body)),
            *block(EACH_MESSAGE, body),
            # A last message of the assistant's is continued, as in all of Ollama's own templates.
            *block('if ne $before "assistant"', ending),
            *self._definitions(),
        ]
        return "\n".join(lines)

    def _with(self, feature: str, prompts: dict[Probe, str]) -> Self:
        """Return it with what a feature's prompts show. Raise Inexpressible if two cases contradict each other."""
        cases = {kind: dict(known) for kind, known in self.cases.items()}
        for probe, prompt in prompts.items():
            for kind, facts, piece in pieces(probe, prompt):
                if cases.setdefault(kind, {}).setdefault(facts, piece) != piece:
                    raise Inexpressible
        neighbours = self.neighbours.union(*(probe.neighbours for probe in prompts))
        return replace(self, cases=cases, neighbours=neighbours, features=(*self.features, feature))

    def _refusals(self) -> Iterator[str]:
        """Refuse a message that no probe had after the one before it, or that uses a feature which it lacks."""
        pairs = [pair for pair in self.neighbours if not pair.endswith(END)]
        yield from block(_unless_among('(print $before " then " $kind)', pairs), [SKIP_LEFTOVER, WRONG_ORDER])
        for name, feature in FEATURES.items():
            refused_already = feature.needs and feature.needs not in self.features
            if feature.condition and name not in self.features and not refused_already:
                reason = f"this model's template does not take {feature.words}"
                yield from block(f"if {feature.condition}", [refusal(reason)])

    def _tags(self) -> list[str]:
        """Return code that never runs. Ollama reads from its shape which tags to look for in the model's answers."""
        lines = []
        if self.think_tags:
            opening, closing = self.think_tags
            lines.append(f"{{{{- range .Messages }}}}{opening}{{{{ .Thinking }}}}{closing}{{{{ end }}}}")
        if "tools" in self.features:
            lines.append(f"{{{{- if and .Tools .ToolCalls }}}}{self.call_tag}{{{{ end }}}}")
        comment = "{{- /* The tags that Ollama looks for in an answer. */}}"
        return block("if false", [comment, *lines]) if lines else []

    def _definitions(self) -> Iterator[str]:
        codes = {code for cases in self.cases.values() for piece in cases.values() for code in piece}
        macros = {macro.name: macro for code in codes for macro in code.macros}
        for name in sorted(macros):
            yield from block(f"define {quoted(name)}", macros[name].source().splitlines())


def _unless_among(value: str, known: list[str]) -> str:
    return f"if not (eq {value} {' '.join(map(quoted, sorted(known)))})"


def _places(code: str) -> Iterator[str]:
    """Define those of `PLACES` that the code tests."""
    for name, condition in PLACES.items():
        if re.search(rf"{re.escape(name)}\b", code):
            yield action(f"{name} := -1")
            yield from block(EACH_MESSAGE, [action(f"if {condition}", f"{name} = $i", "end")])


def _rendered(chosen: list[Probe], render: Render) -> Iterator[tuple[Probe, str]]:
    for probe in chosen:
        try:
            yield probe, render(probe)
        except BadRow:
            continue


def _prints_tools(prompts: dict[Probe, str]) -> bool:
    return any(f"{MARKER}Defined" in prompt for prompt in prompts.values())


def _call_tag(render: Render) -> str:
    """Return what comes before a call's name or JSON, and not before an answer's text."""
    call, answer = (render(Probe(letters, tools=True)) for letters in ("qcraq", "qaq"))
    before_call = call.partition(f"{MARKER}Fn")[0].rpartition(f"{MARKER}Text00")[2]
    before_answer = answer.partition(f"{MARKER}Text01")[0].rpartition(f"{MARKER}Text00")[2]
    tag = before_call.removeprefix(os.path.commonprefix([before_call, before_answer]))  # noqa: RUF071 (not paths)
    return tag.partition("{")[0].strip()


def _tree(cases: Cases) -> list[str]:
    """Return the Go that picks each case's piece by its facts."""
    options = list(dict.fromkeys(cases.values()))
    if len(options) < 2:
        return [action(*(code.text for code in piece)) for piece in options if piece]
    if len({piece[-1:] for piece in options}) == 1:  # all end alike
        return [*_tree({facts: piece[:-1] for facts, piece in cases.items()}), action(options[0][-1].text)]

    def split(fact: str) -> list[Cases]:
        return [{facts: piece for facts, piece in cases.items() if (fact in facts) == holds} for holds in (True, False)]

    def cost(fact: str) -> tuple[int, int]:
        """Prefer the test that leaves the fewest pieces on both sides, and then one that needs no nesting."""
        counts = [len(set(side.values())) for side in split(fact)]
        return sum(counts), counts[0]

    telling = frozenset.union(*cases) - frozenset.intersection(*cases)
    fact = min(sorted(telling), key=cost)
    then, otherwise = map(_tree, split(fact))
    return [action(f"if {fact}"), *indented(then), *_else(otherwise)]


def _else(lines: list[str]) -> list[str]:
    """Return the end of an `if`, with these lines as its alternative."""
    if not lines:
        return [action("end")]
    outermost = [line for line in lines if not line.startswith(" ")]
    if lines[0].startswith("{{- if ") and outermost.index(action("end")) == len(outermost) - 1:
        return [lines[0].replace("if", "else if", 1), *lines[1:]]
    return [action("else"), *indented(lines), action("end")]
