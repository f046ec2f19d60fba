"""The kernels in C against formulas in fp64, with both vector widths, and what happens where they cannot be built."""

import functools
import itertools
import os
import random
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import plain
import ranks
import treadle
from treadle.kernels import attention, cpu, few_rows, linear
from treadle.kernels.cpu import buffers, elementwise, matmul
from treadle.kernels.layout import AttentionLayout

pytestmark = pytest.mark.skipif(bool(cpu.missing_requirement()), reason=str(cpu.missing_requirement()))


@pytest.fixture
def unloaded():
    def unload():
        for function in (cpu.library, few_rows._kernel, few_rows._most_rows):
            function.cache_clear()

    unload()
    yield
    unload()


@pytest.fixture(params=[(8, 3), (16, 2)], ids=["8 lanes, 3 threads", "16 lanes, 2 threads"])
def _variant(request, unloaded, monkeypatch):
    (lanes, threads), before = request.param, torch.get_num_threads()
    monkeypatch.setattr(cpu, "FLAGS", f"{cpu.FLAGS} -DLANES={lanes}")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_same_function(ours, formula, *inputs, tolerance=2e-5):
    def results(function, given):
        given = [x.clone().requires_grad_() for x in given]
        result = function(*given)
        outer = torch.arange(result.numel()).view(result.shape).remainder(7).sub(3).to(result)
        return [result, *torch.autograd.grad(result, given, outer)]

    for found, expected in zip(results(ours, inputs), results(formula, [x.double() for x in inputs]), strict=True):
        assert (found - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def framed(rows, columns, order, dtype=torch.float32):
    """Inside a larger tensor of NaN, which a read or a write out of bounds would show in."""
    step = 1 + (order == "gaps")
    frame = torch.full((columns + 2, rows + 2) if order == "columns" else (rows + 2, step * columns + 2), torch.nan)
    frame = frame.to(dtype)
    return frame, (frame.T if order == "columns" else frame)[1:-1, 1:-1:step].copy_(torch.randn(rows, columns))


@pytest.mark.usefixtures("_variant")
def test_few_rows_of_any_sizes():
    draw = random.Random(0)
    for dtype, rounding in [(torch.float32, 0), (torch.bfloat16, 2**-8)] * 40:
        rows = draw.choice([1, 2, 3, 4, 5, 32, few_rows.MAX_ROWS])
        columns = draw.choice([1, 7, 8, 43, 64])
        depth = draw.choice([1, 15, 64, 768, 769, 1536, 4111])
        _, x = framed(rows, depth, draw.choice(["rows", "columns"]), dtype)
        weight = torch.full((columns + 2, depth), torch.nan, dtype=dtype)[1:-1].normal_()
        bias = torch.randn(columns).to(dtype) * draw.choice([0, 1])
        found = few_rows.linear(x, weight, bias if bias.any() else None)
        exact = F.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(found.double(), exact, rtol=rounding, atol=8e-6 * depth**0.5)
        assert torch.equal(few_rows.linear(x[-1:], weight, bias), found[-1:]), "a row depends on the others"


@pytest.mark.parametrize(("rows", "on_kernel"), [(1, 3), (few_rows.MAX_ROWS, 3), (few_rows.MAX_ROWS + 1, 0), (0, 0)])
def test_only_the_samplers_few_rows_run_on_their_kernel(rows, on_kernel):
    x, weight, bias, a, b = map(torch.randn, [(1, rows, 24), (40, 24), (40,), (4, 24), (40, 4)])
    expected = F.linear(x, weight + b @ a, bias)
    assert few_rows.supports(torch.ones(1, 24), weight)  # which runs the self-test
    for mode, calls in [(torch.no_grad, 0), (torch.inference_mode, on_kernel)]:
        with mode(), mock.patch.object(few_rows, "linear", wraps=few_rows.linear) as kernel:
            torch.testing.assert_close(linear.linear(x, weight, bias, "reference", (a, b)), expected, rtol=0, atol=1e-4)
        assert kernel.call_count == calls


@pytest.mark.usefixtures("_variant")
def test_matmuls_of_any_sizes_and_strides():
    draw, sizes = random.Random(0), [1, 3, 6, 7, 16, 33, 64, 65, 145, 289, 801]
    for _ in range(200):
        rows, depth, columns = draw.choice(sizes), draw.choice([*sizes, 2400]), draw.choice(sizes)
        shapes = (rows, depth), (depth, columns), (rows, columns)
        (_, a), (_, b), (frame, c) = (framed(*s, draw.choice(["rows", "columns", "gaps"])) for s in shapes)
        exact, before, limit = a.double() @ b.double(), c.double(), 2e-6 * (depth + 4) ** 0.5 * 4
        assert (matmul.native_matmul(a, b) - exact).abs().max() < limit, shapes
        assert (matmul.native_matmul(a, b, c) - before - exact).abs().max() < limit, shapes
        assert frame.isfinite().sum() == c.numel()


@pytest.mark.usefixtures("_variant")
def test_matmuls_in_bf16_round_each_factor_and_the_result_once():
    draw, sizes, kinds = (
        random.Random(0),
        [1, 3, 12, 13, 33, 64, 65, 97, 576, 577, 1201],
        [torch.bfloat16, torch.float32],
    )
    for _ in range(200):
        rows, depth, columns = (draw.choice(sizes) for _ in range(3))
        given = (rows, depth, kinds[0]), (depth, columns, draw.choice(kinds)), (rows, columns, draw.choice(kinds))
        (_, a), (_, b), (frame, c) = (framed(m, n, draw.choice(["rows", "columns", "gaps"]), k) for m, n, k in given)
        exact, before, noise = a.double() @ b.bfloat16().double(), c.double(), 8e-6 * (depth + 4) ** 0.5
        for found, expected in (matmul.native_matmul(a, b), exact), (matmul.native_matmul(a, b, c), before + exact):
            rounding = 2**-8 * expected.abs() * (found.dtype == torch.bfloat16)
            assert ((found - expected).abs() <= rounding + noise).all(), given
        assert frame.isfinite().sum() == c.numel()


@pytest.mark.parametrize("backend", linear.BACKENDS)
def test_a_layer_in_bf16_sums_its_gradient_in_fp32(backend):
    """In bf16, 256 + 1 is 256."""
    weight = torch.full((70, 9), 1 + 2**-10, requires_grad=True)
    for rows in (256, 1):
        x = torch.ones(rows, 9, dtype=torch.bfloat16, requires_grad=True)
        (result := linear.linear(x, weight, None, backend, in_place=True)).sum().backward()
        assert (result.dtype, result.unique().item(), x.grad.unique().item()) == (torch.bfloat16, 9, 70)
    assert weight.grad.unique().item() == 257


@pytest.mark.usefixtures("_variant")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_bit_of_a_matmul_depends_on_the_threads(dtype):
    a, b = torch.randn(301, 700).to(dtype), torch.randn(700, 450)
    together = matmul.native_matmul(a, b)
    torch.set_num_threads(1)
    assert torch.equal(together, matmul.native_matmul(a, b))


@pytest.mark.parametrize("backend", linear.BACKENDS)
@pytest.mark.parametrize("rows", [0, 3, 200])
def test_a_layer_with_a_bias_and_an_adapter(backend, rows):
    shapes = (1, rows, 90), (100, 90), (100,), (4, 90), (100, 4)
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, weight, bias, a, b = given
    expected = F.linear(x, weight + b @ a, bias)
    grads = torch.autograd.grad(expected, given, outer := torch.randn_like(expected))
    for in_place in (False, True, True):
        linear.linear(x, weight, bias, backend, (a, b), in_place).backward(outer)
    torch.testing.assert_close([each.grad / 3 for each in given], list(grads), rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(linear.linear(x, weight, bias, backend, (a, b)), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("_variant")
@pytest.mark.parametrize("parents", [(None,) * 5, (None, 0, 0, 2, None)], ids=["apart", "forest"])
def test_attention(parents):
    lengths = 101, 1, 130, 7, 40
    layout, owners = AttentionLayout.of(lengths, parents), torch.arange(5).repeat_interleave(torch.tensor(lengths))
    above = torch.eye(5, dtype=torch.bool)
    for child, parent in enumerate(parents):
        above[child] |= above[child if parent is None else parent]
    seen = above[owners][:, owners].tril()
    behind = seen.sum(1, keepdim=True) - seen.cumsum(1)

    def formula(window, q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = (
            torch.einsum("qhd,khd->hqk", q, k).mul(0.3).masked_fill(~seen | (behind >= (window or 999)), -torch.inf)
        )
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    heads = (3, 3, 8, 8), (6, 2, 72, 40), (5, 1, 256, 256)
    for window, (query_heads, key_heads, size, value_size) in itertools.product([None, 2, 110], heads):
        shapes = (query_heads, size), (key_heads, size), (key_heads, value_size)
        assert_same_function(
            functools.partial(attention.native, layout=layout, rule=attention.AttentionRule(0.3, window)),
            functools.partial(formula, window),
            *(torch.randn(len(owners), *shape) for shape in shapes),
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2**-8)])
def test_elementwise_kernels(dtype, tolerance):
    torch.manual_seed(0)
    check, x = functools.partial(assert_same_function, tolerance=tolerance), torch.randn(70, 5, 50).to(dtype)
    check(lambda x, w: elementwise.rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, (50,), w, 0.1), x, torch.randn(50))
    for size in (1, 200):  # far beyond where exp overflows
        check(elementwise.swiglu, lambda gate, up: F.silu(gate) * up, x * size, x.flip(0))
    angles = torch.randn(70, 20)

    def turned(x):
        pairs = torch.complex(x[..., :20], x[..., 20:40]) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([pairs.real, pairs.imag, x[..., 40:]], 2)

    check(lambda x: elementwise.rope(x, x, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))[0], turned, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_passed_on(dtype):
    good, bad = torch.ones(2, 1, 8, dtype=dtype), torch.ones(2, 1, 8, dtype=dtype)
    bad[1] = torch.nan
    attended = attention.native(good, bad, good, AttentionLayout.of([2]), attention.AttentionRule(1))
    multiplied = matmul.native_matmul(bad[:, 0], torch.ones(8, 8))[:, None]
    for result in (elementwise.swiglu(bad, good), elementwise.rms_norm(bad, torch.ones(8), 0.1), attended, multiplied):
        assert torch.equal(result.isnan(), bad.isnan())


def test_a_profile_shows_the_kernels():
    with torch.profiler.profile() as profile:
        matmul.native_matmul(torch.ones(2, 2), torch.ones(2, 2))
    assert "treadle::matmul" in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", buffers.NUMPY_DTYPES)
def test_results_are_aligned(dtype):
    results = [buffers.empty(torch.ones((), dtype=dtype), rows, buffers.LARGE + 1) for rows in range(1, 9)]
    assert {result.data_ptr() % 64 for result in results} == {0}


def test_a_run_on_native_matmuls_equals_the_stock_model(make_recipe, tiny_model, steps, monkeypatch):
    monkeypatch.setattr(buffers, "LARGE", 1)
    run = treadle.train(make_recipe("qwen2", kernels={"linear": "native"}, batch={"micro_tokens": 40})).folder
    plain.assert_same(plain.history(run), plain.train(plain.load(tiny_model("qwen2")), steps))


@pytest.mark.parametrize("shard", [1, 2])
@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
def test_a_run_on_bf16_matmuls_is_close_to_fp32_and_resumes_bit_for_bit(lora, shard, make_recipe):
    def recipe(steps):
        sections = {"kernels": {"linear": "native"}, "batch": {"micro_tokens": 40}, "parallel": {"shard": shard}}
        return make_recipe("qwen2", train={"precision": "bf16", "steps": steps}, **sections, **lora)

    unbroken, broken = recipe(3), recipe(1)
    for each in (unbroken, broken, broken | {"train": unbroken["train"]}):
        ranks.train(shard, each)
    plain.assert_identical(broken["output"]["dir"], unbroken["output"]["dir"])
    high = treadle.train(make_recipe("qwen2", **lora)).metrics
    for low, expected in zip(plain.metrics(unbroken["output"]["dir"]), high, strict=True):
        assert low["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert low["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize("gcc", ["missing", "broken"])
def test_a_run_does_without_a_compiler(gcc, make_recipe, tiny_model, steps, tmp_path, monkeypatch, capsys, recwarn):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if gcc == "missing":
        monkeypatch.setattr(shutil, "which", lambda name, *_: None)
    else:
        (tmp_path / "gcc").write_text("#!/bin/sh\necho 'fatal error: omp.h' >&2\nexit 1\n")
        (tmp_path / "gcc").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(linear, "_self_test", linear._self_test.__wrapped__)
    run = treadle.train(make_recipe()).folder
    assert "attention sdpa, linear reference, rms_norm fused, swiglu fused, rope fused" in capsys.readouterr().out
    assert any("omp.h" in str(warning.message) for warning in recwarn) == (gcc == "broken")
    plain.assert_same(plain.history(run), plain.train(plain.load(tiny_model("llama")), steps))
    with pytest.raises(treadle.TreadleError, match=r"kernels.rope: native cannot run here, because .*gcc"):
        treadle.train(make_recipe(kernels={"rope": "native"}))


@pytest.mark.usefixtures("unloaded")
def test_a_cache_that_is_spoilt_or_cannot_be_written(tmp_path, monkeypatch):
    x = torch.randn(9)

    def works_with(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        cpu.library.cache_clear()
        return torch.allclose(elementwise.swiglu(x, x), F.silu(x) * x)

    assert works_with("fresh")
    (kept,) = (tmp_path / "fresh").rglob("*.so")
    spoilt = tmp_path / "spoilt" / kept.relative_to(tmp_path / "fresh")
    spoilt.parent.mkdir(parents=True)
    spoilt.write_text("no library")
    assert works_with("spoilt")
    assert spoilt.stat().st_size == kept.stat().st_size
    (tmp_path / "file").touch()
    assert works_with("file")
