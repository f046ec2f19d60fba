"""What each kind of row means, against the tokenizer's own chat encoding and literal text."""

import json
import re

import pytest
import yaml
from transformers import AutoTokenizer, GPT2Config

from treadle.runtime.errors import InputError


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_messages_give_the_models_own_ids_and_supervise_each_answer_with_its_stop(run, samples, smol):
    rows, result = rows_of(samples / "messages.jsonl"), run(samples / "messages.jsonl")
    stock = AutoTokenizer.from_pretrained(smol)
    assert stock.pad_token == stock.eos_token  # so masking by id would hide the stop
    assert [ids for ids, _ in result.pairs] == [stock.apply_chat_template(r["messages"])["input_ids"] for r in rows]
    answers = [[m["content"] + "<|im_end|>" for m in row["messages"] if m["role"] == "assistant"] for row in rows]
    assert result.supervised == answers
    assert result.pairs == [(row["input_ids"], row["labels"]) for row in rows_of(samples / "pretokenized.jsonl")]


@pytest.mark.parametrize(
    "name",
    [
        *("messages.parquet", "messages.arrow", "messages_parts.jsonl", "pretokenized.jsonl"),
        *("sharegpt.json", "sharegpt_spellings.jsonl", "alpaca.json", "alpaca.csv", "alpaca.tsv"),
    ],
)
def test_other_spellings_of_the_same_conversations(run, samples, name):
    assert run(samples / name).pairs == run(samples / "messages.jsonl").pairs


def test_structured_columns_win_over_a_rendered_copy(run):
    result = run([{"instruction": "q", "output": "a", "text": "q a"}])
    assert result.supervised == [["a<|im_end|>"]]
    assert "Alpaca (not used: text)" in result.prepared.summary()[1]


def test_documents_and_segments(run, samples):
    assert run(samples / "text.txt").pairs == run(samples / "text.jsonl").pairs
    assert run(samples / "segments.jsonl").supervised[:2] == [[" 42<|im_end|>"], [" yellow", " black<|im_end|>"]]


