"""QLoRA on stacked experts, against stock PEFT on the weights that bitsandbytes decodes."""

import json

import pytest
import torch

import plain
import plain_nf4
import ranks
import tiny
import treadle
from plain_nf4 import assert_equals_stock_peft
from treadle.kernels.four_bit import matmul
from treadle.models.weights import storage
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.sampling.loading import load_model

SIZES = {
    "qwen3_moe": {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 64, "num_hidden_layers": 2},
    "gpt_oss": {"hidden_size": 128, "intermediate_size": 64, "num_local_experts": 6},
    "deepseek_v3": {"moe_intermediate_size": 64, "num_hidden_layers": 2},
}
BOTH = ["all-linear", "experts"]
LEAN = {"reshard_after_forward": True, "reduce_every": "pack"}
TOKENS = torch.arange(3, 30)[None]


def recipe_of(make_recipe, source, targets=BOTH, train=None, **sections):
    lora = {"rank": 3, "targets": targets, "quantize": "nf4"}
    return make_recipe(source, lora=lora, moe={"balance_loss": 0}, train={"steps": 2, **(train or {})}, **sections)


@pytest.mark.parametrize(
    ("family", "targets", "sections"),
    [
        ("qwen3_moe", ["q_proj"], {"train": {"recompute": "selective"}}),
        ("gpt_oss", BOTH, {"train": {"recompute": "tiled"}}),
        ("deepseek_v3", BOTH, {"kernels": {"experts": "reference"}}),
    ],
    ids=["qwen3_moe", "gpt_oss", "deepseek_v3"],
)
def test_it_trains_merges_and_generates_as_on_the_decoded_model(
    family, targets, sections, make_recipe, tiny_model, steps, tmp_path
):
    source = tiny_model(family, **SIZES[family])
    base = plain_nf4.dequantised(source, tmp_path / "base")
    result = treadle.train(recipe_of(make_recipe, source, targets, **sections))
    assert_equals_stock_peft(result.folder, base, steps, tmp_path)
    assert json.loads((result.model / "base_quantization.json").read_text()) == {"quantize": "nf4", "scales": "fp16"}

    expected = plain.with_adapter(base, result.model)(TOKENS).logits
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", merge=True))
    loaded = load_model(result.model, False, torch.device("cpu"), "fp32").model
    for model in (merged, loaded):
        torch.testing.assert_close(model(TOKENS).logits, expected, rtol=1e-5, atol=1e-5)
    stacks = {name: weight for name, weight in loaded.named_parameters() if name.endswith("_proj")}
    assert {8 * weight.nbytes / merged.get_parameter(name).numel() for name, weight in stacks.items()} == {4.25}


@pytest.mark.parametrize(
    ("family", "processes", "targets", "layout"),
    [
        ("gpt_oss", 2, BOTH, {"expert": 2}),
        ("qwen3_moe", 2, ["all-linear"], {"expert": 2}),
        ("qwen3_moe", 2, BOTH, {"tensor": 2}),
        pytest.param("qwen3_moe", 2, ["experts"], {"pipeline": 2}, marks=pytest.mark.extended),
        ("deepseek_v3", 2, BOTH, {"shard": 2}),
        # Six experts do not divide among four ranks, nor three among two, so FSDP splits each expert's rows.
        pytest.param("gpt_oss", 4, BOTH, {"shard": 4}, marks=pytest.mark.extended),
        pytest.param("gpt_oss", 4, BOTH, {"expert": 2}, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_every_layout_computes_with_the_same_values(
    family, processes, targets, layout, make_recipe, tiny_model, steps, tmp_path
):
    source = tiny_model(family, **SIZES[family])
    recompute = "full" if family == "gpt_oss" else "selective"
    recipe = recipe_of(make_recipe, source, targets, {"recompute": recompute}, parallel=layout | LEAN)
    ranks.train(processes, recipe)
    assert_equals_stock_peft(recipe["output"]["dir"], plain_nf4.dequantised(source, tmp_path / "base"), steps, tmp_path)


def test_the_path_of_a_gpu_with_a_grouped_kernel(make_recipe, tiny_model, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "_has_grouped_kernel", lambda rows: True)
    monkeypatch.setattr(matmul, "COLUMN_MULTIPLE", 8)
    monkeypatch.setitem(matmul.DECODED_BYTES, "accelerator", 1)
    source = tiny_model("gpt_oss", **SIZES["gpt_oss"])
    result = treadle.train(recipe_of(make_recipe, source))
    assert_equals_stock_peft(result.folder, plain_nf4.dequantised(source, tmp_path / "base"), steps, tmp_path)


def test_the_sampler_and_the_reference_compute_as_the_trainer(make_rl, tiny_model):
    source = tiny_model("gpt_oss", **SIZES["gpt_oss"])
    lora = {"rank": 3, "targets": BOTH, "quantize": "nf4"}
    rows = treadle.train(make_rl(source, objective={"beta": 0.1}, lora=lora, train={"steps": 2})).metrics
    assert max(row["sampling/sampling_logp_difference/max"] for row in rows) < 1e-4
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]


def opened(folder):
    return SourceModel.open(ModelSettings(name=str(folder))).prepared((), FrozenBase(quantize=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_scales_lose_nothing_of_a_16_bit_model(dtype, tiny_model):
    source = opened(tiny_model("qwen3"))
    values = (0.02 * torch.randn(500, 64)).to(dtype).float()
    assert torch.equal(source.as_computed(min(source.packed), values, (0, 0)), plain_nf4.rounded(values, torch.float32))


def test_a_transposed_weight_is_merged_in_bands_that_cut_its_blocks(make_recipe, tiny_model, tmp_path, monkeypatch):
    rows = tiny.token_rows(5)
    lora = {"rank": 2, "quantize": "nf4"}
    result = treadle.train(make_recipe(tiny_model("gpt2", n_embd=128), rows, lora=lora, train={"steps": 2}))
    monkeypatch.setattr(storage, "BAND", 42 * 384)
    merged = treadle.export(result.folder, tmp_path / "merged", step=1, merge=True, dtype="fp32")
    loss = plain.load(merged)(**plain.padded(rows)).loss.item()
    assert loss == pytest.approx(result.metrics[1]["loss"], rel=1e-5)


def test_a_layer_whose_weight_the_model_reads_itself_is_not_quantised(tmp_path):
    config = {"model_type": "mamba", "hidden_size": 64, "time_step_rank": 64, "num_hidden_layers": 1, "vocab_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = SourceModel.from_config(ModelSettings(name=str(tmp_path))).prepared((), FrozenBase(quantize=True))
    kinds = {name.split(".")[-2] for name in source.packed}
    assert "in_proj" in kinds
    assert "dt_proj" not in kinds


def test_tensor_parallelism_may_not_cut_a_block(make_recipe):
    recipe = make_recipe("qwen2", lora={"quantize": "nf4"}, parallel={"tensor": 2, "processes": 2})
    with pytest.raises(InputError, match=r"parallel\.tensor: 2 does not fit.*4-bit blocks in a row of o_proj \(1\)"):
        treadle.plan(recipe)
