"""The tokens of one sequence, and where the cache holds those that the model has read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import Media

Key = tuple[int, ...]  # some consecutive tokens, as the prefix index compares them


class Context:
    """A prompt with its completion so far. `PagedCache` sets the fields that say what is cached."""

    def __init__(self, tokens: Sequence[int], media: Sequence[Media], max_length: int) -> None:
        self.tokens = list(tokens)
        self.media = media
        self.max_length = max_length
        self.shifts: list[float] = []  # what each image or clip adds to the positions of the tokens after it
        self.length = 0  # the tokens that the model has read
        self.tables: NDArray[np.int32] = np.zeros((0, 0), np.int32)  # [pools, pages], its block table in each pool
        self.firsts: list[int] = []  # for each pool, the first column of the table that may have a page
        self.columns = 0  # of the tables that have been filled
        self.state: Any = None  # the decoder's fixed state after `length` tokens, unless that is in a slot
        self.branch = 0  # where it leaves a cached prefix that has no snapshot there
        self.version = 0  # of the oldest weights that have read any of its tokens
        self._marks = {item.start: _mark(item, self.tokens[item.start]) for item in media}

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.length

    def key(self, start: int, stop: int) -> Key:
        """Return these tokens. All media have the same ones, so the first of each is replaced by its identity."""
        tokens = self.tokens[start:stop]
        if not self._marks:
            return tuple(tokens)
        return tuple(self._marks.get(place, token) for place, token in enumerate(tokens, start))

    def common_length(self, other: "Context") -> int:
        """Return how many tokens both begin with."""
        return common_length(self.key(0, len(other.tokens)), other.key(0, len(self.tokens)))

    def media_across(self, place: int) -> Media | None:
        """Return the image or clip that a cut before `place` would split."""
        return next((item for item in self.media if item.start < place < item.end), None)

    def shift_at(self, place: int) -> float:
        """Return what the media before `place` add to its position."""
        return sum(shift for item, shift in zip(self.media, self.shifts, strict=True) if item.end <= place)


def common_length(first: Key, second: Key) -> int:
    """Return how many tokens both keys begin with."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _mark(media: Media, token: int) -> int:
    """Return a number that no token has. It spells out what identifies the media, so nothing can collide."""
    return -int.from_bytes(repr((token, media.key, media.length, media.two_way)).encode())
