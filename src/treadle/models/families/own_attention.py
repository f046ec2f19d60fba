"""Packed attention for the families whose attention predates transformers' attention interface.

Each entry of `ADAPTERS` replaces one method of an attention module, on the instance. It hands the module's queries,
keys and values to the interface, so these families get the same kernels, KV cache and parallelism as any other.
`probe` checks the result against the module's own code.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.alibi import with_alibi

# transformers' attention interface. It takes [1, heads, tokens, size], and returns [1, tokens, heads, size] and None.
Interface = Callable[..., tuple[Tensor, None]]


def adaptable_attention_of(layers: nn.Module) -> list[nn.Module]:
    """Return the attention modules of a decoder's layers that `adapt_own_attention` changes."""
    modules = (module for module in layers.modules() if type(module).__name__ in ADAPTERS)
    # Bloom's `slow_but_exact` leaves out the output's bias.
    return [
        module for module in modules if not (getattr(module, "slow_but_exact", False) and module.pretraining_tp != 1)
    ]


def adapt_own_attention(layers: nn.Module, interface: Interface) -> None:
    """Make the layers' own attention modules call `interface`."""
    for module in adaptable_attention_of(layers):
        method, adapter = ADAPTERS[type(module).__name__]
        vars(module)[method] = functools.partial(adapter, module, interface)


def _heads(projected: Tensor, size: int) -> Tensor:
    """Turn [1, tokens, heads * size] into [1, heads, tokens, size]."""
    return projected.unflatten(-1, (-1, size)).transpose(1, 2)


def _dropout(module: nn.Module, rate: float) -> float:
    return rate if module.training else 0.0


def _bart_like(module: Any, attend: Interface, /, hidden_states: Tensor, *, attention_mask: Any, **kwargs: Any) -> Any:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    query, key, value = (_heads(projection(hidden_states), module.head_dim) for projection in projections)
    dropout = _dropout(module, module.dropout)
    # The interface refuses any tensor among `kwargs`, which would otherwise be ignored.
    output, _ = attend(module, query, key, value, attention_mask, module.scaling, dropout, **kwargs)
    return module.out_proj(output.flatten(2)), None


def _bert_like(
    module: Any, attend: Interface, /, hidden_states: Tensor, attention_mask: Any, *_: Any, **kwargs: Any
) -> Any:
    projections = (module.query, module.key, module.value)
    query, key, value = (_heads(projection(hidden_states), module.attention_head_size) for projection in projections)
    if (angles := kwargs.get("sinusoidal_pos")) is not None:  # RoFormer
        if module.rotary_value:
            query, key, value = module.apply_rotary_position_embeddings(angles, query, key, value)
        else:
            query, key = module.apply_rotary_position_embeddings(angles, query, key)
    output, _weights = attend(module, query, key, value, attention_mask, dropout=_dropout(module, module.dropout.p))
    return output.flatten(2), None


def _gpt_neo(module: Any, attend: Interface, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
    if module.attention_type == "local":
        mask = dataclasses.replace(mask, window=module.config.window_size)
    output, _ = attend(module, query, key, value, mask, scaling=1.0, dropout=_dropout(module, module.attn_dropout.p))
    return output.transpose(1, 2), None


def _gpt_neox(module: Any, attend: Interface, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
    output, _ = attend(module, query, key, value, mask, dropout=_dropout(module, module.attention_dropout.p))
    return output.transpose(1, 2), None


def _bloom(
    module: Any, attend: Interface, /, hidden_states: Tensor, residual: Tensor, *, attention_mask: Any, **_: Any
) -> Any:
    query, key, value = module._reshape(module.query_key_value(hidden_states))
    scale = module.inv_norm_factor
    query, key = with_alibi(query, key, attention_mask.positions, scale)
    output, _weights = attend(
        module, query, key, value, attention_mask, scale, _dropout(module, module.attention_dropout.p)
    )
    return residual + torch.dropout(module.dense(output.flatten(2)), module.hidden_dropout, module.training), None


def _mpt(module: Any, attend: Interface, /, hidden_states: Tensor, *, attention_mask: Any, **_: Any) -> Any:
    fused = module.Wqkv(hidden_states)
    if module.clip_qkv:
        fused = fused.clamp(-module.clip_qkv, module.clip_qkv)
    query, key, value = (_heads(part, module.head_dim) for part in fused.chunk(3, -1))
    scale = module.softmax_scale
    query, key = with_alibi(query, key, attention_mask.positions, scale)
    output, _weights = attend(module, query, key, value, attention_mask, scale, _dropout(module, module.attn_dropout_p))
    return module.out_proj(output.flatten(2)), None


# By the module's class: the method to replace, and its replacement.
ADAPTERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "BloomAttention": ("forward", _bloom),
    "GPTNeoSelfAttention": ("_attn", _gpt_neo),
    "GPTNeoXJapaneseAttention": ("_attn", _gpt_neox),
    "MegatronBertSelfAttention": ("forward", _bert_like),
    "MptAttention": ("forward", _mpt),
    "MvpAttention": ("forward", _bart_like),
    "RemBertSelfAttention": ("forward", _bert_like),
    "RoFormerSelfAttention": ("forward", _bert_like),
    "TrOCRAttention": ("forward", _bart_like),
    "XGLMAttention": ("forward", _bart_like),
}
