"""Bakes what treadle does outside a chat template into the template's own Jinja.

Each setting becomes a few statements before the source. A template that needs none stays as it is, byte for byte.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from treadle.data.chat.portable.jinja_syntax import UNDEFINED, either, literal, with_optional_parameters, with_preamble
from treadle.data.chat.reasoning import CLOSE, OPEN
from treadle.data.chat.template import ANSWER, FOLLOW_UP, QUESTION, RULE, THINKING, ChatTemplate, with_clock
from treadle.data.formats.answer_rows import ALPACA
from treadle.data.formats.prompting import Prompting
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow
from treadle.recipe.sections.data import PromptFormat

CHATS = ((QUESTION,), (RULE, QUESTION), (QUESTION, ANSWER, FOLLOW_UP))  # on which a variable is tried

# llama.cpp sets these on every request, asked or not, so a default would never apply. The values stand for its own.
LLAMA_CPP_VARIABLES = {"enable_thinking": True, "date_string": "ProbeDate", "datetime": "ProbeTime"}
LLAMA_CPP_TOKENS = ("bos_token", "eos_token")  # it sets no other token, and makes these up if the model has none
LLAMA_CPP_UNDEFINED = ("tools", "documents")  # in a request without them. transformers makes them none

HAS_SYSTEM = "messages[0]['role'] in ['system', 'developer']"

# llama.cpp joins the system message to the question itself, unless it sees the template read that message.
DROP_SYSTEM = f"""\
{{%- if messages | length > 1 and {HAS_SYSTEM} %}}
    {{%- set dropped_system = messages[0]['content'] %}}
    {{%- set messages = messages[1:] %}}
{{%- endif %}}"""

# A message's content is a string, or a list of parts.
TEXT_OF = """\
{%- macro text_of(content) %}
    {{- content if content is string else content | map(attribute='text') | join }}
{%- endmacro %}"""

FOLD_SYSTEM = f"""\
{{%- if messages | length > 1 and {HAS_SYSTEM} %}}
    {{%- set folded = text_of(messages[0]['content']) + '\\n\\n' %}}
    {{%- set question = messages[1]['content'] %}}
    {{%- if messages[1]['role'] != 'user' %}}
        {{%- set messages = [{{'role': 'user', 'content': messages[0]['content']}}] + messages[1:] %}}
    {{%- else %}}
        {{%- if question is string %}}
            {{%- set folded = folded + question %}}
        {{%- elif question[0]['type'] == 'text' %}}
            {{%- set folded = [{{'type': 'text', 'text': folded + question[0]['text']}}] + question[1:] %}}
        {{%- else %}}
            {{%- set folded = [{{'type': 'text', 'text': folded}}] + question %}}
        {{%- endif %}}
        {{%- set messages = [{{'role': 'user', 'content': folded}}] + messages[2:] %}}
    {{%- endif %}}
{{%- endif %}}"""

SYSTEM_ROLE_STATEMENTS = {"keep": (), "drop": (DROP_SYSTEM,), "fold": (TEXT_OF, FOLD_SYSTEM)}


def with_settings(source: str, variables: Mapping[str, Any], system_role: str) -> str:
    """Return a template's source with the variables, the clock and the `data.system_role` of training."""
    return with_preamble([*_defaults(source, variables), *SYSTEM_ROLE_STATEMENTS[system_role]], with_clock(source))


def self_contained(template: ChatTemplate, prompting: Prompting) -> str:
    """Return the one template that a GGUF file holds, which also makes up for what llama.cpp does otherwise."""

    def bake(tools: list[Any] | None) -> str:
        source = template.tokenizer.get_chat_template(None, tools)
        statements = [
            *_defaults(source, _other_tokens(template.tokenizer) | dict(template.variables)),
            *_defaults(source, {name: None for name in LLAMA_CPP_UNDEFINED if _must_be_defined(template, name)}),
            *(f"{{%- set {name} = {value} %}}" for name, value in fixed_variables(template).items()),
            *_system_statements(template, prompting),
            *_ignored_system(template, prompting),
            *_greeting(template),
            *_think_blocks(template),
            *_reasoning_asks_for_more(template),
        ]
        return with_preamble(statements, with_clock(with_optional_parameters(source)))

    plain = bake(None)
    with_tools = bake([])
    return plain if with_tools == plain else either("tools", with_tools, plain)


