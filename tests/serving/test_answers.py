"""Reading answers: reasoning, tool calls and stop strings, whole and streamed. A script plays the model."""

import asyncio
import contextlib
import functools
import json
from dataclasses import replace

import openai
import pytest
from trl.chat_template_utils import gemma4_template

import served
from served import HELLO, said
from treadle.data.chat import call_formats
from treadle.sampling.sampler import Completion
from treadle.serving import generation
from treadle.serving.handler import Handler

PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": ["integer", "null"]},
    "metric": {"type": "boolean"},
    "fields": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Weather.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_time", "description": "Time.", "parameters": {"properties": {}}}},
]
ARGUMENTS = {"city": "São Paulo {1}", "zip": "1234", "days": 3, "metric": True, "fields": ["wind", "rain"]}
CALL = ("get_weather", ARGUMENTS)
HERMES = f"<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': ARGUMENTS})}\n</tool_call>"


@pytest.fixture(scope="module")
def speaking():
    """Return a client of a model with this template that says this text, with its script."""
    handlers = {}
    model_with = functools.cache(served.model_with)

    def speak(template, text, kind=Handler):
        script = served.Script(model_with(template), text)
        handlers["episode"] = script.handler = kind(model_with(template), script)
        return served.client_of(f"{url}/episode"), script

    with served.serving(handlers.get) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "LONGEST_PAUSE", 0)  # so that a stream has about a chunk for each token
        yield speak


def both(client, **settings):
    whole = said(client, False, **settings)
    assert said(client, True, **settings) == whole
    return whole


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ("qwen2_5", " Grüße, 世界 🧶 <s> \n", "", " Grüße, 世界 🧶 <s> \n"),
        ("qwen2_5", "a<|im_start|>b <think>c</think>", "", "ab <think>c</think>"),
        ("qwen2_5", "<thin", "", "<thin"),
        ("qwen3", "<think>\nOne </thin two.\n</think>\n\nIt is 4.\n", "One </thin two.", "It is 4.\n"),
        ("qwen3", "<think>\n\n</think>\n\n4", "", "4"),
        ("qwen3_thinking_2507", "Add.\n</think>\n\n4", "Add.", "4"),
        ("qwen3_thinking_2507", "It never ends </", "It never ends </", ""),
        ("mistral_medium_3_5", "[THINK]Add.[/THINK]4", "Add.", "4"),
        ("gptoss", "<|channel|>final<|message|>4", "", "4"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>4",
            "Add.",
            "4",
        ),
    ],
)
@pytest.mark.parametrize("tools", [openai.omit, TOOLS], ids=["", "tools"])
def test_reasoning_is_kept_apart_and_other_text_is_as_written(template, text, reasoning, content, tools, speaking):
    client, _ = speaking(template, text)
    assert both(client, tools=tools) == (reasoning, content, [], "stop")


@pytest.mark.parametrize(
    "template",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "qwen3_coder_v2",  # which writes a list as Python does
        "llama3_1",
        "glm4moe",
        "deepseekv3_v6",
        "mistral_medium_3_5",
        "lfm2_2_5",
        "gemma4",
    ],
)
def test_a_call_is_read_as_the_template_writes_it(template, speaking):
    client, script = speaking(template, "")
    call = {"id": "abcdefghi", "type": "function", "function": {"name": CALL[0], "arguments": ARGUMENTS}}
    if template.startswith("deepseek"):
        call["function"]["arguments"] = json.dumps(ARGUMENTS)
    render = functools.partial(script.tokenizer.apply_chat_template, tools=TOOLS, tokenize=False)
    text = render([*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}])
    script.text = text.removeprefix(render(HELLO, add_generation_prompt=True)).partition("<|im_end|>")[0]
    assert both(client, tools=TOOLS) == ("", "", [CALL], "tool_calls")


