"""LoRA on the embedding and the head. The tensors have PEFT's names, and the modules keep their own classes.

As in PEFT, the two get separate adapters even if their weights are tied, so a merge unties them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.models.patching import wrap_forward
from treadle.models.stock import Model
from treadle.models.weights.token_rows import embedding_and_head_of, weight_of
from treadle.recipe.sections.model import LoraSettings

EMBEDDING_A = ".lora_embedding_A"  # [rank, vocabulary]
EMBEDDING_B = ".lora_embedding_B"  # [width, rank]


def adaptable_ends(model: Model) -> dict[str, nn.Module]:
    """Return the embedding and the head by name, where they are a plain table and a plain linear layer."""
    ends = embedding_and_head_of(model)
    return {name: end for name, end in ends.items() if isinstance(end, nn.Embedding) or type(end) is nn.Linear}


def adapt(module: Any, settings: LoraSettings) -> None:
    """Give the embedding or the head an adapter, on the meta device."""
    rows, width = module.weight.shape
    module.lora_scale = settings.scale
    if isinstance(module, nn.Embedding):
        module.lora_embedding_A = nn.Parameter(torch.empty(settings.rank, rows, device="meta"))
        module.lora_embedding_B = nn.Parameter(torch.empty(width, settings.rank, device="meta"))
        wrap_forward(module, functools.partial(_embedding_forward, module))
        return
    module.lora_A = nn.ParameterDict({"weight": torch.empty(settings.rank, width, device="meta")})
    module.lora_B = nn.ParameterDict({"weight": torch.empty(rows, settings.rank, device="meta")})
    module.lora_dropout_rate = settings.dropout
    wrap_forward(module, functools.partial(_head_forward, module))


def head_operands(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inputs and the weight whose matmul gives the logits. An adapter makes both wider by its rank:

        x W^T + scale * (x A^T) B^T = [x, scale * x A^T] [W, B]^T

    So any head back end serves, and a small update is not rounded away as it would be in a 16-bit W + B A.
    """
    weight = weight_of(head)
    if not _is_adapted(head):
        return hidden, weight
    wide_hidden = torch.cat([hidden, _low_rank(head, hidden)], dim=-1)
    wide_weight = torch.cat([weight, head.lora_B.weight.to(weight.dtype)], dim=1)
    return wide_hidden, wide_weight


def _is_adapted(module: Any) -> bool:
    return hasattr(module, "lora_scale") and not getattr(module, "_disable_adapters", False)


def _low_rank(head: Any, hidden: Tensor) -> Tensor:
    dropped = F.dropout(hidden, head.lora_dropout_rate, head.training)
    return F.linear(dropped, head.lora_A.weight.to(hidden.dtype)).to(hidden.dtype) * head.lora_scale


def _head_forward(head: Any, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    logits = forward(hidden)
    if not _is_adapted(head):
        return logits
    return logits + F.linear(_low_rank(head, hidden), head.lora_B.weight.to(hidden.dtype))


def _embedding_forward(embedding: Any, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    rows = forward(tokens)
    if not _is_adapted(embedding):
        return rows
    low_rank = F.embedding(tokens, embedding.lora_embedding_A.T, embedding.padding_idx)
    update = F.linear(low_rank, embedding.lora_embedding_B) * embedding.lora_scale
    return rows + (update * getattr(embedding, "embed_scale", 1)).to(rows.dtype)  # Gemma scales its embeddings
