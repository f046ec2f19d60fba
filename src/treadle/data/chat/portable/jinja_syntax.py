"""Writes Jinja that means the same to transformers and to llama.cpp, which has an engine of its own."""

import re
from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes

UNDEFINED = "left_undefined"  # a name that nothing defines
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # only transformers parses it
# llama.cpp knows no numeric escapes. Both engines take every other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
# llama.cpp picks its parser by searching a template's source for markers, such as <|channel|> or "List of tools: [".
# Each has one of these characters, so a string is cut on both sides of them. Jinja joins neighbouring strings.
_MARKER_CHARACTER = re.compile(r"([<>\[\]_])")


def literal(value: Any) -> str:
    """Return a JSON value as a Jinja expression, in whose source no marker of another model's template is found."""
    match value:
        case str():
            parts = filter(None, _MARKER_CHARACTER.split(value))
            return " ".join(f"'{part.translate(_ESCAPES)}'" for part in parts) or "''"
        case bool() | None:
            return str(value).lower()
        case float() if "e" in repr(value):  # llama.cpp reads no exponents
            return f"('{value!r}' | float)"
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            items = ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items())
            return f"{{ {items} }}"
    return repr(value)


def with_preamble(statements: Iterable[str], source: str) -> str:
    """Return a template that runs these statements, which print nothing, and then the source."""
    # Both engines drop the line break after a statement, so the source starts as if nothing came before it.
    return "".join(f"{statement}\n" for statement in statements) + source


def with_optional_parameters(source: str) -> str:
    """Give defaults to a macro that is called with too few arguments, which Jinja allows and llama.cpp does not."""
    for name in _macros_with_missing_arguments(source):
        parameters = rf"(\bmacro\s+{name}\s*\()((?:\s*\w+\s*(?:,|(?=\))))*)"  # those before the first default
        source = re.sub(parameters, lambda found: found[1] + re.sub(r"\w+", rf"\g<0>={UNDEFINED}", found[2]), source)
    return source


def _macros_with_missing_arguments(source: str) -> set[str]:
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except TemplateSyntaxError:  # a named template that was never used
        return set()
    required = {
        macro.name: [parameter.name for parameter in macro.args[: len(macro.args) - len(macro.defaults)]]
        for macro in tree.find_all(nodes.Macro)
    }
    return {
        call.node.name
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Name)
        and set(required.get(call.node.name, [])[len(call.args) :]) - {keyword.key for keyword in call.kwargs}
    }


def either(condition: str, source: str, otherwise: str) -> str:
    """Return a template that runs one of two whole templates."""
    # A template's last line break is never printed. The empty expression shields other whitespace from the next tag.
    first, second = (text.removesuffix("\n") + "{{ '' }}" for text in (source, otherwise))
    return f"{{% if {condition} %}}\n{first}{{% else %}}\n{second}{{% endif %}}"