@pytest.mark.parametrize(
    ("template", "text", "settings", "expected"),
    [
        (
            "qwen3",
            f"<think>Try {HERMES}</think>\nWait.\n{HERMES}",
            {},
            (f"Try {HERMES}", "Wait.", [CALL], "tool_calls"),
        ),
        ("qwen2_5", HERMES * 2, {}, ("", "", [CALL, CALL], "tool_calls")),
        ("qwen2_5", HERMES * 2, {"parallel_tool_calls": False}, ("", "", [CALL], "tool_calls")),
        ("qwen2_5", f" {{}}}}{HERMES}", {"tool_choice": TOOLS[1]}, ("", "", [("get_time", {})], "tool_calls")),
        ("qwen2_5", HERMES, {"tool_choice": "none"}, ("", HERMES, [], "stop")),
        ("qwen2_5", 'So <tool_call>{"name": ', {}, ("", 'So <tool_call>{"name": ', [], "stop")),
        ("qwen2_5", HERMES, {"max_tokens": 20}, ("", HERMES[:20], [], "length")),
        ("llama3_1", 'Use {"a": 1}.', {}, ("", 'Use {"a": 1}.', [], "stop")),
        (
            "gemma4",
            "<|channel>thought\nAsk.\n<channel|><|tool_call>call:get_time{}<tool_call|>"
            '<|tool_call>call:a-b{x y:[{z:None},<|"|>,k:"None"\\\n<|"|>], <|"|>n:<|"|>:-1.5}<tool_call|>',
            {},
            (
                "Ask.",
                "",
                [("get_time", {}), ("a-b", {"x y": [{"z": None}, ',k:"None"\\\n'], "n:": -1.5})],
                "tool_calls",
            ),
        ),
        ("gemma4", '<|tool_call>call:f{a:<|"|>b}<tool_call|>', {}, ("", "call:f{a:b}", [], "stop")),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{}",
            {},
            ("Ask.", "", [("get_time", {})], "tool_calls"),
        ),
    ],
)
def test_only_whole_calls_outside_the_reasoning_count(template, text, settings, expected, speaking):
    assert both(speaking(template, text)[0], tools=TOOLS, **settings) == expected


@pytest.mark.parametrize(
    ("template", "name", "start", "rest"),
    [
        ("qwen2_5", None, 'assistant\n<tool_call>\n{"name": "', 'get_time", "arguments": {}}\n</tool_call>'),
        ("qwen2_5", "get_time", '<tool_call>\n{"name": "get_time", "arguments":', " {}}\n</tool_call>"),
        ("qwen3_5_think", "get_time", "<think>\n\n</think>\n\n<tool_call>\n<function=get_time>\n", "</function>"),
    ],
)
def test_a_demanded_call_is_begun_in_the_prompt(template, name, start, rest, speaking):
    client, script = speaking(template, rest)
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    assert both(client, tools=TOOLS, tool_choice=choice) == ("", "", [("get_time", {})], "tool_calls")
    assert script.tokenizer.decode(script.requests[0].prompt).endswith(start)


@pytest.mark.parametrize("schema", [None, {}, {"properties": []}, {"properties": {"days": {"type": [{}], "anyOf": 1}}}])
def test_any_schema_will_do(schema, speaking):
    client, _ = speaking("qwen3_coder", "<tool_call><function=f><parameter=days>\n3\n</parameter></function>")
    tools = [{"type": "function", "function": {"name": "f"} | ({} if schema is None else {"parameters": schema})}]
    assert said(client, False, tools=tools)[2] == [("f", {"days": "3"})]


def test_another_format_is_left_to_the_tokenizers_own_parser():
    model = served.model_with("gemma4")
    tokenizer = model.encoder.tokenizer
    tokenizer.chat_template = tokenizer.chat_template.replace("call:", "run!")
    assert "not in a form that treadle can read" in model.parser
    model = replace(model)
    tokenizer.response_template = json.loads(json.dumps(gemma4_template).replace("call:", "run!"))
    script = served.Script(model, "<|tool_call>run!get_weather{days:3}<tool_call|>")
    with served.serving(Handler(model, script)) as url:
        assert both(served.client_of(url), tools=TOOLS) == ("", "", [("get_weather", {"days": 3})], "tool_calls")


