"""Rows that are longer than `data.max_length`."""

import random
import re
from unittest import mock

import pytest

import tiny
import tiny_media
import treadle
from treadle.data.chat import tokenising
from treadle.data.formats.prompt_rows import RowSpec
from treadle.data.sources.prepare import prepare
from treadle.data.workers import DataWorkers
from treadle.recipe.sections.data import DataSettings
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_data import RunData

LONG = "x" * 200


@pytest.fixture(scope="module")
def model(byte_model):
    return byte_model(tiny.CHATML)


def test_the_whole_turns_that_fit_are_kept_and_other_rows_are_counted(run, chat, model):
    short = [chat("q", "a")] * 8
    result = run([chat("q", "a", "r", "b", "s", LONG, "t", "d"), chat("q", LONG), *short], model, max_length=80)
    assert result.pairs == run([chat("q", "a", "r", "b"), *short], model).pairs
    counts = result.prepared.counts
    assert (counts.dropped, counts.notes) == ({"too long": 1}, {"cut to whole turns": 1})


@pytest.mark.parametrize("name", ["qwen3", "glm4_7"])
@pytest.mark.parametrize("thinks", [False, True])
def test_at_any_limit_each_answer_is_whole_or_absent(run, chat, byte_model, real_templates, name, thinks):
    stop = "<|user|>" if name == "glm4_7" else "<|im_end|>"
    folder = byte_model(real_templates[name], stops=[stop])
    answers = [{"content": f"Said{n}.", "reasoning": "t" * (40 if n == 1 else 5) * thinks} for n in range(3)]
    rows = [chat("q", answers[0], "r", answers[1], "s", answers[2], "t")]
    encoder, counts = run(rows, folder).encoder, []
    for limit in range(70, 190, 7):
        with mock.patch.dict(vars(encoder), max_length=limit):
            result = run(rows, folder, overlong="turns")
        spans = [span for sample in result.supervised for span in sample]
        assert all(re.search(rf"Said\d\.{re.escape(stop)}\Z", span) for span in spans)
        assert max(len(ids) for ids, _ in result.pairs) <= limit
        counts.append(len(spans))
    assert (counts, counts[0], counts[-1]) == (sorted(counts), 1, 3)


def test_only_text_after_the_last_answer_is_cut(run, chat, model):
    result = run([chat("q", "a", LONG)], model, max_length=30)
    assert result.texts == ["<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>"]
    assert not result.prepared.counts.notes


def test_supervising_all_tokens_or_the_last_answer(run, chat, model):
    rows = [chat("q", "a", "r", LONG), chat("q", "a")]
    everything = run(rows, model, max_length=60, overlong="turns", supervise="all")
    assert everything.pairs == run(rows[1:] * 2, model, supervise="all").pairs
    assert run(rows, model, max_length=60, overlong="turns", supervise="last").prepared.counts.kept == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_would_lose_much_stops_and_names_the_length(make_recipe, chat, stream):
    rows = [chat("q", "a"), chat("q", "a", "r", LONG), chat("q", LONG[:100])]
    recipe = make_recipe(rows=rows, data={"max_length": 60, "stream": stream}, batch={"rows": 3}, train={"steps": 1})
    with pytest.raises(InputError, match=r"data\.train: 2 of 3 rows are too long .* 50% of the data") as refusal:
        treadle.train(recipe)
    needed = int(re.search(r"Set data\.max_length: (\d+)", str(refusal.value))[1])

    def counts(**data):
        counts = RunData.read(treadle.load_recipe(recipe | {"data": recipe["data"] | data})).train.counts
        return counts.kept, counts.overlong

    assert (counts(max_length=needed), counts(overlong="turns")) == ((3, 0), (2, 2))
    assert treadle.train(recipe | {"data": recipe["data"] | {"max_length": needed}}).metrics[0]["trained_tokens"] == 306


def test_a_length_that_the_model_cannot_take_is_not_the_only_advice(run, chat, model):
    rows = [chat("q", "a"), chat("q", LONG), chat("q", "x" * 9000)]
    with pytest.raises(InputError, match=r"data\.max_length: 222 keeps 1 of them.* beyond the 8,192 positions"):
        run(rows, model, max_length=60)
    assert run(rows, model, max_length=222, overlong="turns").prepared.counts.kept == 2


def test_prompts_that_are_too_long_stop_the_run_too(run, chat, model):
    rows = [chat("q", "a"), chat(LONG, "a")]
    with pytest.raises(InputError, match=r"Set data\.max_length: 219 "):
        run(rows, model, reads="prompts", max_length=60)
    assert run(rows, model, reads="prompts", max_length=219).prepared.counts.kept == 2


@pytest.mark.parametrize("templated", [False, True])
def test_judged_answers_are_whole_and_pairs_differ(run, chat, model, templated):
    prompt = chat("q")["messages"] if templated else "q"
    answers = [(LONG + "a", LONG + "b"), ("a", LONG), ("a", "a"), *[("a", "b")] * 6]
    result = run([{"prompt": prompt, "chosen": a, "rejected": b} for a, b in answers], model, "pairs", max_length=60)
    assert result.prepared.counts.dropped == {"too long": 2, "pair without a difference": 1}
    assert [span[:2] for (span,) in result.supervised] == ["a<", "b<"] * 6

    rows = [{"prompt": prompt, "completion": text, "label": True} for text in (LONG, "a", "a", "a")]
    assert run(rows, model, "labelled", max_length=60).prepared.counts.dropped == {"too long": 1}


