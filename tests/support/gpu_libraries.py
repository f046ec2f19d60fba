"""Strict CPU stand-ins for the accelerators' libraries, with the real ones' signatures and refusals.

torch's own operators get a CPU kernel, so the real schemas, autograd formulas and `varlen_attn` run. The signatures of
the libraries that cannot be installed here are recorded with their versions.
"""

import contextlib
import itertools
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.library import _scoped_library
from torch.utils._python_dispatch import TorchDispatchMode

HALVES = (torch.bfloat16, torch.float16)


def attend(q, k, v, starts, key_starts, scale, window, cap=0, sinks=None):
    """The last query lies on the last key, and `window` counts the keys to each side of that, with -1 for all."""
    left, right = window
    results = []
    for (a, b), (c, d) in zip(itertools.pairwise(starts), itertools.pairwise(key_starts), strict=True):
        keys, values = (x[c:d].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), keys) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        scores = scores.masked_fill(((behind < -right) & (right >= 0)) | ((behind > left) & (left >= 0)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])
        results.append(torch.einsum("hqk,khd->qhd", (scores - total).exp(), values))
    return torch.cat(results).to(q.dtype)


def gradients(function, inputs, grad):
    """Differentiate inside an operator's kernel, where autograd is switched off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad)


def check_heads(q, k, v, largest=256):
    assert q.dtype in HALVES
    assert q.dtype == k.dtype == v.dtype
    assert q.shape[1] % k.shape[1] == 0
    assert k.shape == v.shape
    assert q.shape[-1] == k.shape[-1] <= largest
    for x in (q, k, v):
        assert x.stride(-1) == 1
        assert all(step % 8 == 0 for step in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])), "not 16-byte aligned"


def flash(q, k, v, starts, key_starts, longest, key_longest, scale, causal, window, cap=0, sinks=None):
    """What every version of flash attention asks of a variable-length call."""
    check_heads(q, k, v)
    for offsets, most, x in ((starts, longest, q), (key_starts, key_longest, k)):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert (offsets[0], offsets[-1]) == (0, len(x))
        assert type(most) is int
        assert offsets.diff().max() <= most
    window = (window[0], 0 if causal else window[1])
    return attend(q, k, v, starts.tolist(), key_starts.tolist(), scale, window, cap, sinks)


def assert_defaults(function, given, modelled):
    """Fail if a call uses a real argument whose effect the stand-in does not have."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    for name, default in zip(reversed(names), reversed(function.__defaults__), strict=False):
        assert name in modelled.split() or given[name] == default, name


USUAL = "softmax_scale causal window_size softcap deterministic"


# fmt: off
def flash2(  # flash-attn 2.8.3
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):
    assert_defaults(flash2, locals(), USUAL)
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash(q, k, v, *sizes, softmax_scale, causal, window_size, softcap)


def flash3(  # flash-attention's hopper folder at commit 0251105a
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1),
    attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0,
    return_attn_probs=False,
):
    assert_defaults(flash3, locals(), USUAL)
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash(q, k, v, *sizes, softmax_scale, causal, window_size, softcap)


def flash4(  # flash-attn-4 at commit 0251105a
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, min_seqlen_k=None,
    seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None, softmax_scale=None, causal=False,
    window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    score_mod=None, score_mod_bwd=None, mask_mod=None, block_sparse_tensors=None, aux_tensors=None, aux_scalars=None,
    return_lse=False, scheduler_metadata=None, seqlen_k_per_split=None, disable_scheduler_metadata=False,
):
    assert_defaults(flash4, locals(), f"{USUAL} cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k learnable_sink")
    assert learnable_sink is None or learnable_sink.shape == q.shape[1:2]
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = [-1 if side is None else side for side in window_size]
    return flash(q, k, v, *sizes, softmax_scale, causal, window, softcap, learnable_sink), None
# fmt: on


# torch-npu 2.14.0
NPU_SCHEMAS = [
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    "bool sync=False, str softmax_layout='', Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
]


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dtype == gamma.dtype
    return F.rms_norm(x, gamma.shape, gamma, epsilon), x.new_empty(0)


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def npu_rotary_mul(x, cos, sin):
    assert x.dtype == cos.dtype == sin.dtype
    assert x.ndim == 4
    assert cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3])
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def npu_fusion_attention(q, k, v, heads, layout, pse, padding_mask, mask, scale, keep_prob, before, after, *rest):
    inner_precise, prefix, ends, key_ends, sparse_mode = rest
    assert (heads, layout) == (q.shape[1], "TND")
    assert (pse, padding_mask, keep_prob, inner_precise, prefix) == (None, None, 1, 0, None)
    assert torch.equal(mask, torch.ones(2048, 2048, dtype=torch.bool).triu(1))  # modes 3 and 4 take only this one
    assert (ends[-1], key_ends[-1]) == (len(q), len(k))
    window = {3: (-1, 0), 4: (before, after)}[sparse_mode]
    return attend(q, k, v, (0, *ends), (0, *key_ends), scale, window), *[q.new_empty(0)] * 3, 0, 0, 0


