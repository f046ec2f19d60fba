"""Stochastic rounding to bf16, and the Triton kernels of the optimizer slot against their references."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from treadle.kernels import rounding, rounding_noise
from treadle.kernels.rounding import Rounding, as_rows
from treadle.optim import updater
from treadle.optim.eight_bit import QuantisedState

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

CPU = torch.device("cpu")
SPACING = 2**-7  # of bf16, from 1 to 2
VARIANTS = [(torch.bfloat16, 32), (torch.bfloat16, 8), (torch.float32, 8)]
# Whole shapes, each with a part of it.
PARTS = [
    ((300,), (slice(7, 200),)),
    ((9, 130), (slice(2, 7), slice(65, 130))),
    ((4, 6, 70), (slice(1, 3), slice(2, 5), slice(3, 69))),
    ((4, 6, 3, 5), (slice(1, 4), slice(3, 6), slice(1, 3), slice(0, 5))),
]


def added(start, values, label="label", whole=None, offset=None, backend="reference"):
    result = start.bfloat16().clone(memory_format=torch.contiguous_format)
    one = torch.ones((), device=start.device)
    Rounding(label, whole or start.shape, backend).addcmul(result, offset or (0,) * start.ndim, values, one)
    return result


def coin_flips(label):
    """Whether each element of a matrix is rounded up from half way, as 1 or -1."""
    ones = torch.ones(512, 512)
    return (added(ones, ones * SPACING / 2, label) > 1).float() * 2 - 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 0.002, 0.3, 0.99])
def test_a_value_goes_to_each_neighbour_as_often_as_it_is_near(share, sign):
    start = torch.full((1000, 1000), sign * 1.5)
    steps = (added(start, torch.full_like(start, sign * share * SPACING)).float() - start) / (sign * SPACING)
    assert set(steps.unique().tolist()) <= {0, 1}
    assert abs(steps.mean() - share) <= 4 * (share * (1 - share) / steps.numel()) ** 0.5


def test_the_noise_is_independent_between_neighbours_and_between_updates():
    flips = coin_flips("0 update 1 weight")
    others = [flips.roll(shift, dim) for shift in (1, 2, 64, 256) for dim in (0, 1)] + [flips.T]
    others += [coin_flips(label) for label in ("0 update 2 weight", "1 update 1 weight", "0 update 1 bias")]
    for other in others:
        assert (flips * other).mean().abs() < 5 / 512
    for dim in (0, 1):  # nor does a row or a column lean one way
        assert flips.sum(dim).std() == pytest.approx(512**0.5, rel=0.15)


def check_parts(backend, device):
    torch.manual_seed(0)
    for whole, index in PARTS:
        start = torch.randn(whole, device=device)
        values = torch.randn(whole, device=device) / 300
        offset = [span.start for span in index]
        part = added(start[index], values[index], whole=whole, offset=offset, backend=backend)
        assert part.equal(added(start, values)[index])


def check_special_values(backend, device):
    values = torch.tensor([0, torch.inf, -torch.inf, torch.nan, torch.nan], device=device).repeat(50, 1)
    values.view(torch.int32)[:, 4] = 2**31 - 1  # CUDA's NaN, which any carry would change
    found = added(torch.zeros_like(values), values, backend=backend)
    torch.testing.assert_close(found.float(), values, rtol=0, atol=0, equal_nan=True)


def test_a_part_is_rounded_as_within_the_whole_in_slices_of_any_size(monkeypatch):
    whole = coin_flips("label")
    monkeypatch.setattr(rounding, "SLICE_ON_CPU", 100)
    assert coin_flips("label").equal(whole)
    check_parts("reference", CPU)


def test_what_is_not_finite_stays_so():
    check_special_values("reference", CPU)


def nearest_codes(values, table, blocksize):
    """bitsandbytes' quantiser as on a GPU. Its CPU kernel looks codes up on a coarser grid."""
    blocks = values.reshape(-1, blocksize)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = (blocks / scales.clamp(min=1e-37))[..., None].sub(table).abs().argmin(-1)
    return codes.view(values.shape).to(torch.uint8), mock.Mock(absmax=scales.flatten())


