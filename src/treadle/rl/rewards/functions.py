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
from treadle.runtime import api_functions
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.user_imports import import_callable

KEY = "objective.rewards"
STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class RewardResult:
    """The values, logged metrics and first error from one call of some of the reward functions."""

    values: dict[int, list[float]] = field(default_factory=dict)  # by function; NaN is "not applicable"
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    error: str | None = None

    def hooks(self) -> dict[str, Callable[..., None]]:
        """Return TRL's logging callbacks, which write into this result."""
        return {
            "log_metric": lambda name, value: self.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: self.extras.update({str(column): list(map(_as_scalar, values))}),
        }

    def record(self, index: int, name: str, returned: Any, count: int) -> None:
        """Check and store what a function returned for `count` completions.

        A wrong shape is an InputError: it is a mistake in the function, and not an accident with one completion.
        """
        try:
            if isinstance(returned, str | Mapping):
                raise TypeError
            if count == 1 and getattr(returned, "ndim", 1) == 0:  # a squeezed array
                returned = returned.reshape(1)
            values = [math.nan if value is None else float(value.__float__()) for value in returned]
        except (TypeError, ValueError, AttributeError, RuntimeError):
            raise InputError(f"{KEY}: {name} must return a list of numbers or None, not {returned!r:.80}") from None
        if len(values) != count:
            raise InputError(f"{KEY}: {name} returned {len(values)} rewards for {count} completions")
        if any(map(math.isinf, values)):
            raise ValueError(f"{name} returned an infinite reward")
        self.values[index] = values

    @contextlib.contextmanager
    def catching(self, name: str) -> Iterator[None]:
        """Record a failure of the reward `name`. That includes `sys.exit`, which code that it runs may call."""
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            how = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else "failed"
            self.error = self.error or f"The reward {name} {how}:\n{traceback.format_exc().rstrip()}"

    def merge(self, other: "RewardResult") -> None:
        self.values |= other.values
        self.metrics += other.metrics
        self.extras |= other.extras
        self.error = self.error or other.error


@dataclass(frozen=True)
class RewardCall:
    """The rewards' inputs for some completions."""

    count: int
    arguments: dict[str, Any]  # for the user's functions, by TRL's conventions
    builtin_arguments: dict[int, dict[str, Any]]  # for each built-in reward, by its index

    def arguments_for(self, index: int, result: RewardResult) -> dict[str, Any]:
        """Return the keyword arguments of one function. What it logs goes into `result`."""
        if index in self.builtin_arguments:
            return self.builtin_arguments[index]
        return self.arguments | result.hooks()

    def copy(self) -> Self:
        """Return a deep copy. A function may change its arguments, which include the tokens to be trained on."""
        return copy.deepcopy(self)


@dataclass(frozen=True)
class GoldSample:
    """A sample of one column's values, of which a built-in reward must be able to read at least one."""

    reward: str
    column: str
    rows: str  # which ones, in words
    values: list[Any]
    advice: str


def check_golds(golds: GoldSample) -> None:
    """Raise InputError if the reward can read none of the sampled gold answers."""
    is_usable = GOLD_TESTS[golds.reward]
    if any(is_usable(str(gold)) for value in golds.values for gold in alternatives(value)):
        return
    holds = f"holds values such as {golds.values[0]!r:.80}" if golds.values else "is empty"
    is_text = any(map(alternatives, golds.values))
    raise InputError(
        f"{KEY}: {golds.reward} cannot read any gold answer of the {golds.rows}: the column {golds.column} {holds}. "
        f"{'For answers in words, use exact_match. ' if is_text else ''}{golds.advice}"
    )


def _as_scalar(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else str(value)


def load_reward(
    path: str, args: Mapping[str, Any], columns: list[str], timeout: float | None = None
) -> Callable[..., Any]:
    """Return the reward with its `args` bound, once it is checked against the arguments that it will get.

    `timeout` is for a function that stays in the process that called treadle.
    """
    if path == "math":
        require("math-verify", f"{KEY}: math")
    if path in BUILTIN_REWARDS:
        return _load_builtin(path, args)
    function = (
        api_functions.find(path, KEY, timeout) if path.startswith(api_functions.PREFIX) else import_callable(path, KEY)
    )
    if clashing := args.keys() & {*STANDARD_ARGUMENTS, *columns}:
        raise InputError(f"{KEY}: {name_of(path)} gets {min(clashing)} from the rows, so args cannot give it")
    try:
        with contextlib.suppress(ValueError):  # not everything has a signature
            inspect.signature(function).bind(**{**dict.fromkeys([*STANDARD_ARGUMENTS, *columns]), **args})
    except TypeError as error:
        advice = f"the rows' columns are: {', '.join(columns) or 'none'}"
        if "unexpected" in str(error):
            advice = "add **kwargs"
        raise InputError(f"{KEY}: {name_of(path)} cannot be called: {error}; {advice}") from None
    return functools.partial(function, **args)


def _load_builtin(name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a built-in reward, which has been tried once with these args."""
    function = BUILTIN_REWARDS[name]
    parameters = list(inspect.signature(function).parameters)
    inputs = {"completions": ["1"], "completion_ids": [[1]], "answers": ["1"]}
    settings = {key: value for key, value in args.items() if not (key == "column" and name in GOLD_TESTS)}
    known = [parameter for parameter in parameters if parameter not in inputs]
    if unknown := settings.keys() - set(known):
        listed = ", ".join(["column", *known] if name in GOLD_TESTS else known)
        raise InputError(f"{KEY}: {name} has no argument {min(unknown)}; it has {listed}")

    def reward(**arguments: Any) -> Any:
        return function(**{key: value for key, value in arguments.items() if key in parameters}, **settings)

    try:
        reward(**inputs)
    except Exception as error:
        raise InputError(f"{KEY}: {name} fails with these args: {first_line(error)}") from None
    return reward


def name_of(path: str) -> str:
    return path.rpartition(":")[2]
