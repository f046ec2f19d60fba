"""Each vendor's and trainer's rows, against the stock tokenizer's encoding of that conversation in OpenAI's form."""

import base64
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import treadle
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_data import RunData


def said(role, content, **keys):
    return {"role": role, "content": content} | keys


def calling(*items, content=""):
    calls = [{"type": "function", "function": {"name": "stock", "arguments": item}} for item in items]
    return said("assistant", content, tool_calls=calls)


def stock(description="Looks up stock", item="item"):
    properties = {"item": {"type": "string", "description": item}}
    parameters = {"type": "object", "properties": properties, "required": ["item"]}
    return {"name": "stock", "description": description, "parameters": parameters}


def stock_ids(result, messages, function=None):
    tools = function and [{"type": "function", "function": function}]
    return result.encoder.tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]


LINEN, WOOL = {"item": "linen"}, {"item": "wool"}
BRIEF, QUESTION, THREE = said("system", "Be brief."), said("user", "Any linen?"), said("assistant", "Three.")
EPISODE = [QUESTION, calling(LINEN), said("tool", "3"), THREE]
CASES = {
    "anthropic": ([BRIEF, *EPISODE], stock("Looks up")),
    "gemini": ([BRIEF, said("user", "A fibre?"), said("assistant", "Flax.")], None),
    "openai_functions": (EPISODE, stock()),
    "swift_agent": (EPISODE, stock()),
    "xlam": (EPISODE[:2], stock("Looks up", "what")),
    "glaive": ([said("system", "You may call stock."), QUESTION, calling({}), *EPISODE[2:]], None),
    "hermes": (
        [said("system", "You can call these."), *EPISODE[:2], said("tool", '{"name": "stock", "content": 3}'), THREE],
        stock(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_published_rows_give_the_tokens_of_openais_form(run, qwen, samples, name):
    messages, function = CASES[name]
    result = run(samples / f"cases/{name}.jsonl", qwen)
    assert result.pairs[0][0] == stock_ids(result, messages, function)
    assert result.pairs == run([{"messages": messages, "tools": function and [function]}], qwen).pairs
    assert len(result.supervised[0]) == sum(message["role"] == "assistant" for message in messages)


# One conversation with words before two parallel calls, in each layout.
COUNT = '{"count": 3}'
PARALLEL = [BRIEF, QUESTION, calling(LINEN, WOOL, content="Looking."), *[said("tool", COUNT)] * 2, THREE]
SCHEMA = stock()["parameters"]
HEAD = {"name": "stock", "description": "Looks up stock"}
WRITTEN = [json.dumps({"name": "stock", "arguments": item}) for item in (LINEN, WOOL)]
NAMESPACES = {"functions": {"name": "functions", "tools": [stock()]}}
LAYOUTS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [HEAD | {"input_schema": SCHEMA}],
        "messages": [
            QUESTION,
            said(
                "assistant",
                [{"type": "text", "text": "Looking."}]
                + [{"type": "tool_use", "id": one["item"], "name": "stock", "input": one} for one in (LINEN, WOOL)],
            ),
            said(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "linen", "content": COUNT},
                    {"type": "tool_result", "tool_use_id": "wool", "content": [{"type": "text", "text": COUNT}]},
                ],
            ),
            THREE,
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": HEAD | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": "Any linen?"}]),
            said(
                "assistant",
                [{"text": "Looking."}]
                + [{"toolUse": {"toolUseId": one["item"], "name": "stock", "input": one}} for one in (LINEN, WOOL)],
            ),
            said(
                "user",
                [{"toolResult": {"toolUseId": n, "content": [{"json": {"count": 3}}]}} for n in ("linen", "wool")],
            ),
            said("assistant", [{"text": "Three."}]),
        ],
    },
    "Gemini": {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [json.loads(json.dumps(stock()).replace('"string"', '"STRING"'))]}],
        "contents": [
            {"parts": [{"text": "Any linen?"}]},
            {
                "role": "model",
                "parts": [{"text": "Looking."}]
                + [{"functionCall": {"name": "stock", "args": a}} for a in (LINEN, WOOL)],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": {"count": 3}}}] * 2},
            {"role": "model", "parts": [{"text": "Three."}]},
        ],
    },
    "Harmony": {
        "messages": [
            said("system", [{"type": "system_content", "reasoning_effort": "Medium"}]),
            said("developer", [{"type": "developer_content", "instructions": "Be brief.", "tools": NAMESPACES}]),
            QUESTION,
            said("assistant", "Looking.", channel="commentary"),
            *(
                said("assistant", json.dumps(a), channel="commentary", recipient="functions.stock")
                for a in (LINEN, WOOL)
            ),
            *[said("tool", COUNT, name="functions.stock", channel="commentary", recipient="assistant")] * 2,
            THREE | {"channel": "final"},
        ],
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function"} | stock()],
        "messages": [
            *PARALLEL[:2],
            said("assistant", [{"type": "output_text", "text": "Looking."}]),
            *({"type": "function_call", "name": "stock", "arguments": json.dumps(one)} for one in (LINEN, WOOL)),
            *[{"type": "function_call_output", "output": COUNT}] * 2,
            THREE,
        ],
    },
    "ms-swift": {
        "tools": json.dumps([stock()]),
        "messages": [
            *PARALLEL[:2],
            said("assistant", "Looking."),
            *(said("tool_call", text) for text in WRITTEN),
            *[said("tool_response", COUNT)] * 2,
            THREE,
        ],
    },
    "Hermes": {
        "conversations": [
            {
                "from": "system",
                "value": "Be brief. Functions are within <tools> </tools> XML tags.\n"
                f"<tools>\n{[stock()]}\n</tools>\nReturn each call within <tool_call> </tool_call> tags:\n"
                "<tool_call>\n{'arguments': <args-dict>, 'name': <function-name>}\n</tool_call>\n",
            },
            {"from": "human", "value": "Any linen?"},
            {"from": "gpt", "value": "Looking.\n" + "".join(f"<tool_call>\n{one}\n</tool_call>\n" for one in WRITTEN)},
            {"from": "tool", "value": f"<tool_response>\n{COUNT}\n</tool_response>\n" * 2},
            {"from": "gpt", "value": "Three."},
        ],
    },
    "Glaive": {
        "system": f"SYSTEM: Be brief.\n{json.dumps(stock(), indent=4)}\n",
        "chat": "USER: Any linen?\n\n\nASSISTANT: Looking."
        + "".join(f""" <functioncall> {{"name": "stock", "arguments": '{json.dumps(one)}'}}""" for one in (LINEN, WOOL))
        + f" <|endoftext|>\n\n\nFUNCTION RESPONSE: {COUNT}\n\n\nFUNCTION RESPONSE: {COUNT}\n\n\n"
        "ASSISTANT: Three. <|endoftext|>\n\n\n",
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_parallel_calls_in_each_layout_and_container(run, qwen, tmp_path, name):
    row = LAYOUTS[name]
    with (tmp_path / "pandas.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    expected = run([{"messages": PARALLEL, "tools": [stock()]}], qwen)
    assert expected.pairs[0][0] == stock_ids(expected, PARALLEL, stock())
    for rows in ([row], tmp_path / "pandas.csv"):
        result = run(rows, qwen)
        assert (result.texts, result.supervised) == (expected.texts, expected.supervised)
    assert run([row], qwen, "prompts").texts == [expected.texts[0].removesuffix("Three.<|im_end|>\n")]


def test_blocks_whose_keys_arrow_has_merged(run, qwen, tmp_path):
    table = pa.Table.from_pylist([LAYOUTS["Bedrock"]])
    pq.write_table(table, tmp_path / "rows.parquet")
    expected = run([LAYOUTS["Bedrock"]], qwen).texts
    assert run(tmp_path / "rows.parquet", qwen).texts == run(table.to_pylist(), qwen).texts == expected


def test_hermes_rows_stay_as_written_where_the_template_has_no_calls(run, samples):
    path = samples / "cases/hermes.jsonl"
    text = run(path).texts[0]
    assert all(turn["value"] in text for turn in json.loads(path.read_text())["conversations"])


def test_hermes_tools_in_a_system_column_are_listed_once(run, qwen, samples):
    row = json.loads((samples / "cases/hermes.jsonl").read_text())
    system, *turns = row["conversations"]
    text = run([row | {"system": system["value"], "conversations": turns}], qwen).texts[0]
    assert (text.count("Looks up stock"), text.count("<tool_response>")) == (1, 1)


def test_xlams_types_become_a_json_schema(run, qwen):
    parameters = {"ids": {"type": "List[int]"}, "limit": {"type": "float, optional", "default": 1.5}}
    row = {
        "query": "q",
        "answers": [{"name": "f", "arguments": {}}],
        "tools": [{"name": "f", "parameters": parameters}],
    }
    properties = {"ids": {"type": "array", "items": {"type": "integer"}}, "limit": {"type": "number", "default": 1.5}}
    assert json.dumps({"type": "object", "properties": properties, "required": ["ids"]}) in run([row], qwen).texts[0]


THOUGHTS = {
    "Harmony": [said("assistant", "Add them.", channel="analysis"), said("assistant", "4", channel="final")],
    "Harmony's parts": [said("assistant", [{"text": "Add them.", "channel": "analysis"}, {"text": "4"}])],
    "Responses": [{"type": "reasoning", "summary": [{"text": "Add them."}]}, said("assistant", "4")],
    "Responses' own text": [
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"type": "reasoning", "summary": [{"text": "Adds."}], "content": [{"text": "Add them."}]},
        said("assistant", "4"),
    ],
    "Anthropic": [said("assistant", [{"type": "thinking", "thinking": "Add them."}, {"type": "text", "text": "4"}])],
    "Bedrock": [said("assistant", [{"reasoningContent": {"reasoningText": {"text": "Add them."}}}, {"text": "4"}])],
    "Gemini": [{"role": "model", "parts": [{"text": "Add them.", "thought": True}, {"text": "4"}]}],
}


@pytest.fixture(scope="module")
def gptoss(byte_model, real_templates):
    special = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
    return byte_model(real_templates["gptoss"], special, stops=("<|return|>", "<|call|>"))


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_trained_as_reasoning(run, gptoss, name):
    result = run([{"messages": [said("user", "2+2?"), *THOUGHTS[name]]}], gptoss)
    analysis = "<|channel|>analysis<|message|>Add them.<|end|>"
    assert result.supervised == [[f"{analysis}<|start|>assistant<|channel|>final<|message|>4<|return|>"]]


def test_analysis_needs_an_answer_of_the_same_weight(run, gptoss):
    analysis, final = THOUGHTS["Harmony"]
    with pytest.raises(InputError, match=r"message 2: .*no answer follows it; add one on the channel final"):
        run([{"messages": [QUESTION, analysis]}], gptoss)
    with pytest.raises(InputError, match=r"message 3: .*their weights differ; give both the same"):
        run([{"messages": [QUESTION, analysis | {"weight": 0.5}, final]}], gptoss)
    result = run([{"messages": [QUESTION, analysis | {"weight": 0.5}, final | {"weight": 0.5}]}], gptoss)
    assert set(result.prepared.samples[0].weights) == {0, 0.5}


ANALYSIS = said("assistant", "Plan.", channel="analysis")
PREAMBLE = said("assistant", "Looking.", channel="commentary")


def test_a_preamble_between_analysis_and_a_call(run, gptoss, qwen):
    call = said("assistant", json.dumps(LINEN), channel="commentary", recipient="functions.stock")
    rows = [{"messages": [QUESTION, ANALYSIS, PREAMBLE, call]}]
    assert run(rows, gptoss).supervised[0][0].startswith("<|channel|>analysis<|message|>Plan.\n\nLooking.<|end|>")
    assert run(rows, qwen).supervised[0][0].startswith("<think>\nPlan.\n</think>\n\nLooking.\n<tool_call>")


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        ([PREAMBLE, THREE], "move the preamble to the channel analysis"),
        ([said("assistant", [{"text": "Plan.", "channel": "commentary"}, {"text": "Three."}])], "message of its own"),
        ([ANALYSIS | {"content": [{"type": "text", "text": "Plan.", "weight": 0}]}, THREE], "remove theirs"),
    ],
)
def test_a_channel_that_cannot_be_shown_is_refused(run, gptoss, answer, advice):
    with pytest.raises(InputError, match=advice):
        run([{"messages": [QUESTION, *answer]}], gptoss)
    assert "analysis<|message|>Plan." in run([{"messages": [QUESTION, ANALYSIS, THREE]}], gptoss).texts[0]


