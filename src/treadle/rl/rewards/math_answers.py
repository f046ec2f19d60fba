"""Comparing mathematical answers with math-verify, after rewriting the notations that it misreads."""

import functools
import math
import re
from decimal import Decimal
from typing import Any

CURRENCY = re.compile(r"\\\$|[€£¥₹]|(?<=\d) (?:dollars?|euros?)\b")
# math-verify reads 1e-05 as Euler's number minus 5, and multiplies 6.02 \times 10^{23} out with a rounding error.
NUMBER_START = r"(?<![\w.^/])"
E_NOTATION = re.compile(NUMBER_START + r"(\d+\.?\d*|\.\d+)[eE]([-+]?\d{1,3})(?![\w^]|\.\d)")
TIMES_TEN = re.compile(NUMBER_START + r"(\d+\.\d+) ?\\(?:times|cdot) ?10\^\{([-+]?\d{1,3})\}")
DECIMALS = 6  # to which math-verify rounds by default


def matches(gold: str, answer: str) -> bool:
    """Return whether the final answer in the text `answer` equals the gold."""
    from math_verify import parse, verify
    from sympy import E

    answer = CURRENCY.sub("", answer)
    expected = _parse_gold(_in_decimals(gold))
    if verify(expected, parse(_in_decimals(answer)), float_rounding=_decimals_for(expected)):
        return True
    # 2e-1 may also mean two times Euler's number, minus one.
    as_written = _parse_gold(gold)
    has_euler = any(not isinstance(part, str) and part.has(E) for part in as_written)
    return has_euler and bool(verify(as_written, parse(answer)))


def is_readable(gold: str) -> bool:
    return bool(_parse_gold(_in_decimals(gold)))


def is_mathematical(gold: str) -> bool:
    """Return whether math-verify reads the gold as mathematics, and not as mere text or a product of letters."""
    is_phrase = re.search(r"[^\W\d]{2,} [^\W\d]{2,}", gold) and not re.search(r"[\d\\$]", gold)
    return not is_phrase and any(not isinstance(part, str) for part in _parse_gold(_in_decimals(gold)))


@functools.lru_cache(maxsize=1024)
def _parse_gold(gold: str) -> list[Any]:
    from math_verify import parse

    text = gold.rpartition("####")[2]  # GSM8K has the working first
    text = CURRENCY.sub("", text).strip()
    if text.count("$") == 1:  # a price, and not a formula's delimiter
        text = text.replace("$", "")
    is_delimited = any(mark in text for mark in ("$", r"\boxed")) or text.startswith((r"\[", r"\("))
    return list(parse(text if is_delimited else f"${text}$"))


def _in_decimals(text: str) -> str:
    """Return the text with scientific notation written out as decimals."""

    def written_out(found: re.Match[str]) -> str:
        return format(Decimal(f"{found[1]}e{found[2]}"), "f")

    return TIMES_TEN.sub(written_out, E_NOTATION.sub(written_out, text))


def _decimals_for(expected: list[Any]) -> int:
    """Return how many decimals to compare: enough for three significant digits of a small gold."""
    try:
        return max(DECIMALS, 2 - math.floor(math.log10(abs(float(expected[0])))))
    except (IndexError, TypeError, ValueError, OverflowError):  # not a number, or zero
        return DECIMALS
