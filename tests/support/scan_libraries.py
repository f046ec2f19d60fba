"""Strict CPU stand-ins for flash-linear-attention 0.6.2, mamba-ssm 2.3.2 and causal-conv1d 1.5.

They have the real functions' signatures and refusals, and compute with transformers' own PyTorch code.
"""

import contextlib
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from gpu_libraries import assert_defaults
from treadle.kernels.scans import backends

CALLS = []  # the name of the function in each call


def fla(stock, q, k, v, g, beta, initial_state, output_final_state, unit_keys, cu_seqlens, cu_seqlens_cpu):
    assert q.dtype == k.dtype == v.dtype
    assert q.shape == k.shape
    assert beta.shape == v.shape[:3] == g.shape[:3]
    assert len(q) == 1
    assert cu_seqlens_cpu is not None, "it would read cu_seqlens back from the device"
    assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    assert (cu_seqlens[0], cu_seqlens[-1]) == (0, q.shape[1])
    if initial_state is not None:
        assert initial_state.dtype == torch.float32
        assert initial_state.shape == (len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])
    results = [
        stock(
            *(x[:, start:end] for x in (q, k, v, g, beta)),
            initial_state=None if initial_state is None else initial_state[row, None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=unit_keys,
        )
        for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None


FLA_MODELLED = "initial_state output_final_state use_qk_l2norm_in_kernel cu_seqlens cu_seqlens_cpu"


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None,
):  # fmt: skip
    assert_defaults(chunk_gated_delta_rule, locals(), f"{FLA_MODELLED} chunk_indices")
    CALLS.append("chunk_gated_delta_rule")
    assert g.ndim == 3
    counts = (cu_seqlens.diff() + 63) // 64
    assert chunk_indices.dtype == cu_seqlens.dtype
    assert chunk_indices.tolist() == [[row, chunk] for row, count in enumerate(counts) for chunk in range(count)]
    options = (initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu)
    return fla(modeling_qwen3_5.torch_chunk_gated_delta_rule, q, k, v, g, beta, *options)


def chunk_kda(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False,
    lower_bound=None, disable_recompute=False, return_intermediate_states=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, cp_context=None, use_graph=False, max_num_seqs=None,
):  # fmt: skip
    assert_defaults(chunk_kda, locals(), FLA_MODELLED)
    CALLS.append("chunk_kda")
    assert g.shape == (*v.shape[:3], k.shape[3])
    options = (initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu)
    return fla(modeling_kimi_linear.chunk_kimi_delta_attention, q, k, v, g, beta, *options)


def sample_lengths(seq_idx, tokens):
    assert seq_idx.dtype == torch.int32
    assert seq_idx.shape == (1, tokens)
    assert (seq_idx.diff() >= 0).all()
    return seq_idx.unique_consecutive(return_counts=True)[1].tolist()


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False, return_varlen_states=False,
    state_dtype=None,
):  # fmt: skip
    assert_defaults(mamba_chunk_scan_combined, locals(), "D initial_states seq_idx return_final_states")
    CALLS.append("mamba_chunk_scan_combined")
    batch, tokens, heads, size = x.shape
    assert heads % B.shape[2] == 0
    assert (dt.shape, A.shape, D.shape, C.shape) == ((batch, tokens, heads), (heads,), (heads,), B.shape)
    assert x.dtype == B.dtype == C.dtype
    assert chunk_size.bit_count() == 1
    assert initial_states is None or initial_states.shape == (batch, heads, size, B.shape[3])

    def stock(x, dt, B, C, **options):
        return modeling_mamba2.mamba2_chunk_scan(x, dt, A, B, C, 16, D=D, **options)

    if seq_idx is None:
        output, states = stock(x, dt, B, C, initial_states=initial_states, return_final_states=True)
        return (output.to(x.dtype), states) if return_final_states else output.to(x.dtype)
    assert initial_states is None
    assert not return_final_states
    samples = zip(*(tensor.split(sample_lengths(seq_idx, tokens), 1) for tensor in (x, dt, B, C)), strict=True)
    return torch.cat([stock(*sample) for sample in samples], 1).to(x.dtype)


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    assert_defaults(selective_scan_fn, locals(), "D delta_bias delta_softplus")
    CALLS.append("selective_scan_fn")
    assert u.dtype == delta.dtype == B.dtype == C.dtype
    assert A.dtype == D.dtype == delta_bias.dtype == torch.float32
    assert u.shape == delta.shape
    assert B.shape == C.shape == (len(u), A.shape[1], u.shape[2])
    assert len(A) == len(D) == len(delta_bias) == u.shape[1]
    inputs = (x.float() for x in (u, delta, A, B, C))
    return modeling_mamba.mamba_selective_scan(*inputs, D, None, delta_bias, delta_softplus).to(u.dtype)


def causal_conv1d_fn(
    x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None,
    activation=None,
):  # fmt: skip
    assert_defaults(causal_conv1d_fn, locals(), "bias seq_idx activation")
    CALLS.append("causal_conv1d_fn")
    assert activation in (None, "silu", "swish")
    assert 2 <= weight.shape[1] <= 4
    assert bias.dtype == weight.dtype
    assert x.stride(1) == 1, "seq_idx needs the channels last"
    assert all(size % 8 == 0 for size in (x.shape[1], x.stride(0), x.stride(2), x.storage_offset()))
    lengths = [x.shape[2]] if seq_idx is None else sample_lengths(seq_idx, x.shape[2])
    return torch.cat([modeling_mamba.causal_conv1d_fn(row, weight, bias, activation) for row in x.split(lengths, 2)], 2)


MODULES = {
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
    "fla.ops.kda": chunk_kda,
    "mamba_ssm.ops.triton.ssd_combined": mamba_chunk_scan_combined,
    "mamba_ssm.ops.selective_scan_interface": selective_scan_fn,
    "causal_conv1d": causal_conv1d_fn,
}


@contextlib.contextmanager
def installed():
    """Make the stand-ins importable, and the fastest back end on any device."""
    CALLS.clear()
    backends.choose_backend.cache_clear()
    for name, function in MODULES.items():
        sys.modules[name] = SimpleNamespace(**{function.__name__: function})
    try:
        with mock.patch.object(backends, "candidate", lambda operation, device_type: "library"):
            yield
    finally:
        backends.choose_backend.cache_clear()
        for name in MODULES:
            del sys.modules[name]
