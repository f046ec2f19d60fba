"""Packed 4-bit rows: each back end decodes the format's own values, and a matmul decodes little at a time."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from four_bit_rows import LAYOUTS, packed_and_values
from treadle.kernels import cpu
from treadle.kernels.experts import sort_by_expert
from treadle.kernels.four_bit import decoding, matmul


def check_backend(backend, layout, dtypes, device="cpu"):
    packed, values = packed_and_values(layout)
    packed = packed.to(device)
    decode = decoding.backend_of(backend)
    for dtype in dtypes:
        whole = decode(packed, layout, slice(0, layout.blocks), dtype, None)
        assert torch.equal(whole.cpu(), values.to(dtype))
        part = decode(packed[:, 1:4], layout, slice(1, layout.blocks), dtype, None)
        assert torch.equal(part.cpu(), values[:, 1:4, layout.block :].to(dtype))
        assert decoding.self_test(backend, layout, torch.device(device), dtype) is None


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_back_end_decodes_exactly(backend, name):
    if backend == "native" and (reason := cpu.missing_requirement()):
        pytest.skip(reason)
    check_backend(backend, LAYOUTS[name], [torch.float32, torch.bfloat16])


@pytest.mark.parametrize("name", ["nf4", "nested"])
def test_bitsandbytes_decodes_nf4_where_there_is_no_other_kernel(name):
    decoding.choose_backend.cache_clear()
    assert decoding.choose_backend(LAYOUTS[name], torch.device("cpu"), torch.float16) == "bitsandbytes"
    check_backend("bitsandbytes", LAYOUTS[name], [torch.float32])


def test_a_back_end_that_decodes_wrongly_is_passed_over():
    layout = replace(LAYOUTS["mxfp4"], inputs=32 * 7)
    with (
        mock.patch.object(cpu, "missing_requirement", return_value=None),
        mock.patch("treadle.kernels.four_bit.native.decode", lambda *args: decoding.reference(*args).flip(-1)),
        pytest.warns(UserWarning, match="not decoded by the native kernel, because it differs"),
    ):
        assert decoding.choose_backend.__wrapped__(layout, torch.device("cpu"), torch.float32) == "reference"


def check_triton(device, dtypes):
    for layout in LAYOUTS.values():
        check_backend("triton", layout, dtypes, device)
    layout = LAYOUTS["nf4"]
    packed, values = packed_and_values(layout, experts=4)
    ends = torch.tensor([0, 2, 2, 3], dtype=torch.int32, device=device)
    packed = packed.to(device)
    packed.new_empty = lambda *shape, dtype: torch.full(shape, 7.0, device=device)
    decoded = decoding.backend_of("triton")(packed, layout, slice(0, 3), torch.float32, ends).cpu()
    assert torch.equal(decoded[1::2], values[1::2])
    assert (decoded[0::2] == 7).all()


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_in_the_interpreter():
    """In another process, since Triton settles on import whether it interprets. There it cannot round to bf16."""
    program = f"import runpy, torch; runpy.run_path({__file__!r})['check_triton']('cpu', [torch.float32, torch.half])"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_triton_on_a_gpu():
    check_triton("cuda", [torch.float32, torch.float16, torch.bfloat16])


@pytest.mark.parametrize("way", ["by expert", "by slice"])
def test_a_matmul_decodes_a_bounded_part_of_the_busy_experts_and_saves_none(way, monkeypatch):
    layout = replace(LAYOUTS["nf4"], inputs=320)
    packed, values = packed_and_values(layout, experts=8, outputs=320)
    _, groups = sort_by_expert(torch.tensor([[0, 1, 2, 2, 2, 5, 7, 7]]), 8)
    budget = 2 * values[0].nbytes if way == "by expert" else values.nbytes // 2
    monkeypatch.setattr(matmul, "DECODED_BYTES", dict.fromkeys(matmul.DECODED_BYTES, budget))
    monkeypatch.setattr(matmul, "_has_grouped_kernel", lambda rows: way == "by slice")
    decoded = []

    def decode(*arguments):
        weights = decoding.reference(*arguments)
        decoded.append(weights.nbytes)
        if (ends := arguments[-1]) is not None:  # as the Triton kernel may leave them
            weights[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
        return weights

    monkeypatch.setattr(matmul, "backend_of", lambda name: decode)
    rows = torch.randn(8, 320, requires_grad=True)
    found = matmul.packed_matmul(rows, packed, matmul.kernel_key(layout, "reference"), groups)
    assert not any(tensor.is_floating_point() for tensor in found.grad_fn.saved_tensors)
    expected = torch.einsum("ri,roi->ro", rows, values[groups.experts])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(y, rows, grad) for y in (found, expected)), rtol=1e-5, atol=1e-4)
    assert max(decoded) <= budget
    assert sum(decoded) == 2 * (5 if way == "by expert" else 8) * values[0].nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_packed_experts_on_a_gpu(dtype, monkeypatch):
    from treadle.kernels.experts import run_routed

    monkeypatch.setitem(matmul.DECODED_BYTES, "accelerator", 2**19)
    layout = replace(LAYOUTS["mxfp4"], inputs=320)
    packed, values = (tensor.cuda() for tensor in packed_and_values(layout, experts=8, outputs=320))
    kernel = matmul.kernel_key(layout, decoding.choose_backend(layout, packed.device, dtype))
    hidden = torch.randn(37, 320, device="cuda").to(dtype).requires_grad_()
    picks = torch.tensor([0, 1, 2, 5, 7], device="cuda")[torch.arange(37, device="cuda") % 5, None]
    weights = torch.ones(37, 1, device="cuda")
    found = run_routed(
        hidden, picks, weights, 8, lambda rows, groups: matmul.packed_matmul(rows, packed, kernel, groups)
    )
    expected = torch.einsum("ri,roi->ro", hidden.float(), values[picks[:, 0]])
    grads = [torch.autograd.grad(result.sum(), hidden)[0] for result in (found, expected)]
    for ours, theirs in ((found, expected), grads):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
