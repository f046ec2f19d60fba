"""A recipe's rows, read as its objective needs them."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompt_rows import RowSpec
from treadle.data.media.loader import MediaLoader
from treadle.data.messages.parts import MEDIA
from treadle.data.packing.prefixes import shared_prefix_lengths
from treadle.data.sample import Sample
from treadle.data.sample_transform import SampleTransform
from treadle.data.sources.held_out_overlap import check_no_overlap
from treadle.data.sources.prepare import PreparedData, prepare
from treadle.data.sources.source import DataSource
from treadle.data.sources.store import add_to_digest
from treadle.data.sources.stream import StreamSource
from treadle.data.workers import DataWorkers
from treadle.objectives.build import objective_of, row_format_of
from treadle.objectives.objective import Objective
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.rl.prompt_schedule import count_steps
from treadle.rl.tools import RolloutTools
from treadle.runtime.errors import InputError
from treadle.runtime.peers import ALONE

STREAM_PREVIEW_ROWS = 256  # rows of a stream that are read before the run


@dataclass(frozen=True)
class RunData:
    """The training and held-out samples of a recipe, and what makes and decodes them."""

    objective: Objective
    row_spec: RowSpec  # what the objective wants of the rows
    encoder: Encoder
    transform: SampleTransform | None  # the objective's; `train` and `held_out` have had its `prepare`
    train: PreparedData  # of a stream, its first rows
    held_out: PreparedData | None
    loader: MediaLoader
    streamed: bool  # the rows are not known beforehand: they are a stream's, or are given to a `Trainer`

    @classmethod
    def read(cls, recipe: Recipe) -> Self:
        """Build the objective and the encoder, and tokenise the rows or find them in the cache."""
        data = recipe.data
        objective = objective_of(recipe.objective)
        row_spec = row_spec_of(recipe, objective)
        encoder = Encoder.load(recipe.model, data, recipe.media)
        objective.check_model(recipe.model.name, hub.folder_with(recipe.model, hub.DIFFUSION))
        encoder = objective.adapt_encoder(encoder)
        transform = objective.sample_transform(encoder, recipe.train.seed)
        workers = DataWorkers(encoder, data.workers)
        train, held_out = _read_rows(recipe, workers, row_spec)
        if transform:
            train = train.changed(transform.prepare)
            held_out = held_out and held_out.changed(transform.prepare)
        loader = MediaLoader(encoder.processor, workers)
        self = cls(objective, row_spec, encoder, transform, train, held_out, loader, data.stream or not data.train)
        if self.kinds and recipe.sampler.url:
            raise InputError("sampler.url: a server is sent tokens only, and the rows have media")
        if not self.kinds and not data.stream:
            workers.release_idle()
        return self

    @property
    def kinds(self) -> set[str]:
        """The kinds of media in the training and held-out samples."""
        return self.train.kinds | (self.held_out.kinds if self.held_out else set())

    @property
    def may_have_media(self) -> bool:
        """Whether a prompt may have media: a row does, or an agent could send the model some."""
        return bool(self.kinds or (self.row_spec.tasks and self.encoder.processor.support.kinds))

    @property
    def unused_towers(self) -> list[str]:
        """The towers to freeze, since no row trains them. None in a stream, whose later rows are not known."""
        if self.streamed:
            return []
        kinds = self.train.kinds
        hears_videos = self.encoder.processor.media_store.settings.video_sound
        used = {"vision": bool(kinds - {"audio"}), "audio": "audio" in kinds or ("video" in kinds and hears_videos)}
        return [f"all {sense}" for sense, is_used in used.items() if not is_used]

    def source(self, recipe: Recipe, mesh: Mesh | None = None) -> DataSource | StreamSource:
        """Return what cuts the training samples into steps. With a `mesh`, all its ranks take those steps."""
        train = self.train
        workers = self.loader.workers
        if self.streamed and workers:
            peers = mesh.background_peers() if mesh else ALONE
            return StreamSource(recipe, train, workers, self.row_spec, self._transformed, peers)
        vary = self.transform.vary if self.transform else None
        return DataSource(train.samples, train.samples.lengths, recipe, train.sizes, vary)

    def varied(self, samples: list[Sample], step: int | None) -> list[Sample]:
        """Return what the objective makes of given rows' samples in a training step, or with None in an evaluation."""
        result = []
        for index, sample in enumerate(samples):
            result += self._transformed(sample, step, index)
        return result

    def _transformed(self, sample: Sample, epoch: int | None, index: int) -> list[Sample]:
        """Apply both parts of the objective's transform to a sample that has just been tokenised."""
        if not self.transform:
            return [sample]
        return self.transform.vary(self.transform.prepare(sample), epoch, index)

    def held_out_sets(self) -> dict[str, Iterator[Sample]]:
        """Return each held-out set's samples, read one at a time. They are the same at each evaluation."""
        if not self.held_out:
            return {}
        samples = self.held_out.samples

        def varied(span: slice) -> Iterator[Sample]:
            for index in range(span.start, span.stop):
                if self.transform:
                    yield from self.transform.vary(samples[index], None, index)
                else:
                    yield samples[index]

        return {name: varied(span) for name, span in self.held_out.sets.items() if span.stop > span.start}

    @functools.cached_property
    def held_out_digest(self) -> str | None:
        """A digest of the held-out rows that is the same wherever they lie, so that only their scores are compared."""
        if not self.held_out:
            return None
        digest = hashlib.sha256()
        for sample in self.held_out.samples:
            add_to_digest(digest, sample)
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
        """The length of the longest sample as it was read, without a completion."""
        if self.streamed:
            return self.encoder.max_length
        return max(int(rows.samples.lengths.max()) for rows in (self.train, self.held_out) if rows)

    @property
    def common_start(self) -> int:
        """How many tokens the first samples all begin with."""
        if self.row_spec.tasks:
            return 0
        return min(shared_prefix_lengths(list(self.train.samples[:64]))[1:], default=0)

    def context_length(self, recipe: Recipe) -> int:
        """Return how many of the model's positions a sample can use, with its completion if it gets one."""
        sampling = recipe.objective.sampling
        if not sampling:
            return self.positions
        if sampling.environment_factory or sampling.agent:  # they add to the prompts, or write them
            return min(self.encoder.max_length, self.encoder.positions or self.encoder.max_length)
        return self.positions + sampling.max_completion_length

    def longest(self, recipe: Recipe) -> int:
        """Return the most tokens that a sample can have. A transform may give several tokens one position."""
        length = self.context_length(recipe)
        return self.transform.longest(length) if self.transform else length


