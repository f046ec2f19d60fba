"""Preference and KTO rows, as each tool spells them."""

import json

import pytest

import treadle
from treadle.training.data import Data


@pytest.fixture
def read(smol, samples, tmp_path):
    def run(rows, name="dpo", **data):
        path = samples / rows if isinstance(rows, str) else tmp_path / "rows.json"
        if not isinstance(rows, str):
            path.write_text(json.dumps(rows))
        found = Data.read(
            treadle.load_recipe({"model": {"name": smol}, "data": {"train": path, **data}, "objective": {"name": name}})
        )
        decode = found.encoder.tokenizer.decode
        return [
            (decode(s.tokens[: s.response.start]), decode(s.targets[s.weights > 0]), *s.values.get("good", ()))
            for s in found.train.samples
        ], found.train

    return run


def test_every_spelling_of_pairs_gives_the_same_samples(read):
    expected = read("preference_messages.jsonl")[0]
    assert [answer for _, answer in expected[:2]] == ["They have 12 legs.<|im_end|>", "They have 7 legs.<|im_end|>"]
    assert "They take 10 balls." in expected[-1][0]
    for name in ("implicit.jsonl", "axolotl.jsonl", "sharegpt.json", "alpaca.json"):
        assert read(f"preference_{name}")[0] == expected


def test_every_spelling_of_labelled_answers_gives_the_same_samples(read):
    expected = read("kto_messages.jsonl", "kto")[0]
    assert [good for *_, good in expected] == [1, 0, 1, 0]
    assert read("kto_sharegpt.json", "kto")[0] == read("kto_alpaca.json", "kto")[0] == expected


def test_text_and_mapped_columns(read):
    raw = [("Two and two is", " four.<|im_end|>"), ("Two and two is", " five.<|im_end|>")]
    assert read([{"prompt": "Two and two is", "chosen": " four.", "rejected": " five."}])[0] == raw
    assert read([{"chosen": "Two and two is four.", "rejected": "Two and two is five."}])[0] == raw
    chat = read([{"messages": "Hi", "chosen": "Yes", "rejected": "No", "system": "Be brief."}])[0]
    assert chat[1] == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "No<|im_end|>",
    )
    row = {"question": "Hi", "a": "Yes", "rejected": "No", "system": "Be brief."}
    assert read([row], columns={"user": "question", "chosen": "a"})[0] == chat
    with pytest.raises(treadle.InputError, match=r"no column is read as the prompt.*\{user: question\}"):
        read([{**row, "chosen": "Yes"}])


def test_a_column_that_is_nearly_a_known_one_is_not_passed_over(read):
    assert "Be brief." in read([{"messages": "Hi", "chosen": "Yes", "rejected": "No", "System ": "Be brief."}])[0][0][0]


def test_a_pair_is_kept_or_dropped_whole(read):
    rows = [{"prompt": "a b c d e f" * n, "chosen": " g", "rejected": " h i j k l m n"} for n in (1, 2)]
    found, prepared = read(rows, max_length=9)
    assert ([answer for _, answer in found], prepared.account.dropped) == (
        [" g<|im_end|>", " h i j"],
        {"no supervised token after truncation": 1},
    )


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("dpo", {"prompt": "a", "chosen": "b"}, 'the column "rejected" is missing'),
        ("dpo", {"chosen": "a b", "rejected": "a c"}, "it has no prompt"),
        ("dpo", {"prompt": "a", "chosen": 3, "rejected": "c"}, "chosen should be a list of messages"),
        ("kto", {"prompt": "a", "completion": "b", "label": 0.5}, "the label should be true or false, not 0.5"),
        ("kto", {"prompt": "a", "label": True}, "it has no completion"),
    ],
)
def test_a_bad_row_is_named(name, row, message, read):
    good = {"prompt": "a", "chosen": " b", "rejected": " c", "completion": " b", "label": "True"}
    with pytest.raises(treadle.InputError, match=rf"rows\.json, row 2: {message}"):
        read([good, row], name)
