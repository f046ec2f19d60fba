"""What a run starts from: the source model's files, the tokenizer and the samples."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.sample import IGNORE, Sample
from treadle.errors import InputError
from treadle.models.weights import SourceModel
from treadle.recipe.model import ModelSettings
from treadle.recipe.objectives import DistillSettings
from treadle.recipe.settings import Recipe
from treadle.training.data import Data
from treadle.training.inputs import Inputs

Excerpt = list[tuple[str, bool]]  # stretches of a sample's text, and whether each is supervised


@dataclass(frozen=True)
class Materials:
    """All that is read before the model is built. Each rank reads it for itself."""

    model: SourceModel
    teacher: SourceModel | None
    data: Data
    longest: int  # tokens in a sample
    inputs: Inputs

    @classmethod
    def read(cls, recipe: Recipe) -> "Materials":
        data = Data.read(recipe)
        model, new = SourceModel.open(recipe.model), data.encoder.new_tokens
        teacher = _teacher(recipe.objective.teacher, data) if isinstance(recipe.objective, DistillSettings) else None
        commit = None if Path(recipe.model.name).is_dir() or recipe.model.init_seed is not None else model.folder.name
        given = recipe.model_dump(mode="json"), data.steps(recipe), model.fingerprint, commit
        files, frozen = list(data.train.digests.items()), (*recipe.towers.freeze, *data.unused_senses)
        inputs = Inputs(*given, files, data.train.tokens, new, teacher.fingerprint if teacher else None, frozen)
        if teacher and data.kinds and teacher.config.model_type != model.config.model_type:
            raise InputError("objective.teacher: with media it must be of the student's family, to share its processor")
        return cls(model.prepared(new, recipe.quantised, frozen), teacher, data, data.longest(recipe), inputs)

    @property
    def total(self) -> int:
        """The number of steps in the run."""
        return self.inputs.total

    def excerpts(self) -> list[Excerpt]:
        def excerpt(sample: Sample) -> Excerpt:
            pairs = zip(sample.tokens.tolist(), sample.labels, strict=True)
            stretches = itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE)
            return [(self.data.encoder.tokenizer.decode([token for token, _ in part]), on) for on, part in stretches]

        return [excerpt(sample) for sample in self.data.train.samples[:3]]


def _teacher(settings: ModelSettings, data: Data) -> SourceModel:
    try:
        theirs = hub.read_tokenizer(hub.fetch(settings, weights=False), settings.trust_remote_code).get_vocab()
        if odd := [
            token for token, number in data.encoder.tokenizer.get_vocab().items() if theirs.get(token) != number
        ]:
            raise InputError(f"model.name: its tokenizer is not the student's: {min(odd)!r} is another token there")
        return SourceModel.open(settings)
    except InputError as error:
        raise InputError(str(error).replace("model.name", "objective.teacher", 1)) from None
