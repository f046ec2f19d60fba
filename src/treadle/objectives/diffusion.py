"""Masked diffusion: cross-entropy at the masked places, and dParallel's confidence loss."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.objectives.noise import RESPONSE, Noise
from treadle.objectives.objective import Needs, Objective
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.runtime.errors import InputError


class Diffusion(Objective):
    """Cross-entropy at the masked tokens, with one of three normalisations.

        sample:  the mean over samples of CE / masked
        token:   sum of CE / sum of masked
        elbo:    sum of (CE / rate) / sum of response

    A sample's CE is summed over its `masked` targets, `rate` is its masking rate, and `response` its response's length.
    The sample's own divisor is in its weights already. The confidence loss adds

        confidence_loss * the mean over samples of the mean entropy of the targets that are predicted right
    """

    needs = Needs(balance=False, blocks=True, every_gradient=True)

    def __init__(self, settings: DiffusionSettings) -> None:
        self.settings = settings

    def __str__(self) -> str:
        settings = self.settings
        blocks = f"blocks of {settings.block_size}" if settings.block_size else "whole sequences"
        shifted = "shifted, " if settings.shift else ""
        confidence = f" + {settings.confidence_loss:g} x confidence" if settings.confidence_loss else ""
        return f"diffusion on {blocks} ({shifted}{settings.fill} fill, by {settings.normalisation}){confidence}"

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        counts = {
            "sample": sum(sample.trained > 0 for sample in samples),
            "token": sum(sample.trained for sample in samples),
            "elbo": sum(float(sample.values[RESPONSE][0]) for sample in samples),
        }
        confidence = {"confidence": counts["sample"]} if self.settings.confidence_loss else {}
        return {"cross_entropy": counts[self.settings.normalisation], **confidence}

    def adds_nothing(self, sample: Sample) -> bool:
        return not sample.trained

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        if not self.settings.confidence_loss:
            return {"cross_entropy": head.cross_entropy(pack.weights)}
        scores = head.scores()
        temperature = self.settings.confidence_temperature
        entropy = (scores if temperature == 1 else head.scores(temperature)).entropy
        correct = scores.correct.detach()
        means = pack.sums(entropy * correct) / torch.clamp(pack.sums(correct), min=1)
        return {
            "cross_entropy": -(pack.weights * scores.log_probs).sum(),
            "confidence": self.settings.confidence_loss * means.sum(),
            "accuracy": Measure(correct),
        }

    def check_model(self, name: str, folder: Path) -> None:
        """Refuse settings that contradict how the source model was trained, if it is a diffusion model already."""
        trained_with = hub.read_diffusion(folder) or {}
        for key in ("shift", "mask_token"):
            before = trained_with.get(key)
            if before not in (None, getattr(self.settings, key)):
                raise InputError(f"objective.{key}: {name} was trained with {str(before).lower()}; set that")

    def adapt_encoder(self, encoder: Encoder) -> Encoder:
        """Add the mask token, and round the length limit down to whole blocks."""
        if not encoder.stop_ids:
            raise InputError("the model names no EOS token to fill answers with; name one in data.stop_tokens")
        length = encoder.max_length - encoder.max_length % (self.settings.block_size or 1)
        if not length or (encoder.position_table and length > (encoder.positions or length)):
            raise InputError(
                f"data.max_length: it must hold a block, and fit the model's {encoder.positions:,} positions"
            )
        return replace(encoder.with_mask(self.settings.mask_token), max_length=length)

    def sample_transform(self, encoder: Encoder, seed: int) -> Noise:
        assert encoder.mask is not None
        return Noise(self.settings, seed, encoder.mask, encoder.stop_ids[0], encoder.max_length)

    def export_files(self, encoder: Encoder) -> dict[str, dict[str, Any]]:
        """Return the settings that the block decoder needs."""
        decoding = {
            "block_size": self.settings.block_size,
            "shift": self.settings.shift,
            "mask_token": self.settings.mask_token,
            "mask_token_id": encoder.mask,
            "new_tokens": encoder.new_tokens,
            "max_length": encoder.max_length,
        }
        return {hub.DIFFUSION: decoding}