def row_spec_of(recipe: Recipe, objective: Objective) -> RowSpec:
    """Return what the objective wants of the rows: their kind, its own format, and room and tools for rollouts."""
    settings = recipe.objective
    row_spec = RolloutTools.load(settings.sampling).row_spec if settings.sampling else RowSpec(settings.reads)
    return replace(row_spec, row_format=row_format_of(objective, settings))


def _read_rows(recipe: Recipe, workers: DataWorkers, row_spec: RowSpec) -> tuple[PreparedData, PreparedData | None]:
    """Return the training and the held-out samples, with their prompts if answers will be sampled."""
    data = recipe.data
    seed = recipe.train.seed
    samples_answers = bool(recipe.objective.sampling)
    first_rows = STREAM_PREVIEW_ROWS if data.stream else None
    train = prepare(data.train, data, workers, "data.train", row_spec, seed, first_rows)
    held_out = prepare(data.eval, data, workers, "data.eval", row_spec, seed) if data.eval else None
    if held_out:
        check_no_overlap(train, held_out, data.stream)
    if data.held_out:
        train, held_out = train.split(data.held_out, seed)
    if samples_answers:
        train = train.with_prompts()
    if held_out and (samples_answers or recipe.eval.generate):
        held_out = held_out.with_prompts()
    return train, held_out
