"""A model's chat template, with the quirks that `template_probe.py` has found in it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from treadle.data.chat.control_tokens import ESCAPE, LITERAL_MARK, ControlTokens
from treadle.data.chat.reasoning import (
    CLOSE,
    OPEN,
    ReasoningMarks,
    has_reasoning,
    open_block,
    split_think,
    with_think_block,
    with_words_as_reasoning,
)
from treadle.data.chat.template_messages import MessageFormat
from treadle.data.chat.tokenising import TextTokenizer
from treadle.data.messages.conversation import Conversation, Message, ToolCall
from treadle.data.messages.parts import MEDIA_MARKER, MediaReference
from treadle.data.messages.passage import any_of
from treadle.data.rows import BadRow
from treadle.runtime.errors import first_line
from treadle.runtime.terminal import printable

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Some templates print today's date, which would make runs unrepeatable. transformers passes a template only plain
# values, so a macro before its source replaces `strftime_now`.
TODAY = datetime(2026, 1, 1)
_FIELDS = [f"%{code}" for code in "aAbBdHIjmMpSyYzZ"]
_VALUES = {code: TODAY.strftime(code) for code in _FIELDS} | {"%-d": "1", "%-m": "1", "%e": " 1", "%F": "2026-01-01"}
_FILTERS = "".join(f" | replace('{code}', '{value}')" for code, value in _VALUES.items())
CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}"

SYSTEM_ROLES = ("system", "developer")

# The probe messages. Their texts are easy to find in a rendering.
RULE = Message("system", "ProbeRule")
QUESTION = Message("user", "ProbeQuestion")
FOLLOW_UP = Message("user", "ProbeFollowUp")
ANSWER = Message("assistant", "ProbeAnswer")
THINKING = replace(ANSWER, reasoning="ProbeThought")
CALL = Message("assistant", "", calls=(ToolCall("call00001", "probe_tool", {"key": "ProbeValue"}),))
RESULT = Message("tool", "ProbeResult", name="probe_tool", call_id="call00001")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}
ANCHOR = "Zq7Anchor"


def with_clock(source: str) -> str:
    """Return a template's source with the fixed clock, if it reads the time."""
    return CLOCK + source if "strftime_now" in source else source


