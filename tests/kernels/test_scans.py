"""Each back end of each scan, against transformers' own function on every sample's whole path."""

import functools

import pytest
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import causal_conv1d_fn, mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import scan_libraries
from treadle.kernels import cpu
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans import backends
from treadle.kernels.scans.backends import OPERATIONS, ScanCall

CPU = torch.device("cpu")
# Two trees and a lone root. Some segments are shorter than a convolution, and some longer than a chunk.
LENGTHS = (5, 1, 2, 9, 1, 3, 4, 70, 66, 1)
PARENTS = (None, 0, 1, 2, 2, 0, None, None, 7, 7)


def stock_convolution(x, weight, bias):
    return causal_conv1d_fn(x.T[None], weight, bias, "silu")[0].T


def stock_delta_rule(query, key, value, g, beta):
    rule = chunk_kimi_delta_attention if g.shape[2] > 1 else torch_chunk_gated_delta_rule
    query, key = (x.repeat_interleave(value.shape[1] // key.shape[1], 1) for x in (query, key))
    inputs = (x[None] for x in (query, key, value, g.squeeze(2), beta.squeeze(2)))
    return rule(*inputs, chunk_size=8, use_qk_l2norm_in_kernel=True)[0][0]


def stock_mamba2(x, dt, b, c, a, d):
    return mamba2_chunk_scan(x[None], dt[None, ..., 0], a[:, 0], b[None], c[None], 16, D=d[:, 0])[0]


def stock_mamba1(x, dt, b, c, a, d, dt_bias):
    x, dt, b, c = (tensor.flatten(1).T[None] for tensor in (x, dt, b, c))
    return mamba_selective_scan(x, dt, a, b, c, d[:, 0], None, dt_bias[:, 0], True).permute(2, 1, 0)


# The sizes are no multiples of a vector register, and some exceed a strip or a panel of the C kernels.
CASES = {
    "convolution": (stock_convolution, ScanCall("convolution", ((24,), (24, 4), (24,)))),
    "wide convolution": (stock_convolution, ScanCall("convolution", ((5,), (5, 7), (5,)))),
    "gated deltanet": (stock_delta_rule, ScanCall("delta rule", ((2, 7), (2, 7), (4, 67), (4, 1), (4, 1)))),
    "kimi": (stock_delta_rule, ScanCall("delta rule", ((2, 67), (2, 67), (2, 5), (2, 67), (2, 1)))),
    "mamba-2": (stock_mamba2, ScanCall("Mamba-2 scan", ((16, 3), (16, 1), (2, 5), (2, 5), (16, 1), (16, 1)))),
    "mamba-1": (stock_mamba1, ScanCall("Mamba-1 scan", (*[(261, 1)] * 2, *[(1, 3)] * 2, (261, 3), *[(261, 1)] * 2))),
}
NATIVE = pytest.param("native", marks=pytest.mark.skipif(bool(cpu.missing_requirement()), reason="no C kernels here"))


def results(function, inputs):
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, grad)


def random_inputs(call):
    operation = OPERATIONS[call.operation]
    shapes = [(sum(LENGTHS), *s) if index < operation.activations else s for index, s in enumerate(call.shapes)]
    return [x.requires_grad_() for x in operation.from_noise(*map(torch.randn, shapes))]


def on_each_path(stock, activations, layout, *inputs):
    """Run a function on each segment's whole path from its root, and keep the segment's own tokens."""
    paths = zip(*(layout.along_paths(x).split(layout.key_lengths) for x in inputs[:activations]), strict=True)
    outputs = [stock(*path, *inputs[activations:]) for path in paths]
    return torch.cat([output[-length:] for output, length in zip(outputs, LENGTHS, strict=True)])


def assert_stock(case, backend, inputs, parents):
    stock, call = CASES[case]
    operation = OPERATIONS[call.operation]
    layout = AttentionLayout.of(LENGTHS, parents)
    options = {"silu": True} if call.operation == "convolution" else {}
    with scan_libraries.installed():
        found = results(lambda *tensors: operation.backends[backend](*tensors, layout, **options), inputs)
    expected = results(functools.partial(on_each_path, stock, operation.activations, layout), inputs)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours - theirs).norm() <= (1e-4 if index else 1e-5) * theirs.norm(), index


@pytest.mark.parametrize("parents", [(), PARENTS], ids=["apart", "forest"])
@pytest.mark.parametrize("backend", ["reference", NATIVE, "library"])
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_stock_function(case, backend, parents):
    assert_stock(case, backend, random_inputs(CASES[case][1]), parents)


@pytest.mark.parametrize("backend", ["reference", NATIVE])
@pytest.mark.parametrize(("case", "decay"), [("kimi", 3), ("mamba-2", 4), ("mamba-1", 4)])
def test_a_decay_whose_inverse_would_overflow(case, decay, backend):
    inputs = random_inputs(CASES[case][1])
    with torch.no_grad():
        inputs[decay] *= 100
    assert_stock(case, backend, inputs, PARENTS)


@pytest.mark.parametrize("case", ["convolution", "gated deltanet", "kimi", "mamba-2"])
def test_a_library_gets_all_samples_in_one_call(case):
    assert_stock(case, "library", random_inputs(CASES[case][1]), ())
    assert len(scan_libraries.CALLS) == 1


@pytest.mark.parametrize("case", ["convolution", "mamba-2"])
def test_a_library_that_ignores_the_bounds_is_passed_over(case, monkeypatch):
    call = CASES[case][1]
    with scan_libraries.installed():
        assert backends.choose_backend(call, CPU, torch.bfloat16) == "library"
    monkeypatch.setattr(scan_libraries, "sample_lengths", lambda seq_idx, tokens: [tokens])
    with scan_libraries.installed(), pytest.warns(UserWarning, match="is passed over .* differs from the reference"):
        assert backends.choose_backend(call, CPU, torch.bfloat16) == "reference"
