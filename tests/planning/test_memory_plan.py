"""The `auto` settings, on an 8B model that exists only as a config."""

import dataclasses
from pathlib import Path

import pytest

from treadle import load_recipe
from treadle.api.plan_workload import workload_of
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_plan import fastest_fit, plan

MODEL = Path(__file__).parents[2] / "examples" / "cluster" / "configs" / "llama-8b"
RECIPE = {"model": {"name": str(MODEL)}, "data": {"train": "absent.jsonl"}, "batch": {"rows": 256}}


@pytest.fixture(scope="module")
def workload():
    return workload_of(load_recipe(RECIPE), "cuda", 70 * 2**30, reads_data=False)[0]


def test_less_room_gives_smaller_packs_then_more_communication_then_recomputation(workload):
    estimator, plans = MemoryEstimator(workload, MeshSizes(shard=8)), []
    for gib in (400, 110, 50, 30):
        estimator.workload = dataclasses.replace(workload, memory=gib * 2**30)  # its traces serve again
        plans.append(fastest_fit(estimator))
    assert all(chosen.peak.total <= chosen.available for chosen in plans)
    assert [chosen.micro_tokens for chosen in plans[:2]] == [16384, 8192]
    assert [chosen.fsdp_policy.reduce_each_pack for chosen in plans] == [False, False, True, True]
    assert [chosen.recompute for chosen in plans] == ["none", "none", "none", "full"]


def test_given_settings_are_kept_and_what_cannot_fit_is_said(workload):
    recipe = load_recipe(RECIPE, ["train.recompute=none", "batch.micro_tokens=100"])
    chosen = plan(dataclasses.replace(workload, recipe=recipe), MeshSizes())
    assert (chosen.micro_tokens, chosen.recompute) == (100, "none")
    assert chosen.peak.total > 16 * 8e9
    assert "may run out" in chosen.describe(sharded=False)
