"""The estimate of memory, against what real steps allocate."""

import itertools
import math

import pytest
from torch.profiler import ProfilerActivity, profile

import fake_gpu
import planned
import tiny
import treadle
from planned import H100, estimator_of
from treadle.data.packing.packer import Packer
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.options import Option
from treadle.training import loop
from treadle.training.inputs.run_data import RunData
from treadle.training.policy import Policy

LEAN, FAST = FsdpPolicy(True, True), FsdpPolicy(False, False)
LENGTH = 192
ROWS = [{"input_ids": [3 + (row * 7 + place) % 250 for place in range(LENGTH)]} for row in range(2)]


def really_held(recipe, monkeypatch):
    """The allocator's own record of a step's peak, and the bytes of the weights and moments that were there before."""
    found, step, load = {}, loop._train_step, Policy.load

    def watched(*args):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
            row = step(*args)
        events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        found["passing"] = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        return row

    def loaded(policy, *args):
        load(policy, *args)
        found["weights"] = sum(shard.local.nbytes for shard in policy.model.shards)
        found["optimizer state"] = sum(shard.local.nbytes for shard in policy.optimizer.state())

    monkeypatch.setattr("treadle.kernels.cpu.buffers.LARGE", math.inf)  # torch's record lacks what NumPy allocates
    monkeypatch.setattr(loop, "_train_step", watched)
    monkeypatch.setattr(Policy, "load", loaded)
    treadle.train(recipe)
    return found


@pytest.mark.parametrize(
    ("family", "recompute", "sections"),
    [
        ("llama", "full", {"optimizer": {"bits": 8}}),
        ("qwen3", "selective", {"lora": {}}),
        ("qwen3", "none", {"lora": {"quantize": "nf4"}, "train": {"precision": "bf16"}}),
        ("qwen3_moe", "none", {"optimizer": {"name": "muon"}}),
        ("falcon", "none", {}),
        ("gpt_oss", "none", {"lora": {"quantize": "nf4", "targets": ["all-linear", "experts"]}}),
    ],
)
def test_it_agrees_with_the_allocator(family, recompute, sections, make_recipe, monkeypatch):
    train = {"steps": 1, "recompute": recompute} | sections.get("train", {})
    recipe = make_recipe(family, ROWS, batch={"rows": 2, "micro_tokens": LENGTH}, **sections | {"train": train})
    estimator = estimator_of(recipe)
    parts, held = estimator.peak(Option(LENGTH, recompute, LEAN)).parts, really_held(recipe, monkeypatch)
    assert estimator.fake_model.trace_error is None
    for name in ("weights", "optimizer state"):
        assert parts.pop(name) == held[name]
    assert sum(parts.values()) - parts["interpreter"] == pytest.approx(held["passing"], rel=0.1)


@pytest.mark.parametrize("kind", ["tensor", "sequence", "pipeline", "expert"])
def test_each_kind_of_parallelism_saves_what_it_should(kind, make_recipe):
    recipe = make_recipe("qwen3_moe", ROWS, batch={"rows": 1})
    base, split = {"shard": 2} if kind == "expert" else {}, {kind: 2}
    estimators = estimator_of(recipe, H100, **base), estimator_of(recipe, H100, **base, **split)
    whole, part = (estimator.peak(Option(LENGTH, "none", FAST)).parts for estimator in estimators)
    assert estimators[1].fake_model.trace_error is None
    if kind == "expert":  # the shards are as large, but only a rank's own experts are gathered, and tokens are copied
        assert part["weights"] == whole["weights"]
        assert part["gathered weights"] < 0.75 * whole["gathered weights"]
        assert part["activations"] > whole["activations"]
    else:
        assert 0.5 <= part["weights"] / whole["weights"] < 0.6
        assert 0.45 < part["activations"] / whole["activations"] < (0.85 if kind == "tensor" else 0.65)


def test_a_reference_and_a_sampler_are_copies_unless_lora_lends_its_weights(make_rl):
    full, lora = (
        estimator_of(make_rl(objective={"beta": 0.1}, **more)).peak(Option(64, "none", LEAN), traced=False).parts
        for more in ({}, {"lora": {"rank": 1}})
    )
    for name in ("reference model", "sampler"):
        assert full[name] - lora[name] == pytest.approx(full["weights"], rel=0.05)


def test_a_first_stage_as_the_reference_costs_adapters_and_a_named_one_its_own_weights(make_rl, tiny_model):
    def reference(lora=None, **objective):
        recipe = make_rl(objective={"beta": 0.1, **objective}, lora={"rank": 1, **(lora or {})})
        return estimator_of(recipe).peak(Option(64, "none", LEAN), traced=False).parts["reference model"]

    lent, other = reference(), tiny_model("qwen2")
    adapters = 4 * (4 * 64 + 2 * (64 + 32) + 3 * (64 + 96))  # four layers of rank 1
    assert reference({"init": "./first-stage"}) - lent == 2 * 4 * adapters
    stored = (other / "model.safetensors").stat().st_size
    assert reference(reference=str(other)) - lent == pytest.approx(stored, rel=0.05)


def test_towers_keep_activations_only_if_they_train(make_recipe, tiny_model):
    def kept(freeze):
        estimator = estimator_of(make_recipe(tiny_model("qwen2_vl"), towers={"freeze": freeze}, data={"train": "no"}))
        found = estimator.fake_model.trace(512, "none")
        assert estimator.fake_model.trace_error is None
        return found.forward[0].retained

    assert kept(False) > 5 * kept(True)


def test_a_model_that_needs_real_values_is_estimated_by_formula(make_recipe):
    recipe = make_recipe("qwen3_moe", ROWS)
    traced, estimated = estimator_of(recipe), estimator_of(recipe | {"kernels": {"experts": "reference"}})
    first, second = (each.peak(Option(LENGTH, "none", LEAN)).parts["activations"] for each in (traced, estimated))
    assert estimated.fake_model.trace_error
    assert 0.7 < second / first < 1.5


def test_no_step_has_a_larger_pack_than_is_planned_for(make_recipe):

    recipe = treadle.load_recipe(make_recipe(rows=tiny.token_rows(96), batch={"rows": 12}, train={"steps": 8}))
    workload, steps = planned.workload_of(recipe), RunData.read(recipe).source(recipe).steps(None)
    steps = list(itertools.islice(steps, 8))
    for ranks, capacity in itertools.product((1, 3), (1, 64, 4096)):
        packs = [
            pack for step in steps for rank in range(ranks) for pack in Packer(capacity, rank, ranks)(step.samples)
        ]
        largest = max(len(pack.tokens) for pack in packs)
        assert largest <= workload.rank_load(MeshSizes(shard=ranks), capacity).tokens <= 1.5 * largest


def test_a_sharded_rank_agrees_with_a_whole_step_on_the_fake_gpu(tmp_path):
    recipe = {
        "model": {"name": fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=8)},
        "data": {"max_length": 8192},
        "batch": {"rows": 16, "micro_tokens": 8192},
        "train": {"recompute": "none"},
        "parallel": {"shard": 8, "reduce_every": "pack", "reshard_after_forward": False},
    }
    (step,) = fake_gpu.train(recipe, [fake_gpu.token_rows([8192] * 16)], world=8)
    recipe["data"]["train"] = "absent.jsonl"
    assert treadle.plan(recipe, gpu="h100")["peak_memory_mb"] == pytest.approx(step.peak / 2**20, rel=0.05)
