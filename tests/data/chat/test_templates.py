"""Supervised tokens under real chat templates, and under small ones made to show one trap each."""

import json
import random
import re
from unittest import mock

import pytest
from transformers import ByT5Tokenizer, LlamaConfig

from treadle.data.chat.spans import find_passages
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow
from treadle.runtime.errors import InputError

QWEN_TOKENS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")


@pytest.fixture(scope="module")
def qwen3(byte_model, real_templates):
    return byte_model(real_templates["qwen3"], QWEN_TOKENS)


def test_reasoning_that_history_drops_gets_its_own_sequence(run, samples, qwen3):
    result = run(samples / "reasoning.jsonl", qwen3)
    assert result.supervised[2:] == [
        ["<think>\n36 minus 7 is 29.\n</think>\n\n29.<|im_end|>"],
        ["<think>\n10 times 3 is 30, and 2 times 3 is 6.\n</think>\n\n36.<|im_end|>"],
    ]
    messages = json.loads((samples / "reasoning.jsonl").read_text().splitlines()[2])["messages"]
    stock = result.encoder.tokenizer.apply_chat_template
    assert result.texts[2:] == [stock(messages, tokenize=False), stock(messages[:2], tokenize=False)]
    assert (result.prepared.counts.kept, result.prepared.counts.notes) == (3, {"extra sequence": 1})
    assert run(samples / "reasoning_inline.jsonl", qwen3).pairs == result.pairs


def test_think_blocks_are_whole_and_not_trained_where_the_prompt_supplies_them(run, chat, qwen3):
    assert run([chat("q", "why\n</think>\n\nso")], qwen3).supervised == [["<think>\nwhy\n</think>\n\nso<|im_end|>"]]
    assert run([chat("q", "so")], qwen3).supervised == [["<think>\n\n</think>\n\nso<|im_end|>"]]
    result = run([chat("q", "so")], qwen3, template_args={"enable_thinking": False})
    assert result.supervised == [["so<|im_end|>"]]
    assert result.texts[0].count("<think>") == 1


def test_a_variable_that_the_template_never_reads_is_reported(run, chat, qwen3):
    warnings = run([chat("q", "so")], qwen3, template_args={"enable_think": False}).prepared.warnings
    assert warnings == ["the chat template never reads data.template_args.enable_think"]
    with pytest.raises(InputError, match=r"data\.template_args: tokenize"):
        run([chat("q", "so")], qwen3, template_args={"tokenize": True})
    assert not run([chat("q", "so")], qwen3, template_args={"enable_thinking": True}).prepared.warnings


def test_one_bos_and_a_fixed_date(run, chat, byte_model, real_templates):
    model = byte_model(real_templates["llama3_2"], ["<|eot_id|>"], adds_bos=True)
    result = run([chat("q", "a")], model)
    stock = result.encoder.tokenizer.apply_chat_template(chat("q", "a")["messages"], date_string="01 Jan 2026")
    assert result.pairs[0][0] == stock["input_ids"]
    assert result.texts[0].count("<s>") == 1
    assert result.encoder.tokenizer.decode(result.encoder.stop_ids) == "</s><|eot_id|>"
    assert result.encoder.tokenizer.chat_template == real_templates["llama3_2"]


def test_arguments_stay_as_written(run, chat, qwen3):
    written = ['{"a": 1}', '{"b": 2}', '{"a": "x"}', '{"z": null, "a": [1.5, "é"]}']
    rows = [chat("q", {"tool_calls": [{"function": {"name": "f", "arguments": json.loads(a)}}]}) for a in written]
    assert [re.search(r'"arguments": (.*)\}', text)[1] for text in run(rows, qwen3).texts] == written


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3", "mistral_large_4"])
def test_every_spelling_of_a_call_gives_the_same_tokens(run, samples, byte_model, real_templates, name):
    model = byte_model(real_templates[name], stops=stops_of(name))
    expected = run(samples / "tools_object_args.jsonl", model)
    assert "écru" in expected.supervised[2][0]
    assert '\\"' not in expected.supervised[2][0]
    written = run(samples / "tools_sharegpt.json", model).supervised
    assert [re.sub(r"call_?\w+", "", str(spans)) for spans in written] == [
        re.sub(r"call_?\w+", "", str(spans)) for spans in expected.supervised[:3]
    ]
    raw = (samples / "tools_string_args.jsonl").read_bytes()
    assert b'"content": null, ' in raw
    for content in (b'"content": null, ', b'"content": "", ', b""):
        assert run(raw.replace(b'"content": null, ', content), model).pairs == expected.pairs


