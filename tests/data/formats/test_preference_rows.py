"""Preference and KTO rows, as each tool spells them."""

import csv
import json

import pytest

import treadle
from treadle.training.inputs.run_data import RunData


@pytest.fixture
def read(smol, samples, tmp_path):
    def run(rows, name="dpo", **data):
        path = samples / rows if isinstance(rows, str) else tmp_path / "rows.json"
        if not isinstance(rows, str):
            path.write_text(json.dumps(rows))
        found = RunData.read(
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
    assert read([{**row, "chosen": "Yes"}], columns={"user": "question"})[0] == chat


def test_a_column_that_is_nearly_a_known_one_is_not_passed_over(read):
    assert "Be brief." in read([{"messages": "Hi", "chosen": "Yes", "rejected": "No", "System ": "Be brief."}])[0][0][0]


def test_a_pair_is_kept_or_dropped_whole(read):
    rows = [{"prompt": "a b c d e f" * n, "chosen": " g", "rejected": " h i j k l m n"} for n in (1, 2)]
    found, prepared = read(rows, max_length=9, overlong="truncate")
    assert ([answer for _, answer in found], prepared.counts.dropped) == (
        [" g<|im_end|>", " h i j"],
        {"no supervised token after truncation": 1},
    )


def user(text):
    return {"role": "user", "content": text}


def answer(text, **keys):
    return {"role": "assistant", "content": text} | keys


@pytest.mark.parametrize(
    ("reads", "row", "message", "mend"),
    [
        ("pairs", {"prompt": "a", "chosen": "b"}, 'the column "rejected" is missing', {"rejected": "c"}),
        ("pairs", {"chosen": "a b", "rejected": "a c"}, "it has no prompt", {"prompt": "q"}),
        ("pairs", {"prompt": "a", "chosen": 3, "rejected": "c"}, "chosen should be a list", {"chosen": [answer("3")]}),
        (
            "pairs",
            {"prompt": "a", "chosen": answer("b", loss_scale=2), "rejected": answer("c")},
            "an answer has a weight of 2",
            {"chosen": answer("b")},
        ),
        (
            "pairs",
            {"prompt": "a", "chosen": "b", "rejected": "c", "loss": False},
            "the row has a weight",
            {"loss": None},
        ),
        ("labelled", {"prompt": "a", "completion": "b", "label": 0.5}, "the label should be true or", {"label": True}),
        ("labelled", {"prompt": "a", "label": True}, "it has no completion", {"completion": "b"}),
    ],
)
def test_a_bad_row_is_named(run, qwen, reads, row, message, mend):
    good = {"prompt": "a", "chosen": " b", "rejected": " c", "completion": " b", "label": "True"}
    with pytest.raises(treadle.InputError, match=rf"rows\.jsonl, row 2: {message}"):
        run([good, row], qwen, reads)
    assert run([good, row | mend], qwen, reads).prepared.counts.kept == 2


@pytest.mark.parametrize("name", ["dpo", "orpo"])
def test_ultrafeedback_is_the_question_and_then_one_answer(read, name):
    found, _ = read("cases/ultrafeedback.jsonl", name)
    assert [text for _, text in found] == ["Flax.<|im_end|>", "Glass door.<|im_end|>"]
    for prompt, _ in found:
        assert prompt.endswith("<|im_start|>user\nName a fibre.<|im_end|>\n<|im_start|>assistant\n")
        assert "Flax" not in prompt


HISTORY = [user("Hi"), answer("Hello")]
ASKED = [{"role": "system", "content": "Be brief."}, *HISTORY, user("A fibre?")]
GOOD, BAD = answer("Flax."), answer("Door.")
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
TEXTS = {"chosen": "Flax.", "rejected": "Door."}
PARTS = [{"role": one["role"].replace("assistant", "model"), "parts": [{"text": one["content"]}]} for one in ASKED]
BLOCKS = [one | {"content": [{"text": one["content"]}]} for one in ASKED]
PAIRS = {
    "a copy of the chosen": WHOLE | {"prompt": "A fibre?", "messages": WHOLE["chosen"]},
    "a copy of the rejected": WHOLE | {"conversations": WHOLE["rejected"]},
    "a third answer": WHOLE | {"messages": [*ASKED, answer("Wool.")]},
    "the prompt again": WHOLE | {"prompt": ASKED},
    "only the last question again": WHOLE | {"instruction": "A fibre?"},
    "a system text in the prompt alone": {"prompt": ASKED} | {key: turns[1:] for key, turns in WHOLE.items()},
    "texts beside a copy": TEXTS | {"messages": WHOLE["chosen"], "prompt": "A fibre?"},
    "texts beside a third answer": TEXTS | {"messages": [*ASKED, answer("Wool.")]},
    "a prompt that holds the chosen": {"prompt": WHOLE["chosen"], "chosen": [GOOD], "rejected": [BAD]},
    "history and a question": TEXTS | {"messages": ASKED[:3], "prompt": "A fibre?"},
    "history and exchanges": {"messages": ASKED[:3]} | {key: turns[3:] for key, turns in WHOLE.items()},
    "other names": {"prompt": ASKED, "chosen_response": "Flax.", "rejected_response": "Door."},
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "Door."},
    "ms-swift, whole": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "OpenAI": {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "Gemini": {
        "system_instruction": PARTS[0],
        "contents": PARTS[1:],
        "completions": [
            {"score": 0.0, "completion": {"role": "model", "parts": [{"text": "Door."}]}},
            {"score": 1.0, "completion": {"role": "model", "parts": [{"text": "Flax."}]}},
        ],
    },
    "Bedrock": {
        "system": BLOCKS[0]["content"],
        "messages": [
            *BLOCKS[1:],
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "Door."}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "Flax."}], "preferenceLabel": "preferred"},
                ],
            },
        ],
    },
}
START = "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in ASKED) + "<|im_start|>assistant\n"


