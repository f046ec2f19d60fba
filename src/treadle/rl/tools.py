"""The user's tools and environment."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from treadle.data.formats.prompt_rows import Asking
from treadle.recipe.sections.rl import RolloutSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.user_imports import import_callable

Function = Callable[..., Any]


@dataclass(frozen=True)
class Toolbox:
    functions: dict[str, Function]
    factory: Function | None
    methods: tuple[str, ...]  # the environment's tools
    reward: str | None  # the name of the environment's own reward, if it has one
    asking: Asking

    @classmethod
    def load(cls, settings: RolloutSettings) -> Self:
        tools = [import_callable(path, "objective.tools") for path in settings.tools]
        factory = None
        methods = []
        reward = None
        key = "objective.environment_factory"
        if settings.environment_factory:
            factory = import_callable(settings.environment_factory, key)
            try:
                trial = factory()
            except Exception as error:
                raise InputError(f"{key}: calling it raises {type(error).__name__}: {first_line(error)}") from None
            names = [name for name, _ in inspect.getmembers(type(trial), inspect.isfunction)]  # runs no property
            if "reset" not in names:
                raise InputError(f"{key}: {type(trial).__name__} has no method reset; add reset(self, **row)")
            if "get_reward" not in names and not settings.rewards:
                raise InputError(f"objective.rewards is required, since {type(trial).__name__} has no get_reward")
            methods = [getattr(trial, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"]
            reward = type(trial).__name__ if "get_reward" in names else None
        schemas = tuple(map(_schema, [*tools, *methods]))
        names = [schema["function"]["name"] for schema in schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"objective.tools: two tools are named {twice}; rename or remove one")
        asking = Asking("prompts", settings.max_completion_length, schemas)
        return cls(dict(zip(names, tools, strict=False)), factory, tuple(names[len(tools) :]), reward, asking)

    def of(self, environment: Any) -> dict[str, Function]:
        return self.functions | {name: getattr(environment, name) for name in self.methods}


def _schema(tool: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # it has several kinds of its own
        raise InputError(
            f"objective.tools: {getattr(tool, '__name__', tool)} needs type hints, and a docstring whose Args: "
            f"describes each argument ({first_line(error)})"
        ) from None
