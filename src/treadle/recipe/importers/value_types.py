"""Converters for the values of other tools' keys. Each returns the value as treadle holds it, or raises ValueError."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

Converter = Callable[[Any], Any]


def number(value: Any) -> float:
    """Return a number of 0 or more. It may be given as text, which is how YAML 1.1 reads `2e-5`."""
    with suppress(ValueError, TypeError, OverflowError):
        found = float(value)
        if not isinstance(value, bool) and 0 <= found < 2**63:
            return int(found) if found.is_integer() else found
    raise ValueError(f"should be a number of 0 or more, not {value!r:.80}")


def natural(value: Any) -> int:
    if (found := number(value)) % 1:
        raise ValueError(f"should be a whole number, not {value}")
    return int(found)


def count(value: Any) -> int:
    if not (found := natural(value)):
        raise ValueError("should be at least 1")
    return found


def limit(value: Any) -> int | None:
    """Return a count, or None for 0 and -1, which mean no limit."""
    if value in (-1, "-1"):
        return None
    return natural(value) or None


def share(value: Any) -> float:
    if (found := number(value)) >= 1:
        raise ValueError(f"should be below 1, not {value}")
    return found


def flag(value: Any) -> bool:
    found = {"true": True, "false": False, "1": True, "0": False}.get(str(value).lower())
    if found is None:
        raise ValueError(f"should be true or false, not {value!r:.80}")
    return found


def text(value: Any) -> str:
    if isinstance(value, bool | list | dict) or "\0" in str(value):
        raise ValueError(f"should be text, not {value!r:.80}")
    return str(value)


def texts(value: Any) -> list[str]:
    return [text(item) for item in (value if isinstance(value, list) else [value])]


def commas(value: Any) -> list[str]:
    """Return the items of a list, or of a text with commas between them."""
    parts = ",".join(texts(value)).split(",")
    found = [part.strip() for part in parts if part.strip()]
    if not found:
        raise ValueError("names nothing")
    return found


def numbers(value: Any) -> list[float]:
    return [number(part) for part in commas(value)]


def anything(value: Any) -> Any:
    return value


def one_of(*same: str, **renamed: Any) -> Converter:
    """Return a converter that keeps the words in `same` and maps those in `renamed`, in any letter case."""
    known: Mapping[str, Any] = {word: word for word in same} | renamed

    def convert(value: Any) -> Any:
        if (word := str(value).lower()) not in known:
            raise ValueError(f"{value!s:.80} is not supported; treadle can import {', '.join(known)}")
        return known[word]

    return convert


def rounded_down(ratio: float, steps: int) -> int:
    """Return `ratio` of the steps, rounded down, ignoring floating-point error."""
    return math.floor(round(ratio * steps, 6))


dtype = one_of("fp32", "bf16", "fp16", float32="fp32", bfloat16="bf16", float16="fp16")
recompute = one_of(true="full", false="none")
