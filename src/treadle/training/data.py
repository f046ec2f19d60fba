"""A recipe's rows, read as its objective needs them."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from treadle import hub
from treadle.data.encode import Encoder
from treadle.data.noise import Noise
from treadle.data.prepare import Prepared, prepare
from treadle.data.prompts import Asking
from treadle.data.sample import Sample
from treadle.data.source import DataSource
from treadle.errors import InputError
from treadle.recipe.objectives import DiffusionSettings
from treadle.recipe.settings import DataFiles, Recipe
from treadle.rl.tickets import count_steps
from treadle.rl.tools import Toolbox


@dataclass(frozen=True)
class Data:
    encoder: Encoder
    train: Prepared
    held_out: Prepared | None
    noise: Noise | None

    @classmethod
    def read(cls, recipe: Recipe) -> Self:
        data, settings = recipe.data, recipe.objective
        asking = Toolbox.load(settings.sampling).asking if settings.sampling else Asking(settings.reads)
        encoder, noise = Encoder.load(recipe.model, data), None
        trained_as = hub.read_diffusion(hub.fetch(recipe.model, weights=False))
        if isinstance(settings, DiffusionSettings):
            encoder, noise = _for_diffusion(recipe, settings, encoder, trained_as)
        elif trained_as is not None:
            raise InputError(f"objective.name: {recipe.model.name} is a diffusion model, so it needs diffusion")

        def read(files: DataFiles, key: str) -> Prepared:
            rows = prepare(
                files, data, encoder, key, dataclasses.replace(asking, keep=recipe.eval.generate and key == "data.eval")
            )
            return dataclasses.replace(rows, samples=list(map(noise.filled, rows.samples))) if noise else rows

        return cls(encoder, read(data.train, "data.train"), read(data.eval, "data.eval") if data.eval else None, noise)

    def source(self, recipe: Recipe) -> DataSource:
        return DataSource(self.train.samples, recipe, self.noise)

    def held_out_sets(self) -> dict[str, list[Sample]]:
        """Their noise is the same at each evaluation."""
        vary = self.noise or (lambda sample, epoch, index: [sample])
        rows, sets = (list(enumerate(self.held_out.samples)), self.held_out.sets) if self.held_out else ([], {})
        found = {name: [s for index, row in rows[span] for s in vary(row, None, index)] for name, span in sets.items()}
        return {name: samples for name, samples in found.items() if samples}

    def steps(self, recipe: Recipe) -> int:
        sampling = recipe.objective.sampling
        return count_steps(recipe, sampling, len(self.train.samples)) if sampling else self.source(recipe).total

    @property
    def positions(self) -> int:
        """The tokens of the longest row."""
        return max(map(len, self.train.samples + (self.held_out.samples if self.held_out else [])))

    def longest(self, recipe: Recipe) -> int:
        """The most tokens that a sample can have."""
        encoder, settings = self.encoder, recipe.objective
        longest = self.positions
        if sampling := settings.sampling:
            if sampling.environment_factory:  # it may add to a prompt
                return min(encoder.max_length, encoder.positions or encoder.max_length)
            return longest + sampling.max_completion_length
        return (
            2 * longest - settings.block_size
            if isinstance(settings, DiffusionSettings) and settings.block_size
            else longest
        )


def _for_diffusion(
    recipe: Recipe, settings: DiffusionSettings, encoder: Encoder, trained_as: dict | None
) -> tuple[Encoder, Noise]:
    for key in ("shift", "mask_token") if trained_as else ():
        if (before := (trained_as or {}).get(key)) not in (None, getattr(settings, key)):
            raise InputError(f"objective.{key}: {recipe.model.name} was trained with {str(before).lower()}; set that")
    if not encoder.stop_ids:
        raise InputError("the model names no EOS token to fill answers with; name one in data.stop_tokens")
    length = encoder.max_length - encoder.max_length % (settings.block_size or 1)
    if not length or (encoder.position_table and length > (encoder.positions or length)):
        raise InputError(f"data.max_length: it must hold a block, and fit the model's {encoder.positions:,} positions")
    encoder = dataclasses.replace(encoder.with_mask(settings.mask_token), max_length=length)
    assert encoder.mask is not None
    return encoder, Noise(settings, recipe.train.seed, encoder.mask, encoder.stop_ids[0], length)
