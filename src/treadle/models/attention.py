"""Packed attention for stock models, through transformers' own attention and mask interfaces.

A model asks for one mask for each kind of layer and hands it to that layer's attention. Our "mask" is the pack's
layout with that kind's window or chunk size, so each layer keeps its own rule, also when it is recomputed.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.families.attention import QUERY_SCALE, attends_both_ways, take_temperature_from_positions
from treadle.models.families.own_attention import adapt_own_attention
from treadle.models.families.positions import embed_given_positions, offset_positions
from treadle.models.sparse.packing import pack_sparse_attention
from treadle.models.stock import Model, language_model_of, layers_of, parent_of, towers_of

PACKED = "treadle"
WHOLE_SLICES = (slice(None), slice(0, None))


class Unpackable(Exception):
    """The model asks for attention that a layout cannot express."""


@dataclass(frozen=True)
class _Mask:
    """What the model passes to its layers in place of a mask tensor."""

    layout: AttentionLayout
    attend: Attend
    positions: Tensor  # [tokens], each token's place in its sample
    wanted: Tensor | None = None  # the indices of the only tokens whose outputs are used
    window: int | None = None
    chunk: int | None = None
    two_way: bool = False

    def __getitem__(self, index: Any) -> "_Mask":
        """Allow a slice that keeps the whole mask, as Gemma takes before its shared-KV layers."""
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is ... or (isinstance(part, slice) and part in WHOLE_SLICES) for part in parts):
            return self
        raise Unpackable("its code reads parts of the attention mask")

    def to(self, dtype: torch.dtype) -> "_Mask":
        """Allow a cast, as MPT makes."""
        return self


_current: ContextVar[_Mask] = ContextVar("mask")


@contextmanager
def attending(
    layout: AttentionLayout, attend: Attend, positions: Tensor, wanted: Tensor | None = None
) -> Iterator[None]:
    """Make the forward passes inside use this layout and this attention back end."""
    token = _current.set(_Mask(layout, attend, positions, wanted))
    try:
        yield
    finally:
        _current.reset(token)


def reads_mask(error: Exception) -> bool:
    """Return whether the error came from code that took our mask for a tensor."""
    return _Mask.__name__ in str(error)


def wanted_tokens(arguments: Iterable[Any]) -> Tensor | None:
    """Return the indices of the tokens whose outputs are used, given a layer's arguments. None means all."""
    return next((argument.wanted for argument in arguments if isinstance(argument, _Mask)), None)


def use_packed_attention(model: Model) -> None:
    """Switch the decoder to packed attention. The towers keep their own."""
    if model._can_set_attn_implementation():
        model.set_attn_implementation({"text_config": PACKED} if towers_of(model) else PACKED)
    else:
        model.config.get_text_config()._attn_implementation = PACKED  # its masks still come from the interface
    adapt_own_attention(layers_of(model), AttentionInterface()[PACKED])
    embed_given_positions(parent_of(model, layers_of(model)), lambda: _current.get().positions)
    offset_positions(language_model_of(model))
    take_temperature_from_positions(layers_of(model))
    pack_sparse_attention(model, _current.get, _attention)


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap:
        raise Unpackable("its attention masks are neither causal, sliding nor chunked")
    if not getattr(config, "is_causal", True):
        raise Unpackable("all its tokens attend both ways")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        if local_size == getattr(config, "sliding_window", None):
            raise Unpackable("its chunks and its sliding window have one size, so their masks cannot be told apart")
        return dataclasses.replace(_current.get(), chunk=local_size)
    return dataclasses.replace(_current.get(), window=local_size, two_way=attends_both_ways(config, local_size))


def _kv_layer(module: nn.Module, key: Tensor, value: Tensor) -> int | None:
    """Return the index of the earlier layer that attended to these very keys and values, if one did."""
    own = getattr(module, "layer_idx", None)
    key_layer, value_layer = (vars(tensor).setdefault("treadle_layer", own) for tensor in (key, value))
    return key_layer if key_layer == value_layer != own else None


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (query_scale := options.pop(QUERY_SCALE, None)) is not None:
        query = query * query_scale[:, None, :, None]
    options.pop("logits_to_keep", None)  # the head's argument, which some wrappers hand to every layer
    # A tensor such as a position bias, or the keys that an indexer picked, would be ignored silently.
    extra = [name for name, option in options.items() if isinstance(option, Tensor) and "position_ids" not in name]
    if extra or not isinstance(attention_mask, _Mask):
        raise Unpackable(f"its attention takes its own {extra[0] if extra else 'mask'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(
        scale,
        attention_mask.window,
        softcap,
        s_aux,
        dropout,
        module,
        chunk=attention_mask.chunk,
        two_way=attention_mask.two_way,
        kv_layer=_kv_layer(module, key, value),
    )
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attention_mask.attend(q, k, v, attention_mask.layout, rule).contiguous().unsqueeze(0), None


# A compiled layer calls attention eagerly, as each pack has another layout.
AttentionInterface.register(PACKED, torch.compiler.disable(_attention))
AttentionMaskInterface.register(PACKED, _mask)
