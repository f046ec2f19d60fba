"""The one form that every chat row takes, and how the usual spellings of a message are read into it."""

from dataclasses import dataclass
from typing import Any

from treadle.data.rows import BadRow, brief, parse_json

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "train", "training")
# Each changes what a message means, so passing over it would train on something else.
UNREAD_KEYS = ("function_call", "train_detail", "training_detail", "audio", "image", "images")


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    weight: float = 0
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's result answers


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()


def read_messages(value: Any, column: str) -> list[Message]:
    items = _structured(value, column)
    if not isinstance(items, list) or not items:
        raise BadRow(f"{column} should be a list of messages, not {brief(items)}")
    messages: list[Message] = []
    unanswered: list[Call] = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(item, number, unanswered))
        except BadRow as problem:
            raise BadRow(f"{column}, message {number}: {problem}") from None
    return messages


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    items = [] if value in (None, "") else _structured(value, "tools")
    if not isinstance(items, list):
        raise BadRow(f"tools should be a list, not {brief(items)}")
    tools = []
    for item in items:
        function = _function(item, "a tool")
        if isinstance(function.get("parameters"), str):
            function = {**function, "parameters": _structured(function["parameters"], "a tool's parameters")}
        tools.append({**(item if "function" in item else {"type": "function"}), "function": function})
    return tuple(tools)


def answer(content: str, reasoning: str = "") -> tuple[str, str]:
    """Content and reasoning, with a leading think block moved from the first to the second."""
    thought, closed, rest = content.partition("</think>")
    opened = content.lstrip().startswith("<think>")
    if opened and not closed:
        raise BadRow("the answer opens <think> and never closes it")
    # The opening tag is often missing, because the generation prompt had supplied it.
    if not closed or (not opened and "<think>" in thought):
        return content, reasoning.strip()
    thought = thought.strip().removeprefix("<think>").strip()
    if thought and reasoning.strip() not in ("", thought):
        raise BadRow("the answer has one reasoning in a <think> block and another under its own key")
    return rest.strip(), thought or reasoning.strip()


def text_of(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f"{what} is missing" if value is None else f"{what} should be text, not {brief(value)}")
    return value


def _structured(value: Any, what: str) -> Any:
    """Lists and objects often arrive as JSON text."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as problem:
        raise BadRow(f"{what} is the text {brief(value)}: {problem}") from None


def _first(item: dict[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _message(item: Any, number: int, unanswered: list[Call]) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"should be an object with role and content, not {brief(item)}")
    item = {key.strip().lower(): value for key, value in item.items()}  # or a `Weight: 0` would be passed over
    spelling = text_of(_first(item, "role", "from"), "role")
    if (role := ROLES.get(spelling.strip().lower())) is None:
        raise BadRow(f"unknown role {brief(spelling)}; use system, user, assistant or tool")
    for key in UNREAD_KEYS if role == "assistant" else (*UNREAD_KEYS, "tool_calls", *REASONING_KEYS):
        if item.get(key):
            raise BadRow(f"{key} is not supported in a message of role {role}")
    weight = _weight(item, role)
    name = None if item.get("name") is None else text_of(item["name"], "name")
    value = _first(item, "content", "value")
    if role == "assistant":
        unanswered[:] = calls = _calls(item.get("tool_calls"), number)
        reasoning = text_of(next((item[key] for key in REASONING_KEYS if item.get(key)), ""), "reasoning")
        content, reasoning = answer("" if value is None and (calls or reasoning) else _content(value), reasoning)
        return Message(role, content, weight, reasoning, tuple(calls), name)
    call_id = None if item.get("tool_call_id") is None else str(item["tool_call_id"])
    if role == "tool" and (call := next((c for c in unanswered if call_id in (None, c.id)), None)):
        unanswered.remove(call)
        name, call_id = name or call.name, call.id
    return Message(role, _content(value), weight, name=name, call_id=call_id)


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return text_of(value, "content")
    texts = []
    for part in value:
        if not isinstance(part, dict):
            raise BadRow(f"a content part should be an object with type and text, not {brief(part)}")
        if part.get("type") != "text":
            raise BadRow(f"has a part of type {brief(part.get('type'))}, and only text parts are supported")
        if _first(part, *WEIGHT_KEYS) is not None:
            raise BadRow("has a weight on a content part; only whole messages can have one")
        texts.append(text_of(_first(part, "text", "value", "content"), "a part's text"))
    return "".join(texts)


def _weight(item: dict[str, Any], role: str) -> float:
    given = {key: item[key] for key in WEIGHT_KEYS if item.get(key) is not None}
    for key, value in given.items():
        # Weights are kept in fp32, where a smaller one would become 0 and a larger one infinite.
        if not isinstance(value, int | float) or not (value == 0 or 1e-30 <= value <= 1e30):
            raise BadRow(f"{key} should be true, false, 0 or a number from 1e-30 to 1e30, not {brief(value)}")
    if len(set(given.values())) > 1:
        raise BadRow(f"{' and '.join(given)} disagree")
    return float(next(iter(given.values()), role == "assistant"))


def _calls(value: Any, number: int) -> list[Call]:
    items = [] if value in (None, "") else _structured(value, "tool_calls")
    if not isinstance(items, list):
        raise BadRow(f"tool_calls should be a list, not {brief(items)}")
    calls = []
    for index, item in enumerate(items):
        function = _function(item, "a tool call")
        given = _first(function, "arguments", "parameters")
        arguments = {} if given in (None, "") else _structured(given, "arguments")
        if not isinstance(arguments, dict):
            raise BadRow(f"a call's arguments should be an object, not {brief(arguments)}")
        # Nine letters or digits, which Mistral's templates insist on.
        calls.append(Call(str(item.get("id") or f"call{number:03}{index:02}"), function["name"], arguments))
    return calls


def _function(item: Any, what: str) -> dict[str, Any]:
    """The inner object of `{"type": "function", "function": ...}`, which may also come bare."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} should be an object with a function's name, not {brief(item)}")
    return function