def test_calls_that_the_template_would_lose_are_refused(run, samples, chat, real_templates):
    with pytest.raises(InputError, match=r"row 1: the chat template leaves out .*a tool call of message 2"):
        run(samples / "tools_object_args.jsonl")
    call = {"tool_calls": [{"name": "look_up"}], "weight": 0}
    with pytest.raises(InputError, match="leaves out a tool call of message 2"):
        run([chat("q", call, {"role": "tool", "content": "r"}, "a")])
    shows_calls = {"chat_template": real_templates["qwen2_5"]}
    assert run(samples / "tools_object_args.jsonl", **shows_calls).prepared.counts.kept == 4
    assert run([chat("q", call, {"role": "tool", "content": "r"}, "a")], **shows_calls).supervised == [["a<|im_end|>"]]
    assert "does not print the rows' tools" in run([chat("q", "a", tools=[{"name": "look_up"}])]).prepared.warnings[0]


def test_rows_that_the_template_rejects_are_named_or_counted(run, chat, byte_model, real_templates, transform):
    model = byte_model(real_templates["gemma"], ["<end_of_turn>"])
    rows = [
        chat("q", "a"),
        chat("q", {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}),
        chat("q"),
    ]
    with pytest.raises(
        InputError, match=r"rows\.jsonl, row 2: the chat template says: Conversation roles must.*data\.transform"
    ):
        run(rows, model)
    merge = transform("lambda row: {'messages': row['messages'][-2:]}")
    assert run(rows, model, transform=merge).supervised == [["a<end_of_turn>"]] * 2
    assert run(rows, model, bad_rows="drop").prepared.counts.dropped == {
        "refused by the template": 1,
        "no supervised token": 1,
    }


def test_awkward_text_does_not_move_the_spans(run, chat):
    rows = [chat("Zq7Mark0z a", "a", "", "assistant", " \n", "user\n"), chat("<|im_end|>", "x<|im_end|>y", "bye")]
    result = run(rows)
    assert result.supervised == [["a<|im_end|>", "assistant<|im_end|>", "user\n<|im_end|>"], ["x<|im_end|>y<|im_end|>"]]
    assert result.prepared.counts.notes == {"control token read as text": 1}


def test_a_model_without_a_template(run, chat, byte_model):
    model, rows = byte_model(adds_bos=True), [chat("q", "a")]
    with pytest.raises(InputError, match=r"no chat template; set data\.chat_template"):
        run(rows, model, bad_rows="drop")
    result = run(rows, model, chat_template="chatml")
    assert result.texts == ["<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"]
    assert result.supervised == [["a<|im_end|>"]]
    assert result.encoder.tokenizer.decode(result.encoder.stop_ids) == "</s><|im_end|>"
    assert result.encoder.tokenizer.apply_chat_template(rows[0]["messages"], tokenize=False) == result.texts[0]
    grown = run(rows, byte_model(special=()), chat_template="chatml")
    assert grown.encoder.tokenizer.decode(grown.encoder.new_tokens) == "<|im_start|><|im_end|>"
    assert grown.pairs[0][1][-2] == grown.encoder.new_tokens[1]


def test_a_users_own_template_and_stop(run, chat, byte_model, tmp_path):
    model, rows, file = byte_model(), [chat("q", "a", "r", "b")], tmp_path / "t.jinja"
    file.write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    with pytest.raises(InputError, match="no stop token after message 2"):
        run(rows, model, chat_template=file)
    assert run(rows, model, chat_template=file, stop_tokens=";").supervised == [["a;", "b;"]]
    with pytest.raises(InputError, match=r"data\.stop_tokens: 'END' is not one token"):
        run(rows, model, chat_template=file, stop_tokens="END")
    added = run(rows, model, chat_template=file, stop_tokens=["END", ";"], add_tokens="END").encoder
    assert added.tokenizer.decode(added.stop_ids) == "</s>END;"
    (tmp_path / "broken.jinja").write_text("{% for")
    for name in ("broken.jinja", "absent.jinja"):
        with pytest.raises(InputError, match=rf"data\.chat_template: .*{name}: "):
            run(rows, model, chat_template=tmp_path / name)
    assert run(rows, model, chat_template="chatml").supervised == [["a<|im_end|>", "b<|im_end|>"]]


