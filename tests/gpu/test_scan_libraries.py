"""The scans on the real flash-linear-attention, mamba-ssm and causal-conv1d, at the sizes of released models."""

import pytest
import torch

from treadle.kernels.scans import backends
from treadle.kernels.scans.backends import ScanCall

pytestmark = pytest.mark.gpu
CALLS = {
    "convolution": ScanCall("convolution", ((8192,), (8192, 4), (8192,))),
    "qwen3_next": ScanCall("delta rule", ((16, 128), (16, 128), (32, 128), (32, 1), (32, 1))),
    "kimi_linear": ScanCall("delta rule", (*[(32, 128)] * 4, (32, 1))),
    "nemotron_h": ScanCall("Mamba-2 scan", ((128, 64), (128, 1), (8, 128), (8, 128), (128, 1), (128, 1))),
    "jamba": ScanCall("Mamba-1 scan", (*[(5120, 1)] * 2, *[(1, 16)] * 2, (5120, 16), *[(5120, 1)] * 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_library_agrees_with_the_reference(name):
    call = CALLS[name]
    pytest.importorskip(backends.OPERATIONS[call.operation].package)
    assert backends.self_test(call, "library", torch.device("cuda"), torch.bfloat16) is None
