"""Think blocks, under templates that ignore, strip, prefill or have a field for them."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

import tiny
import treadle
from treadle.runtime.errors import InputError

R1_END = "<\uff5cend▁of▁sentence\uff5c>"
R1_ASSISTANT = "<\uff5cAssistant\uff5c>"
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
MENTION = "It writes </think> and then answers."


@pytest.fixture(scope="module")
def qwen3(byte_model, real_templates):
    return byte_model(real_templates["qwen3"], ["<|im_start|>", "<|im_end|>", "<think>", "</think>"])


@pytest.fixture(scope="module")
def r1(byte_model, real_templates):
    return byte_model(real_templates["deepseek_r1_distill"], stops=[R1_END])


@pytest.fixture(scope="module")
def gptoss(byte_model, real_templates):
    return byte_model(real_templates["gptoss"], HARMONY, stops=["<|return|>", "<|call|>"])


def test_text_trains_as_written_where_the_template_has_no_reasoning(run, samples, chat, qwen):
    assert run(samples / "cases" / "think_text.jsonl", qwen).supervised == [
        ["<think>Add them.</think><answer>4</answer><|im_end|>"],
        [f"{MENTION}<|im_end|>"],
    ]
    answers = ["<think> is its tag.", "<think></think>4", "Add.\n</think>4"]
    assert run([chat("q", answer) for answer in answers], qwen).supervised == [[f"{a}<|im_end|>"] for a in answers]


def test_an_answer_that_only_names_the_tag_is_not_cut_there(run, chat, qwen3, r1):
    result = run([chat("q", MENTION)], qwen3)
    assert result.supervised == [[f"<think>\n\n</think>\n\n{MENTION}<|im_end|>"]]
    assert result.pairs[0][0].count(result.encoder.tokenizer.convert_tokens_to_ids("</think>")) == 1
    assert run([chat("q", f"<think>\nt</think>{MENTION}")], r1).supervised == [[f"t</think>{MENTION}{R1_END}"]]


MENTIONS = [
    "Use **</think>** to end.",
    "结束标记是</think>\uff0c然后回答。",
    "The tag is:\n```\n</think>\n```",
    "It ends with the tag.</think> is that tag.",
    "The closing tag is </think>\nWrite it last.",
    "</think> is the closing tag.",
    "The tag is:\n</think>",
]


def test_a_closing_tag_alone_ends_reasoning_only_where_a_model_would_write_it(run, chat, qwen3, gptoss):
    rows = [chat("q", text) for text in MENTIONS]
    assert run(rows, gptoss).supervised == [[f"<|channel|>final<|message|>{text}<|return|>"] for text in MENTIONS]
    assert run(rows, qwen3).supervised == [[f"<think>\n\n</think>\n\n{text}<|im_end|>"] for text in MENTIONS]

    calls = {"tool_calls": [{"name": "f"}]}
    written = [
        ("So 4\n</think>\n\na", {"reasoning": "So 4", "content": "a"}),
        ("So 4</think>\r\na", {"reasoning": "So 4", "content": "a"}),
        ("So 4.</think>a", {"reasoning": "So 4.", "content": "a"}),
        ("So 4. </think> <answer>a", {"reasoning": "So 4.", "content": "<answer>a"}),
        ("```\n4\n```\n</think>\na", {"reasoning": "```\n4\n```", "content": "a"}),
        ({"content": "So 4\n</think>"} | calls, {"reasoning": "So 4"} | calls),
    ]
    inline, keyed = ([chat("q", answer) for answer in answers] for answers in zip(*written, strict=True))
    assert run(inline, qwen3).texts == run(keyed, qwen3).texts


def test_gemma_4_reasons_in_its_own_channel_under_every_template(run, chat, byte_model, real_templates):
    """v5 prints the reasoning of every last answer itself, v2 prints none, and the others only that of a call."""
    tokens = {"special": ["<|channel>", "<channel|>"], "stops": ["<turn|>", "<|tool_response>"]}
    turns = chat("q", {"content": "a", "reasoning": "Old"}, "r", "<think>New</think>b")
    call = {"content": "", "reasoning": "Old", "tool_calls": [{"function": {"name": "f", "arguments": {"i": 1}}}]}
    episode = chat("q", call, {"role": "tool", "content": "r"}, {"content": "b", "reasoning": "New"})
    old, new = (f"<|channel>thought\n{thought}\n<channel|>" for thought in ("Old", "New"))
    for name in ("gemma4_v5", "gemma4_v2", "gemma4", "gemma4_v7"):
        model = byte_model(real_templates[name], **tokens)
        result = run([turns], model)
        assert result.supervised == [[f"{new}b<turn|>"], [f"{old}a<turn|>"]]
        stock = result.encoder.tokenizer.apply_chat_template
        prompt = stock(turns["messages"][:3], add_generation_prompt=True, tokenize=False, enable_thinking=True)
        assert result.texts[0] == f"{prompt}{new}b<turn|>\n"
        sample = result.prepared.samples[0]
        assert result.encoder.reasoning.decode(sample.tokens[sample.response].tolist()) == "<think>\nNew\n</think>b"

        result = run([episode], model)
        answer, called = sorted((span for spans in result.supervised for span in spans), key=len)
        assert result.texts[0].endswith(f"{new}b<turn|>\n")
        assert answer.endswith("New\n<channel|>b<turn|>")  # after a result, v5's prompt opens the channel
        assert called.startswith(f"{old}<|tool_call>call:f{{i:1}}<tool_call|>")


def test_marks_that_a_template_prints_only_beside_a_call_serve_every_answer(run, chat, byte_model):
    template = (
        "{% for m in messages %}[{% if m.tool_calls %}{{ '(' + m.thinking + ')' if m.thinking }}"
        "{{ m.tool_calls | tojson }}{% endif %}{{ m.content }}</s>{% endfor %}{{ '[' * add_generation_prompt }}"
    )
    assert run([chat("q", {"content": "a", "reasoning": "t"})], byte_model(template)).supervised == [["(t)a</s>"]]


def test_reasoning_is_refused_where_the_prompt_has_closed_the_channel(run, chat, byte_model, real_templates):
    model = byte_model(real_templates["gemma4_v7"], stops=["<turn|>"])
    rows = [chat("q", {"content": "a", "reasoning": "Plan"})]
    off = {"enable_thinking": False}
    with pytest.raises(InputError, match=r"the reasoning of message 2; .*set data\.reasoning: drop"):
        run(rows, model, template_args=off)
    assert run(rows, model, template_args=off, reasoning="drop").supervised == [["a<turn|>"]]


def test_reasoning_that_the_template_strips_is_trained_after_its_prompt(run, samples, chat, r1):
    result = run(samples / "cases" / "r1_reasoning.jsonl", r1)
    assert result.supervised == [[f"Add them.\n</think>\n\n4{R1_END}"]]
    assert result.texts[0].endswith(f"2+2?{R1_ASSISTANT}<think>\nAdd them.\n</think>\n\n4{R1_END}")
    spellings = [
        "Add them.\n</think>\n\n4",
        "<think>Add them.\n</think>\n\n4",
        {"content": "4", "thinking": "Add them."},
    ]
    assert run([chat("2+2?", answer) for answer in spellings], r1).pairs == result.pairs * 3


@pytest.mark.parametrize("first", ["<think>\ns\n</think>\n\na", {"content": "a", "reasoning_content": "s"}])
def test_each_turn_has_the_history_that_inference_gives_it(run, chat, r1, first):
    row = chat("q", first, "r", "<think>\nt\n</think>\n\nb")
    result = run([row], r1)
    assert result.supervised == [[f"t\n</think>\n\nb{R1_END}"], [f"s\n</think>\n\na{R1_END}"]]
    for text, (answer,), asked in zip(result.texts, result.supervised, (3, 1), strict=True):
        stock = result.encoder.tokenizer.apply_chat_template
        assert text == stock(row["messages"][:asked], add_generation_prompt=True, tokenize=False) + answer


def test_a_template_whose_thinking_is_off_by_default_is_asked_to_think(run, chat, byte_model, real_templates):
    model = byte_model(real_templates["deepseekv3_v5"], stops=[R1_END])
    result = run([chat("q", "<think>t</think>a"), chat("q", "a")], model)
    assert [text.partition(R1_ASSISTANT)[2] for text in result.texts] == [
        f"<think>t</think>a{R1_END}",
        f"</think>a{R1_END}",
    ]
    assert result.supervised == [[f"t</think>a{R1_END}"], [f"a{R1_END}"]]


def weighted(*texts):
    return [{"type": "text", "text": text, "weight": weight} for text, weight in zip(texts, (0, 1), strict=True)]


@pytest.mark.parametrize(
    ("answer", "message", "mended"),
    [
        ({"content": "<think>t"}, "never closes it; end its reasoning", {"content": "<think>t</think>a"}),
        ({"content": "<think>s</think>a", "reasoning": "t"}, "keep one", {"content": "a", "reasoning": "t"}),
        (
            {"content": weighted("<think>t</think>", "a")},
            "move the reasoning to the key reasoning_content",
            {"content": weighted("", "a"), "reasoning_content": "t"},
        ),
    ],
)
def test_a_block_that_cannot_be_read_is_refused(run, chat, qwen3, answer, message, mended):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        run([chat("q", answer)], qwen3)
    assert run([chat("q", mended)], qwen3).supervised == [["<think>\nt\n</think>\n\na<|im_end|>"]]


def test_the_end_of_the_reasoning_does_not_stop_generation(make_recipe, samples, gptoss, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(gptoss)
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|return|>", "<|call|>"])
    tiny.build("qwen2", vocab_size=len(tokenizer), eos_token_id=stops).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [json.loads((samples / "cases" / "gptoss_thinking.jsonl").read_text())]
    run = treadle.train(make_recipe(tmp_path / "model", rows, train={"steps": 1}, batch={"rows": 1})).folder
    assert GenerationConfig.from_pretrained(run / "model").eos_token_id == stops


def test_a_call_that_no_stop_ends_is_refused_for_that(run, chat, byte_model, real_templates):
    model = byte_model(real_templates["gptoss"], [*HARMONY, "<|call|>"], stops=["<|return|>"])
    rows = [chat("q", {"reasoning": "Plan", "tool_calls": [{"name": "look_up"}]})]
    with pytest.raises(InputError, match=r"no stop token after message 2, .*name it in data\.stop_tokens"):
        run(rows, model)
    assert run(rows, model, stop_tokens="<|call|>").supervised[0][0].endswith("{}<|call|>")


def test_an_answer_in_harmonys_own_markup_is_refused(run, chat, gptoss):
    with pytest.raises(InputError, match=r"row 1: the chat template says: You have passed .* in the 'thinking' field"):
        run([chat("q", "<|channel|>analysis<|message|>t<|end|>")], gptoss)
    assert "analysis<|message|>t<|end|>" in run([chat("q", {"content": "a", "thinking": "t"})], gptoss).texts[0]


@pytest.mark.parametrize(
    ("model", "thought", "plain", "prefill"),
    [
        ("gptoss", "<think>t</think>a", "a", ""),
        ("qwen3", "<think>\nt\n</think>\n\na", "<think>\n\n</think>\n\na", ""),  # its tags are special tokens here
        ("r1", "t\n</think>\n\na", "a", "<think>\n"),
    ],
)
def test_sampled_reasoning_is_read_as_a_think_block(request, run, chat, model, thought, plain, prefill):
    result = run([chat("q", {"content": "a", "reasoning": "t"}), chat("q", "a")], request.getfixturevalue(model))
    marks, (first, second) = result.encoder.reasoning, result.prepared.samples
    assert [marks.decode(sample.tokens[sample.response].tolist()) for sample in (first, second)] == [thought, plain]
    assert marks.prefill(first.tokens[: first.response.start].tolist()) == prefill