def fixed_variables(template: ChatTemplate) -> dict[str, str]:
    """Return the variables with which llama.cpp would change the prompt, each with its Jinja value in training."""
    missing_tokens = [name for name in LLAMA_CPP_TOKENS if getattr(template.tokenizer, name) is None]
    fixed = {}
    for name, value in (LLAMA_CPP_VARIABLES | dict.fromkeys(missing_tokens, "ProbeToken")).items():
        if _prompts(replace(template, variables={**template.variables, name: value})) != _prompts(template):
            # Assigning a name that nothing defines makes the variable undefined again.
            fixed[name] = literal(template.variables[name]) if name in template.variables else UNDEFINED
    return fixed


def without_template(prompting: Prompting, start: str, space: str = "") -> str:
    """Return a template that writes the last question in the prompt format, or as raw text, after the text `start`.

    `space` follows `start` unless the prompt begins with it. Alpaca's input, for which a chat has no place, is the
    variable `input`.
    """
    layout = ALPACA if isinstance(prompting.prompt_format, str) else prompting.prompt_format
    layout = layout or PromptFormat(text="{instruction}").model_copy(update={"system": ""})
    return f"""\
{TEXT_OF}
{{%- set system = text_of(messages[0]['content']) if {HAS_SYSTEM} else {literal(prompting.system or "")} %}}
{{%- set input = input or '' %}}
{{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}}
{{%- set instruction = text_of(questions[-1]['content']) if questions else '' %}}
{{%- set prompt = ({_filled(layout.text)}) if input else ({_filled(layout.without_input or layout.text)}) %}}
{{%- if system %}}
    {{%- set prompt = {_filled(layout.system)} + prompt %}}
{{%- endif %}}
{{%- if not prompt.startswith({literal(start)}) %}}
    {{{{- {literal(start)} if prompt.startswith({literal(space)}) else {literal(start + space)} }}}}
{{%- endif %}}
{{{{- prompt }}}}
{{%- if messages[-1]['role'] == 'assistant' and not add_generation_prompt %}}
    {{{{- text_of(messages[-1]['content'] or '') + eos_token }}}}
{{%- endif %}}"""


def _filled(text: str) -> str:
    """Return a prompt format's text as a Jinja expression, with a variable for each of its fields."""
    parts = re.split(r"\{(instruction|input|system)\}", text)
    return " + ".join(part if index % 2 else literal(part) for index, part in enumerate(parts) if part) or "''"


def _defaults(source: str, variables: Mapping[str, Any]) -> Iterator[str]:
    """Give each variable that the source names its value, unless the caller gives another."""
    for name, value in variables.items():
        if name.isidentifier() and re.search(rf"\b{name}\b", source):
            yield f"{{%- set {name} = {name} if {name} is defined else {literal(value)} %}}"


def _other_tokens(tokenizer: Any) -> dict[str, Any]:
    """Return the tokens that only transformers gives a template by name, such as `pad_token`."""
    return {name: token for name, token in tokenizer.special_tokens_map.items() if name not in LLAMA_CPP_TOKENS}


def _must_be_defined(template: ChatTemplate, name: str) -> bool:
    """Return whether a prompt changes if this variable is undefined, where it is none in training."""
    source = with_clock(template.tokenizer.get_chat_template(None, None))

    def prompt(chat: tuple[Message, ...], *statements: str) -> str | None:
        messages = list(map(template.message_format.message, chat))
        options = {"add_generation_prompt": True, "tokenize": False, **template.variables}
        with suppress(Exception):  # a template is a program, and may fail in any way
            text = with_preamble(statements, source)
            return str(template.tokenizer.apply_chat_template(messages, chat_template=text, **options))
        return None

    return any(prompt(chat) != prompt(chat, f"{{%- set {name} = {UNDEFINED} %}}") for chat in CHATS)


def _prompts(template: ChatTemplate) -> list[str]:
    """Render a few prompts, to tell whether a variable matters."""
    return [template.try_render(*chat, upto=len(chat), tools=tools) for chat in CHATS for tools in (False, True)]


