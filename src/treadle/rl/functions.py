"""Loading and calling reward functions. Run as a module, it is a worker process; so it imports nothing heavy."""

import contextlib
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle import caller
from treadle.background import parent
from treadle.errors import InputError, first_line
from treadle.extras import require
from treadle.imports import import_callable
from treadle.rl.shipped import SHIPPED

KEY = "objective.rewards"
ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class Verdict:
    """What one call of some of the rewards gave."""

    values: dict[int, list[float]] = field(default_factory=dict)  # by function; NaN is "not applicable"
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    error: str | None = None

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **given,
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

    def fail(self, name: str) -> None:
        self.error = self.error or f"The reward {name} failed:\n{traceback.format_exc().rstrip()}"


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else str(value)


def load(path: str, args: Mapping[str, Any], columns: list[str]) -> Callable[..., Any]:
    """It is checked against the arguments that it will get."""
    if path == "math":
        require("math-verify", f"{KEY}: math")
    if path in SHIPPED:
        return _shipped(path, args, columns)
    function = caller.find(path, KEY) if path.startswith(caller.PREFIX) else import_callable(path, KEY)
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


def _shipped(name: str, args: Mapping[str, Any], columns: list[str]) -> Callable[..., Any]:
    """It gets only what it reads, so no column is taken for one of its settings. It is tried at once."""
    function, settings = SHIPPED[name], dict(args)
    first, *others = inspect.signature(function).parameters
    column = settings.pop("column", "answer") if "answers" in others else None
    if odd := settings.keys() - set(others) - {"answers"}:
        raise InputError(f"{KEY}: {name} has no argument {min(odd)}")
    if column is not None and column not in columns:
        raise InputError(f"{KEY}: the rows have no column {column}; name the right one in args: {{column: ...}}")

    def reward(**given: Any) -> Any:
        return function(given[first], **settings, **({} if column is None else {"answers": given[column]}))

    try:
        reward(**{str(column): ["1"], "completions": ["1"], "completion_ids": [[1]]})
    except Exception as error:
        raise InputError(f"{KEY}: {name} fails with these args: {first_line(error)}") from None
    return reward


def name_of(path: str) -> str:
    return path.rpartition(":")[2]


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _serve() -> None:
    connection = parent()
    sys.path[:], rewards, columns = connection.recv()
    try:
        named = {index: reward for index, reward in rewards.items() if not reward[0].startswith(caller.PREFIX)}
        functions = {index: load(path, args, columns) for index, (path, args) in named.items()}
        connection.send([index for index, function in functions.items() if not is_async(function)])
        while True:
            given, verdict = connection.recv(), Verdict()
            for index, function in functions.items():
                (path, _), count = rewards[index], len(given["prompts"])
                try:
                    if not is_async(function):
                        verdict.take(index, name_of(path), function(**verdict.arguments(given)), count)
                except InputError:
                    raise
                except Exception:
                    verdict.fail(name_of(path))
                    break
            connection.send(vars(verdict))
    except InputError as error:
        connection.send(error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve()