def test_a_tokenizer_without_offsets(run, chat, tmp_path):
    LlamaConfig(vocab_size=384, eos_token_id=1).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model\.name: .*tokenizer"):
        run([chat("q", "a")], tmp_path)
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}</s>{% endfor %}{{ '[' * add_generation_prompt }}"
    tokenizer.save_pretrained(tmp_path)
    result = run([chat("q", "thé", "r", "b")], tmp_path)
    assert not result.encoder.tokenizer.is_fast
    assert result.supervised == [["thé</s>", "b</s>"]]
    spelt = run([chat("q</s>", "a", "r", "b" * 50)], tmp_path, max_length=20, overlong="turns")
    assert (spelt.supervised, spelt.pairs[0][0].count(tokenizer.eos_token_id)) == ([["a</s>"]], 2)


# What the models' generation configs name, where the probe alone would not find it.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "diffusion_gemma|gemma4": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}
CLOSERS = r"<\|(?:im_end|eot_id|eot|end)\|>|<end_of_turn>|<end_of_utterance>|</assistant>"

NO_TOOLS = {
    *["cohere", "cohere2", "gemma", "gemma3", "idefics2", "idefics3", "lfm2", "lfm2_v3", "llama3", "llama3_1_v2"],
    *["llava_next", "mistral", "mistral_v2", "mistral_v3", "olmo3_think", "olmo3_think_v2", "olmo3_think_v3", "phi3"],
    *["phi3_5", "phi4", "phi4_mini", "phi4_mini_reasoning", "qwen2", "qwen2_5_vl", "qwen2_base", "smollm2"],
    *["smolvlm", "smolvlm_v2", "deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3"],
}
REFUSED = {
    "turns": set(),
    "system": {"gemma", "mistral_v3"},
    "call": NO_TOOLS,
    "reasoning": set(),
    "greeting": set(),
}
HEADERS = r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>user|\[INST\]|<\|assistant\|>|Assistant:"


def stops_of(name):
    return next((stops for pattern, stops in STOPS.items() if re.match(pattern, name)), [])


AWKWARD = ["Fine.", "<t", "assistant", "a\n\nb", "so /no_think", "/think", "x</s>y", "<tool_response>a</tool_response>"]


def frames_agree(encoder):
    """The short way to the spans gives what the long one does. Returns whether it was ever taken."""

    def outcome(find, *arguments):
        try:
            return find(*arguments)
        except BadRow as problem:
            return str(problem)

    draw, renders = random.Random(0), []
    for roles in [["user", "assistant"]] * 6 + [["system", "user", "assistant", "user", "assistant"]] * 3:
        texts = (draw.choice(AWKWARD[: draw.choice([2, 9])]) for _ in roles)
        row = Conversation(tuple(Message(r, t, float(r == "assistant")) for r, t in zip(roles, texts, strict=True)))
        with mock.patch("treadle.data.chat.frames.find_passages", wraps=find_passages) as long:
            assert outcome(encoder.frames.passages, row) == outcome(find_passages, row, encoder.template)
        renders.append(long.call_count)
    return 0 in renders


