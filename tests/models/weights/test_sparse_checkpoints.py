"""Checkpoints of models with sparse attention, in the formats and under the names in which they are released."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import plain
import plain_media
import tiny
import treadle
from treadle.models.weights.source_model import SourceModel

pytestmark = pytest.mark.skipif(tiny.OLDEST, reason="it has other code for these models")

BLOCK = 8
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def in_fp8(weight):
    """Return a matrix's codes, and a power of two for each block."""
    blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    return (blocks / scales).view_as(weight).to(torch.float8_e4m3fn), scales[:, 0, :, 0].contiguous()


def in_fp4(weight):
    """Return a matrix's codes, two in a byte, and a power of two for each 32 of a row."""
    blocks = weight.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((blocks / scales).abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (blocks < 0)
    low, high = codes.view(len(weight), -1, 2).unbind(2)
    return (low + 16 * high).to(torch.uint8).view(torch.int8), scales[..., 0].contiguous()


def as_v32(tensors):
    """Block fp8, and a layer for multi-token prediction after the last one."""
    tensors = tensors | {key.replace("layers.2.", "layers.3."): x for key, x in tensors.items() if "layers.2." in key}
    stored = {}
    for key, tensor in tensors.items():
        if re.search(r"(_proj\w*|wq_b|wk)\.weight", key) and "weights_proj" not in key:
            stored[key], stored[f"{key}_scale_inv"] = in_fp8(tensor)
        else:
            stored[key] = tensor.clone()
    return stored, {"quantization_config": FP8, "num_nextn_predict_layers": 1}


def as_v4(tensors):
    """The names of DeepSeek's own code, block fp8 with E8M0 scales, and experts in MXFP4."""
    names = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}
    stored = {"mtp.0.enorm.weight": torch.ones(64)}
    for key, tensor in tensors.items():
        key = key.removeprefix("model.")
        for theirs, own in names.items():
            key = key.replace(theirs, own)
        if re.search(r"(attn\.w\w+|indexer\.wq_b|\.w[123])\.weight", key):
            stored[key], scales = in_fp4(tensor) if ".experts." in key else in_fp8(tensor)
            stored[key.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        else:
            stored[key] = tensor
    return stored, {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}


@pytest.fixture(params=["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
def released(request, tmp_path):
    folder = tiny.save(tiny.build(request.param), tmp_path / "released")
    tensors = load_file(folder / "model.safetensors")
    stored, settings = (as_v4 if request.param == "deepseek_v4" else as_v32)(tensors)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def test_a_release_is_read_in_pieces_and_exported_under_its_names(released, make_recipe, tmp_path, monkeypatch):
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True), "attn_implementation": "eager"}
    stock = AutoModelForCausalLM.from_pretrained(released, dtype=torch.float32, **options)
    rows = tiny.token_rows(5)
    expected = plain_media.train(stock.requires_grad_(), released, [rows])

    monkeypatch.delattr(SourceModel, "load_whole")
    result = treadle.train(make_recipe(released, rows, train={"steps": 1}, moe={"counts": "exact"}))
    plain.assert_same(plain.history(result.folder), expected)

    exact = treadle.export(result.folder, tmp_path / "exact", dtype="fp32")
    plain.assert_close(plain.load(exact).state_dict(), expected.weights, 1e-5)
    before = load_file(released / "model.safetensors")
    after = load_file(treadle.export(result.folder, tmp_path / "narrow", dtype="bf16") / "model.safetensors")
    assert after.keys() == {key for key in before if not key.endswith((".scale", "_scale_inv"))}
    for key in after:
        if key.endswith("tid2eid"):
            torch.testing.assert_close(after[key], before[key])
