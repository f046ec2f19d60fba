"""Changing what one module instance computes, without touching its class or any tensor's name."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(forward, ...)` in place of `forward(...)`. Unlike a wrapping module, this changes no names."""
    # As a bound method, since `torch.compile` compiles each layer anew if its modules have another kind of callable.
    vars(module)["forward"] = MethodType(_call, functools.partial(wrapper, module.forward))


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def with_globals(function: Any, replacements: Mapping[str, Any]) -> Any:
    """Return a copy of `function` and its decorators that sees other globals, or None if a decorator hides it."""
    names = function.__globals__
    cells = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            return None
        copy = with_globals(inner, replacements)
        if not copy:
            return None
        cells = tuple(CellType(copy) if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = names | dict(replacements)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def shallow_copy(module: nn.Module, **attributes: Any) -> Any:
    """Return a copy of the module that runs its class's `forward`, with these weights or children replaced."""
    copy = object.__new__(type(module))  # FSDP's classes cannot be copied in the usual way
    vars(copy).update(vars(module) | attributes)
    vars(copy).pop("forward", None)
    return copy


@contextmanager
def intercepting(module: nn.Module, output: Tensor) -> Iterator[list[Tensor]]:
    """Make the module return `output` without running, and yield the list that collects its inputs."""
    inputs: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        inputs.append(hidden)
        return output

    previous = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield inputs
    finally:
        if previous is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = previous
