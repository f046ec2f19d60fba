"""Probes a chat template: renders a few tiny conversations, to find the input it expects and the stops it writes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from treadle.data.chat.control_tokens import ControlTokens
from treadle.data.chat.reasoning import CLOSE
from treadle.data.chat.template import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, RULE, THINKING, ChatTemplate
from treadle.data.messages.conversation import REASONING_KEYS, Conversation
from treadle.data.messages.parts import KINDS
from treadle.data.messages.passage import any_of
from treadle.data.rows import BadRow

LONG_ID = "call_0123456789abcdefghijklmn"  # as OpenAI writes them
# Gemma 4's first templates never print these marks, and only strip them from an answer's text.
THOUGHT_CHANNEL = ("<|channel>thought\n", "\n<channel|>")


def probe_template(
    tokenizer: Any,
    variables: Mapping[str, Any],
    stop_ids: Sequence[int],
    stop_texts: Sequence[str] = (),
    escape: bool = True,
) -> ChatTemplate:
    """Find out how the tokenizer's template works. With `escape`, control tokens in messages are read as text.

    Raise BadRow if the template cannot show even one question and its answer.
    """
    template = _probe_content(ChatTemplate(tokenizer, variables))
    template = _probe_audio(template)
    template = _probe_calls(template)
    template = _probe_reasoning(template)
    template = _probe_roles(template)
    # Only added tokens count. Ordinary text may stop generation, but it also occurs between turns, so it cannot show
    # where an answer ends.
    added = tokenizer.added_tokens_decoder
    stops = [tokenizer.decode([token]).strip() for token in stop_ids if token in added]
    template = _probe_stops(template, [stop for stop in (*stops, *stop_texts) if stop.strip()])
    return _probe_controls(template) if escape else template


def _with_format(template: ChatTemplate, **changes: Any) -> ChatTemplate:
    """Return the template with changes to its message format."""
    return replace(template, message_format=replace(template.message_format, **changes))


def _probe_content(template: ChatTemplate) -> ChatTemplate:
    """Find whether content must be a string or a list of parts."""
    plain = template.try_render(QUESTION, ANSWER)
    if QUESTION.content in plain and ANSWER.content in plain:
        return template
    if ANSWER.content in _with_format(template, parts=True).try_render(QUESTION, ANSWER):
        return _with_format(template, parts=True)
    template.render(Conversation((QUESTION, ANSWER)))  # its own error says more than ours
    raise BadRow("the chat template does not print the messages")


def _probe_audio(template: ChatTemplate) -> ChatTemplate:
    """Find what the template calls a sound. Mistral's take only OpenAI's name for it."""
    if "input_audio" not in str(template.tokenizer.chat_template):
        return template
    try:
        template.shows("audio")
    except BadRow:
        return _with_format(template, audio_part="input_audio")
    return template


def _probe_calls(template: ChatTemplate) -> ChatTemplate:
    """Find the form in which the template takes tool calls, and where it puts the tools' definitions."""
    forms = (
        _with_format(template, text_arguments=text, no_content=none) for text in (False, True) for none in ("", None)
    )
    form = next((form for form in forms if form.prints_arguments()), None)
    if form is None:
        return template
    long_id = replace(CALL, calls=(replace(CALL.calls[0], id=LONG_ID),))
    takes_any = form.try_render(QUESTION, long_id, replace(RESULT, call_id=LONG_ID), ANSWER)
    after_answer = form.try_render(QUESTION, ANSWER, FOLLOW_UP, ANSWER, tools=True).partition(ANSWER.content)[2]
    return replace(_with_format(form, short_ids=not takes_any), tools_move="probe_tool" in after_answer)