def test_a_cut_that_was_asked_for_keeps_and_counts_a_pair_without_a_difference(run, chat, model):
    rows = [{"prompt": chat("q")["messages"], "chosen": LONG + "a", "rejected": LONG + "b"}]
    counts = run(rows, model, "pairs", max_length=60, overlong="truncate").prepared.counts
    assert (counts.kept, counts.notes["pair without a difference"]) == (1, 1)


def test_prompts_that_leave_no_room_are_offered_a_shorter_completion(run, chat, model):
    result = run([chat("x" * 30), chat("x" * 20), chat("q")], model, "prompts", max_length=60)

    def counts(room, overlong="drop"):
        data = DataSettings(train=result.prepared.parsers[0].path, max_length=60, overlong=overlong)
        return prepare(data.train, data, DataWorkers(result.encoder, 0), "data.train", RowSpec("prompts", room)).counts

    left = 60 - len(result.pairs[0][0])
    advice = rf"lower objective\.max_completion_length from 32 to {left}, which keeps them all\. .*overlong: drop"
    with pytest.raises(InputError, match=advice):
        counts(32, "auto")
    assert [counts(room).kept for room in (left, left + 1, 32)] == [3, 2, 1]


def test_tokens_and_segments_keep_whole_stretches_and_documents_are_split(run, model):
    ids = list(range(10, 22))
    labels = [-100, 11, 12, -100, 14, 15, -100, 17, 18, 19, 20, 21]
    assert run([{"input_ids": ids, "labels": labels}], model, max_length=8, overlong="turns").pairs == [
        (ids[:6], labels[:6])
    ]
    assert [tokens for tokens, _ in run([{"input_ids": ids}], model, max_length=8).pairs] == [ids[:8], ids[8:]]
    segments = [{"text": text, "label": text != "q"} for text in ("q", "a</s>", "q", LONG)]
    assert run([{"segments": segments}], model, max_length=8, overlong="turns").texts == ["qa</s>"]


def test_the_media_of_lost_turns_go_with_them(tiny_model, media, tmp_path):
    small, wide = str(media / "small.png"), str(media / "wide.png")
    rows = [
        tiny_media.row("<image>", "a", "<image>", LONG, images=[small, wide]),
        tiny_media.row("<image>", "a", images=[small]),
    ]
    data = {"train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "workers": 0, "max_length": 100}
    cut, short = RunData.read(
        treadle.load_recipe({"model": {"name": tiny_model("qwen3_vl")}, "data": data})
    ).train.samples
    assert (cut.input_bytes, cut.labels, len(cut.media)) == (short.input_bytes, short.labels, 1)


@pytest.fixture
def small_windows():
    """Returns the sizes of the texts that the tokenizer was given at once."""
    sizes, encodings = [], tokenising.TextTokenizer._encodings

    def watched(self, texts):
        sizes.append(sum(map(len, texts)))
        return encodings(self, texts)

    with (
        mock.patch.multiple(tokenising, WINDOW=1024, OVERLAP=128, MAX_COUNTED=1000),
        mock.patch.object(tokenising.TextTokenizer, "_encodings", watched),
    ):
        yield sizes


@pytest.mark.parametrize("pieces", [[" the", " weaver", "'s", "\n\n", "  ", "12345", "茶", "😀"], ["x"], ["1", "0"]])
def test_a_long_text_is_tokenised_in_windows_to_the_same_tokens(run, chat, small_windows, pieces):
    text = "".join(random.Random(0).choices(pieces, k=6000))
    result = run([{"text": text}], max_length=500)
    tokenizer = result.encoder.tokenizer
    assert [token for ids, _ in result.pairs for token in ids] == tokenizer.encode(text + "<|im_end|>")

    stock = tokenizer.apply_chat_template(chat("q", text)["messages"])["input_ids"]
    assert run([chat("q", text)], max_length=500, overlong="truncate").pairs[0][0] == stock[:500]
    ((ids, labels),) = run([chat("q", text)], max_length=500, overlong="keep_end").pairs
    assert (ids, labels) == (stock[-500:], [-100, *stock[-499:-1], -100])
    assert max(small_windows) <= 1025


def test_no_more_is_tokenised_than_may_be_kept(run, chat, small_windows):
    rows = [chat("q", "a", "r", "Wool and flax. " * 20_000)]
    assert run(rows, max_length=500, overlong="turns").supervised == [["a<|im_end|>"]]
    with pytest.raises(InputError, match="Keeping all takes") as refusal:
        run(rows, max_length=500)
    assert sum(small_windows) < 20_000
    assert 80_000 < int(re.search(r"data\.max_length: (\d+)", str(refusal.value))[1]) < 90_000