def test_the_responses_apis_instructions_are_the_system_message(run, qwen):
    result = run([{"instructions": "Be brief.", "messages": [QUESTION, THREE | {"type": "message"}]}], qwen)
    assert result.pairs[0][0] == stock_ids(result, [BRIEF, QUESTION, THREE])


def test_an_xlam_row_without_a_call_is_counted(run, qwen):
    rows = [{"query": "q", "answers": answers, "tools": "[]"} for answers in ("[]", '[{"name": "f"}]', [])]
    assert run(rows, qwen).prepared.counts.dropped == {"no supervised token": 2}


def test_an_unknown_key_about_training_is_refused_by_its_own_spelling(run, qwen, chat, tmp_path):
    rows = [chat("q", {"content": "a", "isTrainable": False}, "r", "b")]
    with pytest.raises(InputError, match=r"set keys: \{weight: isTrainable\}"):
        run(rows, qwen)
    train = {"path": tmp_path / "rows.jsonl", "keys": {"weight": "isTrainable"}}
    assert run(rows, qwen, train=[train]).supervised == [["b<|im_end|>"]]


def test_an_answer_with_loss_false_is_context(run, qwen, samples):
    result = run(samples / "cases/swift_loss_false.jsonl", qwen)
    assert result.supervised == [["4<|im_end|>"]]
    assert "assistant\n5<|im_end|>" in result.texts[0]