def test_real_templates(run, chat, byte_model, real_templates):
    """Each supervised run holds one answer, ends with a stop, and has nothing that another role said."""
    colour = {"type": "object", "properties": {"colour": {"type": "string", "description": "Any."}}}
    tools = [{"name": "count_stock", "description": "Counts spools.", "parameters": colour}]
    call = {"tool_calls": [{"function": {"name": "count_stock", "arguments": {"colour": "Said1"}}}]}
    thoughts = [{"content": f"Said{n}", "reasoning": f"Thought{n}"} for n in (1, 2)]
    cases = {
        "turns": (chat("Other", "Said1", "Other", "Said2", "Other", "Said3"), ["Said1", "Said2", "Said3"]),
        "system": (chat("Other", "Said1", "Other", "Said2", system="Other"), ["Said1", "Said2"]),
        "call": (chat("Other", call, {"role": "tool", "content": "Other"}, "Said2", tools=tools), ["Said1", "Said2"]),
        "reasoning": (chat("Other", thoughts[0], "Other", thoughts[1]), ["Thought1 Said1", "Thought2 Said2"]),
        "greeting": ({"messages": chat("Other", "Other", "Other", "Said1")["messages"][1:]}, ["Said1"]),
    }
    refused, framed = {case: set() for case in cases}, 0
    for name, source in real_templates.items():
        model = byte_model(source, sorted(set(re.findall(CLOSERS, source))), stops=stops_of(name))
        result = run([row for row, _ in cases.values()], model, bad_rows="drop")
        stops = tuple(result.encoder.tokenizer.decode([stop]) for stop in result.encoder.stop_ids)
        stops += ("<|end|>",) if name == "gptoss" else ()  # it ends an earlier answer, but not generation
        origins = [(result.prepared.samples.origin(i)[1], spans) for i, spans in enumerate(result.supervised)]
        for number, (case, (_, expected)) in enumerate(cases.items(), 1):
            spans = [span for origin, spans in origins if origin == number for span in spans]
            if not spans:
                refused[case].add(name)
                continue
            assert sorted(" ".join(re.findall(r"Other|Said\d|Thought\d", s)) for s in spans) == expected, (name, case)
            assert all(span.endswith(stops) and not re.search(HEADERS, span) for span in spans), (name, spans)
        framed += frames_agree(result.encoder)
    assert len(real_templates) > 100
    assert framed > 80
    assert refused == REFUSED


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_1", ["assistant<|eot_id|>", "<table><|eot_id|>"]),
        ("mistral", [" assistant</s>", " <table></s>"]),
        ("phi3", ["assistant<|end|>", "<table><|end|>"]),
        ("smolvlm", [" assistant<end_of_utterance>", " <table><end_of_utterance>"]),
        ("glm4_7", ["</think>assistant<|user|>", "</think><table><|user|>"]),
        ("olmo3_think", ["assistant<|im_end|>", "<table></s>"]),
        ("gptoss", ["<|channel|>final<|message|>assistant<|end|>", "<|channel|>final<|message|><table><|return|>"]),
    ],
)
def test_exact_spans(run, chat, byte_model, real_templates, name, expected):
    model = byte_model(real_templates[name], re.findall(CLOSERS, real_templates[name]), stops=stops_of(name))
    assert run([chat("assistant", "assistant", "q", "<table>")], model).supervised == [expected]


def test_two_answers_in_a_row(run, chat, byte_model, real_templates):
    model = byte_model(real_templates["olmo3_instruct"])
    assert run([chat("q", "a", {"role": "assistant", "content": "b"})], model).supervised == [["b</s>"], ["a</s>"]]


def test_a_second_call_that_vanishes_is_noticed(run, samples, byte_model, real_templates):
    model = byte_model(real_templates["gptoss"], ["<|end|>"], stops=stops_of("gptoss"))
    with pytest.raises(InputError, match=r"row 4: the chat template leaves out .*a tool call of message 2"):
        run(samples / "tools_object_args.jsonl", model)
    assert (
        run(
            samples / "tools_object_args.jsonl",
            model,
            chat_template=real_templates["qwen2_5"],
            stop_tokens="<|im_end|>",
            add_tokens="<|im_end|>",
        ).prepared.counts.kept
        == 4
    )


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen2_5", "<|im_start|>system"),
        ("gemma3", "<s><start_of_turn>user\n<end_of_turn>\n<start_of_turn>model\nHello"),
    ],
)
def test_a_greeting_is_context(run, samples, byte_model, real_templates, name, start):
    model = byte_model(real_templates[name], re.findall(CLOSERS, real_templates[name]))
    result = run(samples / "cases" / "greeting_first.jsonl", model)
    assert [[re.sub(CLOSERS, "$", span) for span in spans] for spans in result.supervised] == [["Flax.$"]]
    assert "Hello, how can I help?" in result.texts[0]
    assert result.texts[0].startswith(start)


def test_a_system_message_that_the_template_refuses_can_be_folded(run, chat, byte_model, real_templates):
    model, rows = byte_model(real_templates["mistral_v3"]), [chat("q", "a", system="Rule.")]
    with pytest.raises(InputError, match=r"row 1: .*set data\.system_role: fold"):
        run(rows, model)
    assert run(rows, model, system_role="fold").texts == ["<s>[INST] Rule.\n\nq [/INST]a</s>"]


