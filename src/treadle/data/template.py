"""A model's chat template, and what a few tiny conversations show about the input it wants and the stops it writes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from treadle.data.conversation import REASONING_KEYS, Call, Conversation, Message
from treadle.data.parts import SPOT, Given
from treadle.data.rows import BadRow, printable
from treadle.errors import first_line

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Some templates print today's date, and then no run would repeat. transformers passes a template nothing but plain
# values, so a macro in front of the source hides its clock.
TODAY = datetime(2026, 1, 1)
_FIELDS = [f"%{code}" for code in "aAbBdHIjmMpSyYzZ"]
_VALUES = {code: TODAY.strftime(code) for code in _FIELDS} | {"%-d": "1", "%-m": "1", "%e": " 1", "%F": "2026-01-01"}
_FILTERS = "".join(f" | replace('{code}', '{value}')" for code, value in _VALUES.items())
CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}"

QUESTION = Message("user", "ProbeQuestion")
ANSWER = Message("assistant", "ProbeAnswer")
CALL = Message("assistant", "", calls=(Call("call00001", "probe_tool", {"key": "ProbeValue"}),))
RESULT = Message("tool", "ProbeResult", name="probe_tool", call_id="call00001")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds any of the tokens, the longest first; of none, nothing."""
    return re.compile("|".join(map(re.escape, sorted(set(tokens), key=len, reverse=True))) or "(?!)")


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    variables: Mapping[str, Any] = field(default_factory=dict)
    parts: bool = False  # content goes in as a list of text parts
    text_arguments: bool = False  # a call's arguments go in as JSON text
    no_content: str | None = ""  # the content beside a call
    reasoning_key: str | None = None  # None: a think block inside the content
    developer: bool = False  # it knows this role
    stops: tuple[str, ...] = ()
    after_answer: str | None = None  # the stop that comes once another message follows
    after_call: str | None = None

    @classmethod
    def probe(cls, tokenizer: Any, variables: Mapping[str, Any], stops: Sequence[str], special: Sequence[str]) -> Self:
        """Raises BadRow if the template cannot show even one question and its answer."""
        self = cls(tokenizer, variables)
        plain = self._try(QUESTION, ANSWER)
        if QUESTION.content not in plain or ANSWER.content not in plain:
            if ANSWER.content not in replace(self, parts=True)._try(QUESTION, ANSWER):
                self.render(Conversation((QUESTION, ANSWER)))  # its own error says more than ours
                raise BadRow("the chat template does not print the messages")
            self = replace(self, parts=True)

        forms = (replace(self, text_arguments=text, no_content=none) for text in (False, True) for none in ("", None))
        self = next((form for form in forms if form._prints_calls()), self)

        thinking = replace(ANSWER, reasoning="ProbeThought")
        forms = (replace(self, reasoning_key=key) for key in REASONING_KEYS)
        self = next((form for form in forms if thinking.reasoning in form._try(QUESTION, thinking)), self)

        if re.search("""["']developer["']""", str(tokenizer.chat_template)):
            known = replace(self, developer=True)
            self = known if "ProbeRule" in known._try(Message("developer", "ProbeRule"), QUESTION, ANSWER) else self
        return self._with_stops(list(stops), special)

    def render(self, conversation: Conversation, upto: int | None = None) -> str:
        """The whole conversation, or the messages before `upto` and the prompt for an answer."""
        tools = list(conversation.tools) or None
        # Without this, some templates would prompt for an answer with no thought.
        thinks = {"enable_thinking": True} if any(message.reasoning for message in conversation.messages) else {}
        try:
            source = self.tokenizer.get_chat_template(None, tools)
            text: str = self.tokenizer.apply_chat_template(
                [self._spell(message) for message in conversation.messages[:upto]],
                tools=tools,
                chat_template=CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=upto is not None,
                tokenize=False,
                **{**thinks, **self.variables},
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = printable(first_line(error)[:300])
            advice = "; set data.system_role: fold" if "system role" in reason.lower() else ""
            raise BadRow(f"the chat template says: {reason}{advice}") from None
        return text

    @property
    def prints_calls(self) -> bool:
        """Whether the template prints tool calls and their results."""
        return self._prints_calls() and RESULT.content in self._try(QUESTION, CALL, RESULT, ANSWER)

    def shows(self, kind: str) -> str:
        """A message of one image, video or sound, as text."""
        return self.render(Conversation((Message("user", f"Probe{SPOT}Probe", media=(Given(kind, None),)),)))

    def _spell(self, message: Message) -> dict[str, Any]:
        """A message in the form that this template reads."""
        role = "system" if message.role == "developer" and not self.developer else message.role
        content = message.content
        spelt: dict[str, Any] = {"role": role}
        if message.reasoning and self.reasoning_key:
            spelt[self.reasoning_key] = message.reasoning
        elif message.reasoning:
            content = f"<think>\n{message.reasoning}\n</think>\n\n{content}"
        spelt["content"] = [{"type": "text", "text": content}] if self.parts else content
        if message.media:
            texts = [{"type": "text", "text": text} for text in content.split(SPOT)]
            after = (
                part
                for given, text in zip(message.media, texts[1:], strict=True)
                for part in ({"type": given.kind}, text)
            )
            spelt["content"] = [part for part in (texts[0], *after) if part.get("text") != ""]
        if message.calls:
            spelt["tool_calls"] = [self._spell_call(call) for call in message.calls]
            if not content and self.no_content is None:
                spelt["content"] = None
        if message.name is not None:
            spelt["name"] = message.name
        if message.call_id is not None:
            spelt["tool_call_id"] = message.call_id
        return spelt

    def _spell_call(self, call: Call) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.text_arguments else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _try(self, *messages: Message) -> str:
        try:
            return self.render(Conversation(messages, (TOOL,) if CALL in messages else ()))
        except BadRow:
            return ""

    def _prints_calls(self) -> bool:
        text = self._try(QUESTION, CALL, RESULT, ANSWER).partition(QUESTION.content)[2]
        # The last three are a null, Python's spelling of an object, and JSON that was escaped twice.
        return "ProbeValue" in text and not any(wrong in text for wrong in ("None", "{'key'", '\\"key'))

    def _with_stops(self, stops: list[str], special: Sequence[str]) -> Self:
        """Add the token that ends an answer, in last place and before another turn, where it is not a stop yet."""
        last = self._try(QUESTION, ANSWER).partition(ANSWER.content)[2]
        earlier = self._try(QUESTION, ANSWER, QUESTION, ANSWER).partition(ANSWER.content)[2]
        earlier = earlier.partition(QUESTION.content)[0]
        for tail in (last, earlier):
            if not any_of(stops).search(tail) and (token := any_of(special).search(tail)):
                stops.append(token[0])
        call = self._try(QUESTION, CALL, RESULT).partition("ProbeValue")[2].partition(RESULT.content)[0]
        after_answer, after_call = (next(iter(any_of(stops).findall(tail)), None) for tail in (earlier, call))
        return replace(self, stops=tuple(stops), after_answer=after_answer, after_call=after_call)
