"""Every back end of the symmetric and max_logits slots. Triton's run on a GPU, or else in its interpreter."""

import importlib
import importlib.util
import itertools
import os
import subprocess
import sys

import pytest
import torch

from treadle.kernels import max_logits, symmetric
from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def check_symmetric(product, device, dtype):
    torch.manual_seed(0)
    for size, inner in ((7, 3), (130, 70), (300, 64), (512, 33)):  # one to four tiles a side
        x = torch.randn(2, size, inner, device=device).to(dtype) / inner**0.5
        square = (x.double() @ x.double().mT).to(dtype)
        wide, limit = square.double(), max(torch.finfo(dtype).eps, 1e-6)
        for found, expected in (
            (product(x, x.mT), wide),
            (product(square, square, square, -3, 0.5), wide @ wide / 2 - 3 * wide),
        ):
            assert found.dtype == dtype
            assert (found - expected).norm() <= limit * expected.norm()


def check_max_logits(backend, device, dtype):
    torch.manual_seed(0)
    shapes = [((150, 1, 60, 9), False), ((2, 1, 3, 2), False), ((5,), False), ((100, 40, 3, 2), True)]
    for (lengths, shared), window, size in itertools.product(shapes, [None, 2], [16, 24]):
        layout = AttentionLayout.of(lengths, (None, 0, 0, None) if shared else (), padded=True).to(torch.device(device))
        query, key = (torch.randn(sum(lengths), heads, size, device=device).to(dtype) for heads in (4, 2))
        query[:, 0], key[:, 0] = -query[:, 0].abs(), key[:, 0].abs()  # a head whose logits are all negative
        query[-lengths[-1] :] *= 100  # the padding
        segment = torch.repeat_interleave(torch.tensor(lengths, device=device))
        position = torch.arange(len(query), device=device) - (shared & (segment == 2)) * sum(lengths[1:2])
        distance, related = position[:, None] - position, (segment[:, None] == segment) | (shared & (segment == 0))
        seen = related & (segment[:, None] < len(lengths) - 1) & (distance >= 0) & (distance < (window or 999))
        logits = 0.3 * torch.einsum("qhd,khd->hqk", query.float(), key.float().repeat_interleave(2, 1))
        found = backend(query, key, layout, AttentionRule(0.3, window))
        torch.testing.assert_close(found, logits.masked_fill(~seen, -torch.inf).amax((1, 2)))


def check_triton(device, dtype):
    check_symmetric(importlib.import_module("treadle.kernels.triton.symmetric").symmetric_matmul, device, dtype)
    check_max_logits(max_logits.with_triton, device, dtype)


def apart(code, **env):
    """In another process, since Triton settles on import whether it interprets."""
    program = f"import runpy; globals().update(runpy.run_path({__file__!r})); {code}"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", ["strips", "reference"])
def test_symmetric_matmuls(backend):
    check_symmetric(symmetric.BACKENDS[backend], "cpu", torch.float32)


@pytest.mark.parametrize("logits", [max_logits.CHUNK_LOGITS, 4000])
def test_max_logits(logits, monkeypatch):
    monkeypatch.setattr(max_logits, "CHUNK_LOGITS", logits)
    check_max_logits(max_logits.reference, "cpu", torch.float32)


@needs_triton
def test_tritons_in_the_interpreter():
    apart("check_triton('cpu', torch.float16)", TRITON_INTERPRET="1")  # it has no bf16 product


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tritons_on_a_gpu(dtype):
    check_triton("cuda", dtype)
