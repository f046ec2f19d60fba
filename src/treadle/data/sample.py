"""`Sample`: one tokenised sequence. Every source yields samples, and every objective scores them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

IGNORE = -100  # the target of a position that is not scored, as in transformers
GOOD = "good"  # the key in `Sample.values` of a labelled sample's label: 1 if it is desirable, and 0 if not


@dataclass(frozen=True, slots=True)
class Media:
    """A reference to an image, a video or an audio clip. It is decoded only when a pack needs it."""

    kind: str
    files: tuple[str, ...]  # one file, or the frames of a video
    digest: str  # of the files' bytes
    length: int  # how many tokens it takes
    start: int = 0  # the index of its first token, in a sample or in a pack
    # The runs of its tokens that attend to each other both ways, as (start, stop) counted from its own start.
    two_way: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, kind: str, files: list[str], digest: str, length: int, start: int, two_way: Any = ()) -> Self:
        """Build it from the list of its fields that JSON holds."""
        return cls(kind, tuple(files), digest, length, start, tuple(map(tuple, two_way)))

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def two_way_spans(self) -> list[range]:
        """The runs in `two_way`, as indices into the sample or the pack."""
        return [range(self.start + start, self.start + stop) for start, stop in self.two_way]

    @property
    def key(self) -> tuple[str, str]:
        """What identifies its content."""
        return self.kind, self.digest


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One unpadded sequence of tokens, with its targets.

    The targets are already shifted: position t is scored on `targets[t]`. So no later cut or concatenation can misalign
    a label.
    """

    tokens: NDArray[np.int32]  # [length]
    targets: NDArray[np.int32]  # [length], IGNORE where nothing is scored
    weights: NDArray[np.float32]  # [length], each target's weight in the loss; 0 exactly where nothing is scored
    # The objective's own data. Each array has one number for each target, or one for the whole sample.
    values: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    positions: NDArray[np.int64] | None = None  # [length], if they are not 0, 1, 2, ...
    blocks: NDArray[np.int64] | None = None  # [length], block diffusion's labels: see `AttentionLayout`
    media: tuple[Media, ...] = ()
    source: int = 0  # the index of the path in `data.train` that it comes from
    # The experts that a sampler chose for its first tokens, [tokens, layers, picks], if the trainer is to replay them.
    routes: NDArray[np.integer] | None = None

    @classmethod
    def from_labels(cls, tokens: ArrayLike, weights: ArrayLike, labels: ArrayLike | None = None) -> Self:
        """Build a sample from unshifted labels, which are by default the tokens themselves.

        `weights[t]` scales the loss of predicting `labels[t]`.
        """
        ids = np.asarray(tokens, dtype=np.int32)
        targets = np.full(len(ids), IGNORE, dtype=np.int32)
        shifted_weights = np.zeros(len(ids), dtype=np.float32)
        targets[:-1] = (ids if labels is None else np.asarray(labels))[1:]
        shifted_weights[:-1] = np.asarray(weights)[1:]
        shifted_weights[targets == IGNORE] = 0
        targets[shifted_weights == 0] = IGNORE
        return cls(ids, targets, shifted_weights)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def input_bytes(self) -> bytes:
        """The model's input as bytes: the tokens, and the position and digest of each image or clip."""
        return self.tokens.tobytes() + "".join(f"{media.start}{media.digest}" for media in self.media).encode()

    @property
    def trained(self) -> int:
        """The number of supervised tokens."""
        return int(np.count_nonzero(self.weights))

    @property
    def response(self) -> slice:
        """The slice of `tokens` that holds the last run of supervised tokens."""
        last_scored = int(np.flatnonzero(self.weights)[-1])
        first_scored = int(np.flatnonzero(np.append(0, self.weights[:last_scored]) == 0)[-1])
        return slice(first_scored + 1, last_scored + 2)  # position t is scored on token t + 1

    @property
    def labels(self) -> list[int]:
        """The unshifted labels, as transformers takes them."""
        return [IGNORE, *self.targets[:-1].tolist()]
