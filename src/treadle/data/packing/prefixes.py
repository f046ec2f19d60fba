"""Finds the prefixes that samples share: a system prompt, few-shot examples, or the prompt of several answers."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import Sample


def _content(sample: Sample) -> NDArray[np.int32 | np.int64]:
    """Return a sample's tokens, with the first token of each image or clip replaced by a hash of its content."""
    if not sample.media:
        return sample.tokens
    tokens = sample.tokens.astype(np.int64)
    for media in sample.media:
        tokens[media.start] = -1 - int(media.digest[:15], 16)
    return tokens


def order_key(sample: Sample) -> bytes:
    """Return a sort key that puts each sample next to the one with which it shares the longest prefix."""
    return _content(sample).astype(np.int32, copy=False).tobytes()  # half of a hash is enough for an order


def shared_prefix_lengths(samples: Sequence[Sample], share_targets: bool = True) -> list[int]:
    """Return the length of the prefix that each sample can share with the one before it.

    Without `share_targets`, a shared prefix ends before the first scored position.
    """
    shareable = ((sample, _content(sample)[: _max_prefix(sample, share_targets)]) for sample in samples)
    lengths = [0] if samples else []
    for (before, previous), (sample, tokens) in itertools.pairwise(shareable):
        size = min(previous.size, tokens.size)
        length = _first_true(previous[:size] != tokens[:size])
        length = _same_routes(before, sample, length)
        if sample.blocks is not None:  # a token attends to the rest of its block, so only whole blocks are shared
            length = int(np.argmax(sample.blocks == sample.blocks[length]))
        for media in sample.media:  # and only whole images or clips
            if media.start < length < media.end:
                length = media.start
                break
        lengths.append(length)
    return lengths


def _same_routes(first: Sample, second: Sample, most: int) -> int:
    """Return how many of two samples' first `most` tokens go to the same experts in both."""
    if first.routes is None or second.routes is None:
        return most if first.routes is second.routes else 0
    size = min(most, len(first.routes), len(second.routes))
    return _first_true((first.routes[:size] != second.routes[:size]).any((1, 2)))


def _first_true(flags: NDArray[np.bool_]) -> int:
    """Return the index of the first true flag, or the number of flags if there is none."""
    index = flags.tobytes().find(True)
    return flags.size if index < 0 else index


def _max_prefix(sample: Sample, share_targets: bool) -> int:
    """Return the longest prefix that a sample may share. It keeps its last token, and diffusion's noisy copy."""
    length = sample.tokens.size - 1
    if sample.blocks is not None:
        length = _first_true(sample.blocks[:length] % 2 == 1)
    if not share_targets:
        length = _first_true(sample.weights[:length] > 0)
    return length