@pytest.mark.parametrize(
    ("keys", "columns", "weights"),
    [
        ({"loss_scale": 2}, {}, [2, 2, 1, 1]),
        ({"loss": True, "loss_scale": 0.5}, {}, [0.5, 0.5, 1, 1]),
        ({"loss": False, "loss_scale": 2}, {}, [1, 1]),
        ({"masked": True}, {}, [1, 1]),
        ({"lossScale": 0}, {}, [1, 1]),
        ({"loss-scale": 0}, {}, [1, 1]),
        ({"LOSSSCALE": 0}, {}, [1, 1]),
        ({"content": [{"type": "text", "text": "a", "lossScale": 2}]}, {}, [2, 1, 1, 1]),
        ({"content": [{"text": "a", "Weight": 2}]}, {}, [2, 1, 1, 1]),
        ({"step_loss_mask": 0}, {}, [1, 1]),
        ({"weight": 0.5}, {"loss_scale": 4}, [2, 2, 4, 4]),
        ({}, {"loss_weight": "0.25"}, [0.25] * 4),
    ],
)
def test_each_key_that_weighs_the_loss_is_honoured(run, qwen, chat, keys, columns, weights):
    sample = run([chat("q", {"content": "a"} | keys, "r", "b", **columns)], qwen).prepared.samples[0]
    assert sample.weights[sample.weights > 0].tolist() == weights


