"""Back ends on the fused operators of Ascend NPUs."""

import functools
import itertools

import torch
import torch_npu
from torch import Tensor

from treadle.kernels.layout import AttentionLayout

# torch_npu's sparse modes that align the last query with the last key.
CAUSAL = 3
BAND = 4


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight.to(x.dtype), epsilon=eps)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(torch.cat([gate, up], -1), dim=-1)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        tables = (table[None, :, None].to(x.dtype) for table in (cos, sin))
        width = cos.shape[-1]
        rotated = torch_npu.npu_rotary_mul(x[None, ..., :width], *tables).squeeze(0)
        return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)

    return rotate(query), rotate(key)


def attention(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, scale: float, window: int | None
) -> Tensor:
    """Run variable-length attention with `npu_fusion_attention`."""
    sparsity = {"sparse_mode": CAUSAL}
    if window or not layout.causal:
        behind = window - 1 if window else max(layout.key_lengths)
        ahead = 0 if layout.causal else max(layout.lengths)
        sparsity = {"sparse_mode": BAND, "pre_tockens": behind, "next_tockens": ahead}
    return torch_npu.npu_fusion_attention(
        query,
        key,
        value,
        query.shape[1],
        input_layout="TND",
        atten_mask=_causal_mask(query.device),
        scale=scale,
        actual_seq_qlen=tuple(itertools.accumulate(layout.lengths)),
        actual_seq_kvlen=tuple(itertools.accumulate(layout.key_lengths)),
        **sparsity,
    )[0]


@functools.cache
@torch.inference_mode(False)  # a sampler may call this first, and training reuses the cached tensor
def _causal_mask(device: torch.device) -> Tensor:
    """Return the causal mask that torch_npu takes for all lengths."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
