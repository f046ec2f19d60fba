"""Ranks that tokenise a stream, or a `Trainer`'s rows, together: the same steps as alone, for a share of the work."""

import base64
import itertools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import plain
import ranks
import tiny
import tiny_media
import treadle
from treadle.data.sources import row_counts, shares
from treadle.data.sources.stream import StreamSource
from treadle.runtime import threads
from treadle.runtime.peers import Peers
from treadle.training.inputs.run_data import RunData
from treadle.training.trainer import Trainer

TRANSFORM = """
def split(row):
    number = int(row["text"].split()[0])
    return [{"text": f"{number} part {part}"} for part in range(number % 3)]
"""


def steps_on_threads(recipe, count, steps, position=None):
    """Take a stream's steps on `count` ranks that are threads. Return each one's steps, or its error."""
    data = RunData.read(recipe)
    barrier = threading.Barrier(count, timeout=20)
    sent = [None] * count

    def take(rank):
        def gather(value):
            sent[rank] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, sent))
            barrier.wait()
            return values

        mesh = SimpleNamespace(background_peers=lambda: Peers(rank, count, gather))
        try:
            return list(map(contents, itertools.islice(data.source(recipe, mesh).steps(position), steps)))
        except (treadle.InputError, RuntimeError) as error:
            return str(error)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(take, range(count)))


def contents(step):
    samples = [(sample.tokens.tolist(), sample.labels, sample.source, sample.media) for sample in step.samples]
    return samples, json.dumps(step.position), step.metrics


@pytest.fixture
def streamed(tiny_model, tmp_path):
    def recipe(train, model="llama", batch=None, **data):
        data = {"train": train, "stream": True, "buffer": 25, "cache": str(tmp_path / "cache")} | data
        tree = {"model": {"name": tiny_model(model)}, "data": data, "batch": batch or {"rows": 7}}
        return treadle.load_recipe(tree, ["train.steps=99"])

    return recipe


def text_file(path, numbers):
    return str(tiny.write_rows(path, [{"text": f"{number} " + "a" * (number % 9)} for number in numbers]))


