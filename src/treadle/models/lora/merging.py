"""Adding an adapter into the weights that it adapts."""

from collections.abc import Container, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from treadle.models.lora.adapters import MAGNITUDE, A, B
from treadle.models.replacements import experts
from treadle.models.stock import Model, shared_by_layers
from treadle.models.vocabulary_lora import EMBEDDING_A, EMBEDDING_B
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, region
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
    base = source.as_computed(name, base, offset)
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
    check_mergeable(source.architecture, trained)
    embedding, head = embedding_and_head_of(source.architecture)
    if embedding + EMBEDDING_A not in trained and head + A not in trained:
        return source, dict(trained)
    shared_rows = {head + ROWS: trained[embedding + ROWS]} if embedding + ROWS in trained else {}
    return source.with_own_head(), shared_rows | dict(trained)


def unmergeable_reason(model: Model, trained: Container[str]) -> str | None:
    """Return why the adapter cannot be merged, or None. Layers that share a weight, as Zamba's do, each adapt it."""
    for path in sorted(shared_by_layers(model)):
        module = path.removesuffix(".weight")
        if module + A in trained:
            return f"{module} shares its weight with another layer"
    return None


def check_mergeable(model: Model, trained: Container[str]) -> None:
    """Raise InputError if the adapter cannot be merged."""
    if reason := unmergeable_reason(model, trained):
        raise InputError(
            f"the adapter cannot be merged, because {reason}; use it unmerged, or leave that module out of lora.targets"
        )


def beside(name: str, trained: Iterable[str]) -> list[str]:
    """Return the names of the trained tensors that change this weight."""
    return [key for key in trained if key.startswith((name.removesuffix(".weight") + ".", name + "_lora_"))]
