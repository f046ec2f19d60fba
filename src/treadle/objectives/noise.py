"""Block diffusion's samples: a clean copy of the text, and a copy in which some of the response is masked."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.data.sample import IGNORE, Sample
from treadle.recipe.objectives.diffusion import DiffusionSettings

RESPONSE = "response"  # a sample's value: the length of its response, masked or not


@dataclass(frozen=True)
class Draw:
    """One choice of the tokens to mask in a sample."""

    tokens: NDArray[np.int32]
    start: int  # of the response
    masked: NDArray[np.bool_]
    rate: float
    weight: float  # the row's own


@dataclass(frozen=True)
class Noise:
    """Diffusion's `SampleTransform`."""

    settings: DiffusionSettings
    seed: int
    mask: int
    eos: int
    max_length: int

    def prepare(self, sample: Sample) -> Sample:
        """Fill the sample up with EOS, which teaches stopping. Its response runs from its last answer to the end."""
        start = sample.response.start
        length = self.max_length
        size = self.settings.block_size
        if size and self.settings.fill == "block":
            length = min(length, size * (len(sample) // size + 1))
        tokens = np.append(sample.tokens, [self.eos] * (length - len(sample)))
        filled = Sample.from_labels(tokens, sample.weights[start - 1] * (np.arange(length) >= start))
        return replace(filled, source=sample.source)

    def vary(self, sample: Sample, epoch: int | None, index: int) -> list[Sample]:
        return [replace(self.laid_out(draw), source=sample.source) for draw in self.draws(sample, epoch, index)]

    def longest(self, length: int) -> int:
        block_size = self.settings.block_size
        return 2 * length - block_size if block_size else length

    def noisy_tokens(self, sample: Sample, index: int) -> list[int]:
        draw = self.draws(sample, 0, index)[0]
        return list(np.where(draw.masked, self.mask, draw.tokens).tolist())

    def draws(self, filled: Sample, epoch: int | None, index: int) -> list[Draw]:
        """Draw a prepared sample's masks, from the seed, the epoch and the row alone. Held-out rows have no epoch."""
        key = [self.seed, epoch or 0, index, 1 if epoch is None else 2]
        uniform = (np.random.PCG64(key).random_raw(len(filled) + 1) >> 11) / 2**53
        rate = self.settings.noise_low + uniform[0] * (self.settings.noise_high - self.settings.noise_low)
        start = len(filled) - filled.trained
        in_response = np.arange(len(filled)) >= start
        hit = uniform[1:] < rate
        weight = filled.weights[-2]
        draws = [Draw(filled.tokens, start, in_response & hit, rate, weight)]
        if self.settings.complementary:
            draws.append(Draw(filled.tokens, start, in_response & ~hit, 1 - rate, weight))
        return draws

    def laid_out(self, draw: Draw) -> Sample:
        """Return the clean copy and then the noisy one, without the blocks on which no target depends."""
        length = len(draw.tokens)
        size = self.settings.block_size or len(draw.tokens)
        clean = np.arange(length - size)
        noisy = np.arange(draw.start // size * size, length)
        tokens = np.concatenate([draw.tokens[clean], np.where(draw.masked, self.mask, draw.tokens)[noisy]])

        masked = np.flatnonzero(draw.masked)
        places = len(clean) + masked - noisy[0]
        if self.settings.shift:  # a block's first token is read from the clean copy, which is what the decoder has
            places = np.where(masked % size, places - 1, masked - 1)
        divisors = {"sample": max(1, len(masked)), "token": 1, "elbo": draw.rate or 1}
        targets = np.full(len(tokens), IGNORE, np.int32)
        weights = np.zeros(len(tokens), np.float32)
        targets[places] = draw.tokens[masked]
        weights[places] = draw.weight / divisors[self.settings.normalisation]
        return Sample(
            tokens.astype(np.int32),
            targets,
            weights,
            values={RESPONSE: np.array([length - draw.start], np.float32)},
            positions=np.concatenate([clean, noisy]),
            blocks=np.concatenate([2 * (clean // size), 2 * (noisy // size) + 1]),
        )
