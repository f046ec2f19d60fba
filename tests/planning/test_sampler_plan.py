"""Where a sampler's memory is counted, and the refusal of one that cannot fit."""

import dataclasses
import math
import re

import pytest
import torch
from transformers import AutoConfig

import tiny
import treadle
from planned import H100, estimator_of
from treadle.api.plan_cluster import ClusterOptions
from treadle.models.probe import ModelTraits
from treadle.parallel.launch.places import own_places
from treadle.parallel.mesh import Mesh
from treadle.planning.cluster import Cluster
from treadle.planning.memory_plan import fastest_fit, plan_of
from treadle.planning.options import options_of
from treadle.planning.sampler_memory import rollout_slots, rollouts_at_once
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.sampling.builtin import BuiltinSampler
from treadle.training.policy import Policy

ROWS = [{"prompt": f"Question {number}", "completion": "An answer."} for number in range(4)]


@pytest.fixture
def evaluating(make_recipe, tmp_path):
    def make(**settings):
        recipe = make_recipe(rows=ROWS, batch={"rows": 4}, train={"steps": 1}, eval=settings)
        recipe["data"]["eval"] = str(tiny.write_rows(tmp_path / "held_out.jsonl", ROWS))
        return recipe

    return make


def with_memory(estimator, memory):
    return fastest_fit(estimator.on(dataclasses.replace(estimator.workload, memory=memory)))


def test_evaluations_sampler_does_not_take_room_from_the_steps(evaluating):
    plain = fastest_fit(estimator_of(evaluating(), H100))
    chosen = with_memory(estimator_of(evaluating(generate=True, max_tokens=8), H100), plain.peak.total)
    assert (chosen.option, chosen.peak, chosen.fits) == (plain.option, plain.peak, True)
    assert set(chosen.sampler.peak.parts) == {"weights", "optimizer state", "sampler"}


def test_evaluations_sampler_decodes_only_as_many_at_once_as_fit(evaluating, monkeypatch):
    recipe = evaluating(generate=True, max_tokens=8)
    estimator = estimator_of(recipe)
    roomy = fastest_fit(estimator).sampler
    room_for_two = roomy.peak.total - roomy.size.kv_cache * (1 - 2.5 / roomy.size.slots)
    monkeypatch.setattr("treadle.parallel.devices.memory", lambda *_: room_for_two)
    slots = []
    build = BuiltinSampler.__init__
    monkeypatch.setattr(BuiltinSampler, "__init__", lambda *args: [slots.append(args[1].slots), build(*args)][1])
    treadle.train(recipe, ["train.recompute=none"])
    assert slots == [2]


@pytest.fixture
def _no_weights_are_read(monkeypatch):
    monkeypatch.setattr(Policy, "load", lambda *_: pytest.fail("the weights were read"))


@pytest.mark.usefixtures("_no_weights_are_read")
def test_an_evaluation_that_cannot_fit_is_refused_before_the_weights_are_read(evaluating, monkeypatch):
    monkeypatch.setattr("treadle.parallel.devices.memory", lambda *_: 2**20)
    with pytest.raises(treadle.InputError, match=r"eval.generate: the sampler needs .* set eval.generate=false"):
        treadle.train(evaluating(generate=True), ["train.recompute=none"])


@pytest.mark.usefixtures("_no_weights_are_read")
def test_rollouts_that_cannot_fit_are_refused_with_a_number_of_rows_that_do(make_rl):
    recipe = make_rl(sampler={"rows": 10**9}, train={"recompute": "none"})
    with pytest.raises(treadle.InputError, match=r"^sampler: the sampler needs") as refusal:
        treadle.train(recipe)
    rows = re.search(r"lower sampler.rows to (\d+)", str(refusal.value))[1]
    assert treadle.plan(recipe, [f"sampler.rows={rows}"])["fits"]


@pytest.mark.parametrize(
    ("device", "processes", "shared"),
    [("cuda:3", 4, True), ("cuda:3", 3, False), ("cuda:1", 2, False), ("cuda", 3, True), ("cpu", 4, False)],
)
def test_a_sampler_is_counted_on_its_own_device(device, processes, shared, make_rl):
    recipe = make_rl(sampler={"device": device}, parallel={"processes": processes}, lora={"rank": 1})
    estimator = estimator_of(recipe, ClusterOptions(gpu="h100", per_machine=4), replicate=processes)
    chosen = fastest_fit(estimator)
    assert ("sampler" in chosen.peak.parts, "weights" in chosen.sampler.peak.parts) == (shared, shared)
    # In a process of its own it borrows no frozen weight.
    assert chosen.sampler.size.weights > 2 * estimator.workload.model.architecture.num_parameters()


