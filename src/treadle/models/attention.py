"""Packed attention for stock models, through transformers' own attention and mask interfaces.

A model asks for one mask for each kind of layer and hands it to that layer's attention. Our "mask" is the pack's
layout with that kind's window, so each layer keeps its own rule, also when it is recomputed.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.families.gated_deltanet import recurrent_of, run_apart
from treadle.models.stock import Model, parent_of, towers_of

PACKED = "treadle"


class Unpackable(Exception):
    """The model asks for attention that a layout cannot express."""


@dataclass(frozen=True)
class _Mask:
    layout: AttentionLayout
    attend: Attend
    wanted: Tensor | None = None  # the only places whose results are used
    window: int | None = None


_current: ContextVar[_Mask] = ContextVar("mask")


@contextmanager
def attending(layout: AttentionLayout, attend: Attend, wanted: Tensor | None = None) -> Iterator[None]:
    token = _current.set(_Mask(layout, attend, wanted))
    try:
        yield
    finally:
        _current.reset(token)


def places_wanted(arguments: Iterable[Any]) -> Tensor | None:
    """Given a layer's arguments."""
    return next((given.wanted for given in arguments if isinstance(given, _Mask)), None)


def use_packed(model: Model) -> None:
    """The towers keep their own attention."""
    model.set_attn_implementation({"text_config": PACKED} if towers_of(model) else PACKED)
    for module in recurrent_of(model):
        if "forward" not in vars(module):
            parent_of(model, module).register_forward_pre_hook(_lend_layout, with_kwargs=True)
            vars(module)["forward"] = functools.partial(_recur, module)


def _lend_layout(layer: nn.Module, args: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A recurrent layer gets no mask from the model."""
    return args, given | {"attention_mask": _current.get()}


def _recur(module: nn.Module, hidden_states: Tensor, attention_mask: _Mask, **_: Any) -> Tensor:
    return run_apart(module, hidden_states, attention_mask.layout)


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap or (local_size and local_size == getattr(config, "attention_chunk_size", None)):
        raise Unpackable("its attention masks are neither causal nor sliding")
    return dataclasses.replace(_current.get(), window=local_size)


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
    # A tensor such as a position bias, or the keys that an indexer picked, would be ignored without a word.
    extra = [name for name, option in options.items() if isinstance(option, Tensor) and "position_ids" not in name]
    if extra or not isinstance(attention_mask, _Mask):
        raise Unpackable(f"its attention takes its own {extra[0] if extra else 'mask'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(scale, attention_mask.window, softcap, s_aux, dropout, module)
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attention_mask.attend(q, k, v, attention_mask.layout, rule).contiguous().unsqueeze(0), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
