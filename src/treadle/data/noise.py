"""Block diffusion's samples: a clean copy of the text, and a copy in which some of the response is masked."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import IGNORE, Sample
from treadle.recipe.objectives.diffusion import DiffusionSettings

RESPONSE = "response"  # a sample's value: the length of its response, masked or not


@dataclass(frozen=True)
class Draw:
    tokens: NDArray[np.int32]
    start: int  # of the response
    masked: NDArray[np.bool_]
    rate: float
    weight: float  # the row's own


@dataclass(frozen=True)
class Noise:
    settings: DiffusionSettings
    seed: int
    mask: int
    eos: int
    max_length: int

    def filled(self, sample: Sample) -> Sample:
        """The last supervised stretch and all after it is the response. EOS fills it up, which teaches stopping."""
        start = sample.response.start
        length = self.max_length
        size = self.settings.block_size
        if size and self.settings.fill == "block":
            length = min(length, size * (len(sample) // size + 1))
        tokens = np.append(sample.tokens, [self.eos] * (length - len(sample)))
        filled = Sample.from_labels(tokens, sample.weights[start - 1] * (np.arange(length) >= start))
        return replace(filled, source=sample.source)

    def draws(self, filled: Sample, epoch: int | None, index: int) -> list[Draw]:
        """They follow from the seed, the epoch and the row alone. Held-out rows have no epoch."""
        key = [self.seed, epoch or 0, index, 1 if epoch is None else 2]
        first, *chances = (np.random.PCG64(key).random_raw(len(filled) + 1) >> 11) / 2**53
        rate = self.settings.noise_low + first * (self.settings.noise_high - self.settings.noise_low)
        start = len(filled) - filled.trained
        response = np.arange(len(filled)) >= start
        hit = np.array(chances) < rate
        sides = [(hit, rate), (~hit, 1 - rate)][: 1 + self.settings.complementary]
        return [Draw(filled.tokens, start, response & side, share, filled.weights[-2]) for side, share in sides]

    def __call__(self, filled: Sample, epoch: int | None, index: int) -> list[Sample]:
        return [replace(self.laid_out(draw), source=filled.source) for draw in self.draws(filled, epoch, index)]

    def laid_out(self, draw: Draw) -> Sample:
        """The clean copy and then the noisy one, without the blocks on which no target depends."""
        length = len(draw.tokens)
        size = self.settings.block_size or len(draw.tokens)
        clean = np.arange(length - size)
        noisy = np.arange(draw.start // size * size, length)
        tokens = np.concatenate([draw.tokens[clean], np.where(draw.masked, self.mask, draw.tokens)[noisy]])

        wanted = np.flatnonzero(draw.masked)
        places = len(clean) + wanted - noisy[0]
        if self.settings.shift:  # a block's first token is read from the clean copy, which is what the decoder has
            places = np.where(wanted % size, places - 1, wanted - 1)
        shares = {"sample": max(1, len(wanted)), "token": 1, "elbo": draw.rate or 1}
        targets = np.full(len(tokens), IGNORE, np.int32)
        weights = np.zeros(len(tokens), np.float32)
        targets[places] = draw.tokens[wanted]
        weights[places] = draw.weight / shares[self.settings.normalisation]
        return Sample(
            tokens.astype(np.int32),
            targets,
            weights,
            values={RESPONSE: np.array([length - draw.start], np.float32)},
            positions=np.concatenate([clean, noisy]),
            blocks=np.concatenate([2 * (clean // size), 2 * (noisy // size) + 1]),
        )
