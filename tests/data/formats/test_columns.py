"""Columns that belong in the prompt, dotted paths, messages saved as text, and `data.transform`."""

import csv
import json

import numpy as np
import pytest

from treadle.runtime.errors import InputError

KINDS = ("answers", "pairs", "labelled", "prompts")


def asked(system, question):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def write_csv(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_system_column_is_used_beside_a_mapping(run, qwen, samples):
    path = samples / "cases/system_column.csv"
    prompt = asked("Sort each ticket.", "The invoice is wrong.")
    assert run(path, qwen, columns={"user": "ticket", "assistant": "triage"}).texts == [f"{prompt}billing<|im_end|>\n"]
    assert run(path, qwen, "prompts", columns={"user": "ticket"}).texts == [prompt]
    assert "Sort" not in run(path, qwen, "prompts", columns={"user": "ticket", "system": False}).texts[0]


def test_dollys_context_is_in_the_prompt(run, qwen, samples):
    for columns in (None, {"user": "instruction", "assistant": "response"}):
        result = run(samples / "cases/dolly_context.jsonl", qwen, columns=columns)
        assert "user\nWhen did the mill open?\nThe mill at Eastbrook opened in 1871.<|im_end|>" in result.texts[0]
        assert result.supervised == [["In 1871.<|im_end|>"]]
        assert result.prepared.summary()[1].endswith("(not used: category)")


@pytest.mark.parametrize("reads", KINDS)
@pytest.mark.parametrize(
    ("prompt", "mapping"),
    [
        ({"system": "s", "instruction": "q", "context": "c"}, None),
        ({"System Prompt": "s", "ask": "q", "Context": "c"}, "ask"),
        ({"system_message": "s", "ask": "q", "input": "c"}, "ask"),
        ({"system": "s", "ask": "q\nc", "context": "c"}, "ask"),
        ({"system": "s", "task": {"turns": ["q"]}, "contexts": ["c"]}, "task.turns.0"),
        ({"system": "s", "prompt": "q", "context": "c"}, None),
        ({"system": "s", "prompt": "q", "input": "c"}, None),
        ({"system": "s", "ask": "q", "input": "c", "output": "a"}, "ask"),
        ({"System Instruction": "s", "instruction": "q", "context": "['c']"}, None),
        ({"system": "s", "ask": [{"role": "user", "content": "q\nc"}]}, "ask"),
        ({"system": "s", "prompt": [{"role": "user", "content": "q\nc"}]}, None),
    ],
)
def test_every_objective_builds_the_same_prompt(run, qwen, reads, prompt, mapping):
    answer = "completion" if "prompt" in prompt else "output" if "instruction" in prompt else "reply"
    answers = {"pairs": {"chosen": "a", "rejected": "b"}, "labelled": {answer: "a", "label": True}}
    columns = mapping and {"user": mapping} | ({"assistant": answer} if reads in ("answers", "labelled") else {})
    result = run([prompt | answers.get(reads, {answer: "a"})], qwen, reads, columns=columns)
    assert result.texts[0].removesuffix("a<|im_end|>\n") == asked("s", "q\nc")


def test_raw_text_gets_its_context_in_front(run, qwen):
    assert run([{"context": "c", "prompt": "q:", "completion": " a"}], qwen).texts == ["c\nq: a</s>"]


def test_a_context_that_is_no_text_stays_beside_a_finished_prompt(run, qwen):
    assert run([{"prompt": "q:", "context": {"tests": []}}], qwen, "prompts").texts == ["q:"]


def test_a_text_prompt_has_its_input_and_its_history(run, qwen, chat):
    assert run([{"prompt": "q:", "input": "c", "completion": " a"}], qwen).texts == ["c\nq: a</s>"]
    row = {"prompt": "q", "history": [["Hi", "Yo"]], "completion": "a", "chosen": "a", "rejected": "b"}
    expected = run([chat("Hi", "Yo", "q", "a")], qwen).texts[0]
    assert run([row], qwen, "pairs").texts[0] == expected
    assert run([row], qwen, "prompts").texts[0] + "a<|im_end|>\n" == expected
    assert run([row | {"rejected": None}], qwen).texts[0] == expected


def test_a_context_joins_the_question_that_whole_conversations_repeat(run, qwen, chat):
    row = {"context": "c", "prompt": "q", "chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]}
    assert run([row], qwen, "pairs").texts == run([chat("q\nc", "a"), chat("q\nc", "b")], qwen).texts


@pytest.mark.parametrize("column", ["input", "context"])
def test_a_column_is_left_out_only_if_the_file_quotes_it(run, qwen, column):
    def questions(*pairs):
        result = run(
            [{"q": question, column: text} for question, text in pairs], qwen, "prompts", columns={"user": "q"}
        )
        return [text.split("user\n")[1].partition("<|im_end|>")[0] for text in result.texts]

    task = "Say whether the word is a noun."
    words = ["word", "run", "he", 21, "noun", "a", "is"]
    assert questions(*((task, word) for word in words)) == [f"{task}\n{word}" for word in words]
    assert questions((task, "noun")) == [f"{task}\nnoun"]
    quoting = [(f"Double {number}.", number) for number in range(10)]
    assert questions(*quoting, ("Double it.", 10)) == [*(question for question, _ in quoting), "Double it.\n10"]


def test_a_system_text_is_left_out_only_if_the_file_quotes_it(run, qwen):
    assert run([{"system": "French", "prompt": "French fries"}], qwen, "prompts").texts == [
        asked("French", "French fries")
    ]
    assert run([{"system": "French", "prompt": "French\nfries"}], qwen, "prompts").texts == ["French\nfries"]


@pytest.mark.parametrize("reads", KINDS)
@pytest.mark.parametrize(
    ("column", "key"),
    [({"input": [3, 1]}, "input"), ({"history": "Smoker"}, "history"), ({"image": "x.png"}, "images")],
)
def test_a_column_that_is_not_for_the_model_can_be_switched_off(run, qwen, reads, column, key):
    answers = {"pairs": {"chosen": "a", "rejected": "b"}, "labelled": {"output": "a", "label": "1.0"}}
    rows = [{"system": "s", "instruction": "q"} | column | answers.get(reads, {"output": "a"})]
    with pytest.raises(InputError, match=rf"row 1: .*data\.columns\.{key}: false"):
        run(rows, qwen, reads, workers=0)
    assert run(rows, qwen, reads, columns={key: False}).texts[0].removesuffix("a<|im_end|>\n") == asked("s", "q")


def test_an_input_can_be_mapped_alone(run, qwen, chat):
    rows = [{"instruction": "q", "context": {"text": "c"}, "output": "a"}]
    assert run(rows, qwen, columns={"input": "context.text"}).pairs == run([chat("q\nc", "a")], qwen).pairs


@pytest.mark.parametrize("reads", ["pairs", "prompts"])
def test_a_column_of_messages_is_advised_as_the_prompt(run, advised, qwen, chat, reads):
    rows = [{"context": chat("Hi", "Yo", "q")["messages"], "chosen": "a", "rejected": "b"}]
    columns = advised("prompt", rows, qwen, reads)["columns"]
    expected = run([chat("Hi", "Yo", "q", "a")], qwen).texts[0]
    assert run(rows, qwen, reads, columns=columns).texts[0] in (expected, expected.removesuffix("a<|im_end|>\n"))


def test_whole_texts_are_not_advised_a_column_that_they_lack(run, qwen, transform):
    rows = [{"chosen": "Human: q Assistant: a", "rejected": "Human: q Assistant: b"}]
    (warning,) = run(rows, qwen, "pairs").prepared.warnings
    assert warning.endswith("make chosen and rejected lists of messages in a data.transform")
    turns = "[{'role': 'user', 'content': text[7]}, {'role': 'assistant', 'content': text[-1]}]"
    mend = transform(f"lambda row: {{name: {turns} for name, text in row.items()}}")
    assert not run(rows, qwen, "pairs", transform=mend).prepared.warnings


@pytest.mark.parametrize("column", ["weight", "train", "trainable"])
def test_a_row_can_switch_itself_off(run, qwen, chat, tmp_path, column):
    rows = [chat("q", "bad") | {column: False}, chat("q", "good") | {column: 1}]
    table = write_csv(tmp_path / "rows.csv", rows[0], *(row.values() for row in rows))
    assert run(rows, qwen).supervised == run(table, qwen).supervised == [["good<|im_end|>"]]


def test_a_rows_weight_is_a_measurement_or_is_refused(run, qwen, chat, transform):
    rows = [chat("q", "a") | {"weight": 0.5, "train": "ICE 7"}]
    with pytest.raises(InputError, match=r"row 1: the column weight is 0\.5.*rename it to loss_weight.*remove"):
        run(rows, qwen)
    for made, weight in [("{'loss_weight': row['weight']}", 0.5), ("{}", 1)]:
        mend = transform(f"lambda row: {{'messages': row['messages']}} | {made}")
        assert run(rows, qwen, transform=mend).prepared.samples[0].weights.max() == weight
    measured = run([*rows, chat("q", "b") | {"weight": 70}, chat("q", "c") | {"weight": 0}], qwen).prepared
    assert (measured.counts.kept, measured.summary()[1].endswith("(not used: weight, train)")) == (3, True)


@pytest.mark.parametrize("weight", [{"loss": False}, {"loss_scale": 0}, {"train": False}, {"weight": 0}])
def test_a_prompt_with_a_weight_is_refused(run, qwen, transform, weight):
    rows = [{"prompt": "good"}, {"prompt": "bad"} | weight]
    with pytest.raises(InputError, match=r"row 2: the row has a weight of 0.*return None for the row"):
        run(rows, qwen, "prompts")
    assert run(rows, qwen, "prompts", transform=transform("lambda row: None if len(row) > 1 else row")).texts == [
        "good"
    ]


@pytest.mark.parametrize(
    ("column", "advice", "columns"),
    [
        ({"context": {"text": "c"}}, r"data\.columns\.input: context\.KEY", {"input": "context.text"}),
        ({"context": {"text": "c"}}, r"data\.columns\.input: false", {"input": False}),
        ({"system": 7}, r"data\.columns\.system: false", {"system": False}),
        ({"tools": ["saw"]}, r"data\.columns\.tools: false", {"tools": False}),
    ],
)
def test_a_prompt_column_that_cannot_be_read_is_refused_with_a_way_on(run, qwen, column, advice, columns):
    rows = [{"q": "q", "a": "a"} | column]
    mapping = {"user": "q", "assistant": "a"}
    with pytest.raises(InputError, match=f"row 1: .*{advice}"):
        run(rows, qwen, columns=mapping)
    question = "q\nc" if columns.get("input") else "q"
    assert f"user\n{question}<|im_end|>" in run(rows, qwen, columns=mapping | columns).texts[0]


def test_a_late_system_text_among_raw_prompts_is_not_passed_over(run, qwen):
    rows = [{"prompt": "q", "completion": "a"}] * 100 + [{"prompt": "q", "completion": "a", "system": "s"}]
    with pytest.raises(InputError, match=r"row 101: has the column system.*data\.columns\.user"):
        run(rows, qwen)
    assert run(rows, qwen, columns={"user": "prompt", "assistant": "completion"}).texts[-1].startswith(asked("s", "q"))


def test_data_system_reaches_a_prompt_format(run, qwen, tmp_path):
    train = [{"path": tmp_path / "rows.jsonl", "prompt_format": {"text": "{instruction}=", "system": "{system} "}}]
    assert run([{"instruction": "q", "output": "a"}], qwen, train=train, system="s").texts == ["s q=a</s>"]


def test_an_empty_instruction_column_is_still_alpaca(run, qwen, chat, tmp_path):
    path = write_csv(tmp_path / "rows.csv", ["instruction", "output"], ["", "a"])
    with pytest.raises(InputError, match='row 2: the column "instruction" is missing or null; fill it in'):
        run(path, qwen)
    expected = run([chat("q", "a")], qwen).pairs
    assert run(write_csv(path, ["instruction", "output"], ["q", "a"]), qwen).pairs == expected
    assert run(write_csv(path, ["instruction", "input", "output"], ["", "q", "a"]), qwen).pairs == expected


def test_verls_rows_keep_their_nested_columns_for_the_rewards(run, qwen, samples):
    path = samples / "cases/verl.jsonl"
    prompt = run(path, qwen, "prompts").prepared.with_prompts().prompts[0]
    assert (prompt.for_rewards[0]["content"], prompt.row["reward_model"]["ground_truth"]) == ("2+2?", "4")
    result = run(path, qwen, columns={"prompt": "prompt", "completion": "reward_model.ground_truth"})
    assert result.supervised == [["4<|im_end|>"]]


def test_messages_that_pandas_saved_are_messages(run, qwen, chat, samples, tmp_path):
    assert run(samples / "cases/pandas_messages.csv", qwen).pairs == run([chat("Hi", "Hello")], qwen).pairs
    row = chat("It's \"茶\",\n'a' 'b'\\", {"content": "None", "weight": None}, "And?", "True")
    expected = run([row], qwen).pairs
    for cell in (repr(row["messages"]), str(np.array(row["messages"])), json.dumps(row["messages"])):
        assert run(write_csv(tmp_path / "rows.csv", ["messages"], [cell]), qwen).pairs == expected
        assert run([{"messages": cell}], qwen).pairs == expected


USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("reads", "row", "columns"),
    [
        ("answers", {"prompt": "Hi", "completion": [ANSWER]}, None),
        ("answers", {"prompt": "Hi", "completion": ANSWER}, None),
        ("answers", {"instruction": [USER], "output": [ANSWER]}, None),
        ("answers", {"q": "Hi", "a": [ANSWER]}, {"user": "q", "assistant": "a"}),
        ("answers", {"q": [USER], "a": [ANSWER]}, {"prompt": "q", "completion": "a"}),
        ("answers", {"q": {"text": "Hi"}, "a": ["Hello"]}, {"user": "q.text", "assistant": "a.0"}),
        ("prompts", {"q": [USER]}, {"user": "q"}),
        ("pairs", {"prompt": "Hi!", "chosen": [USER, ANSWER], "rejected": [USER, ANSWER | {"content": "No"}]}, None),
    ],
)
def test_a_table_from_pandas_is_read_as_its_jsonl_is(run, qwen, chat, tmp_path, reads, row, columns):
    expected = run([chat("Hi", "Hello")], qwen).texts[0].removesuffix("Hello<|im_end|>\n" * (reads == "prompts"))
    for rows in ([row], write_csv(tmp_path / "rows.csv", row, row.values())):
        assert run(rows, qwen, reads, columns=columns).texts[0] == expected


def test_a_table_from_pandas_gets_the_advice_that_its_jsonl_gets(run, advised, qwen, chat, tmp_path):
    expected = run([chat("Hi", "Hello")], qwen).pairs
    path = write_csv(tmp_path / "rows.csv", ["question", "answer"], [[USER], [ANSWER]])
    assert run(path, qwen, columns=advised("not known", path, qwen)["columns"]).pairs == expected
    write_csv(path, ["prompt", "completion"], [[USER | {"role": "buyer"}], [ANSWER | {"role": "agent"}]])
    with pytest.raises(InputError, match=r'unknown role "buyer".*keys: \{roles'):
        run(path, qwen)
    train = [{"path": path, "keys": {"roles": {"buyer": "user", "agent": "assistant"}}}]
    assert run(path, qwen, train=train).pairs == expected


def test_a_whole_conversation_does_not_follow_its_own_question(run, qwen, chat):
    rows = [{"q": "Hi", "a": [USER, ANSWER]}]
    with pytest.raises(InputError, match=r"holds a whole conversation.*data\.columns\.messages"):
        run(rows, qwen, columns={"user": "q", "assistant": "a"})
    assert run(rows, qwen, columns={"messages": "a"}).pairs == run([chat("Hi", "Hello")], qwen).pairs


def test_code_in_a_cell_is_refused_and_not_run(run, qwen, tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w').name"
    with pytest.raises(InputError, match="row 1: prompt is the text"):
        run([{"prompt": f"[{{'role': 'user', 'content': {code}}}]", "completion": "a"}], qwen)
    assert not (tmp_path / "made").exists()
    assert "user\nq<" in run([{"prompt": "[{'role': 'user', 'content': 'q'}]", "completion": "a"}], qwen).texts[0]


def test_an_answer_in_json_is_text(run, qwen, samples, tmp_path):
    assert run(samples / "cases/json_answer.csv", qwen).supervised == [['{"from": "Ann", "to": "Bob"}</s>']]
    for text in ('[{"role": "admin", "content": "x"}]', '[{"role": "user", "content": "Hi"}]', "['a', 'b']"):
        path = write_csv(tmp_path / "rows.csv", ["prompt", "completion"], ["Write it:", text])
        assert run(path, qwen).supervised == [[f"{text}</s>"]]
        path = write_csv(path, ["prompt", "chosen", "rejected"], ["Write it:", text, "{}"])
        assert run(path, qwen, "pairs").supervised == [[f"{text}</s>"], ["{}</s>"]]


def test_a_message_tree_is_named_and_its_transform_makes_conversations(run, advised, qwen, chat, samples):
    path = samples / "cases/oasst.jsonl"
    advice = advised("each row is a single message of a conversation or a message tree", path, qwen)
    assert run(path, qwen, transform=advice["transform"]).pairs == run([chat("A fibre?", "Flax.")], qwen).pairs
    assert run(path, qwen, columns=advice["columns"]).texts == ["A fibre?</s>", "Flax.</s>"]


@pytest.mark.parametrize("reads", KINDS)
def test_an_unknown_layout_is_refused_with_a_transform_that_runs(run, advised, qwen, reads):
    rows = [{"doc_id": "7", "system": "s", "talk": [{"said": "q"}, {"said": "a"}], "other": "b"}]
    advice = advised("Its columns are: doc_id, system, talk, other", rows, qwen, reads)
    assert run(rows, qwen, reads, **advice).texts[0].removesuffix("a<|im_end|>\n") == asked("s", "q")


SEVERAL = """
def transform(row):
    made = [{"prompt": row["q"], "completion": answer} for answer in row["answers"]]
    return made[0] if len(made) == 1 else made or None
"""


def test_a_transform_returns_a_row_several_or_none(run, qwen, transform, tmp_path):
    rows = [{"q": "1", "answers": []}, {"q": "2", "answers": ["a", "b"]}, {"q": "3", "answers": ["c"]}]
    result = run(rows, qwen, transform=transform(SEVERAL))
    assert result.texts == ["2a</s>", "2b</s>", "3c</s>"]
    assert [result.prepared.samples.origin(index)[1] for index in range(3)] == [2, 2, 3]
    assert result.prepared.counts.dropped == {"left out by data.transform": 1}
    own = [{"path": tmp_path / "rows.jsonl", "transform": transform(SEVERAL)}]
    assert run(rows, qwen, train=own, transform="json:loads").texts == result.texts


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lambda row: {'text': row['body']}", r"raised KeyError: 'body' \(.*transform\.py, line 1\)"),
        (
            "lambda row: row.get('body') and {'text': row['body']} or 'x'",
            "should return a dict, a list of dicts or None",
        ),
    ],
)
def test_a_failing_transform_names_the_row(run, qwen, transform, source, message):
    rows = [{"body": "a"}, {"title": "b"}]
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 2: data\.transform {message}"):
        run(rows, qwen, transform=transform(source))
    mended = transform("lambda row: {'text': row['body']} if 'body' in row else None")
    assert run(rows, qwen, transform=mended).texts == ["a</s>"]
