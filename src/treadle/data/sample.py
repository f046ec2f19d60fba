"""The unit that every source yields and every objective scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

IGNORE = -100
GOOD = "good"  # a labelled sample's value


@dataclass(frozen=True, slots=True)
class Media:
    """An image, a video or a sound. It is decoded only when a pack needs it."""

    kind: str
    files: tuple[str, ...]  # several: a video's frames
    digest: str  # of their bytes
    length: int  # tokens
    start: int = 0  # among a sample's, or a pack's

    @classmethod
    def of(cls, kind: str, files: list[str], *rest: Any) -> Self:
        """From its fields as JSON has them."""
        return cls(kind, tuple(files), *rest)

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.digest


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One unpadded sequence. Position t is scored on `targets[t]`, so no later cut or join can shift a label."""

    tokens: NDArray[np.int32]  # [length]
    targets: NDArray[np.int32]  # [length], IGNORE where nothing is scored
    weights: NDArray[np.float32]  # [length], 0 exactly where nothing is scored
    # For the objective: each has one number for each target, or one for the sample.
    values: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    positions: NDArray[np.int64] | None = None  # [length], if they are not 0, 1, 2, ...
    blocks: NDArray[np.int64] | None = None  # [length], if attention goes by blocks: see `Layout`
    media: tuple[Media, ...] = ()
    source: int = 0  # which of the recipe's paths it is from

    @classmethod
    def from_labels(cls, tokens: ArrayLike, weights: ArrayLike, labels: ArrayLike | None = None) -> Self:
        """From unshifted values: `weights[t]` scales the loss of predicting `labels[t]` (by default, token t)."""
        ids = np.asarray(tokens, dtype=np.int32)
        targets = np.full(len(ids), IGNORE, dtype=np.int32)
        scales = np.zeros(len(ids), dtype=np.float32)
        targets[:-1] = (ids if labels is None else np.asarray(labels))[1:]
        scales[:-1] = np.asarray(weights)[1:]
        scales[targets == IGNORE] = 0
        targets[scales == 0] = IGNORE
        return cls(ids, targets, scales)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def seen(self) -> bytes:
        """All that the model sees of it."""
        return self.tokens.tobytes() + "".join(f"{media.start}{media.digest}" for media in self.media).encode()

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.weights))

    @property
    def response(self) -> slice:
        """The tokens of the last supervised stretch."""
        last = int(np.flatnonzero(self.weights)[-1])
        return slice(int(np.flatnonzero(np.append(0, self.weights[:last]) == 0)[-1]) + 1, last + 2)

    @property
    def labels(self) -> list[int]:
        """Unshifted, as transformers takes them."""
        return [IGNORE, *self.targets[:-1].tolist()]