def test_parts_of_a_message_may_have_weights(run, chat, byte_model):
    parts = [{"type": "text", "text": "skip ", "train": False}, {"type": "text", "text": "learn"}]
    offsets = {"content": "skip learn", "train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]}
    result = run([chat("q", {"content": parts}), chat("q", offsets)], byte_model(), chat_template="chatml")
    assert result.supervised == [["learn<|im_end|>"]] * 2


def test_what_is_supervised_and_the_system_message_can_be_chosen(run, chat, byte_model):
    model, rows = byte_model(), [chat("q", "a", "r", "b")]
    assert run(rows, model, chat_template="chatml", supervise="last").supervised == [["b<|im_end|>"]]
    every = run(rows, model, chat_template="chatml", supervise="all")
    assert every.supervised == [[every.texts[0].removeprefix("<|im_start|>")]]
    folded = run(rows, model, chat_template="chatml", system="Be brief.", system_role="fold")
    assert folded.texts[0].startswith("<|im_start|>user\nBe brief.\n\nq<|im_end|>")


def test_the_alpaca_prompt_layout(run, samples, byte_model, tmp_path):
    rows = [{"instruction": "Add {input}", "input": "1 2", "output": "3"}, {"instruction": "Hi", "output": "Ho"}]
    result = run(rows, byte_model(), train=[{"path": tmp_path / "rows.jsonl", "prompt_format": "alpaca"}])
    assert result.texts[0].endswith(
        "request.\n\n### Instruction:\nAdd {input}\n\n### Input:\n1 2\n\n### Response:\n3</s>"
    )
    assert result.texts[1].endswith("request.\n\n### Instruction:\nHi\n\n### Response:\nHo</s>")
    assert result.supervised == [["3</s>"], ["Ho</s>"]]


def test_only_the_completion_is_supervised(run, samples):
    split, whole = run(samples / "prompt_completion_messages.jsonl"), run(samples / "messages.jsonl")
    assert split.texts == whole.texts
    assert split.supervised == [*whole.supervised[:3], ["They take 16 balls.<|im_end|>"]]


def test_columns_make_an_exchange_and_a_path_may_have_its_own(run, chat, tmp_path):
    expected = run([chat("6 x 7?", "42", system="Be brief.")] * 2).pairs
    (tmp_path / "a.jsonl").write_text(json.dumps({"q": "6 x 7?", "a": 42, "s": "Be brief.", "id": 1}))
    (tmp_path / "b.jsonl").write_text(
        json.dumps({"s": "Be brief.", "talk": json.dumps(chat("6 x 7?", "42")["messages"])})
    )
    train = [tmp_path / "a.jsonl", {"path": tmp_path / "b.jsonl", "columns": {"messages": "talk", "system": "s"}}]
    result = run(tmp_path, train=train, columns={"system": "s", "user": "q", "assistant": "a"})
    assert result.pairs == expected
    assert result.texts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "(not used: id)" in result.prepared.summary()[1]
    with pytest.raises(InputError, match=r"names sys, which the file lacks\. Its columns are: q, a, s, id"):
        run(tmp_path / "a.jsonl", columns={"system": "sys", "user": "q", "assistant": "a"})
    assert run(tmp_path / "a.jsonl", columns={"system": "s", "user": "q", "assistant": "a"}).pairs == expected[:1]


def test_weights(run, samples, chat):
    lasts = [["It is 17.<|im_end|>"], ["Flax.<|im_end|>"], ["Fourteen.<|im_end|>"]]
    assert run(samples / "messages_weights.jsonl").supervised == lasts
    result = run([chat({"content": "Hi", "weight": 1}, {"content": "Yes", "loss_weight": 0.25}, "And", "No")])
    assert result.supervised == [["Hi", "Yes<|im_end|>", "No<|im_end|>"]]
    assert [weight for weight in result.prepared.samples[0].weights if weight] == [1, 0.25, 0.25, 1, 1]


CALL = {"function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("turn", "reason", "mend"),
    [
        ({"weight": -1}, "weight should be", {"weight": 1}),
        ({"weight": float("nan")}, "not NaN", {"weight": True}),
        ({"weight": 1e39}, "weight should be", {"weight": 1e30}),
        ({"Weight": "0"}, "weight should be", {"Weight": 2}),
        ({"loss": "no"}, "loss should be", {"loss": True}),
        ({"loss_scale": [1, 2]}, "loss_scale should be", {"loss_scale": 2}),
        ({"weight": 1, "train": False}, "weight and train disagree; keep one", {"train": None}),
        ({"role": "narrator"}, 'unknown role "narrator"', {"role": "assistant"}),
        ({"role": "user", "reasoning": "So."}, "reasoning is not supported.*assistant", {"role": "assistant"}),
        ({"content": None}, "content is missing", {"content": "a"}),
        ({"content": 5}, "content should be text, not 5", {"content": "5"}),
        ({"content": [{"type": "file"}]}, 'type "file"; use text', {"content": [{"type": "text", "text": "a"}]}),
        ({"train_detail": [{"begin_offset": 1, "end_offset": 2}]}, "inside the text", {"content": "abc"}),
        ({"tool_calls": [{"name": "f", "arguments": "{a"}]}, "arguments is the text", {"tool_calls": [CALL]}),
        ({"tool_calls": [CALL | {"weight": 0.5}]}, "give it to the message", {"tool_calls": [CALL], "weight": 0.5}),
        ({"channel": "email"}, 'its channel is "email"; use .* final', {"channel": "final"}),
    ],
)
def test_a_bad_message_is_named(run, chat, qwen, turn, reason, mend):
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 2: messages, message 2: .*{reason}"):
        run([chat("q", "a"), chat("q", {"content": "a"} | turn)], qwen)
    assert run([chat("q", "a"), chat("q", {"content": "a"} | turn | mend)], qwen).prepared.counts.kept == 2


@pytest.mark.parametrize(
    ("turn", "reason"),
    [({"role": "narrator"}, "unknown role"), ({"train_on": False}, 'its key "train_on" seems to say what is trained')],
)
def test_an_unknown_role_or_weight_is_refused_with_keys_that_work(run, chat, qwen, tmp_path, turn, reason):
    rows = [chat("q", {"content": "a"} | turn, "r", "b")]
    with pytest.raises(InputError, match=reason) as error:
        run(rows, qwen)
    keys = yaml.safe_load(re.search(r"keys: (\{.*\})", str(error.value))[1])
    result = run(rows, qwen, train=[{"path": tmp_path / "rows.jsonl", "keys": keys}])
    assert result.supervised == [["a<|im_end|>"] * ("role" in turn) + ["b<|im_end|>"]]


def test_rows_are_checked_against_their_files_format(run, chat, tmp_path):
    for row, reason in [
        ({"text": "a"}, "has the format text, but the file's is messages"),
        ({"messages": None}, 'the column "messages" is missing or null'),
        (chat("<image>", "a", images=["a.png"]), "has media, but the model has no processor"),
        (chat("q", "a", label=False), "has the format KTO"),
    ]:
        with pytest.raises(InputError, match=f"row 151: {reason}"):
            run([chat("q", "a")] * 150 + [row])
    (tmp_path / "text.jsonl").write_text('{"text": "a"}')
    assert len(run([chat("q", "a")], train=[tmp_path / "rows.jsonl", tmp_path / "text.jsonl"]).pairs) == 2
    assert run([{"text": "a"}, chat("q", "a"), chat("q", "a")], bad_rows="drop").prepared.counts.dropped == {
        "malformed": 1
    }
    assert run([{"input_ids": [5, 6, 7], "Labels": [-100, -100, 7]}]).pairs == [([5, 6, 7], [-100, -100, 7])]


@pytest.mark.parametrize(
    ("rows", "kind", "answer"),
    [
        ("preference_messages.jsonl", "preference", "They have 12 legs."),
        ("preference_implicit.jsonl", "preference", "They have 12 legs."),
        ("preference_axolotl.jsonl", "preference", "They have 12 legs."),
        ("cases/openai_dpo.jsonl", "preference", "Flax."),
        ([{"question": "q", "answer": "a"}], "not known", "a"),
        ([{"id": 1, "data": {"question": "q", "answer": "a"}}], "not known", "a"),
        ([{"Query ": "q", "Response": "a"}], "not known", "a"),
    ],
)
def test_other_shapes_stop_with_a_mapping_that_works(run, advised, samples, rows, kind, answer):
    rows = samples / rows if isinstance(rows, str) else rows
    columns = advised(f"{kind}.*Its columns are", rows, bad_rows="drop")["columns"]
    assert run(rows, columns=columns).supervised[0] == [answer + "<|im_end|>"]


@pytest.mark.parametrize("name", ["preference_sharegpt.json", "preference_alpaca.json", "kto_alpaca.json"])
def test_judged_rows_that_a_dataset_info_describes_stop_with_columns_that_work(run, advised, samples, name):
    with pytest.raises(InputError, match=r"objective\.name: (dpo|kto)") as error:
        run(samples / name, bad_rows="drop")
    columns = yaml.safe_load(re.search(r"set columns: (\{.*\}) beside the path", str(error.value))[1])
    result = run(
        samples / name, train=[{"path": samples / name, "columns": columns}], **advised("rows", samples / name)
    )
    assert result.supervised[0] == ["They have 12 legs.<|im_end|>"]
    assert len(result.supervised) == (2 if "kto" in name else 4)


def test_labelled_answers_are_not_taken_for_good_ones(run, advised, samples):
    name = "kto_messages.jsonl"
    advice = advised("learn the bad.*objective.name: kto", samples / name, bad_rows="drop")
    good = [["They have 12 legs.<|im_end|>"], ["French: thé\nChinese: 茶 🍵<|im_end|>"]]
    assert run(samples / name, **advice).supervised == good
    assert run(samples / name, reads="labelled").prepared.counts.kept == 4


def test_a_token_across_the_boundary_is_supervised_and_counted(run, samples):
    result = run(samples / "prompt_completion_text.jsonl")
    assert result.supervised == [[" 12 legs.<|im_end|>"], [" warp.<|im_end|>"], ["aver.<|im_end|>"]]
    assert result.prepared.counts.notes["token merged across the boundary"] == 2
    assert "data.columns: {user: prompt, assistant: completion}" in result.prepared.summary()[-1]
    assert run([{"prompt": "Play foot", "completion": "ball"}]).supervised == [[" football<|im_end|>"]]


def test_raw_text_gets_bos_and_eos_once(run, byte_model):
    model = byte_model(adds_bos=True)
    result = run([{"text": "ab"}, {"text": "<s>ab</s>"}, {"text": " "}], model)
    assert (result.texts, result.supervised) == (["<s>ab</s>"] * 2, [["ab</s>"]] * 2)
    assert result.prepared.counts.dropped == {"no supervised token": 1}
    result = run([{"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b</s>"}], model)
    assert (result.texts, result.supervised) == (["<s>ab</s>"] * 2, [["b</s>"]] * 2)
    assert run([{"text": "ab"}], byte_model()).texts == ["ab</s>"]


def test_a_long_document_is_cut_and_keeps_its_tail(run, byte_model):
    result = run([{"text": "abcdefghi"}, {"text": "abcd"}], byte_model(), max_length=4, overlong="drop")
    assert result.texts == ["abcd", "efgh", "i</s>", "abc", "d</s>"]
    assert (result.prepared.counts.kept, result.prepared.counts.notes) == (2, {"split": 2})


def test_truncation_comes_last_and_is_counted(run, byte_model):
    model = byte_model()
    rows = [{"prompt": "p" * length, "completion": "answer"} for length in (40, 14, 2)]
    result = run(rows, model, max_length=16, overlong="truncate")
    assert result.supervised == [["an"], ["answer</s>"]]
    assert result.prepared.counts.dropped == {"no supervised token after truncation": 1}
    assert result.prepared.counts.notes == {"truncated": 1}
    assert run(rows, model, max_length=16, overlong="keep_end").texts[0] == "p" * 9 + "answer</s>"
    assert run(rows, model, max_length=16, overlong="drop").prepared.counts.dropped == {"too long": 2}
    with pytest.raises(InputError, match=r"(?s)no sample remains.*row 1: 47 tokens, and data\.max_length is 16"):
        run(rows[:1], model, max_length=16, overlong="truncate")
    assert run(rows[:1], model, max_length=47).supervised == [["answer</s>"]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, [([5, 6, 7, 8], [-100, 6, 7, 8])]),
        ({"attention_mask": [0, 1, 1, 0]}, [([6, 7], [-100, 7])]),
        ({"completion_mask": [0, 0, 1, 1], "labels": [5, 6, 7, -100]}, [([5, 6, 7, 8], [-100, -100, 7, -100])]),
        ({"assistant_masks": [False, True, False, True]}, [([5, 6, 7, 8], [-100, 6, -100, 8])]),
        ({"prompt_lengths": 3}, [([5, 6, 7, 8], [-100, -100, -100, 8])]),
        ({"position_ids": [0, 1, 0, 1]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
    ],
)
def test_token_rows_keep_their_masks_and_boundaries(run, columns, expected):
    assert run([{"input_ids": [5, 6, 7, 8]} | columns]).pairs == expected


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"input_ids": [5, 49152]}, "49152 is outside the model's vocabulary"),
        ({"labels": [-100, 6, 7, 60000]}, "60000 is outside the model's vocabulary"),
        ({"input_ids": [5, 2**32 + 6]}, "whole numbers"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"labels": [-1, -1, 7, 8]}, "negative"),
        ({"labels": [6, 7]}, "labels has 2 values, but input_ids has 4"),
        ({"labels": [6, 7, 8, -100]}, "already shifted"),
        ({"attention_mask": [1, 0, 1, 1]}, "zeros between"),
        ({"attention_mask": [1, 1, 2, 2]}, "only 0 and 1"),
        ({"position_ids": [0, 1, 5, 6]}, "count up from 0"),
    ],
)
def test_bad_token_rows(run, columns, reason):
    with pytest.raises(InputError, match=f"row 1: .*{reason}"):
        run([{"input_ids": [5, 6, 7, 8]} | columns])
    right = {
        "input_ids": [5, 6, 7, 8],
        "labels": [-100, 6, 7, 8],
        "attention_mask": [1] * 4,
        "position_ids": [0, 1, 2, 3],
    }
    mended = {key: right[key] for key in ("input_ids", *columns)}
    assert run([mended]).pairs == [(right["input_ids"], right["labels"])]


def test_a_table_of_positions_is_a_hard_limit(run, byte_model):
    model = byte_model(config=GPT2Config(n_positions=8, vocab_size=300, bos_token_id=1, eos_token_id=2))
    rows = [{"text": "a" * 11}]
    assert [len(ids) for ids, _ in run(rows, model).pairs] == [8, 4]
    with pytest.raises(InputError, match=r"row 1: 12 tokens, but the model has only 8 positions; set data\.max_length"):
        run(rows, model, max_length=64)
    assert len(run(rows, model, max_length=8).pairs) == 2
    rotary = run([{"text": "a" * 9000}], byte_model(), max_length=10_000).prepared
    assert rotary.counts.notes == {"longer than the model's context": 1}
