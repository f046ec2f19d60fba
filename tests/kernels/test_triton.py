"""The Triton and Liger back ends against their references: on a GPU, or else in Triton's interpreter."""

import functools
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from paged_cases import RULES, expected_outputs, paged_case
from treadle.kernels import (
    backends,
    chunked_head,
    head,
    max_logits,
    paged_attention,
    recurrence,
    symmetric,
    two_pass_head,
)
from treadle.kernels.elementwise import rope_formula
from treadle.kernels.self_test import disagreement

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

KINDS = {"rms_norm": [24, 300], "swiglu": [200], "rope": [16, 40], "head": [head.LogitTransform(0.5, 3.0)]}
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 0.015}


def agree(ours, theirs, shapes, device, dtype):
    assert disagreement(ours, theirs, shapes, device, dtype, LIMITS[dtype]) is None


def check_elementwise(device, dtype):
    norm, swiglu, turn = (backends.backend_of(slot, "triton") for slot in ("rms_norm", "swiglu", "rope"))
    with mock.patch("treadle.kernels.triton.elementwise.PARTS", 3):  # so that each takes several tiles
        for shape in [(1, 1, 8), (2, 9, 3, 40), (7, 5000), (0, 8)]:
            plain = functools.partial(F.rms_norm, normalized_shape=shape[-1:], eps=0.1)
            agree(
                lambda x, w: norm(x, w, 0.1), lambda x, w, f=plain: f(x, weight=w), [shape, shape[-1:]], device, dtype
            )
    for shape in [(1, 2), (3, 6000), (0, 4)]:  # halves of one tensor, so neither is dense
        agree(
            lambda x: swiglu(*x.chunk(2, 1)),
            lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
            [shape],
            device,
            dtype,
        )
    for tokens, size, width in [(1, 8, 8), (70, 80, 80), (5, 64, 16)]:
        angles = torch.randn(tokens, width // 2, device=device).repeat(1, 2)
        ours, theirs = (functools.partial(f, cos=angles.cos(), sin=angles.sin()) for f in (turn, rope_formula))
        agree(ours, theirs, [(tokens, 3, size), (tokens, 1, size)], device, dtype)


def check_paged_attention(device, dtype):
    for rule, lengths in zip(RULES, [[300], [1, 16, 0, 75], [24, 25, 0, 75], [131], [0, 7, 50]], strict=True):
        case = paged_case(lengths, rule, dtype=dtype, device=device)
        expected = expected_outputs(*case)
        assert (paged_attention.with_triton(*case).cpu() - expected).norm() < LIMITS[dtype] * expected.norm()


def check_head(device, dtype):
    triton = backends.backend_of("head", "triton")
    for count, logit_transform in [
        (0, head.LogitTransform()),
        (1, head.LogitTransform(0.5)),
        (5, head.LogitTransform()),
        (5, head.LogitTransform(2.0, 3.0)),
    ]:
        targets, weights = torch.arange(count, device=device) * 17, torch.linspace(0.5, 2, count, device=device)

        def ours(hidden, weight, bias, targets=targets, logit_transform=logit_transform):
            return triton(hidden, targets, weight, bias, logit_transform, gain=4.0)

        def theirs(*inputs, targets=targets, logit_transform=logit_transform):
            return head.ReferenceHead(logit_transform(F.linear(*inputs)), targets)

        def results(make, *inputs, weights=weights):
            noted = torch.zeros_like(weights)
            scores, loss = make(*inputs).scores(0.7), make(*inputs).recording(noted).cross_entropy(weights)
            return [scores.log_probs, scores.entropy, loss, noted + scores.log_probs]

        with (  # three tiles of words, and two chunks of targets
            mock.patch("treadle.kernels.triton.head.TILE", 32),
            mock.patch.object(chunked_head.ChunkedHead, "chunks", lambda self: [slice(0, 3), slice(3, 6)]),
        ):
            pair = (functools.partial(results, make) for make in (ours, theirs))
            agree(*pair, [(count, 3), (70, 3), (70,)], device, dtype)

    # The first of equal logits is the likeliest, also across tiles; and a word may be impossible.
    bias = torch.zeros(9000, device=device).index_fill_(0, torch.tensor([5, 8500], device=device), 1)
    bias[7] = -torch.inf
    hidden, targets = torch.zeros(3, 2, device=device, dtype=dtype), torch.tensor([5, 8500, 0], device=device)
    scores = triton(
        hidden, targets, torch.ones(9000, 2, device=device), bias.requires_grad_(), head.LogitTransform()
    ).scores()
    assert scores.correct.tolist() == [1, 0, 0]
    torch.testing.assert_close(scores.entropy, torch.special.entr(bias.double().softmax(0)).sum().float().expand(3))
    assert torch.autograd.grad(scores.entropy.sum(), bias)[0].isfinite().all()

    # Under tensor parallelism a target may lie in another rank's columns, before or after these.
    logits = torch.randn(4, 70, device=device).to(dtype)
    targets = torch.tensor([-9, 0, 69, 70], device=device)
    arguments = head.LogitTransform(2.0, 3.0), torch.rand(4, 4, device=device) + 4, torch.rand(4, 4, device=device)
    expected = two_pass_head.softmax_gradient(logits, targets, *arguments)
    found = triton.softmax.gradient(logits, targets, *arguments)
    assert (found - expected).norm() < LIMITS[dtype] * expected.norm()


def interpret():
    cpu = torch.device("cpu")
    for dtype in (torch.float32, torch.float16):  # the interpreter does not round to bf16 as a GPU does
        check_elementwise(cpu, dtype)
        check_head(cpu, dtype)
        check_paged_attention(cpu, dtype)
    for slot, kinds in KINDS.items():
        assert backends.self_test(slot, "triton", kinds, cpu, torch.float16) is None
    if importlib.util.find_spec("liger_kernel"):  # its other kernels, and its cap, do not run in the interpreter
        assert backends.self_test("rope", "liger", [16], cpu, torch.float32) is None
        assert backends.self_test("head", "liger", [head.LogitTransform(0.5)], cpu, torch.float32) is None
    assert max_logits.self_test(cpu, torch.float16, 24) is None
    assert recurrence.self_test("triton", cpu) is None
    assert paged_attention.self_test("triton", paged_attention.PagedShape(2, 1, 16, 8, 8), cpu, torch.float16) is None
    with mock.patch.object(symmetric, "MIN_TRITON_ROWS", 128):
        assert symmetric.self_test(cpu, torch.float16) is None


def apart(function, **env):
    """In another process, since Triton settles on import whether it interprets."""
    program = f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()"
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_in_the_interpreter():
    apart(interpret, TRITON_INTERPRET="1")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("check", [check_elementwise, check_head, check_paged_attention])
def test_on_a_gpu(check, dtype):
    check(torch.device("cuda"), dtype)


@pytest.mark.gpu
def test_the_recurrence_on_a_gpu():
    assert recurrence.self_test("triton", torch.device("cuda")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("slot", KINDS)
def test_ligers_on_a_gpu(slot):
    pytest.importorskip("liger_kernel")
    assert backends.self_test(slot, "liger", KINDS[slot], torch.device("cuda"), torch.bfloat16) is None