def _system_statements(template: ChatTemplate, prompting: Prompting) -> Iterator[str]:
    """Do what `with_system` does. A system message that is dropped anyway is not written into the template."""
    if prompting.system and prompting.system_role != "drop":
        message = literal(template.message_format.message(Message("system", prompting.system)))
        yield f"{{%- set messages = messages if {HAS_SYSTEM} else [{message}] + messages %}}"
    yield from SYSTEM_ROLE_STATEMENTS[prompting.system_role]


def _ignored_system(template: ChatTemplate, prompting: Prompting) -> Iterator[str]:
    """Keep llama.cpp from showing the model a system message that its template passes over."""
    ignored = template.try_render(RULE, QUESTION, upto=2) == template.try_render(QUESTION, upto=1)
    if ignored and prompting.system_role == "keep":
        yield DROP_SYSTEM


def _greeting(template: ChatTemplate) -> Iterator[str]:
    """Put an empty question before the assistant's greeting, where `ChatTemplate.adapt` does."""
    opener = literal(template.message_format.message(Message("user", "")))
    for first, system in enumerate([(), (RULE,)]):
        greeting = (*system, ANSWER, QUESTION)
        adapted = template.adapt(Conversation(greeting)).messages
        if len(adapted) > len(greeting) and template.try_render(*adapted, upto=len(adapted)):
            after_system = f"{HAS_SYSTEM} and messages | length > 1 and " if system else ""
            yield (
                f"{{%- if {after_system}messages[{first}]['role'] == 'assistant' %}}\n"
                f"    {{%- set messages = messages[:{first}] + [{opener}] + messages[{first}:] %}}\n"
                "{%- endif %}"
            )


def _think_blocks(template: ChatTemplate) -> Iterator[str]:
    """Move an answer's think block to the field for reasoning, if the template would leave it in the text."""
    key = template.message_format.reasoning_key
    chat = (QUESTION, replace(ANSWER, content=f"{OPEN}\n{THINKING.reasoning}\n{CLOSE}\n\n{ANSWER.content}"), FOLLOW_UP)
    try:
        adapted = template.adapt(Conversation(chat)).messages
    except BadRow:
        return
    if not key or template.try_render(*chat, upto=3) == template.try_render(*adapted, upto=3):
        return
    yield f"""\
{{%- set adapted = namespace(messages=[]) %}}
{{%- for message in messages %}}
    {{%- set text = (message['content'] or '') if message['role'] == 'assistant' else '' %}}
    {{%- if text is not string %}}
        {{%- set text = text[0]['text'] if text | length == 1 and text[0]['type'] == 'text' else '' %}}
    {{%- endif %}}
    {{%- if text.lstrip().startswith('{OPEN}') and '{CLOSE}' in text %}}
        {{%- set thought = text.split('{CLOSE}')[0].split('{OPEN}')[-1] | trim %}}
        {{%- set answer = text.split('{CLOSE}')[1:] | join('{CLOSE}') | trim %}}
        {{%- set plain = {{'role': 'assistant', 'content': answer, '{key}': thought}} %}}
        {{%- set calls = message['tool_calls'] %}}
        {{%- set calling = {{'role': 'assistant', 'content': answer, '{key}': thought, 'tool_calls': calls}} %}}
        {{%- set adapted.messages = adapted.messages + [calling if calls else plain] %}}
    {{%- else %}}
        {{%- set adapted.messages = adapted.messages + [message] %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- set messages = adapted.messages %}}"""


def _reasoning_asks_for_more(template: ChatTemplate) -> Iterator[str]:
    """Turn thinking on after an answer that has reasoning, as `ChatTemplate.variables_for` does."""
    key = template.message_format.reasoning_key or "reasoning_content"
    for flag in template.thinking_flags:
        thinking = replace(template, variables={flag: True, **template.variables})
        if _prompts(thinking) != _prompts(template):
            yield f"""\
{{%- set earlier = namespace(thought=false) %}}
{{%- for message in messages if message['role'] == 'assistant' %}}
    {{%- set block = (message['content'] if message['content'] is string else '').split('{CLOSE}') %}}
    {{%- if message['{key}'] or (block | length > 1 and block[0].replace('{OPEN}', '') | trim) %}}
        {{%- set earlier.thought = true %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- if earlier.thought and {flag} is not defined %}}
    {{%- set {flag} = true %}}
{{%- endif %}}"""
