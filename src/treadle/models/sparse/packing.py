"""Packing a model with sparse attention. Its attention modules run their stock code, and never build a mask.

transformers turns an indexer's picks into a mask over all pairs of tokens, except for flash attention, which takes the
picks themselves. So these modules get an attention function of their own, under a name that counts as flash attention.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import ALL_TOKENS
from treadle.kernels.sparse_attention import SparseRule
from treadle.models.patching import wrap_forward
from treadle.models.sparse.modules import Call, sparse_attention_of
from treadle.models.sparse.paths import History, PackHistory
from treadle.models.stock import Model, parent_of

SPARSE = "treadle_flash_sparse"


@dataclass
class _LayerPass:
    """One forward pass of an attention module. Its keyword arguments carry this to its parts."""

    mask: Any  # the stand-in that packed attention takes for a mask
    dense_attention: Callable[..., Any]
    sparse: dict[str, Any] | None = None  # the fields of its `SparseRule`, or None if its attention is dense


def pack_sparse_attention(model: Model, current_mask: Callable[[], Any], dense_attention: Callable[..., Any]) -> None:
    """Make the model's sparse attention, if it has any, follow the layout of `current_mask()`.

    `dense_attention` is the function that the other layers get from transformers' attention interface.
    """

    def pass_mask(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"treadle_mask": current_mask()}  # as an argument, a recomputation gets it too

    for attention in sparse_attention_of(model):
        if attention.config._attn_implementation == SPARSE:
            continue
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation_internal = SPARSE
        parent_of(model, attention).register_forward_pre_hook(pass_mask, with_kwargs=True)
        wrap_forward(attention, functools.partial(_run_attention, attention, dense_attention))
        for part in parts_of(attention):
            vars(part)["forward"] = functools.partial(_run_in_pack, part)


def _run_attention(
    module: nn.Module,
    dense_attention: Callable[..., Any],
    forward: Callable[..., Any],
    /,
    *args: Any,
    attention_mask: Any,
    treadle_mask: Any,
    **kwargs: Any,
) -> Any:
    layer_pass = _LayerPass(treadle_mask, dense_attention)
    if hasattr(module, "compressor"):
        # The module joins its window's mask to that of the entries. Both are given to it as empty tensors.
        layer_pass.mask = attention_mask["sliding_attention"]
        layer_pass.sparse = {}
        empty = torch.empty(1, 1, 0, 0, device=treadle_mask.layout.bounds.device)
        attention_mask = {"sliding_attention": empty, "compression": None}
    elif isinstance(attention_mask, type(treadle_mask)):  # a layer without an indexer, which may have a window
        layer_pass.mask = attention_mask
    return forward(*args, attention_mask=attention_mask, treadle_pass=layer_pass, **kwargs)


def parts_of(attention: nn.Module) -> list[nn.Module]:
    """Return an attention module's indexer or its compressor, if it has one. A compressor holds its own indexer."""
    return [part for name in ("indexer", "compressor") if (part := getattr(attention, name, None))]


def _run_in_pack(part: nn.Module, /, *args: Any, treadle_pass: _LayerPass, **kwargs: Any) -> Any:
    history = PackHistory(treadle_pass.mask.layout, getattr(part, "treadle_tokens", ALL_TOKENS))
    return run_part(part, history, *args, treadle_pass=treadle_pass, **kwargs)


def run_part(part: Any, history: History, /, *args: Any, treadle_pass: _LayerPass, **kwargs: Any) -> Any:
    """Run an indexer or a compressor, and return what its attention module expects.

    An indexer returns its picks, which later layers may use again. If attention is dense, they are empty. A compressor
    leaves its results in `treadle_pass`, and returns no entries for the module to append to its keys.
    """
    call = Call.of(part, *args, **kwargs)
    hidden = call.hidden_states
    if not hasattr(part, "indexer"):
        picks = history.pick(call, rate=1)
        return hidden.new_empty(1, 0, 0, dtype=torch.int32) if picks is None else picks[None]
    rate = part.compress_rate
    entries = history.compress(call)
    picks = history.pick(Call.of(part.indexer, *args, **kwargs), rate) if part.indexer else None
    treadle_pass.sparse = {"entries": entries, "picks": picks, "rate": rate}
    return hidden.new_empty(1, 1, 0, entries.shape[-1]), hidden.new_empty(1, 0, 0, dtype=torch.bool)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    treadle_pass: _LayerPass,
    indices: Tensor | None = None,
    **options: Any,
) -> Any:
    """Call packed attention, with a rule that has what the indexer and the compressor found."""
    mask = treadle_pass.mask
    sparse = {"picks": indices[0]} if indices is not None and indices.shape[-1] else treadle_pass.sparse

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        return mask.attend(query, key, value, layout, rule if sparse is None else SparseRule(**vars(rule), **sparse))

    return treadle_pass.dense_attention(module, query, key, value, dataclasses.replace(mask, attend=attend), **options)


AttentionInterface.register(SPARSE, torch.compiler.disable(_attention))
