"""The oracle of `lora.quantize`: a model whose weights bitsandbytes has rounded to NF4."""

import re

import pytest
import torch
from bitsandbytes import functional as bnb

import plain
import tiny
import treadle
from treadle.models.lora import adapter_files

QUANTISED = r"layers\..*(proj(_with_mqa)?\.weight|experts\.\w+_proj)$"


def rounded(rows, scale_dtype):
    codes, state = bnb.quantize_4bit(rows.contiguous(), blocksize=64, quant_type="nf4")
    state.absmax = state.absmax.to(scale_dtype).float()
    return bnb.dequantize_4bit(codes, state)


def dequantised(folder, out, pattern=QUANTISED, scale_dtype=torch.float16):
    """Save the model with the weights whose names match rounded, if their inputs are whole blocks."""
    model = plain.load(folder)
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
        if re.search(pattern, name):
            rows = weight.data.mT if transposed else weight.data
            if rows.shape[-1] % 64 == 0:
                rows.copy_(rounded(rows, scale_dtype))
    return tiny.save(model, out)


def assert_equals_stock_peft(run, base, steps, tmp_path):
    """Compare the loss and every gradient of step 2, by when both halves of an adapter have one."""
    adapter = treadle.export(run, tmp_path / "first", step=1)
    expected = plain.train(plain.with_adapter(base, adapter), steps[1:2])
    found = plain.history(run)
    names = adapter_files.peft_names(plain.load(base), {name: name for name in found.grads[1]})
    grads = {
        key.removeprefix(adapter_files.PEFT): adapter_files.to_peft(name, found.grads[1][name])
        for key, name in names.items()
    }
    assert found.losses[1] == pytest.approx(expected.losses[0], rel=1e-5)
    assert grads.keys() == expected.grads[0].keys()
    plain.assert_close(grads, expected.grads[0], 1e-4)
