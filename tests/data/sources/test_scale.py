"""The cache, worker processes, streams, mixtures and token budgets."""

import gc
import itertools
import json
import os
import random
import re
import resource
import shutil
import tracemalloc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

import plain
import ranks
import tiny
import treadle
from treadle.data.packing import packer
from treadle.data.sources import prepare, row_counts
from treadle.data.sources.store import SampleStore
from treadle.runtime.user_imports import import_callable
from treadle.training.inputs.run_data import RunData


def numbered(path, numbers, longest=9):
    """Each row's text begins with its number."""
    return str(tiny.write_rows(path, [{"text": f"{n} " + "a" * random.Random(n).randrange(longest)} for n in numbers]))


@pytest.fixture
def read(tiny_model, tmp_path):
    def run(train, *overrides, model=None, **data):
        data = {"train": train, "cache": str(tmp_path / "cache")} | data
        recipe = treadle.load_recipe({"model": {"name": model or tiny_model()}, "data": data}, overrides)
        return RunData.read(recipe), recipe

    return run


@pytest.fixture
def taken(read):
    """The numbers of the rows in the next steps, and those steps."""

    def run(count, *arguments, position=None, **data):
        found, recipe = read(*arguments, **data)
        steps = list(itertools.islice(found.source(recipe).steps(json.loads(json.dumps(position))), count))
        decode = found.encoder.tokenizer.decode
        return [[int(decode(sample.tokens).split()[0]) for sample in step.samples] for step in steps], steps

    return run


@pytest.fixture
def converted(monkeypatch):
    """How many rows have been tokenised since the last call."""
    monkeypatch.setattr(prepare, "SMALL", 0)
    monkeypatch.setattr(row_counts, "convert", spy := mock.Mock(wraps=row_counts.convert))

    def count():
        rows = sum(len(call.args[2]) for call in spy.call_args_list)
        spy.reset_mock()
        return rows

    return count


def test_the_cache_is_keyed_on_content(read, converted, chat, tiny_model, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [chat("q", "a", "r", "b"), chat("long" * 9, "c"), {"messages": 3}])
    first = read(path, bad_rows="drop")[0].train
    assert converted() == 3
    again = read(shutil.copy(path, tmp_path / "moved.jsonl"), "train.seed=1", bad_rows="drop")[0].train
    assert converted() == 0
    assert (again.tokens, again.counts.dropped) == (first.tokens, {"malformed": 1})
    with pytest.raises(treadle.InputError, match="row 3"):
        read(path)

    other = shutil.copytree(tiny_model(), tmp_path / "other")
    (other / "chat_template.jinja").write_text(tiny.CHATML.replace("\n", ":"))
    changes = [{"max_length": 50, "overlong": overlong} for overlong in ("truncate", "keep_end")]
    changes += [{"supervise": "last"}, {"system": "s"}, {"add_tokens": "long"}, {"model": other}]
    digests = [read(path, bad_rows="drop", **change)[0].train.tokens for change in changes]
    path.write_text(path.read_text().replace('"a"', '"z"'))
    assert len({first.tokens, *digests, read(path, bad_rows="drop")[0].train.tokens}) == len(changes) + 2


def test_a_cut_cache_is_made_again_and_only_one_of_two_readers_makes_it(read, converted, tmp_path):
    path = numbered(tmp_path / "rows.jsonl", range(300))
    expected = [sample.labels for sample in read(path)[0].train.samples]
    next((tmp_path / "cache").glob("tokens/*/targets")).write_bytes(bytes(8))
    converted()
    with ThreadPoolExecutor(2) as threads:
        both = list(threads.map(read, [path, path]))
    assert converted() == 300
    assert all([sample.labels for sample in data.train.samples] == expected for data, _ in both)


