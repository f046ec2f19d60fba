"""The Python API with objects in place of files."""

import functools
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import forked
import plain
import ranks
import tiny
import treadle
from treadle.api.recipes import load_checked
from treadle.data.readers.reader import Reader
from treadle.parallel.launch import launcher

pytestmark = pytest.mark.llama_layers(1)


def test_rows_and_data_sets_train_as_their_file_does(make_recipe, tmp_path):
    rows, expected = tiny.token_rows(15), treadle.train(make_recipe()).folder
    backwards = datasets.Dataset.from_list(rows[::-1])
    plain.assert_identical(
        treadle.train(make_recipe(data={"train": backwards.select(range(14, -1, -1))})).folder, expected
    )

    (path := tmp_path / "job.yaml").write_text(json.dumps(make_recipe() | {"data": {"shuffle": False}}))
    treadle.train(path, {"data.train": rows, "train.steps": 2})
    arrays = ({name: np.array(values) for name, values in row.items()} for row in rows)
    plain.assert_identical(treadle.train(path, {"data.train": arrays}).folder, expected)
    with pytest.raises(treadle.InputError, match="differs from the file that was trained on"):
        treadle.train(path, {"data.train": rows[1:], "train.steps": 4})


def test_rows_arrive_as_they_were_given(make_recipe):
    def stored(given):
        return [
            [row for _, row in Reader(f.path)] for f in load_checked(make_recipe(data={"train": given}), ()).data.train
        ]

    calls = [{"text": "é\n", "path": "a", "call": {"a": 1}}, {"text": "b", "path": "b", "call": {"b": "x"}}]
    assert stored(calls) == stored(datasets.Dataset.from_list(calls)) == [calls]
    assert stored([{"path": calls, "weight": 1}, {"path": calls[:1], "weight": 2}]) == [calls, calls[:1]]
    shouting = datasets.Dataset.from_list(calls).with_transform(
        lambda batch: {"text": [t.upper() for t in batch["text"]]}
    )
    assert stored(shouting) == [[{"text": "É\n"}, {"text": "B"}]]


def test_pictures_in_memory_train_as_their_files_do(make_recipe, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), dtype=np.uint8))
    picture.save(path := tmp_path / "picture.png")
    chat = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Noise"}]

    def loss(rows):
        recipe = make_recipe("qwen2_vl", data={"train": rows, "workers": 0}, batch={"rows": 1}, train={"steps": 1})
        return treadle.train(recipe).metrics[0]["loss"]

    rows = [{"messages": chat, "images": [picture]}]
    assert loss(rows) == loss(datasets.Dataset.from_list(rows)) == loss([{"messages": chat, "images": [path]}])


def test_objects_that_cannot_serve_are_named(make_recipe):
    rows = datasets.Dataset.from_list([{"text": "a"}])
    for overrides, message in [
        ({"data.train": [{"text": "a"}, "b"]}, r"data\.train, row 2: a row is a mapping"),
        ({"data.eval": [{"text": {1, 2}}]}, r"data\.eval, row 1: a set cannot"),
        ({"data.train": datasets.DatasetDict(train=rows)}, "give one split of the data set: train"),
        ({"data.train": rows.to_iterable_dataset()}, "without a length"),
        ({"data.train": [{"path": "a.jsonl", "wieght": 1}]}, "wieght: unknown key"),
        ({"data.train": []}, r"data\.train"),
        ({"optimizer.lr": print}, r"optimizer\.lr: a builtin_function"),
        ("optimizer.lr=1", "give a list or a mapping"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.train(make_recipe(), overrides)
    with pytest.raises(treadle.InputError, match="callbacks: give a list"):
        treadle.train(make_recipe(), callbacks=print)


def test_a_callback_sees_each_step_and_whatever_it_does_nothing_is_lost(make_recipe):
    expected, recipe, seen = treadle.train(make_recipe()).folder, make_recipe(output={"save_every": None}), []
    result = treadle.train(recipe, callbacks=[seen.append, lambda row: "stop"])
    assert (seen, json.loads((result.model / "treadle.json").read_text())["step"]) == (result.metrics, 1)
    with pytest.raises(treadle.TreadleError, match=r"(?s)A callback failed.*ZeroDivisionError.*Step 2 is saved"):
        treadle.train(recipe, callbacks=[seen.append, lambda row: 1 / 0])
    plain.assert_identical(treadle.train(recipe, callbacks=[seen.append, dict.clear]).folder, expected)
    assert [row["step"] for row in seen] == [1, 2, 3]


def train_with_functions(recipe):
    steps, processes = [], set()

    def spread(completion_ids, log_metric, scale, **_):
        processes.add(os.getpid())
        log_metric("calls", 1)
        return [scale * sum(ids) % 7 for ids in completion_ids]

    async def numbered(number, **_):
        return number

    rewards = [functools.partial(spread, scale=2), numbered, lambda completions, **_: map(len, completions)]
    result = treadle.train(recipe, {"objective.rewards": rewards}, callbacks=[lambda row: steps.append(row["step"])])
    assert (steps, processes) == ([1, 2], {os.getpid()})
    return result.metrics


def as_the_caller(recipe):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TREADLE_STORE"):
        del os.environ[name]
    launcher._start = forked.Rank
    with pytest.raises(treadle.InputError, match=r"function cannot be called.*nothing"):
        treadle.train(recipe, {"objective.rewards": lambda nothing, **_: []})
    return train_with_functions(recipe)


def test_functions_run_in_the_callers_process_at_one_rank_or_two(make_rl):
    alone = train_with_functions(recipe := make_rl(train={"steps": 2}))
    (split,) = ranks.run(1, ranks.call, __file__, "as_the_caller", make_rl(train={"steps": 2}, parallel={"shard": 2}))
    names = ["grad_norm", "logged/calls", *(f"rewards/{name}/mean" for name in ("spread", "numbered", "function"))]
    assert [split[0][name] for name in names] == pytest.approx([alone[0][name] for name in names], rel=1e-4)
    assert alone[0]["grad_norm"] > 0 and alone[0]["rewards/numbered/mean"] == 0.5
    with pytest.raises(treadle.InputError, match="spread was a function given from Python"):
        treadle.train(Path(recipe["output"]["dir"], "recipe.yaml"), ["train.steps=3"])
