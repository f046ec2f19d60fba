"""Loading reward functions, and what goes into and comes out of a call of them. It imports nothing heavy."""

import contextlib
import copy
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from treadle.rl.rewards.builtin_rewards import BUILTIN_REWARDS, GOLD_TESTS
from treadle.rl.rewards.gold_answers import alternatives
from treadle.runtime import caller
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.user_imports import import_callable

KEY = "objective.rewards"
ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class Verdict:
    """What one call of some of the rewards gave."""

    values: dict[int, list[float]] = field(default_factory=dict)  # by function; NaN is "not applicable"
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    error: str | None = None

    def hooks(self) -> dict[str, Callable[..., None]]:
        return {
            "log_metric": lambda name, value: self.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: self.extras.update({str(column): list(map(_plain, values))}),
        }

    def take(self, index: int, name: str, result: Any, count: int) -> None:
        """A wrong shape is a mistake in the function, and not an accident with one completion."""
        try:
            if isinstance(result, str | Mapping):
                raise TypeError
            result = result.reshape(1) if count == 1 and getattr(result, "ndim", 1) == 0 else result  # squeezed
            values = [math.nan if value is None else float(value.__float__()) for value in result]
        except (TypeError, ValueError, AttributeError, RuntimeError):
            raise InputError(f"{KEY}: {name} must return a list of numbers or None, not {result!r:.80}") from None
        if len(values) != count:
            raise InputError(f"{KEY}: {name} returned {len(values)} rewards for {count} completions")
        if any(map(math.isinf, values)):
            raise ValueError(f"{name} returned an infinite reward")
        self.values[index] = values

    @contextlib.contextmanager
    def catching(self, name: str) -> Iterator[None]:
        """Note how the reward `name` fails, if it does. That includes `sys.exit`, as in code that it has run."""
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            how = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else "failed"
            self.error = self.error or f"The reward {name} {how}:\n{traceback.format_exc().rstrip()}"

    def merge(self, other: "Verdict") -> None:
        self.values |= other.values
        self.metrics += other.metrics
        self.extras |= other.extras
        self.error = self.error or other.error


@dataclass(frozen=True)
class RewardCall:
    """The rewards' inputs for some completions."""

    count: int
    arguments: dict[str, Any]  # for the user's functions, by TRL's conventions
    shipped: dict[int, dict[str, Any]]  # for each shipped reward, by its index

    def arguments_for(self, index: int, verdict: Verdict) -> dict[str, Any]:
        return self.shipped[index] if index in self.shipped else self.arguments | verdict.hooks()

    def copy(self) -> Self:
        """A function may change what it is given, which includes the tokens to be trained on."""
        return copy.deepcopy(self)


@dataclass(frozen=True)
class Golds:
    """A sample of one column's values, of which a shipped reward must be able to read at least one."""

    reward: str
    column: str
    rows: str  # which ones, in words
    values: list[Any]
    advice: str


def check_golds(golds: Golds) -> None:
    is_usable = GOLD_TESTS[golds.reward]
    if any(is_usable(str(gold)) for value in golds.values for gold in alternatives(value)):
        return
    holds = f"holds values such as {golds.values[0]!r:.80}" if golds.values else "is empty"
    is_text = any(map(alternatives, golds.values))
    raise InputError(
        f"{KEY}: {golds.reward} cannot read any gold answer of the {golds.rows}: the column {golds.column} {holds}. "
        f"{'For answers in words, use exact_match. ' if is_text else ''}{golds.advice}"
    )


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else str(value)


def load(path: str, args: Mapping[str, Any], columns: list[str], timeout: float | None = None) -> Callable[..., Any]:
    """Return the reward with its `args` bound, once it is checked against the arguments that it will get.

    `timeout` is for a function that stays in the process that called treadle.
    """
    if path == "math":
        require("math-verify", f"{KEY}: math")
    if path in BUILTIN_REWARDS:
        return _shipped(path, args)
    function = caller.find(path, KEY, timeout) if path.startswith(caller.PREFIX) else import_callable(path, KEY)
    if both := args.keys() & {*ALWAYS, *columns}:
        raise InputError(f"{KEY}: {name_of(path)} gets {min(both)} from the rows, so args cannot give it")
    try:
        with contextlib.suppress(ValueError):  # not everything has a signature
            inspect.signature(function).bind(**{**dict.fromkeys([*ALWAYS, *columns]), **args})
    except TypeError as error:
        advice = (
            "add **kwargs" if "unexpected" in str(error) else f"the rows' columns are: {', '.join(columns) or 'none'}"
        )
        raise InputError(f"{KEY}: {name_of(path)} cannot be called: {error}; {advice}") from None
    return functools.partial(function, **args)


def _shipped(name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a shipped reward, which has been tried once with these args."""
    function = BUILTIN_REWARDS[name]
    parameters = list(inspect.signature(function).parameters)
    inputs = {"completions": ["1"], "completion_ids": [[1]], "answers": ["1"]}
    settings = {key: value for key, value in args.items() if not (key == "column" and name in GOLD_TESTS)}
    known = [parameter for parameter in parameters if parameter not in inputs]
    if odd := settings.keys() - set(known):
        listed = ", ".join(["column", *known] if name in GOLD_TESTS else known)
        raise InputError(f"{KEY}: {name} has no argument {min(odd)}; it has {listed}")

    def reward(**given: Any) -> Any:
        return function(**{key: value for key, value in given.items() if key in parameters}, **settings)

    try:
        reward(**inputs)
    except Exception as error:
        raise InputError(f"{KEY}: {name} fails with these args: {first_line(error)}") from None
    return reward


def name_of(path: str) -> str:
    return path.rpartition(":")[2]
