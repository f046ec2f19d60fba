"""Finding tokens that a model never learned, such as a base model's end of turn.

Tokens that never occur in pre-training all get the same gradient, so their rows end up as near copies of each other,
or decay to zero. A frozen head cannot tell such a token from its copies, whatever an adapter does to the hidden states.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from treadle.data.media.support import PLACEHOLDER_TOKEN_KEYS
from treadle.models.weights.source_model import RowReader, SourceModel
from treadle.models.weights.storage import bands

# Two rows count as copies below this distance, as a share of the rows' spread around their mean. The end of turn is at
# 0.02 in SmolLM2-135M, and at 0.2 in its instruct model. Ordinary tokens are at 0.5 or more.
ALIKE = 0.1


def untrained_tokens(source: SourceModel, inputs: Collection[int], targets: Collection[int]) -> set[int]:
    """Return the `inputs` whose rows in the embedding were never trained, and the `targets` whose rows in the head."""
    model = source.architecture
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = {weight: name for name, weight in model.named_parameters()}
    placeholders = {getattr(source.config, key, None) for key in PLACEHOLDER_TOKEN_KEYS}
    wanted = {embedding.weight: set(inputs) - placeholders}
    wanted.setdefault(head.weight, set()).update(targets)
    found = set()
    for weight, tokens in wanted.items():
        candidates = sorted(token for token in tokens - set(source.new_tokens) if token < len(weight))
        if candidates:
            padding = getattr(embedding, "padding_idx", None) if weight is embedding.weight else None
            read = source.row_reader(names[weight])
            found |= _featureless(read, tuple(weight.shape), candidates, padding)
    return found


def _featureless(read: RowReader, shape: tuple[int, ...], tokens: list[int], padding: int | None) -> set[int]:
    """Return the tokens whose rows are near another row, near zero or near the mean, in one pass over the matrix."""
    ids = torch.tensor(tokens)
    rows = torch.cat([read(slice(token, token + 1)) for token in tokens])
    nearest = torch.full((len(tokens),), torch.inf)
    total = torch.zeros(shape[1], dtype=torch.float64)
    squares = 0.0
    for span, _ in bands(shape):
        band = read(span)
        itself = ids[:, None] == torch.arange(span.start, span.stop)
        nearest = nearest.minimum(_distances(rows, band).masked_fill(itself, torch.inf).amin(1))
        total += band.sum(0)
        squares += band.square().sum(1).double().sum().item()
    mean = total / shape[0]
    spread = (squares / shape[0] - mean.square().sum()).sqrt()
    blank = _distances(rows, torch.stack([torch.zeros(shape[1]), mean.float()])).amin(1)
    if padding is not None:  # its row is zero by design
        blank[ids == padding] = torch.inf
    return set(ids[nearest.minimum(blank) < ALIKE * spread].tolist())


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    return torch.cdist(rows, others, compute_mode="use_mm_for_euclid_dist")
