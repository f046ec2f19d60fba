"""Writes Jinja that means the same to transformers and to llama.cpp, which has an engine of its own."""

from collections.abc import Iterable
from typing import Any

# llama.cpp knows no numeric escapes. Both engines take every other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def literal(value: Any) -> str:
    """Return a JSON value as a Jinja expression."""
    match value:
        case str():
            return f"'{value.translate(_ESCAPES)}'"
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


def either(condition: str, source: str, otherwise: str) -> str:
    """Return a template that runs one of two whole templates."""
    # A template's last line break is never printed. The empty expression shields other whitespace from the next tag.
    first, second = (text.removesuffix("\n") + "{{ '' }}" for text in (source, otherwise))
    return f"{{% if {condition} %}}\n{first}{{% else %}}\n{second}{{% endif %}}"