@pytest.mark.parametrize("count", [3, 8])
def test_ranks_take_the_steps_of_one_process_and_resume_on_any_number(count, streamed, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for start, stop in itertools.pairwise([0, 40, 41, 43, 90]):
        text_file(folder / f"{start}.jsonl", range(start, stop))
    (tmp_path / "code.py").write_text(TRANSFORM)
    train = [
        {"path": str(folder), "weight": 3, "transform": f"{tmp_path}/code.py:split"},
        {"path": text_file(tmp_path / "few.jsonl", range(500, 505)), "weight": 1},
    ]
    recipe = streamed(train, batch={"tokens": 100})
    (alone,) = steps_on_threads(recipe, 1, 20)
    assert alone[-1][2]["data/epoch"] == 1 and alone[-1][2]["data/dropped"]
    assert steps_on_threads(recipe, count, 20) == [alone] * count
    assert steps_on_threads(recipe, count, 8, json.loads(alone[11][1])) == [alone[12:]] * count


def test_every_rank_stops_at_the_first_bad_row(streamed, tmp_path):
    rows = [{"text": 3 if number in (302, 305) else f"{number} a"} for number in range(400)]
    recipe = streamed(str(tiny.write_rows(tmp_path / "a.jsonl", rows)), batch={"rows": 100}, buffer=100)
    (alone,) = steps_on_threads(recipe, 1, 4)
    assert "row 303" in alone
    assert steps_on_threads(recipe, 4, 4) == [alone] * 4


def test_a_crash_in_one_ranks_reading_ends_the_stream_on_every_rank(streamed, tmp_path, monkeypatch):
    def read(source, shard, mark, count, peers, dealt):
        if mark and peers.rank == 1:
            raise RuntimeError("The read operation timed out")
        return own_read(source, shard, mark, count, peers, dealt)

    own_read = StreamSource.read
    monkeypatch.setattr(StreamSource, "read", read)
    other, crashed = steps_on_threads(streamed(text_file(tmp_path / "a.jsonl", range(60))), 2, 6)
    assert crashed == "The read operation timed out"
    assert other == f"Rank 1 could not read its share of the stream: RuntimeError({crashed!r})"


@pytest.mark.llama_layers(1)
@pytest.mark.parametrize("fails", [True, False], ids=["error", "stop"])
def test_a_run_waits_for_an_exchange_when_it_stops_and_not_when_it_fails(fails, make_recipe, monkeypatch):
    """The other rank is late for the second buffer's exchange, which begins while step 1 is trained."""

    def gather(value):
        exchanges.append("began")
        if len(exchanges) > 1:
            has_ended.wait(20 if fails else 0.5)
            exchanges.append("ended")
        return [value]

    exchanges = []
    has_ended = threading.Event()
    monkeypatch.setattr("treadle.parallel.mesh.Mesh.background_peers", lambda mesh: Peers(0, 1, gather))
    monkeypatch.setattr(threads, "WAIT_AFTER_ERROR", 0.01, raising=False)
    recipe = make_recipe(data={"stream": True, "buffer": 5})
    if fails:
        monkeypatch.setattr(Trainer, "optim_step", mock.Mock(side_effect=RuntimeError("Timed out waiting")))
    with pytest.raises(RuntimeError, match="Timed out") if fails else nullcontext():
        treadle.train(recipe, callbacks=[lambda metrics: "stop"])
    assert ("ended" in exchanges) == (not fails)
    has_ended.set()


def test_ranks_that_lack_each_others_media_convert_all_rows(streamed, media, tmp_path, monkeypatch):
    image = "data:;base64," + base64.b64encode((media / "small.png").read_bytes()).decode()
    rows = [tiny_media.row(f"<image>{number}?", "Noise", images=[image]) for number in range(4)]
    recipe = streamed(str(tiny.write_rows(tmp_path / "a.jsonl", rows)), "idefics3", {"rows": 4}, workers=0)
    (alone,) = steps_on_threads(recipe, 1, 1)
    spy = mock.Mock(wraps=shares.convert_rows)
    monkeypatch.setattr(shares, "convert_rows", spy)

    def strides():
        spy.reset_mock()
        assert steps_on_threads(recipe, 2, 1) == [alone] * 2
        return {call.args[3].step for call in spy.call_args_list}

    assert 2 in strides()
    monkeypatch.setattr(shares, "Path", lambda file: tmp_path / "another machine" / Path(file).name)
    assert strides() >= {1, 2}


def rows_tokenised(work, *arguments):
    """Return how many rows this rank tokenises, apart from a stream's preview."""
    with (
        mock.patch.object(row_counts, "convert", wraps=row_counts.convert) as convert,
        mock.patch("treadle.training.inputs.run_data.STREAM_PREVIEW_ROWS", 1),
    ):
        result = globals()[work](*arguments)
    return sum(len(call.args[2]) for call in convert.call_args_list), result


def whole_run(recipe):
    treadle.train(recipe)


def own_step(recipe, rows, column):
    with treadle.Trainer(recipe) as trainer:
        extra = {column: trainer.rank} if column else {}
        return trainer.forward_backward([row | extra for row in rows])["loss"]


def on_ranks(count, *arguments):
    return ranks.run(count, ranks.call, __file__, "rows_tokenised", *arguments, reuse=True)


@pytest.mark.llama_layers(1)
def test_a_streamed_run_tokenises_each_row_on_one_rank(make_recipe):
    def recipe(**parallel):
        data = {"stream": True, "buffer": 16, "shuffle": True}
        return make_recipe(rows=tiny.token_rows(64), data=data, batch={"rows": 16}, parallel=parallel)

    split = recipe(shard=2, tensor=2)
    for tokenised, _ in on_ranks(4, "whole_run", split):
        assert 3 * 4 <= tokenised - 1 <= 4 * 4  # a quarter of three buffers, and of the one that is read ahead
    plain.assert_same(plain.history(split["output"]["dir"]), plain.history(treadle.train(recipe()).folder))


@pytest.mark.parametrize(("column", "each"), [(None, 4), ("unused", 8)])
def test_a_trainers_rows_are_tokenised_on_one_rank_if_all_have_the_same(column, each, make_recipe):
    rows = tiny.token_rows(8)
    alone = own_step(make_recipe(), rows, None)
    found = on_ranks(2, "own_step", make_recipe(parallel={"shard": 2}), rows, column)
    assert found == [(each, pytest.approx(alone, rel=1e-5))] * 2