def moving_template(condition):
    """Like Mistral's: tools go before the last question, the system text goes into it, and call ids must be short."""
    return (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set ns = namespace(asked=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and loop.index == ns.asked %}[TOOLS]{{ tools | tojson }}{% endif %}"
        "[INST]{% if system and " + condition + " %}{{ system }}|{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "[CALL {{ call.id }}]{{ call.function | tojson }}{% endfor %}</s>"
        "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }}]{{ m.content }}[/RESULT]{% endif %}{% endfor %}"
    )


@pytest.mark.parametrize("condition", ["loop.last", "loop.index == ns.asked"])
def test_each_answer_follows_the_system_text_as_at_inference(run, samples, chat, byte_model, condition):
    model = byte_model(moving_template(condition))
    result = run(samples / "cases" / "mistral_system.jsonl", model)
    assert result.texts == ["[INST]Speak as a weaver.|A fibre?[/INST]Flax.</s>"]
    assert result.supervised == [["Flax.</s>"]]

    result = run([chat("q", "a", "r", "b", system="Rule."), chat("q", "a", "r", "b")], model)
    assert result.texts == [
        "[INST]q[/INST]a</s>[INST]Rule.|r[/INST]b</s>",
        "[INST]Rule.|q[/INST]a</s>",
        "[INST]q[/INST]a</s>[INST]r[/INST]b</s>",
    ]
    assert result.supervised == [["b</s>"], ["a</s>"], ["a</s>", "b</s>"]]


def test_call_ids_are_replaced_where_the_template_wants_nine_characters(run, samples, byte_model):
    model, case = byte_model(moving_template("loop.last")), samples / "cases" / "mistral_openai_call_id.jsonl"
    ((call,),) = run(case, model).supervised
    assert re.fullmatch(r'\[CALL [A-Za-z0-9]{9}\]\{"name": "fly", "arguments": \{"height": 1\}\}</s>', call)

    messages = json.loads(case.read_text())["messages"]
    messages.append({"role": "tool", "content": "Done.", "tool_call_id": messages[1]["tool_calls"][0]["id"]})
    messages += [{"role": role, "content": "x"} for role in ("assistant", "user", "assistant")]
    result = run([{"messages": messages, "tools": [{"name": "fly"}]}], model)
    assert f"[RESULT {call[6:15]}]" in result.texts[0]
    # The call is learned with the tools before it.
    assert (result.supervised, result.texts[1][:7]) == ([["x</s>"], [call, "x</s>"]], "[TOOLS]")
    assert len(run([{"messages": messages, "system": "Rule."}], model).texts) == 3


def test_the_work_is_linear_in_the_turns(run, chat, qwen3):
    def rendered(turns, answer, **settings):
        tokenizer = run([chat("q", "a")], qwen3, **settings).encoder.tokenizer
        with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            result = run([chat(*["q", answer] * turns)], qwen3, overlong="turns", **settings)
        return sum(len(call.args[0]) for call in render.call_args_list), result

    messages, result = rendered(300, "a", max_length=8192)
    assert messages < 30 * 300  # one rendering for each answer would make 300 x 300
    assert result.supervised == [["a<|im_end|>"] * 299 + ["<think>\n\n</think>\n\na<|im_end|>"]]
    messages, result = rendered(300, {"content": "a", "reasoning": "t"}, max_length=100)
    assert messages < 30 * 300
    # An earlier exchange has 23 tokens and the last has 30, so four make 99.
    assert result.supervised == [["<think>\nt\n</think>\n\na<|im_end|>"]] * 4
    assert sorted(len(ids) for ids, _ in result.pairs) == [30, 53, 76, 99]


def test_a_switch_early_in_a_long_conversation_still_counts(run, chat, byte_model):
    template = (
        "{% set head = 'A!' if '/loud' in messages[0].content else 'A' %}"
        "{% for m in messages %}{{ 'U' if m.role == 'user' else head }}{{ m.content }}</s>{% endfor %}"
        "{{ head if add_generation_prompt }}"
    )
    assert run([chat("/loud", "a", *["q", "a"] * 30)], byte_model(template)).supervised == [["a</s>"] * 31]