class TorchKernels:
    """CPU kernels for torch's flash and cuDNN operators, and a record of their forward calls."""

    def __init__(self):
        self.flash_calls = []  # the tokens of each
        self.cudnn_calls = []  # what torch's cache of cuDNN kernels is keyed by: the inputs' sizes and strides

    def _flash(self, q, k, v, sizes, dropout, causal, *, scale, window_size_left, window_size_right):
        assert not dropout
        return flash(q, k, v, *sizes, scale, causal, (window_size_left, window_size_right))

    def _flash_attention_forward(self, q, k, v, *rest, **options):
        *sizes, dropout, causal, debug = rest
        assert not debug
        self.flash_calls.append(len(q))
        result = self._flash(q, k, v, sizes, dropout, causal, **options)
        return result, torch.empty(q.shape[1], len(q)), torch.empty(2), torch.empty(0), torch.empty(0)

    def _flash_attention_backward(self, grad, q, k, v, result, logsumexp, *rest, **options):
        *sizes, dropout, causal, _, _ = rest
        assert torch.equal(result, self._flash(q, k, v, sizes, dropout, causal, **options))
        return gradients(lambda *x: self._flash(*x, sizes, dropout, causal, **options), (q, k, v), grad)

    def _cudnn(self, q, k, v, causal, scale):
        check_heads(q, k, v, largest=128)
        assert k.shape[2] > 1
        wide = (x.float() for x in (q, k, v))
        # This aligns the first query with the first key, as cuDNN does.
        return F.scaled_dot_product_attention(*wide, is_causal=causal, scale=scale, enable_gqa=True).to(q.dtype)

    def _scaled_dot_product_cudnn_attention(self, q, k, v, bias, with_logsumexp, dropout=0, causal=False, *, scale):
        assert (bias, dropout) == (None, 0)
        self.cudnn_calls.append(tuple((x.shape, x.stride()) for x in (q, k, v)))
        result = torch.empty_like(q).copy_(self._cudnn(q, k, v, causal, scale))
        logsumexp = torch.empty(*q.shape[:3], int(with_logsumexp))
        seed, offset = torch.empty(()), torch.empty(())
        return result, logsumexp, None, None, q.shape[2], k.shape[2], seed, offset, None

    def _scaled_dot_product_cudnn_attention_backward(self, grad, q, k, v, result, logsumexp, *rest, scale):
        assert logsumexp.numel()
        assert grad.stride()[1:] == result.stride()[1:]  # the cache's key leaves them out
        return gradients(lambda *x: self._cudnn(*x, rest[-1], scale), (q, k, v), grad)


TORCH_OPERATORS = [
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
]


@contextlib.contextmanager
def installed():
    """Put all the stand-ins in place, and yield the record of torch's kernels."""
    kernels = TorchKernels()
    modules = {
        "flash_attn.flash_attn_interface": SimpleNamespace(flash_attn_varlen_func=flash2),
        "flash_attn_interface": SimpleNamespace(flash_attn_varlen_func=flash3),
        "flash_attn.cute": SimpleNamespace(flash_attn_varlen_func=flash4),
        "torch_npu": torch.ops.npu_stand_in,
    }
    with _scoped_library("aten", "IMPL") as aten, _scoped_library("npu_stand_in", "DEF") as npu:
        for name in TORCH_OPERATORS:
            aten.impl(name, getattr(kernels, name), "CPU")
        for schema in NPU_SCHEMAS:
            name = npu.define(schema)
            npu.impl(name, globals()[name], "CompositeImplicitAutograd")
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                stack.enter_context(as_module(name, module))
            stack.callback(sys.modules.pop, "treadle.kernels.libraries.ascend", None)
            yield kernels


@contextlib.contextmanager
def as_module(name, module):
    """Unlike `mock.patch.dict`, this leaves alone the modules that are imported meanwhile."""
    real = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
        if real:
            sys.modules[name] = real


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    """`torch._scaled_mm` with cuBLAS's rules, and one scale for each tensor."""
    assert (bias, scale_result) == (None, None)
    assert a.stride(1) == b.stride(0) == 1
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert {a.dtype, b.dtype} in ({torch.float8_e4m3fn}, {torch.float8_e4m3fn, torch.float8_e5m2})
    assert scale_a.dtype == scale_b.dtype == torch.float32
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


class CudaGroupedMatmuls(TorchDispatchMode):
    """Refuse the grouped matmuls that CUDA's kernel does, by the checks in torch's GroupMMCommon.cuh."""

    def __init__(self):
        super().__init__()
        self.group_sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._grouped_mm.default:
            self.check(*args)
        return function(*args, **(kwargs or {}))

    def check(self, a, b, ends):
        assert a.dtype == b.dtype == torch.bfloat16
        assert ends.dtype == torch.int32
        assert ends.is_contiguous()
        for x in (a, b):
            assert 1 in x.stride()[-2:]
            assert all(step % 8 == 0 for step in (x.storage_offset(), *x.stride()) if step != 1), "not 16-byte aligned"
        # A group starts at a multiple of 16 bytes, so groups of any size must not lie along a contiguous dimension.
        grouped_dims = {(2, 3): [(a, 0)], (2, 2): [(a, 1), (b, 0)], (3, 2): [(b, 1)]}[a.ndim, b.ndim]
        if (a.ndim, b.ndim) == (3, 2) or any(x.stride(dim) == 1 for x, dim in grouped_dims):
            assert not (ends[:-1] % 8).any(), "a group is not 16-byte aligned"
        self.group_sizes.update(ends.diff().tolist())
