"""Columns that belong in the prompt, dotted paths, messages saved as text, and `data.transform`."""

import csv
import json

import numpy as np
import pytest

from treadle.errors import InputError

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


def test_a_tests_input_is_not_in_the_prompt(run, qwen):
    result = run([{"problem": "Add.", "input": "1 2", "output": "3"}], qwen, "prompts", columns={"user": "problem"})
    assert "user\nAdd.<|im_end|>" in result.texts[0]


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
    assert (prompt.shown[0]["content"], prompt.row["reward_model"]["ground_truth"]) == ("2+2?", "4")
    result = run(path, qwen, columns={"prompt": "prompt", "completion": "reward_model.ground_truth"})
    assert result.supervised == [["4<|im_end|>"]]


def test_messages_that_pandas_saved_are_messages(run, qwen, chat, samples, tmp_path):
    assert run(samples / "cases/pandas_messages.csv", qwen).pairs == run([chat("Hi", "Hello")], qwen).pairs
    row = chat("It's \"茶\",\n'a' 'b'\\", {"content": "None", "weight": None}, "And?", "True")
    expected = run([row], qwen).pairs
    for cell in (repr(row["messages"]), str(np.array(row["messages"])), json.dumps(row["messages"])):
        assert run(write_csv(tmp_path / "rows.csv", ["messages"], [cell]), qwen).pairs == expected
        assert run([{"messages": cell}], qwen).pairs == expected


def test_code_in_a_cell_is_refused_and_not_run(run, qwen, tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w').name"
    with pytest.raises(InputError, match="row 1: prompt is the text"):
        run([{"prompt": f"[{{'role': 'user', 'content': {code}}}]", "completion": "a"}], qwen)
    assert not (tmp_path / "made").exists()
    assert "user\nq<" in run([{"prompt": "[{'role': 'user', 'content': 'q'}]", "completion": "a"}], qwen).texts[0]


def test_an_answer_in_json_is_text(run, qwen, samples, tmp_path):
    assert run(samples / "cases/json_answer.csv", qwen).supervised == [['{"from": "Ann", "to": "Bob"}</s>']]
    for text in ('[{"role": "admin", "content": "x"}]', '[{"role": "user", "content": "Hi"}]'):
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
    assert result.prepared.account.dropped == {"left out by data.transform": 1}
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
