"""Position embeddings for the families that do not take a pack's `position_ids` as they are."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.data.chat.positions import uncounted_token


def embed_given_positions(decoder: nn.Module, positions: Callable[[], Tensor]) -> None:
    """Make a decoder that takes no positions, and counts the tokens of the row as BART does, embed the pack's.

    `decoder` is the module that holds the layers. `positions()` returns those of the running pack.
    """
    table = getattr(decoder, "embed_positions", None)
    if isinstance(table, nn.Embedding) and "position_ids" not in inspect.signature(decoder.forward).parameters:
        vars(table)["forward"] = functools.partial(_look_up, table, positions)


def offset_positions(language_model: Any) -> None:
    """Make RoBERTa and its like add their offset to given positions. Stock code adds it only to its own."""
    if uncounted_token(language_model.config) is not None:
        embeddings = language_model.embeddings
        vars(embeddings)["forward"] = functools.partial(_after_padding_index, embeddings)


def _look_up(table: nn.Embedding, positions: Callable[[], Tensor], /, *_: Any, **__: Any) -> Tensor:
    """Return the table's rows for the pack, [tokens, width]. Some tables keep their first `offset` rows unused."""
    return F.embedding(positions() + getattr(table, "offset", 0), table.weight, table.padding_idx)


def _after_padding_index(embeddings: Any, /, *, position_ids: Tensor, **kwargs: Any) -> Tensor:
    return type(embeddings).forward(embeddings, position_ids=position_ids + embeddings.padding_idx + 1, **kwargs)
