"""The one form that every chat row takes, and how the usual spellings of a message are read into it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.parts import Content, Given, Stretch, first, read_content, text_of, weight_of
from treadle.data.rows import BadRow, Row, brief, parse_json
from treadle.recipe.data import MessageKeys
from treadle.recipe.values import listed

CALLER = "function_call"
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

ROLES = {
    "system": "system",
    "developer": "developer",
    CALLER: CALLER,
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each changes what a message means, so passing over it would train on something else.
UNREAD_KEYS = ("function_call", "audio", "image", "images")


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
    media: tuple[Given, ...] = ()  # one for each `SPOT` in the content
    stretches: tuple[Stretch, ...] = ()

    @property
    def supervised(self) -> bool:
        return bool(self.weight) or any(weight for _, _, weight in self.stretches)

    def as_context(self) -> "Message":
        return replace(self, weight=0, stretches=())


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def media(self) -> tuple[Given, ...]:
        return tuple(given for message in self.messages for given in message.media)


def read_messages(value: Any, column: str) -> list[Message]:
    items = _structured(value, column)
    if not isinstance(items, list) or not items:
        raise BadRow(f"{column} should be a list of messages, not {brief(items)}")
    messages: list[Message] = []
    unanswered: list[Call] = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(_structured(item, "it"), number, unanswered))
        except BadRow as problem:
            raise BadRow(f"{column}, message {number}: {problem}") from None
    return messages


def read_history(value: Any) -> list[Message]:
    history = [] if value in (None, "") else _structured(value, "history")
    if not isinstance(history, list) or not all(isinstance(turns, list) and len(turns) == 2 for turns in history):
        raise BadRow(f"history should be a list of [user, assistant], not {brief(history)}")
    return [message for turns in history for message in exchange(*(text_of(text, "history") for text in turns))]


def exchange(user: str, reply: str) -> list[Message]:
    content, reasoning = answer(reply)
    return [Message("user", user), Message("assistant", content, 1, reasoning)]


def with_usual_keys(row: Row, keys: MessageKeys) -> Row:
    """The row with the messages in any of its columns spelt as we read them."""
    names = {theirs: ours for ours, theirs in keys.model_dump(exclude={"roles"}).items() if theirs}

    def respelt(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith("[{"):
            with suppress(BadRow):
                value = parse_json(value)
        if isinstance(value, list):
            return [respelt(item) if isinstance(item, dict) else item for item in value]
        if not isinstance(value, dict) or not isinstance(
            role := first(value, keys.role or "role", "role", "from"), str
        ):
            return value
        return value | {names[key]: value[key] for key in names.keys() & value} | {"role": keys.roles.get(role, role)}

    return {column: respelt(value) for column, value in row.items()}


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


def _structured(value: Any, what: str) -> Any:
    """Lists and objects often arrive as JSON text."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as problem:
        raise BadRow(f"{what} is the text {brief(value)}: {problem}") from None


def _message(item: Any, number: int, unanswered: list[Call]) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"should be an object with role and content, not {brief(item)}")
    if len(item) == 2 and (role := ROLES.get(str(first(item, "role", "from")))) in ("user", "assistant", "system"):
        text = first(item, "content", "value")
        if isinstance(text, str) and "think>" not in text:  # most messages, in a tenth of the time
            unanswered[:] = () if role == "assistant" else unanswered
            return Message(role, text, float(role == "assistant"))
    item = {key.strip().lower(): value for key, value in item.items()}  # or a `Weight: 0` would be passed over
    spelling = text_of(first(item, "role", "from"), "role")
    if (role := ROLES.get(spelling.strip().lower())) is None:
        raise BadRow(f"unknown role {brief(spelling)}; use system, user, assistant or tool")
    for key in UNREAD_KEYS if role in ("assistant", CALLER) else (*UNREAD_KEYS, "tool_calls", *REASONING_KEYS):
        if item.get(key):
            raise BadRow(f"{key} is not supported in a message of role {role}")
    name = None if item.get("name") is None else text_of(item["name"], "name")
    value, weight = first(item, "content", "value"), weight_of(item)
    wordless = value is None and any(map(item.get, ("tool_calls", *REASONING_KEYS)))
    content = read_content("" if wordless else value, first(item, "train_detail", "training_detail"))
    if role in ("assistant", CALLER):
        message = _answer(item, content, role == CALLER, number)
        unanswered[:] = message.calls
        return replace(message, weight=1.0 if weight is None else weight, name=name)
    if content.reasoning or content.calls:
        raise BadRow(f"reasoning and calls are not supported in a message of role {role}")
    call_id = None if item.get("tool_call_id") is None else str(item["tool_call_id"])
    if role == "tool" and (call := next((c for c in unanswered if call_id in (None, c.id)), None)):
        unanswered.remove(call)
        name, call_id = name or call.name, call.id
    return Message(role, content.text, weight or 0, "", (), name, call_id, (*content.media,), (*content.stretches,))


def _answer(item: dict[str, Any], content: Content, calling: bool, number: int) -> Message:
    reasoning = text_of(next((item[key] for key in REASONING_KEYS if item.get(key)), content.reasoning), "reasoning")
    text, reasoning = answer(content.text, reasoning)
    if content.stretches and text != content.text:
        raise BadRow("parts of it have weights, so its reasoning must have a key of its own, and not a <think> block")
    written = content.calls
    if calling:  # ShareGPT's: one call or a list of them, perhaps in tags
        written = TAGGED_CALL.findall(text) or [text]
        text = TAGGED_CALL.sub("", text).strip() if "<tool_call>" in text else ""
    calls = [call for one in written for call in listed(_structured(one, "a function_call"))]
    spoken = tuple(_calls(calls or item.get("tool_calls"), number))
    return Message("assistant", text, 1, reasoning, spoken, media=(*content.media,), stretches=(*content.stretches,))


def _calls(value: Any, number: int) -> list[Call]:
    items = [] if value in (None, "") else _structured(value, "tool_calls")
    if not isinstance(items, list):
        raise BadRow(f"tool_calls should be a list, not {brief(items)}")
    calls = []
    for index, item in enumerate(items):
        function = _function(item, "a tool call")
        given = first(function, "arguments", "parameters")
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
