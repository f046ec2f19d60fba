"""The recipes of examples/one_card: that `plan` fits them, and that whole steps on the fake GPU take what it says.

There the real `Trainer` runs all the layers and the optimizer, and the device's allocator counts the bytes. That shares
nothing with the planner's own tracer.
"""

import re
from unittest import mock

import pytest

import fake_gpu
import treadle
from fake_gpu import training
from planned import EXAMPLES, recipe_of
from treadle.parallel import devices

GIB = 2**30
MB = 2**20
FULL = EXAMPLES / "one_card" / "llama-8b-full.yaml"
QLORA = EXAMPLES / "one_card" / "llama-8b-qlora-128k.yaml"
MOE = {
    "qwen3-30b-moe": EXAMPLES / "one_card" / "qwen3-30b-moe-qlora.yaml",
    "gpt-oss-20b": EXAMPLES / "one_card" / "gpt-oss-20b-lora.yaml",
}


def whole_step(recipe, rows, memory, host_memory):
    """Take a step with the settings that the run picks for itself, on a card that raises an error when it is full."""
    own_memory = devices.memory

    def with_host(device, ranks):
        return host_memory if device.type == "cpu" else own_memory(device, ranks)

    card = fake_gpu.Card(memory=memory, enforces_memory=True)
    with mock.patch.object(devices, "memory", with_host), training.open_trainer(recipe, card) as trainer:
        return training.take_step(trainer, rows), trainer.policy.memory_plan.option


def planned_and_taken(path, overrides, gpu, memory, tmp_path, config="llama-8b", **changes):
    """Return the plan of an example, and the record of a step on rows of its greatest length."""
    overrides = [f"model.name={fake_gpu.model_folder(tmp_path, config, **changes)}", *overrides]
    plan = treadle.plan(path, overrides, gpu=gpu, data=False)
    recipe = treadle.load_recipe(path, [*overrides, "recovery.out_of_memory=stop"])
    recipe = recipe.model_dump(mode="json", exclude_unset=True)
    del recipe["data"]["train"]
    rows = fake_gpu.token_rows([recipe["data"]["max_length"]] * recipe["batch"]["rows"])
    step, option = fake_gpu.call(whole_step, recipe, rows, int(memory * GIB), plan["host_available_mb"] * MB)
    assert plan["fits"]
    assert (option.micro_tokens, option.recompute) == (plan["micro_tokens"], plan["recompute"])
    assert option.offload_activations == plan["parallel"]["offload_activations"]
    print(f"planned {plan['peak_memory_mb']:,.0f} MB, taken {step.peak / MB:,.0f}, pinned {step.pinned_peak / MB:,.0f}")
    return plan, step


@pytest.mark.parametrize("optimizer", [[], ["optimizer.name=muon", "optimizer.bits=32"]], ids=["adamw8", "muon"])
def test_all_of_an_8b_trains_on_80_gb(optimizer, tmp_path):
    plan, step = planned_and_taken(FULL, ["batch.rows=4", *optimizer], "h100", 79, tmp_path)
    assert " ".join(optimizer) in FULL.read_text()
    assert step.packs > 1  # the later packs' activations come on top of all the gradients
    assert plan["peak_memory_mb"] == pytest.approx(step.peak / MB, rel=0.1)


def test_qlora_of_an_8b_at_128k_tokens_trains_on_24_gb(tmp_path):
    plan, step = planned_and_taken(QLORA, ["batch.rows=1"], "rtx4090", 23.5, tmp_path)
    assert plan["peak_memory_mb"] == pytest.approx(step.peak / MB, rel=0.1)
    assert plan["host_memory_mb"]["activations"] == pytest.approx(step.pinned_peak / MB, rel=0.1)
    assert plan["assumed"]["host_memory_gb"] == 64


def test_plan_fits_qlora_at_128k_tokens_on_24_gb_by_tiling_and_offloading():
    plan = treadle.plan(QLORA, [f"model.name={EXAMPLES / 'cluster/configs/llama-8b'}"], memory=24)
    assert (plan["fits"], plan["recompute"], plan["parallel"]["offload_activations"]) == (True, "tiled", True)
    assert plan["host_memory_mb"]["activations"] == 32 * 131072 * 4096 * 2 / MB  # each layer's input


@pytest.mark.parametrize(("config", "gib"), [("qwen3-30b-moe", 16.0), ("gpt-oss-20b", 13.5)])
def test_plan_fits_an_moe_with_4_bit_experts_on_24_gb(config, gib):
    plan = treadle.plan(MOE[config], [f"model.name={EXAMPLES / 'cluster/configs' / config}"], gpu="rtx4090")
    assert plan["fits"]
    assert plan["memory_mb"]["weights"] / 1024 == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize("config", MOE)
@pytest.mark.parametrize("layers", [3, pytest.param(None, marks=pytest.mark.extended)])
def test_an_moe_with_4_bit_experts_takes_what_was_planned(config, layers, tmp_path):
    changes = {"num_hidden_layers": layers} if layers else {}
    plan, step = planned_and_taken(MOE[config], ["batch.rows=1"], "rtx4090", 23.5, tmp_path, config, **changes)
    assert plan["peak_memory_mb"] == pytest.approx(step.peak / MB, rel=0.1)


def test_the_advice_for_an_8b_in_fp32_names_only_changes_that_fit():
    recipe = recipe_of("llama-8b", data={"max_length": 8192})
    plan = treadle.plan(recipe, gpu="h100")
    changes = [change.split() for change in re.findall(r"set ([^,]*)", plan["notes"][-1])]
    assert not plan["fits"]
    assert changes == [["train.weights=bf16", "optimizer.bits=8"], ["lora={}"], ["parallel.processes=4"]]
    for change in changes:
        assert treadle.plan(recipe, change, gpu="h100")["fits"], change


@pytest.mark.parametrize("path", [FULL, QLORA, *MOE.values()], ids=["full", "qlora", *MOE])
def test_an_example_says_how_to_plan_it_without_its_gated_model(path):
    folder = re.search(r"model\.name=(\S+)", path.read_text())[1]
    assert (EXAMPLES.parent / folder / "config.json").is_file()
