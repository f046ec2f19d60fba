"""What samples begin with alike: a system prompt, examples, earlier turns, or the prompt of several answers."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import Sample


def _seen(sample: Sample) -> NDArray[np.int64]:
    """Its tokens, with each medium's first one standing for its content."""
    tokens = sample.tokens.astype(np.int64)
    for media in sample.media:
        tokens[media.start] = -1 - int(media.digest[:15], 16)
    return tokens


def order_key(sample: Sample) -> bytes:
    """In this order, each sample is next to the one with which it has most in common."""
    return _seen(sample).tobytes()


def common(samples: Sequence[Sample], targets: bool = True) -> list[int]:
    """How many first tokens each can take from the one before it. Without `targets`, none of them has a target."""
    pairs = itertools.pairwise((sample, _seen(sample)[: _reach(sample, targets)]) for sample in samples)
    lengths = [0][: len(samples)]
    for (_, before), (sample, own) in pairs:
        size = min(len(before), len(own))
        length = int(np.append(before[:size] != own[:size], True).argmax())
        if sample.blocks is not None:  # a token sees the rest of its block
            length = int(np.argmax(sample.blocks == sample.blocks[length]))
        lengths.append(next((media.start for media in sample.media if media.start < length < media.end), length))
    return lengths


def _reach(sample: Sample, targets: bool) -> int:
    """Each keeps a token of its own, and all of diffusion's noisy copy."""
    barred = np.arange(len(sample)) == len(sample) - 1
    barred |= sample.blocks is not None and sample.blocks % 2 == 1
    return int((barred if targets else barred | (sample.weights > 0)).argmax())
