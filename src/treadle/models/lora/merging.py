"""Adding an adapter into the weights that it adapts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from treadle.models.lora.adapters import MAGNITUDE, A, B
from treadle.models.replacements import experts
from treadle.models.stock import Model
from treadle.models.vocabulary_lora import EMBEDDING_A, EMBEDDING_B
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Piece, Shape, region
from treadle.models.weights.token_rows import ROWS, embedding_and_head_of
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError

T = TypeVar("T")


def merged(
    base: Tensor,
    name: str,
    trained: Mapping[str, Tensor],
    source: SourceModel,
    model: Model,
    settings: LoraSettings,
    offset: Shape = (0, 0),
) -> Tensor:
    """Return `base` with the run's adapter merged in, in fp32 if the weight has one.

    `base` is whole rows of the weight `name`, from `offset` on.
    """
    module = name.removesuffix(".weight")
    base = source.as_computed(name, base)
    if module + ROWS in trained:
        base = base.to(torch.float32, copy=True)
        for token, row in zip(source.trained_tokens, trained[module + ROWS], strict=True):
            if offset[0] <= token < offset[0] + len(base):
                base[token - offset[0]] = row
    if name + experts.A in trained:
        which_experts, rows, columns = region(offset, (1,) * (3 - base.ndim) + base.shape)
        a = trained[name + experts.A][which_experts].float()
        b = trained[name + experts.B][which_experts].float()
        delta = experts.lora_delta(model.get_submodule(name.rpartition(".")[0]), a, b)[:, rows, columns]
        return base.float() + settings.scale * delta.view_as(base)
    if module + EMBEDDING_A in trained:
        rows, columns = region(offset, base.shape)
        delta = trained[module + EMBEDDING_A][:, rows].float().T @ trained[module + EMBEDDING_B][columns].float().T
        return base.float() + settings.scale * delta
    if module + A not in trained:
        return base
    left = trained[module + B].float()
    right = trained[module + A].float()
    if isinstance(model.get_submodule(module), Conv1D):
        left, right = right.T, left.T
    rows, columns = region(offset, base.shape)
    value = base.float() + (left[rows] @ right[:, columns]).mul_(settings.scale)
    if settings.dora:
        return value * (trained[module + MAGNITUDE][rows] / value.norm(dim=1))[:, None]
    return value


def mergeable(source: SourceModel, trained: Mapping[str, T]) -> tuple[SourceModel, dict[str, T]]:
    """Return the model and the trained tensors, with the head untied if it or the embedding has an adapter."""
    embedding, head = embedding_and_head_of(source.architecture)
    if embedding + EMBEDDING_A not in trained and head + A not in trained:
        return source, dict(trained)
    shared_rows = {head + ROWS: trained[embedding + ROWS]} if embedding + ROWS in trained else {}
    return _untied(source), shared_rows | dict(trained)


def _untied(source: SourceModel) -> SourceModel:
    """Return the model with a head of its own, which starts as a copy of the embedding."""
    ends = embedding_and_head_of(source.architecture)
    (embedding_path, embedding), (_, head) = ends.items()
    if embedding.weight is not head.weight:
        return source
    if source.pieces is None:
        raise InputError("lora.targets: an adapter on this model's tied embedding or head cannot be merged")
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    shared = source.pieces[f"{embedding_path}.weight"]
    own = {f"{path}.weight": _under_own_key(path, shared) for path in ends}
    return replace(source, config=config, pieces=source.pieces | own)


def _under_own_key(path: str, shared: list[Piece]) -> list[Piece]:
    """Return the pieces of a tied weight that are stored for this module, or else the other module's, renamed."""
    ending = f"{path.rpartition('.')[2]}.weight"
    stored = [piece for piece in shared if piece.entry.key.endswith(ending)]
    return stored or [replace(piece, entry=replace(piece.entry, key=f"{path}.weight")) for piece in shared]


def beside(name: str, trained: Iterable[str]) -> list[str]:
    """Return the names of the trained tensors that change this weight."""
    return [key for key in trained if key.startswith((name.removesuffix(".weight") + ".", name + "_lora_"))]