def test_a_slow_sampler_that_overlaps_with_training_does_not_hide_what_a_setting_saves(make_rl):
    rollouts = {"max_staleness": 1, "max_completion_length": 64}
    recipe = make_rl(objective=rollouts, sampler={"device": "cuda:7", "rows": 1})
    estimator = estimator_of(recipe, H100)
    cluster = estimator.workload.cluster
    slow = dataclasses.replace(cluster, card=dataclasses.replace(cluster.card, bandwidth=0.01))
    estimator = estimator.on(dataclasses.replace(estimator.workload, cluster=slow))
    chosen = fastest_fit(estimator)
    recomputing = plan_of(estimator, dataclasses.replace(chosen.option, recompute="full"))
    assert chosen.time.seconds == pytest.approx(recomputing.time.seconds)  # the sampler sets the pace
    assert chosen.time.training_seconds < recomputing.time.training_seconds
    assert chosen.option == next(options_of(estimator.workload, estimator.sizes))


@pytest.mark.parametrize(
    ("sampler", "sizes", "devices"),
    [
        ("cuda:3", {}, [0, 1, 2]),
        ("cuda:1", {}, [0, 2, 3]),
        ("cuda:1", {"tensor": 2}, [0, 2]),
        ("cuda:1", {"processes": 2}, [0, 2]),
        ("cuda:1", {"processes": 4}, [0, 1, 2, 3]),
        ("cuda:0", {}, [0, 1, 2, 3]),
        ("cpu", {}, [0, 1, 2, 3]),
    ],
)
def test_the_ranks_leave_out_the_samplers_device_if_they_can(sampler, sizes, devices, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    places = own_places(ParallelSettings(**sizes), "cuda", sampler)
    assert [(place.rank, place.local_rank) for place in places] == list(enumerate(devices))


@pytest.mark.parametrize(("device", "rank"), [(None, 0), ("cuda", 0), ("cuda:2", 1), ("cuda:1", None), ("cpu", None)])
def test_a_run_finds_the_rank_that_shares_with_the_sampler(device, rank, make_rl, monkeypatch):
    places = [("first", "cuda:0", 9), ("first", "cuda:2", 9), ("second", "cuda:0", 7), ("second", "cuda:1", 7)]
    monkeypatch.setattr(Mesh, "gather", lambda *_: places)
    recipe = treadle.load_recipe(make_rl(sampler={"device": device}))
    cluster = Cluster.of_run(recipe, Mesh(recipe.parallel, torch.device("cpu")))
    assert (cluster.sampler_rank, cluster.ranks_per_machine, cluster.host_memory) == (rank, 2, 7)


def test_a_hybrids_slots_count_each_layers_state_also_past_the_layers_that_are_probed(make_rl, tmp_path):
    kinds = ["mamba"] * 9 + ["attention"] + ["mamba"] * 10
    config = tiny.COMMON | tiny.FAMILIES["granitemoehybrid"] | {"num_hidden_layers": 20, "layer_types": kinds}
    AutoConfig.for_model("granitemoehybrid", **config).save_pretrained(tmp_path / "hybrid")
    tiny.tokenizer().save_pretrained(tmp_path / "hybrid")
    estimator = estimator_of(make_rl(tmp_path / "hybrid", sampler={"rows": 6}))
    kv_cache = (
        4 * 16 * math.ceil(estimator.workload.rows.longest / 16) * 2 * 2 * 16
    )  # one layer's keys and values, of two heads
    recurrent = 4 * 19 * (8 * 16 * 16 + 3 * (128 + 2 * 16))  # each head's state, and the convolution's last inputs
    assert estimator.rollout_sampler.kv_cache == pytest.approx(
        6 * kv_cache + (6 + 6 + 2) * recurrent
    )  # with snapshots, and two prompts'


def test_the_time_of_automatic_rows_is_that_of_as_many_as_share_the_cache(make_rl, monkeypatch):
    """Four of the longest fit. A group stores its long prompt once, so all twelve rollouts run at once."""
    monkeypatch.setattr(ModelTraits, "slots_in", lambda *_: 4)
    rows = [{"prompt": f"{'A long question. ' * 6}{number}", "number": number} for number in range(4)]

    def at_once(sampler):
        objective = {"num_generations": 6, "max_completion_length": 4}
        recipe = make_rl(rows=rows, objective=objective, batch={"rows": 2}, sampler=sampler)
        workload = estimator_of(recipe, H100).workload
        return rollout_slots(workload), rollouts_at_once(workload)

    assert (at_once({"rows": "auto"}), at_once({"rows": 4})) == ((4, 12), (4, 4))