def test_many_shards_need_few_file_descriptors(read, converted, tmp_path):
    (folder := tmp_path / "many").mkdir()
    rows = [{"input_ids": [3 + number] * 1100} for number in range(40)]
    for number, row in enumerate(rows):
        tiny.write_rows(folder / f"{number:02}.jsonl", [row])
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        samples = read(folder, max_length=1100)[0].train.samples
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    shutil.rmtree(tmp_path / "cache")
    assert [{"input_ids": sample.tokens.tolist()} for sample in samples] == rows


def test_cached_tokens_stay_on_disk(read, converted, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 500}] * 400)
    read(path, max_length=500)
    tracemalloc.start()
    data = read(path, max_length=500)[0]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 6 * data.train.samples.lengths.sum()  # a token has 12 bytes


def test_held_out_rows_are_packed_a_part_at_a_time(make_recipe, tmp_path, monkeypatch):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.token_rows(40, seed=5))
    recipe = make_recipe(data={"eval": held_out})
    expected = treadle.evaluate(recipe, step=0)["eval/loss"]
    made, in_memory, read_sample = [], [], SampleStore.sample

    def counted(*arguments):
        sample = read_sample(*arguments)
        made.append(weakref.ref(sample.tokens))
        in_memory.append(sum(tokens() is not None for tokens in made))
        return sample

    monkeypatch.setattr(packer, "PART_SAMPLES", 3, raising=False)
    monkeypatch.setattr(SampleStore, "sample", counted)
    assert treadle.evaluate(recipe, step=0)["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert max(in_memory) < 30


TRANSFORM = """
def rows(row):
    number = int(row["text"].split()[0])
    return [{"KEY": f"{10 * number + part} x"} for part in range(number % 3)]
"""
TRANSFORMED = [10 * number + part for number in range(12) for part in range(number % 3)]


def test_the_cache_is_keyed_on_the_transform(taken, converted, tmp_path):
    path = numbered(tmp_path / "rows.jsonl", range(12))

    def numbers(name, source):
        (tmp_path / name).write_text(source.replace("KEY", "text"))
        return taken(1, path, "batch.rows=99", transform=f"{tmp_path / name}:rows", shuffle=False)[0][0]

    assert numbers("a.py", TRANSFORM) == TRANSFORMED
    assert converted()
    assert numbers("moved.py", TRANSFORM) == TRANSFORMED
    assert not converted()
    assert numbers("a.py", TRANSFORM.replace("% 3", "% 2")) == [10, 30, 50, 70, 90, 110]


def test_a_transform_gives_several_rows_or_none_in_slices_streams_and_prompts(read, taken, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    numbered(folder / "a.jsonl", range(6))
    numbered(folder / "b.jsonl", range(6, 12))
    for key in ("text", "prompt"):
        (tmp_path / f"{key}.py").write_text(TRANSFORM.replace("KEY", key))
    data = {"transform": f"{tmp_path}/text.py:rows", "shuffle": False}
    assert taken(1, {"path": folder, "rows": 9}, "batch.rows=99", **data)[0] == [TRANSFORMED[:9]]

    stream = (folder, "batch.rows=1", "train.steps=24")
    rows, steps = taken(24, *stream, stream=True, buffer=4, **data)
    assert rows == [[number] for number in TRANSFORMED * 2]
    assert taken(19, *stream, position=steps[4].position, stream=True, buffer=4, **data)[0] == rows[5:]

    before = read(*stream, stream=True, **data)[0].train.digests
    (tmp_path / "text.py").write_text(TRANSFORM.replace("KEY", "text").replace("% 3", "% 999 % 3"))
    assert read(*stream, stream=True, **data)[0].train.digests != before  # a later row may differ

    grpo = "objective={name: grpo, rewards: [math], max_completion_length: 8}"
    prompts = read(folder, grpo, transform=f"{tmp_path}/prompt.py:rows")[0].train.prompts
    assert [prompt.for_rewards for prompt in prompts] == [f"{number} x" for number in TRANSFORMED]


def test_processes_give_what_threads_do(read, chat, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [chat(f"q{n}", "a" * (n % 7)) for n in range(600)])
    assert read(path, workers=1)[0].train.tokens == read(path, workers=0)[0].train.tokens


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for part in range(3):
        numbered(folder / f"{part}.jsonl", range(40 * part, 40 * part + 40))
    return str(folder)


def test_a_stream_gives_each_row_once_an_epoch_and_stores_nothing(taken, shards, tmp_path):
    order = list(itertools.chain(*taken(30, shards, "batch.rows=8", "train.steps=30", stream=True, buffer=25)[0]))
    assert sorted(order[:120]) == sorted(order[120:]) == list(range(120))
    assert order[:120] != order[120:] and order[:25] != sorted(order[:25])
    assert not (tmp_path / "cache").exists()
    unshuffled = taken(15, shards, "batch.rows=8", "train.steps=15", stream=True, buffer=25, shuffle=False)[0]
    assert unshuffled == taken(15, shards, "batch.rows=8", shuffle=False)[0]


@pytest.mark.parametrize("batch", ["batch.rows=7", "batch.tokens=60"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_mixture_keeps_its_weights_and_resumes_at_any_step(taken, shards, tmp_path, batch, stream):
    train = [{"path": shards, "weight": 3}, {"path": numbered(tmp_path / "few.jsonl", range(500, 511)), "weight": 1}]
    given, more = (train, batch, "train.steps=30"), {"stream": True, "buffer": 25} if stream else {}
    rows, steps = taken(30, *given, **more)
    counts = Counter(number for step in rows for number in step if number >= 500)
    assert counts.total() / sum(map(len, rows)) == pytest.approx(0.25, abs=0.02)
    assert max(counts.values()) - min(counts.values()) <= 1
    for done in (1, 6, 19, 24):
        assert taken(30 - done, *given, position=steps[done - 1].position, **more)[0] == rows[done:]


def test_a_stream_resumes_without_replaying(read, converted, tmp_path):
    data, recipe = read(numbered(tmp_path / "a.jsonl", range(2000)), "train.steps=999", stream=True, buffer=50)
    *_, last, following = itertools.islice(data.source(recipe).steps(None), 100)
    converted()
    again = next(data.source(recipe).steps(last.position))
    assert [sample.labels for sample in again.samples] == [sample.labels for sample in following.samples]
    assert converted() <= 200  # its buffer, and those that the two streams read ahead


@pytest.mark.parametrize("edit", [lambda text: text[: text.index("\n")], lambda text: text.replace("99 ", "98 ")])
def test_a_stream_stops_if_its_file_is_edited(read, tmp_path, edit):
    numbered(path := tmp_path / "a.jsonl", range(200))
    data, recipe = read(path, "train.steps=99", "batch.rows=10", stream=True, buffer=10)
    steps, text = data.source(recipe).steps(None), path.read_text()
    next(steps)
    os.utime(path, (0, 0))
    assert len(list(itertools.islice(steps, 3))) == 3
    path.write_text(edit(text))
    with pytest.raises(treadle.InputError, match=r"a\.jsonl has changed while it was being read"):
        list(itertools.islice(steps, 3))


def test_a_streamed_run_resumes_after_a_move_and_not_after_an_edit(make_recipe, tmp_path):
    rows = [{"text": f"{number} abc", "padding": "x" * 200} for number in range(600)]
    recipe = make_recipe(rows=rows, data={"stream": True, "buffer": 5}, train={"steps": 1})
    treadle.train(recipe)
    moved = Path(recipe["data"]["train"]).rename(tmp_path / "moved.jsonl")
    text, longer = moved.read_text(), [f"data.train={moved}", "train.steps=2"]
    moved.write_text(text.replace("500 abc", "500 abd"))
    with pytest.raises(treadle.InputError, match=r"moved\.jsonl differs"):
        treadle.train(recipe, longer)
    moved.write_text(text)
    assert len(treadle.train(recipe, longer).metrics) == 2


def test_a_stream_resumes_once_its_bad_row_is_mended(make_recipe):
    rows = [{"text": 3 if number == 305 else f"{number} a"} for number in range(400)]
    recipe = make_recipe(rows=rows, data={"stream": True, "buffer": 150}, batch={"rows": 150})
    path = Path(recipe["data"]["train"])
    with pytest.raises(treadle.InputError, match="row 306"):
        treadle.train(recipe)
    mended = path.read_text().replace(": 3}", ': "mended"}')
    path.write_text(mended.replace("290 a", "290 b"))
    with pytest.raises(treadle.InputError, match="differs"):
        treadle.train(recipe)
    path.write_text(mended)
    assert len(treadle.train(recipe).metrics) == 3


def test_a_stream_stops_once_the_length_limit_loses_much_of_it(read, chat, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [chat("q", "a")] * 280 + [chat("q", "a" * 60)] * 120)

    def steps(length):
        data, recipe = read(path, "train.steps=4", "batch.rows=100", stream=True, buffer=100, max_length=length)
        return list(itertools.islice(data.source(recipe).steps(None), 4))

    with pytest.raises(treadle.InputError, match=r"(?s)data\.max_length.*a\.jsonl, row 281") as refusal:
        steps(50)
    advised = int(re.findall(r"data\.max_length(?::| to) (\d+)", str(refusal.value))[-1])
    assert steps(advised)[-1].metrics == {"data/dropped": 0, "data/epoch": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_token_budget_warms_up_and_is_nearly_full(taken, tmp_path, stream):
    path, keys = numbered(tmp_path / "a.jsonl", range(900), 300), ["batch.tokens=2000", "train.steps=40"]
    steps = taken(40, path, *keys, "batch.warmup=4", "batch.warmup_from=400", stream=stream)[1]
    for step, budget in zip(steps, [400, 800, 1200, 1600, *[2000] * 36], strict=True):
        assert 0.98 * budget <= step.tokens <= budget


def test_each_source_has_its_own_counts_and_loss(make_recipe, tiny_model, tmp_path):
    rows = {"long": tiny.token_rows(5)[:3], "short": tiny.token_rows(5)[3:]}
    train = [str(tiny.write_rows(tmp_path / f"{name}.jsonl", own)) for name, own in rows.items()]
    recipe = make_recipe(data={"train": train}, train={"steps": 1}, parallel={"sequence": 2})
    (row,) = plain.metrics(ranks.run(2, ranks.train_each, [recipe])[0][0])
    for name, own in rows.items():
        assert row[f"data/{name}/loss"] == pytest.approx(plain.train(plain.load(tiny_model()), [own]).losses[0], 1e-5)
        assert row[f"data/{name}/samples"] == len(own)
        assert row[f"data/{name}/tokens"] == sum(len(one["input_ids"]) for one in own)


def test_a_streamed_run_resumes_to_the_same_weights(make_recipe):
    recipe = make_recipe(data={"stream": True, "buffer": 4, "shuffle": True}, train={"steps": 4})
    whole = treadle.train(recipe).folder
    broken = shutil.copytree(whole, whole.with_name("broken"), ignore=shutil.ignore_patterns("step-[34]", "model"))
    treadle.train(recipe, [f"output.dir={broken}"])
    plain.assert_identical(broken, whole)


def test_the_transform_for_a_message_tree_needs_no_earlier_row(run, advised, qwen, chat):
    """A stream that resumes starts in the middle of its file."""
    turns = enumerate(chat("q", "a", "r", "b")["messages"], 1)
    rows = [{"message_id": n, "parent_id": n - 1 or None, "role": m["role"], "text": m["content"]} for n, m in turns]
    advice = advised("message tree", rows, qwen)
    last = import_callable(advice["transform"], "data.transform")(rows[-1])
    assert last["prompt"] + last["completion"] == chat("q", "a", "r", "b")["messages"]
    assert run(rows[::-1], qwen, transform=advice["transform"]).supervised == [["b<|im_end|>"], ["a<|im_end|>"]]