def test_broken_calls_are_not_read_again_and_again(monkeypatch):
    tries = []
    decode = call_formats.DECODER.raw_decode
    monkeypatch.setattr(call_formats.DECODER, "raw_decode", lambda *given: tries.append(1) or decode(*given))
    assert not list(call_formats.json_calls('{"a":' * 10_000))
    assert len(tries) == call_formats.MAX_MALFORMED


@pytest.mark.parametrize(
    ("text", "stop", "content"),
    [
        ("one EN two END three", ["END"], "one EN two "),
        ("aaab", ["aab", "x"], "a"),
        ("世界界", "界界", "世"),
        ("it ends in EN", ["END"], "it ends in EN"),
        ("a<|im_start|>b", ["start|>b"], "a"),
    ],
)
def test_no_piece_of_a_stop_string_is_sent(text, stop, content, speaking):
    client, _ = speaking("qwen2_5", text)
    assert both(client, stop=stop)[1] == content
    chunks = list(client.completions.create(model="any", prompt="Say", stop=stop, max_tokens=99, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == content
    assert len(chunks) > 1


def test_words_arrive_before_the_answer_has_ended(speaking):
    client, script = speaking("qwen3", f"<think>Hm.</think>Wait. {HERMES}")
    script.held = True
    words = ""
    with client.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, stream=True) as chunks:
        while words != "Wait.":
            words += next(chunks).choices[0].delta.content or ""
        script.held = False
        assert [chunk.choices[0].delta.content for chunk in chunks] == [None]


def test_the_clients_own_helper_puts_several_choices_together(speaking):
    client, _ = speaking("qwen2_5", "Hi.")
    with client.chat.completions.stream(model="any", messages=HELLO, n=2, logprobs=True) as events:
        choices = events.get_final_completion().choices
    assert [(one.message.role, one.message.content) for one in choices] == [("assistant", "Hi.")] * 2
    assert [[entry.token for entry in one.logprobs.content] for one in choices] == [[*"Hi.", "<|im_end|>"]] * 2


def test_a_stream_has_none_of_a_block_that_reaches_past_max_tokens():
    model = served.model_with(mask=0)
    tokens = model.encoder.tokenizer.encode("Hi there")

    async def fill_a_block(request):
        request.on_tokens(0, Completion(tokens))
        await asyncio.sleep(0.05)
        return [Completion(tokens[: request.max_tokens], truncated=True)]

    with served.serving(Handler(model, fill_a_block)) as url:
        assert said(served.client_of(url), True, max_tokens=2) == ("", "Hi", [], "length")


class Recording(Handler):
    async def prepare(self, call):
        self.asked = call.prompt
        return self.model.request(replace(call, seed=5, max_tokens=999), [7, 8, 9])

    def record(self, call, request, completions, messages):
        self.recorded = (request, completions, messages)


@pytest.mark.parametrize("stream", [False, True])
def test_a_handler_decides_the_tokens_and_sees_the_message_that_comes_back(stream, speaking):
    client, script = speaking("qwen3", f"<think>\nHm.\n</think>\n\nWait.\n{HERMES}", Recording)
    ask = {"model": "any", "messages": HELLO, "tools": TOOLS, "max_tokens": 1}
    with client.chat.completions.stream(**ask) if stream else contextlib.nullcontext() as events:
        reply = events.get_final_completion() if stream else client.chat.completions.create(**ask)
    request, (completion,), (message,) = script.handler.recorded
    assert (request.prompt, request.seed) == ([7, 8, 9], 5)
    assert script.tokenizer.decode(completion.before_stop) == script.text

    said(client, False, messages=[*HELLO, reply.choices[0].message.model_dump()], tools=TOOLS)
    assert script.handler.asked.messages[-1] == message
    assert script.handler.recorded[2] == [message]  # with the same ids for its calls
