"""A request's messages and tools, checked against OpenAI's layout and read by the code that reads training rows."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.data.chat.template import ChatTemplate
from treadle.data.formats.answer_rows import conversation_of
from treadle.data.messages.conversation import REASONING_KEYS, Conversation, read_messages
from treadle.data.rows import BadRow, brief
from treadle.serving import limits
from treadle.serving.errors import invalid, unsupported
from treadle.serving.requests.bodies import ChatBody

ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients send back whole answers, with keys such as `annotations`. Only these reach the template.
KEYS = ("role", "content", "name", "tool_call_id")
ANSWER_KEYS = ("tool_calls", "function_call", "refusal", *REASONING_KEYS)


def read_conversation(body: ChatBody) -> Conversation:
    """Return the request's messages and tools. Media are as the client gave them."""
    messages = [_message(message, f"messages.{index}") for index, message in enumerate(body.messages)]
    for index, tool in enumerate(body.tools):
        _check_tool(tool, f"tools.{index}")
    try:
        context = [message.as_context() for message in read_messages(messages, "messages")]
        return conversation_of({"tools": body.tools}, context)
    except BadRow as problem:
        raise invalid("messages", str(problem).removeprefix("messages, ")) from None


def with_variables(conversation: Conversation, body: ChatBody, template: ChatTemplate | str) -> Conversation:
    """Give the conversation the request's template variables."""
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort:
        variables = _effort_variables(body.reasoning_effort, template) | variables
    if not variables:
        return conversation
    if isinstance(template, str):
        raise unsupported("chat_template_kwargs", template)
    # Such a name would be an argument of transformers' call, and could replace the template itself.
    arguments = inspect.signature(template.tokenizer.apply_chat_template).parameters
    for name in variables:
        if name == "messages" or name in arguments:
            raise invalid("chat_template_kwargs", f"{name} is not a template's variable, and cannot be set")
    return replace(conversation, variables=variables)


def _effort_variables(effort: str, template: ChatTemplate | str) -> dict[str, Any]:
    """Return the variables that ask this template for an effort. Many can only turn reasoning on and off."""
    if isinstance(template, ChatTemplate):
        source = str(template.tokenizer.chat_template)
        flags = {flag: effort != "none" for flag in template.thinking_flags if flag in source}
        if "reasoning_effort" in source:
            return flags | {"reasoning_effort": effort}
        if flags:
            return flags
    raise unsupported("reasoning_effort", "this model's chat template has no variable for it; leave it out")


def _message(given: dict[str, Any], param: str) -> dict[str, Any]:
    role = given.get("role")
    if role not in ROLES:
        raise invalid(f"{param}.role", f"it should be one of {', '.join(ROLES)}, not {brief(role)}")
    if given.get("audio"):
        raise unsupported(f"{param}.audio", "give a sound as a part of the content, of type input_audio")
    keys = (*KEYS, *ANSWER_KEYS) if role == "assistant" else KEYS
    message = {key: given[key] for key in keys if given.get(key) is not None}
    content = message.setdefault("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        _check_count(content, f"{param}.content")
        message["content"] = [_part(part, f"{param}.content.{index}") for index, part in enumerate(content)]
    elif not isinstance(content, str):
        raise invalid(f"{param}.content", f"it should be text or a list of parts, not {brief(content)}")
    _check_count(message.get("tool_calls", []), f"{param}.tool_calls")
    return message


def _check_count(items: Any, param: str) -> None:
    if not isinstance(items, list) or len(items) > limits.MAX_PARTS:
        raise invalid(param, f"it should be a list of at most {limits.MAX_PARTS} items")


def _part(given: Any, param: str) -> dict[str, Any]:
    match given:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url:
            return {"type": "image", "url": url}
        case {"type": "input_audio", "input_audio": {"data": str(data)}} if data:
            return {"type": "audio", "url": data if data.startswith("data:") else f"data:;base64,{data}"}
    raise invalid(param, f"it should be a part of type text, image_url or input_audio, not {brief(given)}")


def _check_tool(tool: Mapping[str, Any], param: str) -> None:
    match tool:
        case {"type": "function", "function": {"name": str(name), **others}} if name:
            if not isinstance(others.get("parameters"), dict | None):
                raise invalid(f"{param}.function.parameters", "it should be a JSON schema, which is an object")
        case _:
            raise invalid(param, f"it should have the type function, and a function with a name, not {brief(tool)}")
