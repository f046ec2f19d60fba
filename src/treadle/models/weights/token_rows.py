"""Single tokens' rows in the embedding and the head: new ones start as the mean, and LoRA can train some."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.patching import shallow_copy
from treadle.models.stock import Model
from treadle.models.weights.storage import Piece, TensorEntry, bands

ROWS = ".token_adapter.trainable_tokens_delta"  # PEFT's name. It holds the rows themselves


@dataclass(frozen=True, kw_only=True)
class _MeanRow(TensorEntry):
    """One row that reads as the mean of a stored tensor's rows."""

    whole: TensorEntry

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        return _mean(self.whole)[region]


def _mean(entry: TensorEntry) -> Tensor:
    total = torch.stack([entry.read(band).double().sum(0, keepdim=True) for band in bands(entry.shape)]).sum(0)
    return (total / entry.shape[0]).float()


def with_new_rows(entry: TensorEntry, tokens: Sequence[int], size: int) -> list[Piece]:
    """Return the pieces of a stored tensor, grown to `size` rows, in which these tokens' rows are the mean row."""
    stored = entry.shape[0]
    new = {*tokens, *range(stored, size)}
    starts = sorted({0, *new, *(row + 1 for row in new)} - {max(size, stored)})
    pieces = []
    for start, end in zip(starts, [*starts[1:], max(size, stored)], strict=True):
        part = replace(entry, shape=(end - start, *entry.shape[1:]), start=start)
        if start in new:
            part = _MeanRow(part.file, part.key, part.shape, part.dtype, part.span, start=start, whole=entry)
        pieces.append(Piece(part, (start, *(0 for _ in entry.shape[1:]))))
    return pieces


def embedding_and_head_of(model: Model) -> dict[str, Any]:
    """Return the embedding and the head, by name."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return {name: module for end in ends for name, module in model.named_modules() if module is end}


def pieces_of_one_end(path: str, shared: list[Piece]) -> list[Piece]:
    """Return the pieces of a tied weight that are stored for this module, or else the other module's, renamed."""
    ending = f"{path.rpartition('.')[2]}.weight"
    stored = [piece for piece in shared if piece.entry.key.endswith(ending)]
    return stored or [replace(piece, entry=replace(piece.entry, key=f"{path}.weight")) for piece in shared]


def train_rows(model: Model, tokens: Sequence[int]) -> bool:
    """Give the frozen embedding and head trainable rows for these tokens, and return whether either was frozen.

    Tied weights share their rows.
    """
    shared: dict[Tensor, nn.Parameter] = {}
    frozen = (module for module in embedding_and_head_of(model).values() if not module.weight.requires_grad)
    for module in frozen:
        module.token_adapter = nn.Module()
        rows = nn.Parameter(torch.empty(len(tokens), module.weight.shape[1], device="meta"))
        module.token_adapter.trainable_tokens_delta = shared.setdefault(module.weight, rows)
        module.token_adapter.register_buffer("tokens", torch.tensor(tokens), persistent=False)
        module.token_adapter.register_buffer("rows", torch.arange(len(tokens)), persistent=False)  # of these tokens
        vars(module)["forward"] = functools.partial(_forward, module)
    return bool(shared)


def keep_trained_rows(module: Any, own: range) -> bool:
    """Write in only the trained rows of the tokens in `own`, to which the weight is being cut.

    Returns whether the module has trained rows.
    """
    adapter = getattr(module, "token_adapter", None)
    if adapter is None:
        return False
    inside = (adapter.tokens >= own.start) & (adapter.tokens < own.stop)
    adapter.rows = adapter.rows[inside]
    adapter.tokens = adapter.tokens[inside] - own.start
    return True


def weight_of(module: Any) -> Tensor:
    """Return the weight of an embedding or a head, with its trained rows written in."""
    adapter = getattr(module, "token_adapter", None)
    if adapter is None or getattr(module, "_disable_adapters", False):
        return module.weight
    rows = adapter.trainable_tokens_delta[adapter.rows]
    return module.weight.index_copy(0, adapter.tokens, rows.to(module.weight.dtype))


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return shallow_copy(module, weight=weight_of(module)).forward(*args, **kwargs)
