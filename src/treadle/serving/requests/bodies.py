"""The JSON bodies of /v1/chat/completions and /v1/completions. A key that is not listed here is refused by name."""

import difflib
import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from treadle.recipe.sections.values import listed
from treadle.serving import limits
from treadle.serving.errors import ApiError, invalid, unsupported

MAX_KEYS = 256
# These say who asks, or how to bill or to cache. They do not change an answer.
IGNORED = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "include_obfuscation",
)
# Settings that cannot be honoured. Each has the value that asks for nothing, and the reason for refusing any other.
NEUTRAL_ONLY: dict[str, tuple[Any, str]] = {
    "response_format": ({"type": "text"}, "decoding is not constrained to a format; ask for it in the prompt"),
    "modalities": (["text"], "answers are text only"),
    "store": (False, "answers are not stored"),
    "best_of": (1, "ask for n choices, and pick among them"),
    "suffix": ("", "write the model's own fill-in-the-middle tokens in the prompt"),
    "min_tokens": (0, "an answer may end at any token; ignore_eos makes it run to max_tokens"),
    "functions": ([], "give them as tools"),
    "function_call": ("none", "use tools and tool_choice"),
    "chat_template": (None, "the model's own template is always used"),
}


class Section(BaseModel):
    """An object in a body. Null counts as absent, as it does for OpenAI."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_KEYS:  # each would get an error of its own
            raise ValueError(f"it has {len(given):,} keys, and most of them are unknown")
        return {key: value for key, value in given.items() if value is not None and key not in IGNORED}


class StreamOptions(Section):
    include_usage: bool = False


Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOG_PROBS)]


class Body(Section):
    """What both endpoints take."""

    model: str = ""  # any name
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=limits.MAX_STOPS, fail_fast=True), BeforeValidator(listed)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Any] = {}
    # vLLM's additions.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = []


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class TextBody(Body):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: bool = False


B = TypeVar("B", bound=Body)


def read_body(data: bytes, kind: type[B]) -> B:
    """Parse and check a request's body."""
    given = _read_json(data)
    for key, (neutral, reason) in NEUTRAL_ONLY.items():
        if given.pop(key, None) not in (None, neutral):
            raise unsupported(key, f"it is not supported: {reason}")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            similar = difflib.get_close_matches(param, kind.model_fields, n=1, cutoff=0.85)
            advice = f"did you mean {similar[0]}?" if similar else "leave it out"
            raise unsupported(param, f"this server has no such setting; {advice}") from None
        raise invalid(param or "body", problem["msg"]) from None


def _read_json(data: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body is nested more than {limits.MAX_NESTING} deep")
    try:
        given = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object")
    level: list[Any] = [given]
    for _ in range(limits.MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise too_deep
    return given
