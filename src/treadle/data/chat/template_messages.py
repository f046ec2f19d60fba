"""Messages as the dictionaries that a chat template reads. Templates differ in the form that they expect."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.messages.conversation import Message, ToolCall
from treadle.data.messages.parts import MEDIA_MARKER

SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class MessageFormat:
    """The form in which one template expects its messages."""

    parts: bool = False  # content goes in as a list of text parts
    text_arguments: bool = False  # a call's arguments go in as JSON text
    no_content: str | None = ""  # the content of a message that has only tool calls
    short_ids: bool = False  # a call's id must be nine letters or digits, as for Mistral
    reasoning_key: str | None = None  # the field for reasoning. None puts a think block inside the content
    developer: bool = False  # the template knows this role
    audio_part: str = "audio"  # the type of a part that stands for a sound

    def message(self, message: Message) -> dict[str, Any]:
        """Return a message as the dictionary that the template reads."""
        role = "system" if message.role == "developer" and not self.developer else message.role
        content = self.content(message)
        fields: dict[str, Any] = {"role": role}
        if message.reasoning and self.reasoning_key:
            fields[self.reasoning_key] = message.reasoning
        fields["content"] = [{"type": "text", "text": content}] if self.parts else content
        if message.media:
            first, *others = ({"type": "text", "text": text} for text in content.split(MEDIA_MARKER))
            parts = [first]
            for media, text in zip(message.media, others, strict=True):
                parts += [{"type": self.audio_part if media.kind == "audio" else media.kind}, text]
            fields["content"] = [part for part in parts if part.get("text") != ""]
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
            if not content and self.no_content is None:
                fields["content"] = None
        if message.name is not None:
            fields["name"] = message.name
        if message.call_id is not None:
            fields["tool_call_id"] = self._call_id(message.call_id)
        return fields

    def content(self, message: Message) -> str:
        """Return a message's text, with its reasoning in front if the template has no key for that."""
        if message.reasoning and not self.reasoning_key:
            return f"{OPEN}\n{message.reasoning}\n{CLOSE}\n\n{message.content}"
        return message.content

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.text_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _call_id(self, call_id: str) -> str:
        """Return a call's id in the form that the template accepts. A call and its result get the same short id."""
        if not self.short_ids or SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
