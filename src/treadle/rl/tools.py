"""The user's tools and environment."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from treadle.data.formats.prompt_rows import RowSpec
from treadle.recipe.sections.rl import RolloutSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.user_imports import import_callable

Function = Callable[..., Any]

FACTORY_KEY = "objective.environment_factory"


@dataclass(frozen=True)
class RolloutTools:
    """What the model may call in an episode: plain functions, and the methods of an environment."""

    functions: dict[str, Function]
    factory: Function | None  # makes an environment for each episode
    methods: tuple[str, ...]  # the environment's tools
    reward: str | None  # the name of the environment's own reward, if it has one
    row_spec: RowSpec

    @classmethod
    def load(cls, settings: RolloutSettings) -> Self:
        """Import the recipe's tools and environment, and check them."""
        functions = [import_callable(path, "objective.tools") for path in settings.tools]
        factory = None
        methods: list[Function] = []
        reward = None
        if settings.environment_factory:
            factory = import_callable(settings.environment_factory, FACTORY_KEY)
            methods, reward = _inspect_environment(factory, has_rewards=bool(settings.rewards))
        schemas = tuple(map(_schema, [*functions, *methods]))
        names = [schema["function"]["name"] for schema in schemas]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(f"objective.tools: two tools are named {duplicates[0]}; rename or remove one")
        return cls(
            functions=dict(zip(names, functions, strict=False)),
            factory=factory,
            methods=tuple(names[len(functions) :]),
            reward=reward,
            row_spec=RowSpec("prompts", settings.max_completion_length, schemas, tasks=bool(settings.agent)),
        )

    def of(self, environment: Any) -> dict[str, Function]:
        """Return the tools of an episode with this environment, by name."""
        return self.functions | {name: getattr(environment, name) for name in self.methods}


def _inspect_environment(factory: Function, has_rewards: bool) -> tuple[list[Function], str | None]:
    """Make one environment, and return its tools and the name of its reward, if it has one."""
    try:
        environment = factory()
    except Exception as error:
        raise InputError(f"{FACTORY_KEY}: calling it raises {type(error).__name__}: {first_line(error)}") from None
    class_name = type(environment).__name__
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]  # runs no property
    if "reset" not in names:
        raise InputError(f"{FACTORY_KEY}: {class_name} has no method reset; add reset(self, **row)")
    if "get_reward" not in names and not has_rewards:
        raise InputError(f"objective.rewards is required, since {class_name} has no get_reward")
    tools = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
    return [getattr(environment, name) for name in tools], class_name if "get_reward" in names else None


def _schema(tool: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # it has several kinds of its own
        raise InputError(
            f"objective.tools: {getattr(tool, '__name__', tool)} needs type hints, and a docstring whose Args: "
            f"describes each argument ({first_line(error)})"
        ) from None
