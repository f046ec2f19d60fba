"""`Conversation`, the form that every chat row takes, and the reading of messages and tools into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.data.messages.literals import structured
from treadle.data.messages.parts import (
    DETAIL_KEYS,
    Content,
    MediaReference,
    WeightedRange,
    first,
    read_content,
    text_of,
    weight_of,
)
from treadle.data.messages.vendors import standard_messages, standard_tools
from treadle.data.messages.vendors.turns import CALLER, ROLES, UNFINISHED, belongs_with, joined, list_of, parsed_list
from treadle.data.rows import TRANSFORM_ADVICE, BadRow, Row, brief
from treadle.recipe.sections.data import MessageKeys
from treadle.recipe.sections.values import listed

TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each changes what a message means, so passing over it would train on something else.
MEDIA_KEYS = ("audio", "image", "images")
ANSWER_KEYS = ("function_call", "tool_calls", *REASONING_KEYS)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The assistant's call of a function."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. `weight` scales its tokens' loss, and `ranges` override that for parts of it."""

    role: str
    content: str
    weight: float = 0
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's result answers
    media: tuple[MediaReference, ...] = ()  # one for each `MEDIA_MARKER` in the content
    ranges: tuple[WeightedRange, ...] = ()

    @property
    def supervised(self) -> bool:
        """Whether any of its text counts in the loss."""
        return bool(self.weight) or any(weight for _, _, weight in self.ranges)

    def as_context(self) -> "Message":
        """Return the message with none of its text supervised."""
        return replace(self, weight=0, ranges=())


@dataclass(frozen=True, slots=True)
class Conversation:
    """The messages of a row, and the tools that the assistant may call."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict, hash=False)  # a request's own, for the chat template

    @property
    def media(self) -> tuple[MediaReference, ...]:
        return tuple(given for message in self.messages for given in message.media)


def read_messages(value: Any, column: str) -> list[Message]:
    """Read a list of messages, in any vendor's layout. `column` names it in errors."""
    items = structured(value, column)
    if not isinstance(items, list) or not items:
        raise BadRow(f"{column} should be a list of messages, not {brief(items)}")
    number = 0
    try:
        turns: list[tuple[int, Row]] = []  # each with its number in the file's list
        for number, item in enumerate(items, 1):
            pieces = [item] if _plain_message(item) else standard_messages(item)
            for turn in pieces:
                if turns and belongs_with(turns[-1][1], turn):
                    turn = joined(turns.pop()[1], turn)
                turns.append((number, turn))
        messages: list[Message] = []
        unanswered: list[ToolCall] = []
        for number, turn in turns:  # noqa: B007
            messages.append(_message(turn, len(messages) + 1, unanswered))
    except BadRow as problem:
        raise BadRow(f"{column}, message {number}: {problem}") from None
    if not messages:
        raise BadRow(f"{column} holds no turn of the user or the assistant; add one")
    return messages


def read_answer(value: Any, column: str) -> list[Message]:
    """Read an answer that is given as text, as one message or as a list of messages."""
    if isinstance(value, str):
        return [Message("assistant", value, 1)]
    return read_messages([value] if isinstance(value, dict) else value, column)


def read_history(value: Any) -> list[Message]:
    """Read Alpaca's earlier exchanges, which may also be given as messages."""
    history = list_of(value, "history")
    if history and all(isinstance(turn, dict) for turn in history):
        return read_messages(history, "history")
    if not all(isinstance(turns, list) and len(turns) == 2 for turns in history):
        raise BadRow(f"history should be a list of [user, assistant], not {brief(history)}")
    messages = []
    for user, reply in history:
        messages += exchange(text_of(user, "history"), text_of(reply, "history"))
    return messages


def exchange(user: str, reply: str) -> list[Message]:
    """Return a user's message and a supervised reply."""
    return [Message("user", user), Message("assistant", reply, 1)]


def with_usual_keys(row: Row, keys: MessageKeys) -> Row:
    """Return the row with the messages in any of its columns spelt as we read them."""
    names = {theirs: ours for ours, theirs in keys.model_dump(exclude={"roles"}).items() if theirs}

    def role_of(item: Any) -> str | None:
        role = first(item, keys.role or "role", "role", "from") if isinstance(item, dict) else None
        return role if isinstance(role, str) else None

    def message(item: Any) -> Any:
        if (role := role_of(item)) is None:
            return item
        others = {key: value for key, value in item.items() if key not in names}
        renamed = {names[key]: item[key] for key in names.keys() & item}
        return others | renamed | {"role": keys.roles.get(role, role)}

    def column(value: Any) -> Any:
        items = parsed_list(value)
        return [message(item) for item in items] if any(map(role_of, items)) else message(value)

    return {name: column(value) for name, value in row.items()}


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Read tools' definitions, in any vendor's layout, as OpenAI's."""
    tools = []
    try:
        for item in list_of(value, "tools"):
            for tool in standard_tools(item):
                function = _function(tool, "a tool")
                if isinstance(function.get("parameters"), str):
                    function = function | {"parameters": structured(function["parameters"], "a tool's parameters")}
                tools.append((tool if "function" in tool else {"type": "function"}) | {"function": function})
    except BadRow as problem:
        raise BadRow(f"{problem}; if the column is not for the model, set data.columns.tools: false") from None
    return tuple(tools)


