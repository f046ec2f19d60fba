"""Whole steps at real widths and lengths on the fake GPU: no mixed devices, and few waits for the device.

A wait stalls the host until the device has done all its work, and the device then idles until the host catches up. So
a step may wait only at its end, and no more often for more packs or layers.
"""

import json

import numpy as np
import pytest

import fake_gpu
import plain
import tiny_media
from fake_gpu import training
from treadle.data.sample import Sample
from treadle.data.sources.source import Step
from treadle.models.weights.four_bit.modules import PackedLinear
from treadle.objectives.rollout_values import ADVANTAGE, BRANCH, EPISODE_TOKENS, SAMPLED

PACK = 4096  # tokens
HYBRID = {
    "model_type": "qwen3_5_text",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
    "layer_types": ["linear_attention", "full_attention"],
}
CONFIGS = {"dense": "llama-8b", "moe": "qwen3-30b-moe", "hybrid": HYBRID}

# What a step may wait for, once each.
TOTALS = ["the loss and the gradient's norm"]
METRICS = [*TOTALS, "the objective's metrics"]
REFERENCE = [*METRICS, "the reference's scores"]
BASELINE = [*REFERENCE, "the policy's scores for the KL baseline"]
ROUTING = [*TOTALS, "the experts' counts"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two layers of each kind of model, and all 32 of an 8B."""
    folder = tmp_path_factory.mktemp("configs")
    shallow = {name: fake_gpu.model_folder(folder, config, num_hidden_layers=2) for name, config in CONFIGS.items()}
    return shallow | {"whole": fake_gpu.model_folder(folder, "llama-8b")}


def text(number, length):
    """Return a text of this many tokens, one for each byte, that starts as no other number's does."""
    return f"{number:03} ".ljust(length, "x")


def answers(count):
    return fake_gpu.token_rows([PACK - 100 * number for number in range(count)], prompt=500)


def pairs(count):
    return [{"prompt": text(n, 2000), "chosen": text(1, 900), "rejected": text(2, 700)} for n in range(count)]


def labelled(count):
    return [{"prompt": text(n, 1000), "completion": text(n, 900), "label": n % 2 == 0} for n in range(2 * count)]


def texts(count):
    return [{"text": text(number, 1900)} for number in range(count)]


def rollouts(count):
    """Return a step of GRPO: groups of four completions of a long prompt."""
    samples = []
    for group in range(count):
        for member in range(4):
            tokens = [3 + group] * 2000 + [3 + member] * 400
            plain = Sample.from_labels(tokens, [0] * 2000 + [1] * 400)
            values = {ADVANTAGE: np.float32([member - 1.5]), SAMPLED: np.full(400, -1, np.float32)}
            values |= {BRANCH: np.float32([0]), EPISODE_TOKENS: np.float32([400])}
            samples.append(Sample(plain.tokens, plain.targets, plain.weights, values))
    return Step(samples, position=None)


GRPO = {"name": "grpo", "rewards": ["math"], "num_generations": 4, "max_completion_length": 400}
LORA = {"lora": {"rank": 16}}
QLORA = {"lora": {"rank": 16, "quantize": "nf4"}}
MUON = {"optimizer": {"name": "muon"}}
EIGHT_BITS = {"optimizer": {"bits": 8}}
BF16_WEIGHTS = {"train": {"weights": "bf16"}}
OFFLOAD = {"parallel": {"offload_activations": True}}


def objective(name, **settings):
    return {"objective": {"name": name, **settings}}


def recompute(level):
    return {"train": {"recompute": level}}


# The model, the step's rows, the recipe's sections and the waits. CI leaves out those named "more-".
CASES = {
    "sft": ("whole", answers, [BF16_WEIGHTS, EIGHT_BITS, recompute("full")], TOTALS),
    "dft": ("dense", answers, [objective("dft"), LORA, {"train": {"precision": "fp16"}}], TOTALS),
    "asft": ("dense", answers, [objective("asft"), EIGHT_BITS], TOTALS),
    "distill": ("dense", answers, [objective("distill", teacher="MODEL"), recompute("selective")], TOTALS),
    "dpo": ("dense", pairs, [objective("dpo"), recompute("full")], REFERENCE),
    "ipo": ("dense", pairs, [objective("ipo"), QLORA, recompute("tiled")], REFERENCE),
    "simpo": ("dense", pairs, [objective("simpo"), MUON], METRICS),
    "orpo": ("dense", pairs, [objective("orpo"), OFFLOAD], METRICS),
    "kto": ("dense", labelled, [objective("kto")], BASELINE),
    "grpo": ("dense", rollouts, [{"objective": GRPO | {"beta": 0.1}}, LORA], METRICS),
    "diffusion": ("dense", texts, [objective("diffusion", block_size=32)], TOTALS),
    "moe": ("moe", answers, [], ROUTING),
    "moe-qlora": ("moe", answers, [QLORA, {"lora": {"targets": ["all-linear", "experts"]}}], ROUTING),
    "hybrid": ("hybrid", pairs, [objective("dpo")], REFERENCE),
    "more-sft": ("dense", answers, [], TOTALS),
    "more-grpo": ("dense", rollouts, [{"objective": GRPO}], METRICS),
    "more-qlora": ("dense", answers, [QLORA, OFFLOAD, recompute("full")], TOTALS),
    "more-tiled": ("dense", answers, [recompute("tiled"), OFFLOAD], TOTALS),
    "more-muon": ("dense", answers, [MUON, BF16_WEIGHTS], TOTALS),
    "more-bf16": ("dense", pairs, [objective("dpo"), BF16_WEIGHTS], REFERENCE),
    "more-moe-lora": ("moe", answers, [LORA, recompute("selective")], ROUTING),
    "more-moe-muon": ("moe", answers, [MUON, BF16_WEIGHTS], ROUTING),
    "more-moe-tiled": ("moe", answers, [recompute("tiled")], ROUTING),
    "more-hybrid": ("hybrid", answers, [LORA, recompute("tiled")], TOTALS),
}


def recipe_of(model, parts):
    recipe = {"model": {"name": model}, "data": {"max_length": PACK}, "batch": {"micro_tokens": PACK}}
    recipe |= recompute("none")
    for part in json.loads(json.dumps(parts).replace("MODEL", model)):
        recipe |= {name: recipe.get(name, {}) | keys for name, keys in part.items()}
    return recipe


@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_only_for_its_totals(case, models):
    model, rows, parts, waits = CASES[case]
    short, long = fake_gpu.train(recipe_of(models[model], parts), [rows(1), rows(3)], traces=False)
    assert short.packs < long.packs
    assert short.forward_backward.read_backs.total() == len(waits), short.forward_backward.read_backs
    assert long.read_backs.total() == len(waits), long.read_backs  # the first update may have tables to send
    assert any("attention_backward" in name for name in long.launches)  # a fused kernel, and not the CPU's path
    assert any(name.startswith("triton") for name in long.launches)


def test_qk_clip_waits_once_more_for_its_maxima(models):
    recipe = recipe_of(models["dense"], [{"optimizer": {"name": "muon", "qk_clip": 100}}])
    _, step = fake_gpu.train(recipe, [answers(1), answers(3)], traces=False)
    assert (step.forward_backward.read_backs.total(), step.optim_step.read_backs.total()) == (1, 1)


def test_a_step_that_the_allocator_refuses_is_done_again_and_leaves_nothing_behind(models):
    fake_gpu.call(_run_out_of_memory, recipe_of(models["dense"], [LORA]))


def _run_out_of_memory(recipe):
    with training.open_trainer(recipe) as trainer:
        roomy = training.take_step(trainer, fake_gpu.token_rows([1000] * 4))
        fake_gpu.runtime.use_card(fake_gpu.Card(memory=roomy.peak - 2**20, enforces_memory=True))
        tight = training.take_step(trainer, fake_gpu.token_rows([1000] * 4))
    assert tight.metrics["memory/retries"] >= 1
    assert tight.live == pytest.approx(roomy.live, abs=2**16)


def test_sharded_qlora_gathers_its_packed_weights_as_they_are(models):
    """With the casts of mixed precision, a gathered layer would take twice the memory or more."""
    recipe = recipe_of(models["dense"], [QLORA])
    assert fake_gpu.call(_gathered_dtypes, recipe) == {"torch.uint8"}


def _gathered_dtypes(recipe):
    dtypes = set()
    with training.open_trainer(recipe, rank=5, world=8) as trainer:
        for module in trainer.policy.model.network.modules():
            if isinstance(module, PackedLinear):
                module.register_forward_hook(lambda module, *_: dtypes.add(str(module.weight.dtype)))
        step = training.take_step(trainer, answers(16))
    assert step.read_backs.total() == len(TOTALS)
    return dtypes


CHATS = [tiny_media.row(f"Question {number}", "Answer") for number in range(6)]
WITH_SAMPLES = {"data": {"held_out": 2}, "eval": {"generate": True, "max_tokens": 4}}
HOST_WEIGHTS = {"parallel": {"offload": True}}
RUNS = {
    "evaluation": ("llama", CHATS, WITH_SAMPLES),
    "offload": ("llama", None, HOST_WEIGHTS | objective("asft")),
    "more-offload-muon": ("qwen3_moe", None, HOST_WEIGHTS | {"optimizer": {"name": "muon", "qk_clip": 10}}),
    "more-offload-qlora": ("llama", None, HOST_WEIGHTS | QLORA | EIGHT_BITS),
    "more-diffusion": ("qwen2", CHATS, WITH_SAMPLES | objective("diffusion", block_size=4)),
    "more-router-bias": ("deepseek_v3", None, {"moe": {"bias_rate": 0.01}}),
    "more-sinks": ("gpt_oss", None, {}),
    "more-alibi": ("bloom", None, {}),
    "more-unpacked": ("falcon", None, {}),
    "more-packed-experts": ("gpt_oss", None, HOST_WEIGHTS | QLORA),
}


@pytest.mark.parametrize("case", RUNS)
def test_a_tiny_run_saves_resumes_and_exports_without_mixing_devices(case, make_recipe):
    family, rows, sections = RUNS[case]
    recipe = make_recipe(family, rows, **sections, batch={"rows": 2})
    for steps in (1, 2):
        recipe["train"] = {"steps": steps}
        assert fake_gpu.call(training.run_recipe, recipe).launches["mm"]
    assert [row["step"] for row in plain.metrics(recipe["output"]["dir"]) if "loss" in row] == [1, 2]


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        pytest.param("llama", {}, id="llama"),
        pytest.param("qwen3_moe", {}, id="more-moe"),
        pytest.param("qwen3_moe", QLORA, id="more-moe-qlora"),
        *(pytest.param(hybrid, {}, id=f"more-{hybrid}") for hybrid in ("falcon_h1", "qwen3_next", "jamba")),
    ],
)
def test_grpo_decodes_in_cuda_graphs(family, sections, make_rl):
    """A capture fails if a decoding step waits for the device, and then nothing is replayed."""
    train = {"steps": 2, "precision": "bf16"}
    recipe = make_rl(family, objective={"skip_zero_advantage": False}, train=train, **sections)
    assert fake_gpu.call(training.run_recipe, recipe).launches["CUDA graph"]


@pytest.mark.extended
def test_cached_images_add_no_wait(tiny_model, media):
    """The stock towers wait many times for each image, but a frozen one sees each only once."""
    rows = [tiny_media.row("<image>What is it?", "Noise.", images=str(media / "small.png"))] * 2
    recipe = {"model": {"name": str(tiny_model("qwen2_5_vl"))}, "towers": {"freeze": ["vision", "projector"]}}
    first, second = fake_gpu.train(recipe, [rows, rows], traces=False)
    assert first.read_backs.total() > second.read_backs.total() == len(TOTALS), second.read_backs
