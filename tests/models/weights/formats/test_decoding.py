"""Any region of a quantised weight reads as the format's library decodes it, and a damaged one is refused."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import plain
import quantised
import treadle
from treadle.models.weights import storage
from treadle.models.weights.formats.layers import layers_in
from treadle.models.weights.formats.scaled import Scaled
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.verification.stored_weights import check_stored_weights

SMALL_MOE = quantised.WIDTHS | {"num_experts": 3}
CASES = [*((kind, "qwen3_moe") for kind in quantised.KINDS if kind != "mxfp4"), ("mxfp4", "gpt_oss")]
CASES += [("nvfp4", "gpt_oss")]
NOT_ON_A_GRID = ("fp8", "int8", "w8a16", "order")


def opened(folder):
    return SourceModel.open(ModelSettings(name=str(folder)))


def saved(kind, family, tiny_model, folder):
    sizes = SMALL_MOE if family == "qwen3_moe" else {"intermediate_size": 64}  # gpt-oss's `down_proj` is square
    return quantised.save(kind, tiny_model(family, **sizes), folder)


def assert_regions_read_as(source, expected):
    draw = random.Random(0)
    for name, weight in expected.named_parameters():
        starts = [draw.randrange(size) for size in weight.shape]
        part = tuple(slice(at, draw.randint(at + 1, size)) for at, size in zip(starts, weight.shape, strict=True))
        for offset, values in (((0,) * weight.ndim, weight), (tuple(starts), weight[part])):
            found = torch.empty_like(values)
            source.fill([(name, found, offset)])
            torch.testing.assert_close(found, values, rtol=1e-6, atol=1e-9, msg=name)


def assert_blocks_give(source, expected):
    for layer in layers_in(source.architecture):
        if not (grid := source.stored_grids.get(layer.weight)):
            continue
        weight = expected.get_parameter(layer.weight)
        offset = [1] * weight.ndim
        offset[layer.input_dim] = grid.block if layer.inputs > grid.block else 0
        weight = weight[tuple(slice(start, None) for start in offset)]
        blocks = source.read_blocks(layer.weight, tuple(offset), tuple(weight.shape))
        levels = torch.tensor(grid.levels)
        numbers = levels[blocks.codes.long()].unflatten(-1, (-1, grid.block))
        if grid.zero_points:
            numbers -= levels[blocks.zero_points.long()][..., None]
        values = (numbers * blocks.scales[..., None]).flatten(-2)
        torch.testing.assert_close(values, weight if layer.input_dim == -1 else weight.mT, rtol=1e-6, atol=1e-9)
        if grid.scale_dtype == torch.uint8:
            scales = torch.tensor(grid.scale_levels)[blocks.scale_codes.long()] * blocks.factors + blocks.offsets
            assert torch.equal(scales, blocks.scales)


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_a_region_reads_as_the_library_decodes_it(kind, family, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BAND", 3000)
    packed, wide = saved(kind, family, tiny_model, tmp_path)
    source, expected = opened(packed), plain.load(wide)
    assert_regions_read_as(source, expected)
    assert_blocks_give(source, expected)
    assert not source.spare
    check = check_stored_weights(ModelSettings(name=str(packed)))
    assert check.status == ("skipped" if "order" in kind else "pass"), check

    assert bool(source.stored_grids) != any(word in kind for word in NOT_ON_A_GRID)
    planned = SourceModel.from_config(ModelSettings(name=str(packed))).stored_grids
    found, planned = (
        {name: (grid.name, grid.block, grid.scale_dtype, grid.zero_points) for name, grid in grids.items()}
        for grids in (source.stored_grids, planned)
    )
    assert planned == found


def test_blocks_of_bitsandbytes_that_run_on_into_the_next_row(tiny_model, tmp_path):
    """As in SigLIP, whose MLP is 4,304 wide. Such a weight is on no grid of whole rows."""
    packed, wide = quantised.save("nf4", tiny_model("qwen2", intermediate_size=333), tmp_path)
    source = opened(packed)
    assert_regions_read_as(source, plain.load(wide))
    assert check_stored_weights(ModelSettings(name=str(packed))).status == "pass"
    assert "model.layers.0.mlp.up_proj.weight" in source.stored_grids
    assert "model.layers.0.mlp.down_proj.weight" not in source.stored_grids


def test_only_a_tile_of_the_region_is_decoded_at_a_time(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BAND", 1024)
    sizes, decode = [], Scaled.decode
    monkeypatch.setattr(Scaled, "decode", lambda *args: sizes.append((values := decode(*args)).numel()) or values)
    shard = torch.empty(2, 32, 128)
    opened(saved("mxfp4", "gpt_oss", tiny_model, tmp_path)[0]).fill(
        [("model.layers.0.mlp.experts.gate_up_proj", shard, (1, 32, 0))]
    )
    assert sum(sizes) == shard.numel()
    assert max(sizes) <= 1024


def as_unsloth_splits_gpt_oss(tensors):
    for key in list(tensors):
        if ".router." in key:
            tensors[key.replace(".router.", ".router.linear.")] = tensors.pop(key)
        elif ".experts." in key:
            for expert, own in enumerate(tensors.pop(key)):
                kind = "bias" if key.endswith("_bias") else "weight"
                tensors[f"{key.removesuffix('_bias')}s.{expert}.{kind}"] = own.t().clone()


def test_experts_that_unsloth_has_split_are_stacked_and_exported_as_stock_ones(tiny_model, tmp_path):
    split = shutil.copytree(tiny_model("gpt_oss", intermediate_size=64), tmp_path / "split")
    quantised.edit_tensors(split, as_unsloth_splits_gpt_oss)
    packed, wide = quantised.save("nf4", split, tmp_path)
    decoded = load_file(wide / "model.safetensors")
    exported = plain.load(treadle.export(packed, tmp_path / "export"))
    for layer, block in enumerate(exported.model.layers):
        stem = f"model.layers.{layer}.mlp"
        assert torch.equal(block.mlp.router.bias, decoded[f"{stem}.router.linear.bias"])
        for name in ("gate_up_proj", "down_proj"):
            stack = torch.stack([decoded[f"{stem}.experts.{name}s.{expert}.weight"].T for expert in range(4)])
            torch.testing.assert_close(getattr(block.mlp.experts, name), stack, rtol=1e-6, atol=1e-9)
    source = opened(packed)
    assert "model.layers.1.mlp.experts.down_proj" in source.stored_grids
    assert_blocks_give(source, exported)


def as_llm_compressor_splits(tensors):
    """Llama 4's and Qwen3-VL's stacks, which are stored as [experts, inputs, outputs]."""
    for key in [key for key in tensors if ".experts." in key]:
        stack, _, name = key.rpartition(".")
        for expert, own in enumerate(tensors.pop(key).mT):
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else ("down_proj",)
            for part, weight in zip(parts, own.chunk(len(parts)), strict=True):
                tensors[f"{stack}.{expert}.{part}.weight"] = weight.clone()


@pytest.mark.parametrize("family", ["llama4_text", "qwen3_vl_moe"])
def test_experts_that_llm_compressor_has_split_are_stacked(family, tiny_model, tmp_path):
    original = tiny_model(family)
    split = shutil.copytree(original, tmp_path / "split")
    quantised.edit_tensors(split, as_llm_compressor_splits)
    packed, _ = quantised.save("ct-w8a16", split, tmp_path)
    exported = plain.load(treadle.export(packed, tmp_path / "export"))
    plain.assert_close(exported.state_dict(), plain.load(original).state_dict(), 0.01)  # what 8 bits lose
    assert_regions_read_as(opened(packed), exported)


Q = "model.layers.1.self_attn.q_proj.weight"
STACK = "model.layers.0.mlp.experts.down_proj"


def without(key):
    return lambda tensors: tensors.pop(key)


def cut(key, dim=0):
    return lambda tensors: tensors.update({key: tensors[key].narrow(dim, 0, tensors[key].shape[dim] - 1)})


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("nf4", without(f"{Q}.absmax"), f"{Q}.absmax is missing"),
        ("nf4", without(f"{Q}.nested_absmax"), f"{Q}.nested_absmax is missing"),
        ("nf4", without(f"{Q}.quant_state.bitsandbytes__nf4"), "bitsandbytes__nf4 is missing"),
        ("nf4", cut(f"{Q}.quant_state.bitsandbytes__nf4"), "is not a quantisation state"),
        ("nf4", cut(f"{Q}.absmax"), rf"{Q}.absmax is \(63,\)"),
        ("nf4", cut(Q), rf"{Q} is \(2047, 1\)"),
        ("bnb-int8", without(Q.replace("weight", "SCB")), f"{Q} is torch.int8, and nothing"),
        ("mxfp4", without(f"{STACK}_scales"), f"{STACK}_scales is missing"),
        ("mxfp4", cut(f"{STACK}_blocks", 1), f"{STACK}_blocks is"),
        ("nvfp4", without(f"{Q}_scale_2"), f"{Q}_scale_2 is missing"),
        ("nvfp4", cut(f"{Q}_scale", 1), "fits no block size"),
        ("fp8-tensor", without(f"{Q}_scale_inv"), f"{Q} is in fp8, and has no scales"),
        ("ct-nvfp4", without(f"{Q}_global_scale"), f"{Q}_global_scale is missing"),
        ("ct-w4a16", cut(f"{Q}_scale", 1), "fits no block size"),
        ("ct-w4a16", cut(f"{Q}_packed", 1), f"{Q}_shape says"),
        ("ct-w4a16-zeros", without(f"{Q}_zero_point"), f"{Q}_zero_point is missing"),
        ("ct-w4a16-order", without(f"{Q}_g_idx"), f"{Q}_g_idx is missing"),
        ("ct-w4a16-order", lambda tensors: tensors[f"{Q}_g_idx"].add_(1), "does not put 32 columns in each group"),
    ],
)
def test_a_damaged_weight_is_refused_by_its_key(kind, damage, message, tiny_model, tmp_path):
    packed, _ = quantised.save(kind, tiny_model("gpt_oss" if kind == "mxfp4" else "qwen2"), tmp_path)
    quantised.edit_tensors(packed, damage)
    with pytest.raises(InputError, match=message):
        opened(packed)


@pytest.mark.parametrize("change", [{"group_size": "16"}, {"exclude_modules": "lm_head"}])
def test_a_setting_of_the_wrong_type_is_named(change, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "source")
    quantised.edit_config(folder, quantization_config=quantised.MODELOPT | change)
    with pytest.raises(InputError, match=f"have {min(change)}: .*, which is no"):
        opened(folder)


@pytest.mark.parametrize("kind", ["nf4", "nvfp4", "fp8-tensor"])
def test_quantised_tensors_are_refused_if_the_config_has_lost_its_settings(kind, tiny_model, tmp_path):
    packed, _ = quantised.save(kind, tiny_model("qwen2"), tmp_path)
    quantised.edit_config(packed, quantization_config=None)
    (packed / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(InputError, match="quantization_config"):
        opened(packed)