@pytest.mark.parametrize("name", PAIRS)
def test_each_published_layout_of_a_pair_is_one_prompt_and_two_answers(run, qwen, tmp_path, name):
    row = PAIRS[name]
    with (tmp_path / "pandas.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])  # lists in Python's notation
    for rows in ([row], tmp_path / "pandas.csv"):
        result = run(rows, qwen, "pairs")
        assert result.texts == [f"{START}Flax.<|im_end|>\n", f"{START}Door.<|im_end|>\n"]
        assert result.supervised == [["Flax.<|im_end|>"], ["Door.<|im_end|>"]]


def test_openais_preference_rows_are_pairs(read):
    assert [text for _, text in read("cases/openai_dpo.jsonl")[0]] == ["Flax.<|im_end|>", "Door.<|im_end|>"]


def test_a_labelled_answer_is_not_in_its_own_prompt(run, qwen):
    row = {"messages": WHOLE["chosen"], "completion": [GOOD], "label": True}
    assert run([row], qwen, "labelled").texts == [f"{START}Flax.<|im_end|>\n"]


def test_answers_of_several_turns_are_scored_whole_beside_a_copy(run, qwen):
    chosen = [*ASKED, GOOD, user("More?"), answer("Hemp.")]
    result = run([{"messages": chosen, "chosen": chosen, "rejected": WHOLE["rejected"]}], qwen, "pairs")
    assert result.supervised == [["Flax.<|im_end|>", "Hemp.<|im_end|>"], ["Door.<|im_end|>"]]
    assert result.texts[1] == f"{START}Door.<|im_end|>\n"


@pytest.mark.parametrize(
    ("start", "ends"),
    [
        ("\n\nHuman:说一种纤维。\n\nAssistant:", ["亚麻。", "玻璃门。"]),
        ("人类: 说一种纤维。助手:是", ["亚麻。", "玻璃门。"]),
        ("\n\nHuman: A fibre?\n\nAssistant:", ["Flax.", "Floor."]),
        ("\n\nHuman: A fibre?\n\nAssistant: It is", [" flax.", " floor."]),
    ],
)
def test_the_shared_start_of_two_texts_is_their_prompt(run, qwen, start, ends):
    row = {"chosen": start + ends[0], "rejected": start + ends[1]}
    for given in (row, row | {"prompt": start}):
        result = run([given], qwen, "pairs")
        assert result.texts == [f"{start}{end}</s>" for end in ends]
        assert result.supervised == [[f"{end}</s>"] for end in ends]
