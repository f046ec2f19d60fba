"""Messages as the dictionaries that a chat template reads. Templates differ in the form that they expect."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.messages.conversation import Message, ToolCall
from treadle.data.messages.parts import SPOT

SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Spelling:
    parts: bool = False  # content goes in as a list of text parts
    text_arguments: bool = False  # a call's arguments go in as JSON text
    no_content: str | None = ""  # the content beside a call
    short_ids: bool = False  # a call's id must be nine letters or digits, as for Mistral
    reasoning_key: str | None = None  # None: a think block inside the content
    developer: bool = False  # the template knows this role

    def message(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not self.developer else message.role
        content = self.content(message)
        spelt: dict[str, Any] = {"role": role}
        if message.reasoning and self.reasoning_key:
            spelt[self.reasoning_key] = message.reasoning
        spelt["content"] = [{"type": "text", "text": content}] if self.parts else content
        if message.media:
            first, *others = ({"type": "text", "text": text} for text in content.split(SPOT))
            parts = [first]
            for given, text in zip(message.media, others, strict=True):
                parts += [{"type": given.kind}, text]
            spelt["content"] = [part for part in parts if part.get("text") != ""]
        if message.calls:
            spelt["tool_calls"] = [self._call(call) for call in message.calls]
            if not content and self.no_content is None:
                spelt["content"] = None
        if message.name is not None:
            spelt["name"] = message.name
        if message.call_id is not None:
            spelt["tool_call_id"] = self._call_id(message.call_id)
        return spelt

    def content(self, message: Message) -> str:
        """Return a message's text, with its reasoning in front if the template has no key for that."""
        if message.reasoning and not self.reasoning_key:
            return f"{OPEN}\n{message.reasoning}\n{CLOSE}\n\n{message.content}"
        return message.content

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.text_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _call_id(self, given: str) -> str:
        """A call and its result get the same short id, since it follows from the long one."""
        if not self.short_ids or SHORT_ID.fullmatch(given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