def after_updates(backend, dtype, bits, grads):
    """Return a part of a matrix, and its two moments, after an update with each gradient."""
    weight = torch.linspace(-1, 1, grads[0].numel(), device=grads[0].device).view_as(grads[0]).to(dtype)
    moments = [
        QuantisedState(weight, signed) if bits == 8 else torch.zeros_like(weight).float() for signed in (True, False)
    ]
    for step, grad in enumerate(grads, 1):
        settings = updater.AdamWStep(step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1)
        noise = Rounding(str(step), (99, 999)).noise_at((3, 64), weight.shape)
        with mock.patch("bitsandbytes.functional.quantize_blockwise", nearest_codes):
            updater.ADAMW[backend](as_rows(weight), grad.to(dtype), moments, settings, noise)
    return [weight, *(moment.dequantise(slice(None)) if bits == 8 else moment for moment in moments)]


def check_adamw(device):
    torch.manual_seed(0)
    for dtype, bits in VARIANTS:
        grads = torch.randn(3, 19, 192 if bits == 8 else 150, device=device)
        grads[:, 4] = 0
        ours, theirs = (after_updates(backend, dtype, bits, grads) for backend in ("triton", "reference"))
        for found, expected in zip(ours, theirs, strict=True):  # but for a few that lie on a boundary of the rounding
            assert torch.isclose(found, expected, rtol=1e-5, atol=1e-7).float().mean() > 0.998


def check_rare_rows(backend, device):
    grads = torch.zeros(4, 2, 64, device=device)
    grads[0] = torch.logspace(0, -6, 64)
    start, end = (after_updates(backend, torch.float32, 8, part)[0] for part in (grads * 0, grads))
    assert (end - start).abs().max() < 4 * 1e-3  # as in 32 bits, an update moves a weight by about the rate at most


def test_8_bit_state_does_not_throw_a_weight_whose_gradient_stops():
    check_rare_rows("reference", CPU)


def check_kernels(device=CPU):
    check_parts("triton", device)
    check_special_values("triton", device)
    check_adamw(device)
    check_rare_rows("triton", device)
    for dtype, bits in VARIANTS:
        assert updater.self_test(device, dtype, bits) is None
    with mock.patch.object(rounding_noise, "SPREAD", 12345):  # the reference's noise is then another
        assert updater.self_test(device, torch.bfloat16, 32)


@needs_triton
def test_the_kernels_in_the_interpreter():
    """In another process, since Triton settles on import whether it interprets."""
    program = f"import runpy; runpy.run_path({__file__!r})['check_kernels']()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_triton
@pytest.mark.parametrize("capability", [90, *(pytest.param(each, marks=pytest.mark.extended) for each in (80, 100))])
def test_the_kernels_compile_with_64_bit_offsets(capability, tmp_path, monkeypatch):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_launch = runpy.run_path(Path(__file__).with_name("test_triton_offsets.py"))["compile_launch"]
    launches = {}

    def record(kernel, *arguments, grid, warmup, **options):
        launches[kernel, arguments[0].dtype, arguments[2].dtype] = (arguments, options)

    with mock.patch.object(triton.JITFunction, "run", record):
        for dtype, bits in VARIANTS:
            updater.self_test(CPU, dtype, bits)
    assert len(launches) == 4
    for (kernel, dtype, _), launch in launches.items():
        code = compile_launch(kernel, *launch, capability).asm
        assert code["cubin"]
        assert not re.search(r"tt\.func public.*%\w+: i32", code["ttir"])
        # Only the hash may wrap around. It has three multiplications for a row, and three for an element.
        assert len(re.findall(r"arith\.muli .*[ x]i32\b", code["ttir"])) == (6 if dtype == torch.bfloat16 else 0)


@pytest.mark.gpu
def test_the_kernels_on_a_gpu():
    check_kernels(torch.device("cuda"))
