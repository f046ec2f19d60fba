"""A recipe's rows, read as its objective needs them."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompt_rows import Asking
from treadle.data.messages.parts import MEDIA
from treadle.data.noise import Noise
from treadle.data.packing.prefixes import common
from treadle.data.sample import Sample
from treadle.data.sources.held_out_overlap import check_apart
from treadle.data.sources.prepare import Prepared, prepare
from treadle.data.sources.source import DataSource, Vary, unvaried
from treadle.data.sources.store import add_to
from treadle.data.sources.stream import StreamSource
from treadle.data.workers import Loader, Workers
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.recipe.settings import Recipe
from treadle.rl.prompt_schedule import count_steps
from treadle.rl.tools import Toolbox
from treadle.runtime.errors import InputError

GLANCE = 256  # rows of a stream that are looked at before the run


@dataclass(frozen=True)
class RunData:
    """The training and held-out samples of a recipe, and what makes and decodes them."""

    encoder: Encoder
    train: Prepared  # of a stream, its first rows
    held_out: Prepared | None
    noise: Noise | None
    loader: Loader
    streamed: bool  # the rows are not known beforehand: they are a stream's, or are given to a `Trainer`
    asking: Asking

    @classmethod
    def read(cls, recipe: Recipe) -> Self:
        data = recipe.data
        settings = recipe.objective
        seed = recipe.train.seed
        asking = Toolbox.load(settings.sampling).asking if settings.sampling else Asking(settings.reads)
        encoder = Encoder.load(recipe.model, data, recipe.media)
        noise = None
        trained_as = hub.read_diffusion(hub.fetch(recipe.model, weights=False))
        if isinstance(settings, DiffusionSettings):
            encoder, noise = _for_diffusion(recipe, settings, encoder, trained_as)
        elif trained_as is not None:
            raise InputError(f"objective.name: {recipe.model.name} is a diffusion model, so it needs diffusion")
        workers = Workers(encoder, data.workers)
        train = prepare(data.train, data, workers, "data.train", asking, seed, GLANCE if data.stream else None)
        held_out = prepare(data.eval, data, workers, "data.eval", asking, seed) if data.eval else None
        if held_out:
            check_apart(train, held_out, data.stream)
        if data.held_out:
            train, held_out = train.split(data.held_out, seed)
        if settings.sampling:
            train = train.with_prompts()
        if held_out and (settings.sampling or recipe.eval.generate):
            held_out = held_out.with_prompts()
        if noise:
            train = train.changed(noise.filled)
            held_out = held_out and held_out.changed(noise.filled)
        streamed = data.stream or not data.train
        self = cls(encoder, train, held_out, noise, Loader(encoder.processor, workers), streamed, asking)
        if self.kinds and recipe.sampler.url:
            raise InputError("sampler.url: a server is sent tokens only, and the rows have media")
        if not self.kinds and not data.stream:
            workers.rest()
        return self

    @property
    def kinds(self) -> set[str]:
        """The kinds of media in the training and held-out samples."""
        return self.train.kinds | (self.held_out.kinds if self.held_out else set())

    @property
    def unused_senses(self) -> list[str]:
        """The towers to freeze, since no row trains them. None in a stream, whose later rows are not known."""
        kinds = self.train.kinds
        heard = self.encoder.processor.media_store.settings.video_sound
        used = {"vision": kinds - {"audio"}, "audio": kinds & {"audio", "video" if heard else ""}}
        return [f"all {sense}" for sense, some in used.items() if not some and not self.streamed]

    def source(self, recipe: Recipe) -> DataSource | StreamSource:
        train = self.train
        noise = self.noise
        workers = self.loader.workers
        if self.streamed and workers:
            vary: Vary | None = noise and (lambda sample, epoch, index: noise(noise.filled(sample), epoch, index))
            return StreamSource(recipe, train, workers, Asking(recipe.objective.reads), vary)
        return DataSource(train.samples, train.samples.lengths, recipe, train.sizes, noise)

    def varied(self, samples: list[Sample], step: int | None) -> list[Sample]:
        """Return what the objective makes of given rows' samples in a training step, or with None in an evaluation."""
        noise = self.noise
        if not noise:
            return samples
        return [noisy for index, sample in enumerate(samples) for noisy in noise(noise.filled(sample), step, index)]

    def held_out_sets(self) -> dict[str, Iterator[Sample]]:
        """Return each held-out set's samples, read one at a time. Their noise is the same at each evaluation."""
        if not self.held_out:
            return {}
        vary = self.noise or unvaried
        samples = self.held_out.samples

        def varied(span: slice) -> Iterator[Sample]:
            for index in range(span.start, span.stop):
                yield from vary(samples[index], None, index)

        return {name: varied(span) for name, span in self.held_out.sets.items() if span.stop > span.start}

    @functools.cached_property
    def held_out_digest(self) -> str | None:
        """A digest of the held-out rows that is the same wherever they lie, so that only their scores are compared."""
        if not self.held_out:
            return None
        digest = hashlib.sha256()
        for sample in self.held_out.samples:
            add_to(digest, sample)
            digest.update(b"".join(value.tobytes() for value in sample.values.values()))
        if not self.held_out.samples.trained:  # prompts, whose gold answers are in their other columns
            for prompt in self.held_out.prompts:
                columns = {name: value for name, value in prompt.row.items() if name not in MEDIA and value is not None}
                digest.update(json.dumps(columns, sort_keys=True, default=str).encode())
        return digest.hexdigest()

    def steps(self, recipe: Recipe) -> int:
        """Return the length of the run. It is 0 for a `Trainer` that plans none."""
        if not recipe.data.train:
            return recipe.train.steps or 0
        sampling = recipe.objective.sampling
        return count_steps(recipe, sampling, len(self.train.samples)) if sampling else self.source(recipe).total

    @property
    def positions(self) -> int:
        """The tokens of the longest row."""
        if self.streamed:
            return self.encoder.max_length
        return max(int(rows.samples.lengths.max()) for rows in (self.train, self.held_out) if rows)

    @property
    def common_start(self) -> int:
        """How many tokens the first samples all begin with."""
        return min(common(list(self.train.samples[:64]))[1:], default=0)

    def longest(self, recipe: Recipe) -> int:
        """The most tokens that a sample can have."""
        encoder = self.encoder
        settings = recipe.objective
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
