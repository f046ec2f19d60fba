"""Folders that the formats' own libraries have written from end to end, against stock transformers."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import BitsAndBytesConfig, CompressedTensorsConfig

import own_loop
import plain
import quantised
import tiny
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings


def assert_loads_as(folder, stock):
    source = SourceModel.open(ModelSettings(name=str(folder)))
    assert any(entry.encoding for entry in source.entries)
    torch.testing.assert_close(source.load_whole(torch.float32).state_dict(), stock.state_dict(), rtol=1e-6, atol=1e-9)
    planned = SourceModel.from_config(ModelSettings(name=str(folder))).stored_grids
    assert planned.keys() == source.stored_grids.keys()


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "qwen2_5_vl"])
@torch.compiler.set_stance("force_eager")
def test_bitsandbytes_through_transformers(family, tiny_model, tmp_path, make_recipe, steps):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    folder = tmp_path / "packed"
    tiny.save(plain.load(tiny_model(family), quantization_config=settings), folder, max_shard_size="50KB")
    stock = plain.load(tiny_model(family))
    for name, module in plain.load(folder).named_modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            state.shape = (state.shape.numel(), 1)  # its AVX-512 kernel misreads rows that are not whole blocks
            weight = dequantize_4bit(module.weight.data, state).reshape(module.out_features, module.in_features)
            original = stock.get_submodule(name).weight.data
            weight = weight.T if family == "gpt2" else weight
            assert (weight - original).norm() < 0.11 * original.norm()
            original.copy_(weight)
    assert_loads_as(folder, stock)
    if family == "qwen3_moe":
        found = own_loop.train(make_recipe(folder, moe={"counts": "exact"}), steps[:1])
        plain.assert_same(found, plain.train(stock, steps[:1], balance=True))


@pytest.mark.skipif(tiny.OLDEST, reason="its decoded model keeps the scales as parameters")
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_through_transformers(preset, tmp_path, make_recipe, steps):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny.build("qwen2", hidden_size=128, intermediate_size=256, num_key_value_heads=4)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():  # in place of a calibration
        if name.endswith("_scale"):
            parameter.data.uniform_(1, 2).mul_(0.03 if "W4" in preset else 0.003)
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            parameter.data.random_(-3, 3)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder := tiny.save(model, tmp_path / "packed"))

    stock = plain.load(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert_loads_as(folder, stock)
    plain.assert_same(own_loop.train(make_recipe(folder), steps[:1]), plain.train(stock, steps[:1]))


def test_the_tests_nvfp4_is_modelopts():
    pytest.importorskip("modelopt")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight = torch.randn(48, 64)
    tensors, wide = quantised.modelopt_nvfp4("layer.weight", weight)
    theirs = NVFP4QTensor(weight.shape, torch.float32, tensors["layer.weight"])
    scales = {"scale": tensors["layer.weight_scale"], "double_scale": tensors["layer.weight_scale_2"]}
    assert torch.equal(theirs.dequantize(block_sizes={-1: 16}, **scales), wide)