def test_a_loss_scale_does_not_make_the_users_turn_trained(run, qwen, chat):
    row = chat({"content": "q", "loss_scale": 2}, {"content": "a", "loss_scale": 2})
    weights = run([row], qwen).prepared.samples[0].weights
    assert weights[weights > 0].tolist() == [2, 2]


def test_words_before_a_call_keep_their_own_loss(run, qwen):
    messages = [QUESTION, said("assistant", "Looking.", loss=False), said("tool_call", WRITTEN[0])]
    assert run([{"messages": messages}], qwen).supervised == [[f"\n<tool_call>\n{WRITTEN[0]}\n</tool_call><|im_end|>"]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [QUESTION, THREE], "loss_scale": "last_round"}, 'the column loss_scale is "last_round"'),
        ({"text": "a", "loss_scale": 2}, "a weight of 2, which only conversations can"),
    ],
)
def test_a_rows_weight_that_cannot_be_honoured_is_refused(run, qwen, transform, row, reason):
    with pytest.raises(InputError, match=f"row 1: .*{reason}.*remove .* in a data.transform"):
        run([row], qwen)
    assert run([row], qwen, transform=transform("lambda row: row | {'loss_scale': None}")).prepared.counts.kept == 1


def test_ms_swifts_exchanges(run, qwen, chat):
    row = {"system": "s", "conversation": [{"human": "q", "assistant": "a"}, {"human": "r", "assistant": "b"}]}
    assert run([row], qwen).pairs == run([chat("q", "a", "r", "b", system="s")], qwen).pairs


def test_an_image_goes_in_front_unless_it_has_a_place(tiny_model, media, tmp_path):
    def read(rows, **data):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        data |= {"train": tmp_path / "rows.json", "workers": 0}
        recipe = {"model": {"name": tiny_model("qwen3_vl")}, "data": data, "media": {"dir": media}}
        return [sample.tokens.tolist() for sample in RunData.read(treadle.load_recipe(recipe)).train.samples]

    def asking(content, **columns):
        return {"messages": [said("user", content), THREE]} | columns

    encoded = base64.b64encode((media / "wide.png").read_bytes()).decode()
    words = {"type": "text", "text": "What?"}
    rows = [
        asking("<image>What?", images=["wide.png"]),
        asking("What?", images=["wide.png"]),
        asking("What?", image="wide.png"),
        asking([{"type": "image", "source": {"type": "base64", "data": encoded}}, words]),
        asking([{"image": {"format": "png", "source": {"bytes": encoded}}}, words]),
        asking([{"inlineData": {"mimeType": "image/png", "data": encoded}}, words]),
    ]
    expected, *others = read(rows)
    assert others == [expected] * 5
    assert read([{"prompt": "What?", "completion": "Three.", "image": "wide.png"}]) == [expected]
    assert read([{"q": "What?", "a": "Three.", "image": "wide.png"}], columns={"user": "q", "assistant": "a"}) == [
        expected
    ]