def _probe_reasoning(template: ChatTemplate) -> ChatTemplate:
    """Find how the template takes reasoning: in a field, in a think block within the content, or not at all."""
    for key in REASONING_KEYS:
        if THINKING.reasoning in _with_format(template, reasoning_key=key).try_render(QUESTION, THINKING):
            return _with_format(template, reasoning_key=key)
    for key in REASONING_KEYS:
        if marks := _marks_beside_call(_with_format(template, reasoning_key=key)):
            return replace(_with_format(template, reasoning_key=key), unprinted_marks=marks)
    source = str(template.tokenizer.chat_template)
    if THOUGHT_CHANNEL[1].strip() in source:
        return replace(_with_format(template, reasoning_key=REASONING_KEYS[0]), unprinted_marks=THOUGHT_CHANNEL)
    if "think>" not in source:
        return template
    drops = THINKING.reasoning not in template.try_render(QUESTION, THINKING)
    inline = replace(template, inline_reasoning=True, drops_reasoning=drops)
    if template.try_render(QUESTION, THINKING, upto=1).rstrip().endswith(CLOSE):  # DeepSeek V3.1 has a flag of its own
        return replace(inline, thinking_flags=(*template.thinking_flags, "thinking"))
    return inline


def _marks_beside_call(template: ChatTemplate) -> tuple[str, str] | None:
    """Return what the template writes before and after the reasoning of a call, or None if it prints none."""
    thinking = replace(template, variables={**template.variables, **dict.fromkeys(template.thinking_flags, True)})
    prompt = thinking.try_render(QUESTION, CALL, upto=1)
    call = thinking.try_render(QUESTION, CALL).removeprefix(prompt)
    text = thinking.try_render(QUESTION, replace(CALL, reasoning=THINKING.reasoning))
    opening, found, closing = text.removeprefix(prompt).removesuffix(call).partition(THINKING.reasoning)
    return (opening, closing) if found and opening and text.startswith(prompt) and text.endswith(call) else None


def _probe_roles(template: ChatTemplate) -> ChatTemplate:
    """Find whether and where the template prints system text, and whether it knows the developer role."""
    prompt = template.try_render(RULE, QUESTION, ANSWER, FOLLOW_UP, upto=4)
    template = replace(template, takes_system=RULE.content in prompt)
    if RULE.content in prompt.partition(ANSWER.content)[2]:
        answered = template.try_render(RULE, QUESTION, ANSWER)
        template = replace(template, system_place="last_question" if RULE.content in answered else "open_question")
    if re.search("""["']developer["']""", str(template.tokenizer.chat_template)):
        known = _with_format(template, developer=True)
        return (
            known if RULE.content in known.try_render(replace(RULE, role="developer"), QUESTION, ANSWER) else template
        )
    return template


def _probe_stops(template: ChatTemplate, stops: list[str]) -> ChatTemplate:
    """Find the tokens that end an answer, as the last message and before another one, and add them to `stops`."""
    special = any_of(token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special)
    last = template.try_render(QUESTION, ANSWER).partition(ANSWER.content)[2]
    earlier = template.try_render(QUESTION, ANSWER, QUESTION, ANSWER).partition(ANSWER.content)[2]
    earlier = earlier.partition(QUESTION.content)[0]
    inner = []
    if not any_of(stops).search(last) and (token := special.search(last)):
        stops.append(token[0])
    if not any_of(stops).search(earlier) and (token := special.search(earlier)):
        if any_of(stops).search(last) and token[0] in template.reasoning.closing:
            inner.append(token[0])  # gpt-oss ends both its reasoning and an earlier answer with <|end|>
        stops.append(token[0])
    call = template.try_render(QUESTION, CALL, RESULT).partition("ProbeValue")[2].partition(RESULT.content)[0]
    after_answer = next(iter(any_of(stops).findall(earlier)), None)
    after_call = next(iter(any_of(stops).findall(call)), None)
    return replace(
        template, stops=tuple(stops), inner_stops=tuple(inner), after_answer=after_answer, after_call=after_call
    )


def _probe_controls(template: ChatTemplate) -> ChatTemplate:
    """Find the control tokens that must be escaped in messages."""
    plain_turns = template.try_render(QUESTION, ANSWER, FOLLOW_UP) + template.try_render(
        RULE, QUESTION, ANSWER, FOLLOW_UP
    )
    # A template may also build a token from pieces, such as a role's name, so its source is not enough.
    written = [
        str(template.tokenizer.chat_template),
        template.try_render(QUESTION, THINKING),
        template.try_render(QUESTION, CALL, RESULT, upto=3),
    ]
    for kind in KINDS:
        with suppress(BadRow):
            written.append(template.shows(kind))
    return replace(
        template, controls=ControlTokens.find(template.tokenizer, template.stops, plain_turns, "\n".join(written))
    )