@dataclass(frozen=True)
class ChatTemplate:
    """A probed chat template. Pass a conversation through `adapt`, `render` it, and tokenise with `text_tokenizer`."""

    tokenizer: Any
    variables: Mapping[str, Any] = field(default_factory=dict)
    message_format: MessageFormat = field(default_factory=MessageFormat)
    inline_reasoning: bool = False  # it has no field for reasoning, but strips or prefills think blocks
    drops_reasoning: bool = False  # it strips them even from a last answer
    # The marks around a last answer's reasoning, if the template prints reasoning only beside a tool call, or never.
    unprinted_marks: tuple[str, str] | None = None
    thinking_flags: tuple[str, ...] = ("enable_thinking",)  # the variables that ask for reasoning
    takes_system: bool = True
    # Mistral's templates put the system text in the last user turn, and some only while that turn is unanswered.
    system_place: Literal["start", "last_question", "open_question"] = "start"
    tools_move: bool = False  # the tools' definitions go before the last user turn
    stops: tuple[str, ...] = ()  # each may end an answer in a rendered conversation
    inner_stops: tuple[str, ...] = ()  # those that also come inside an answer, and so must not end generation
    after_answer: str | None = None  # the stop that ends an answer when another message follows
    after_call: str | None = None  # the same for a tool call
    controls: ControlTokens = field(default_factory=ControlTokens)

    @functools.cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer, (*self.controls.tokens, CLOSE))

    @functools.cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return any_of(self.stops)

    @property
    def prints_calls(self) -> bool:
        """Whether the template prints tool calls and their results."""
        return self.prints_arguments() and RESULT.content in self.try_render(QUESTION, CALL, RESULT, ANSWER)

    @functools.cached_property
    def _calls_drop_text(self) -> bool:
        """Whether a call may have reasoning or text, but not both. gpt-oss prints either one as its analysis."""
        thinking = replace(CALL, reasoning=THINKING.reasoning)
        both = replace(thinking, content=ANSWER.content)
        return THINKING.reasoning in self.try_render(QUESTION, thinking) and not self.try_render(QUESTION, both)

    @functools.cached_property
    def reasoning(self) -> ReasoningMarks:
        """What the model writes around its reasoning."""
        prompt = self.try_render(QUESTION, THINKING, upto=1)
        before, _, after = self.try_render(QUESTION, THINKING).partition(THINKING.reasoning)
        opening = before.removeprefix(prompt).rstrip()
        closing = after.partition(ANSWER.content)[0].strip()
        if not before.startswith(prompt) or not opening or not closing or CLOSE in closing:
            return ReasoningMarks(self.tokenizer)
        plain = self.try_render(QUESTION, ANSWER).partition(ANSWER.content)[0]
        before_plain_answer = plain[len(prompt) :] if plain.startswith(prompt) else ""
        return ReasoningMarks(self.tokenizer, opening, closing, before_plain_answer)

    def adapt(self, conversation: Conversation) -> Conversation:
        """Return the conversation with its greeting, think blocks and control tokens as this template needs them."""
        conversation = LITERAL_MARK.escape(conversation)
        messages = self._adapt_greeting(conversation.messages)
        as_field = bool(self.message_format.reasoning_key)
        if as_field or self.inline_reasoning:
            messages = tuple(with_think_block(m, as_field) if m.role == "assistant" else m for m in messages)
        if self._calls_drop_text:
            messages = tuple(map(with_words_as_reasoning, messages))
        conversation = replace(conversation, messages=messages)
        escaped = self.controls.escape(conversation)
        if any(m.role == "assistant" and ESCAPE in m.content + m.reasoning for m in escaped.messages):
            self.render(conversation)  # gpt-oss refuses answers in its own markup, which escaping would hide
        return escaped

    def render(self, conversation: Conversation, upto: int | None = None) -> str:
        """Render the whole conversation, or the messages before `upto` followed by the generation prompt.

        A last answer always follows the prompt that it would get at inference, even where the template itself would
        lose its reasoning or the system text.
        """
        messages = conversation.messages
        text = self._apply(conversation, upto)
        if upto is not None or len(messages) < 2 or messages[-1].role != "assistant":
            return text
        if self.unprinted_marks and messages[-1].reasoning:
            return self._with_marks(conversation, text, *self.unprinted_marks)
        if self.inline_reasoning and (block := split_think(self.message_format.content(messages[-1]))):
            return self._with_reasoning(conversation, *block) or text
        if self.system_place == "open_question" and messages[0].role in SYSTEM_ROLES:
            without_system = self._apply(replace(conversation, messages=messages[1:]), len(messages) - 2)
            if text.startswith(without_system):
                return self._apply(conversation, len(messages) - 1) + text[len(without_system) :]
        return text

    def variables_for(self, conversation: Conversation) -> dict[str, Any]:
        """Return the template's variables. Rows with reasoning ask for it, unless the user has said otherwise."""
        thinks = any(map(has_reasoning, conversation.messages))
        return {
            **dict.fromkeys(self.thinking_flags if thinks else (), True),
            **self.variables,
            **conversation.variables,
        }

    def settled_from(self, conversation: Conversation) -> int:
        """Return the index of the first message that comes after the system text and the tools, as it does at
        inference.

        Some templates move those to the last user turn. Earlier answers then need a passage of their own.
        """
        messages = conversation.messages
        has_system = messages[0].role in SYSTEM_ROLES
        if has_system and self.system_place == "open_question":
            return len(messages) - 1
        if (has_system and self.system_place == "last_question") or (conversation.tools and self.tools_move):
            return max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        return 0

    def shows(self, kind: str | None) -> str:
        """Render a message with one image, video or audio clip, or for None the same message without it."""
        if kind is None:
            return self.render(Conversation((Message("user", "ProbeProbe"),)))
        return self.render(
            Conversation((Message("user", f"Probe{MEDIA_MARKER}Probe", media=(MediaReference(kind, None),)),))
        )

    def _adapt_greeting(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Handle a conversation that the assistant opens with a greeting.

        A greeting that no prompt precedes is not supervised. A template that needs the user first gets an empty turn.
        """
        first = next((index for index, message in enumerate(messages) if message.role not in SYSTEM_ROLES), 0)
        if messages[first].role != "assistant":
            return messages
        system = (RULE,) if first else ()
        greets = ANSWER.content in self.try_render(*system, ANSWER, QUESTION, replace(ANSWER, content="Probe"))
        if system and greets:
            return messages
        opener = () if greets else (Message("user", ""),)
        return (*messages[:first], *opener, messages[first].as_context(), *messages[first + 1 :])

    def _with_reasoning(self, conversation: Conversation, thought: str, rest: str) -> str | None:
        """Put the last answer's think block after the generation prompt.

        Return None if the template's text is right.
        """
        *earlier, answer = conversation.messages
        prompt = self._apply(conversation, len(earlier))
        bare = replace(answer, content=ANCHOR + rest, reasoning="")
        _, found, tail = self._apply(replace(conversation, messages=(*earlier, bare))).rpartition(ANCHOR)
        prefill = open_block(prompt)
        if not found or prompt.rstrip().endswith(CLOSE) or not (prefill or self.drops_reasoning):
            return None
        thought = thought.removeprefix(prefill.removeprefix(OPEN)) if prefill else OPEN + thought
        return prompt + thought + CLOSE + tail

    def _with_marks(self, conversation: Conversation, text: str, opening: str, closing: str) -> str:
        """Put the last answer's reasoning after the generation prompt, unless the text has it there already."""
        prompt = self._apply(conversation, len(conversation.messages) - 1)
        if not text.startswith(prompt) or text.startswith(opening, len(prompt)):
            return text
        return prompt + opening + conversation.messages[-1].reasoning + closing + text[len(prompt) :]

    def _apply(self, conversation: Conversation, upto: int | None = None) -> str:
        """Run the template itself. Raise BadRow if it fails."""
        tools = list(conversation.tools) or None
        messages = conversation.messages[:upto]
        if self.drops_reasoning:  # a block would leave its line breaks behind
            messages = tuple(replace(message, reasoning="") if message.reasoning else message for message in messages)
        try:
            source = self.tokenizer.get_chat_template(None, tools)
            text: str = self.tokenizer.apply_chat_template(
                [self.message_format.message(message) for message in messages],
                tools=tools,
                chat_template=with_clock(source),
                add_generation_prompt=upto is not None,
                tokenize=False,
                **self.variables_for(conversation),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = printable(first_line(error)[:300])
            has_system = any(message.role in SYSTEM_ROLES for message in conversation.messages[:1])
            advice = "; set data.system_role: fold" if has_system and not self.takes_system else ""
            raise BadRow(f"the chat template says: {reason}{advice}") from None
        return text

    def try_render(self, *messages: Message, upto: int | None = None, tools: bool = False) -> str:
        """Render probe messages. Return "" if the template refuses them."""
        tools = tools or any(message.calls for message in messages)
        try:
            return self.render(Conversation(messages, (TOOL,) if tools else ()), upto)
        except BadRow:
            return ""

    def prints_arguments(self) -> bool:
        """Return whether the template prints a call's arguments correctly."""
        text = self.try_render(QUESTION, CALL, RESULT, ANSWER).partition(QUESTION.content)[2]
        # These would be a printed null, a Python dict's repr, and JSON that was escaped twice.
        return "ProbeValue" in text and not any(wrong in text for wrong in ("None", "{'key'", '\\"key'))