def _plain_message(item: Any) -> Message | None:
    """Read a message that has only a usual role and text. Most are such, and this takes a tenth of the time."""
    if not isinstance(item, dict) or len(item) != 2:
        return None
    role = ROLES.get(str(first(item, "role", "from")))
    text = first(item, "content", "value")
    if role in ("user", "assistant", "system") and isinstance(text, str):
        return Message(role, text, float(role == "assistant"))
    return None


def _message(item: Row, number: int, unanswered: list[ToolCall]) -> Message:
    """Read one message. `unanswered` holds the last answer's calls that have no result yet, and is kept up to date."""
    if message := _plain_message(item):
        if message.role == "assistant":
            unanswered.clear()
        return message
    role = _checked_role(item)
    name = None if item.get("name") is None else text_of(item["name"], "name")
    value = first(item, "content", "value")
    has_no_text = value is None and any(map(item.get, ANSWER_KEYS))
    content = read_content("" if has_no_text else value, first(item, *DETAIL_KEYS))
    if role in ("assistant", CALLER):
        message = _answer(item, content, role == CALLER, number)
        unanswered[:] = message.calls
        return replace(message, name=name)

    if content.reasoning or content.calls:
        raise BadRow(f"reasoning and calls are not supported in a message of role {role}; give them to the assistant")
    call_id = None if item.get("tool_call_id") is None else str(item["tool_call_id"])
    candidates = [call for call in unanswered if call_id in (None, call.id)]
    if role == "tool" and candidates:
        call = next((call for call in candidates if call.name == name), candidates[0])
        unanswered.remove(call)
        name = name or call.name
        call_id = call.id
    return Message(
        role,
        content.text,
        weight_of(item, usual=0) or 0,
        name=name,
        call_id=call_id,
        media=tuple(content.media),
        ranges=tuple(content.ranges),
    )


def _checked_role(item: Row) -> str:
    """Return a message's role, and refuse keys that such a message cannot have."""
    spelling = first(item, "role", "from")
    if not isinstance(spelling, str):
        raise BadRow("role is missing; if another key holds it, set keys: {role: KEY} beside the path in data.train")
    role = ROLES.get(spelling.strip().lower())
    if role is None:
        raise BadRow(
            f"unknown role {brief(spelling)}; use system, user, assistant or tool, or say which it is beside the path "
            f"in data.train, as in keys: {{roles: {{{brief(spelling)}: assistant}}}}"
        )
    if UNFINISHED in item:
        raise BadRow("it is reasoning or a preamble, and no answer follows it; add one on the channel final")
    for key in MEDIA_KEYS:
        if item.get(key):
            raise BadRow(
                f"{key} is not supported as a message's key; give media as parts of its content; {TRANSFORM_ADVICE}"
            )
    for key in ANSWER_KEYS:
        if item.get(key) and role not in ("assistant", CALLER):
            raise BadRow(f"{key} is not supported in a message of role {role}; give it to the assistant")
    return role


def _answer(item: Row, content: Content, calling: bool, number: int) -> Message:
    """Read the assistant's message. In one that is `calling`, as ShareGPT's `function_call`, the text is calls."""
    given_reasoning = next((item[key] for key in REASONING_KEYS if item.get(key)), content.reasoning)
    reasoning = text_of(given_reasoning, "reasoning")
    text = content.text
    call_texts = content.calls
    if calling:
        text, call_texts = _split_calls(text)
    calls = [call for one in call_texts for call in listed(structured(one, "a function_call"))]
    calls = calls or list_of(item.get("tool_calls"), "tool_calls")

    weight = weight_of(item)
    weight = 1.0 if weight is None else weight
    others = [*content.other_weights, *(weight_of(call) for call in calls if isinstance(call, dict))]
    if any(other not in (None, weight) for other in others):
        raise BadRow("its reasoning or a call has a weight of its own, which only text can; give it to the message")
    return Message(
        "assistant",
        text,
        weight,
        reasoning.strip(),
        tuple(_call(call, number, index) for index, call in enumerate(calls)),
        media=tuple(content.media),
        ranges=tuple(content.ranges),
    )


def _split_calls(text: str) -> tuple[str, list[str]]:
    """Split a text into its words and its calls, which may be in tags and may follow a think block."""
    thought = ""
    if not text.lstrip().startswith(("{", "[")):
        before, tag, rest = text.partition("</think>")
        if before and tag:
            thought = before + tag
            text = rest
    if "<tool_call>" not in text:
        return thought, [text]
    # Search only up to the last closing tag. After it, each opening tag would cost a scan to the end of the text.
    before, tag, after = text.rpartition("</tool_call>")
    words = thought + TAGGED_CALL.sub("", before + tag) + after
    return words.strip(), TAGGED_CALL.findall(before + tag) or [text]


def _call(item: Any, number: int, index: int) -> ToolCall:
    function = _function(item, "a tool call")
    given = first(function, "arguments", "parameters", "args")
    arguments = {} if given in (None, "") else structured(given, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"a call's arguments should be an object, not {brief(arguments)}")
    # Nine letters or digits, which Mistral's templates insist on.
    return ToolCall(str(item.get("id") or f"call{number:03}{index:02}"), function["name"], arguments)


def _function(item: Any, what: str) -> dict[str, Any]:
    """Return the inner object of `{"type": "function", "function": ...}`, which may also come bare."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} should be an object with a function's name, not {brief(item)}")
    return function
