"""The `auto` settings, on models that exist only as configs."""

import dataclasses

import pytest

from planned import H100, estimator_of, recipe_of
from treadle import load_recipe
from treadle.parallel.fsdp import FsdpPolicy
from treadle.planning.memory_plan import fastest_fit, plan_of
from treadle.planning.options import Option, options_of

GIB = 2**30
RECIPE = recipe_of("llama-8b", batch={"rows": 256})


@pytest.fixture(scope="module")
def llama():
    return estimator_of(RECIPE, H100, shard=8)


def varied(estimator, *overrides, memory=None, **cluster):
    """Return the estimator with other settings or hardware. Its traces serve again."""
    workload = estimator.workload
    cluster = dataclasses.replace(workload.cluster, **{"ranks_per_machine": 8, "host_memory": 2000 * GIB} | cluster)
    recipe = load_recipe(workload.recipe, overrides)
    return estimator.on(dataclasses.replace(workload, recipe=recipe, cluster=cluster, memory=memory or workload.memory))


def test_less_room_never_gives_a_faster_plan_and_ends_in_recomputation(llama):
    plans = [fastest_fit(varied(llama, memory=gib * GIB)) for gib in (400, 110, 50, 30)]
    assert all(chosen.fits for chosen in plans)
    assert plans[0].option == Option(16384, "none", FsdpPolicy(False, False))
    seconds = [chosen.time.seconds for chosen in plans]
    assert seconds == sorted(set(seconds))
    assert plans[-1].option.recompute != "none"


def test_no_option_that_fits_is_faster_than_the_one_that_is_picked(llama):
    estimator = varied(llama, "parallel.offload_activations=false", memory=45 * GIB)
    picked = fastest_fit(estimator)
    untiled = (option for option in options_of(estimator.workload, estimator.sizes) if option.recompute != "tiled")
    every = [plan_of(estimator, option) for option in untiled]
    assert picked.time.seconds == min(each.time.seconds for each in every if each.fits)
    assert min(each.time.seconds for each in every) < picked.time.seconds


def test_small_packs_are_not_picked_where_they_cannot_hide_their_collectives():
    recipe = recipe_of("qwen3-32b", data={"max_length": 2048}, batch={"rows": 512}, parallel={"processes": 16})
    estimator = estimator_of(recipe, H100, shard=16)
    small = plan_of(estimator, Option(2048, "selective", FsdpPolicy(True, True)))
    picked = fastest_fit(estimator)
    assert small.fits  # and it comes first in the order of the options
    assert small.time.parts["communication"] > 0.5 * small.time.parts["compute"]
    assert (picked.option.micro_tokens, picked.option.recompute, picked.fits) == (16384, "full", True)
    assert picked.time.seconds < 0.75 * small.time.seconds


def test_a_cpu_keeps_its_measured_order(make_recipe):
    recipe = make_recipe(rows=[{"input_ids": list(range(3, 43))}] * 64, batch={"rows": 64}, train={"precision": "fp32"})
    estimator = estimator_of(recipe)
    roomy = fastest_fit(estimator)
    tight = fastest_fit(estimator.on(dataclasses.replace(estimator.workload, memory=roomy.peak.total - 1)))
    assert (roomy.option, roomy.time) == (Option(640, "none", FsdpPolicy(False, False)), None)
    assert tight.option == Option(320, "none", FsdpPolicy(False, False))


def test_given_settings_are_kept_and_what_cannot_fit_is_said(llama):
    given = ["train.recompute=none", "batch.micro_tokens=100", "parallel.offload_activations=false"]
    chosen = fastest_fit(varied(llama, *given, memory=20 * GIB))
    assert (chosen.option.micro_tokens, chosen.option.recompute) == (100, "none")
    assert "may run out" in chosen.describe(sharded=False)


def test_activations_that_must_be_offloaded_are_recomputed_until_the_host_holds_them(llama):
    forced = varied(llama, "parallel.offload_activations=true", host_memory=300 * GIB)
    unchecked = plan_of(forced, Option(16384, "none", FsdpPolicy(False, False), offload_activations=True))
    chosen = fastest_fit(forced)
    assert unchecked.fits_device
    assert unchecked.host.parts["activations"] > 500 * GIB
    assert "of the host's 300.0, so it may run out" in unchecked.describe(sharded=True)
    assert chosen.option.recompute != "none"
    assert chosen.fits
    assert chosen.time.seconds < unchecked.time.seconds / 2  # PCIe is slower than recomputation


def test_auto_offloads_only_if_it_must_and_the_host_has_room(llama):
    given = ["train.recompute=full", "batch.micro_tokens=16384"]
    unoffloaded = varied(llama, *given, "parallel.offload_activations=false", memory=1)
    tight = fastest_fit(unoffloaded).peak.total - 1

    def planned(**hardware):
        chosen = fastest_fit(varied(llama, *given, **hardware))
        return chosen.option.offload_activations, chosen.fits

    assert planned() == (False, True)
    assert planned(memory=tight) == (True, True)
    assert planned(memory=tight, host_memory=50 * GIB) == (False, False)


def test_offloaded_weights_count_against_the_host_and_pcie(llama):
    recipe = RECIPE | {"parallel": {"offload": True}}
    option = Option(8192, "full", FsdpPolicy(True, True))
    offloaded = plan_of(varied(estimator_of(recipe, H100, shard=8), host_memory=100 * GIB), option)
    assert offloaded.host.parts["optimizer state"] == 8 * 8_030_261_248
    assert 4 * 8_030_261_248 < offloaded.host.parts["weights"] == offloaded.host.parts["gradients"] < 5 * 8_030_261_248
    assert (offloaded.fits_device, offloaded.fits) == (True, False)
    assert offloaded.time.parts["offload"] > 0
    assert "offload" not in plan_of(varied(llama), option).time.parts
