"""RoPE scaling whose table depends on the length of the sequence: `dynamic` and `longrope`.

The stock module makes one table for a whole batch, and `dynamic` keeps the table of the longest sequence that it has
seen. A sample's result would then depend on its neighbours, and on what ran before it on the same rank.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from treadle.models.patching import shallow_copy
from treadle.models.stock import Model, layers_of

_row_lengths: ContextVar[Sequence[int]] = ContextVar("row_lengths", default=())


def table_limits(config: Any) -> dict[str, int]:
    """Return the length beyond which the table changes, for each length-dependent type of scaling in the config."""
    text_config = config.get_text_config()
    limits = {}
    for parameters in _rope_parameters(text_config):
        if parameters.get("rope_type") == "dynamic":
            limits["dynamic"] = text_config.max_position_embeddings
        elif parameters.get("rope_type") == "longrope":
            limits["longrope"] = parameters["original_max_position_embeddings"]
    return limits


def misplaced_start(config: Any) -> str | None:
    """Return a warning if the scaling starts only where the context ends, as it may after that has been lengthened."""
    text_config = config.get_text_config()
    for parameters in _rope_parameters(text_config):
        kind = parameters.get("rope_type")
        context = text_config.max_position_embeddings
        if kind == "dynamic":
            return (
                f"model.config: dynamic scaling begins only beyond max_position_embeddings, so up to {context:,} "
                "tokens nothing is scaled; leave that key at the model's own value, and raise only data.max_length"
            )
        if kind in ("yarn", "llama3", "longrope") and parameters["original_max_position_embeddings"] >= context:
            return (
                f"model.config: {kind} scaling takes the model to have been trained on all {context:,} positions; "
                "in rope_scaling, set original_max_position_embeddings to the length that it was trained on"
            )
    return None


def _rope_parameters(text_config: Any) -> list[Mapping[str, Any]]:
    """Return the RoPE parameters of each type of layer. Most models have one set for all."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or ([rope] if rope else [])


def use_table_of_each_sample(model: Model) -> None:
    """Give each sequence the table that a new stock model makes for it alone."""
    if not table_limits(model.config):
        return
    inside = set(layers_of(model).modules())
    for module in model.modules():
        if hasattr(module, "max_seq_len_cached") and hasattr(module, "rope_type") and module not in inside:
            vars(module)["forward"] = functools.partial(_tables, module)


@contextmanager
def padded_rows(lengths: Sequence[int]) -> Iterator[None]:
    """Tell the forward pass inside how many tokens each row of its padded batch has."""
    token = _row_lengths.set(lengths)
    try:
        yield
    finally:
        _row_lengths.reset(token)


def _tables(module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run the stock module on each row in turn. `position_ids` is [..., rows or 1, tokens]."""

    def table_for(positions: Tensor) -> Any:
        # The stock code changes the module's buffers, so it gets a copy.
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
        return shallow_copy(module, _buffers=buffers).forward(x, positions, *args, **kwargs)

    lengths = _row_lengths.get()
    if len(lengths) < 2:
        return table_for(position_ids)
    rows = position_ids.expand(*position_ids.shape[:-2], len(lengths), -1).split(1, -2)
    indices = torch.arange(position_ids.shape[-1], device=position_ids.device)
    tables = [table_for(row * (indices < length)) for row, length in zip(rows, lengths, strict=True)]
    return tree_map(lambda *parts: torch.cat(parts, -3), *tables)
