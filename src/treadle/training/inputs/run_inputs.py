"""What a run starts from: the source model's files, the tokenizer and the samples."""

import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from treadle import hub
from treadle.data.sample import IGNORE, Sample
from treadle.models.lora.merged_model import with_adapter_merged
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runtime.errors import InputError
from treadle.runtime.extras import require
from treadle.training.inputs.adaptation import adaptation_of, frozen_towers
from treadle.training.inputs.run_data import RunData

Excerpt = list[tuple[str, bool]]  # stretches of a sample's text, and whether each is supervised


@dataclass(frozen=True)
class RunInputs:
    """All that is read before the model is built. Each rank reads it for itself."""

    model: SourceModel
    other: SourceModel | None  # a teacher, or a reference that the recipe names
    data: RunData
    longest: int  # tokens in a sample
    record: InputRecord
    unadapted: SourceModel  # `model` before its `Adaptation`

    @classmethod
    def read(cls, recipe: Recipe) -> "RunInputs":
        """Read the rows and open the models' files. No weight is loaded yet."""
        if recipe.quantised:
            require("bitsandbytes", "lora.quantize")
        data = RunData.read(recipe)
        new_tokens = data.encoder.new_tokens
        model = SourceModel.open(recipe.model)
        frozen = frozen_towers(recipe, data, model)
        model = model.prepared(new_tokens, FrozenBase.of(recipe.lora), frozen)
        model = with_adapter_merged(model, recipe.merged_adapter)
        adaptation = adaptation_of(recipe, data, model)
        other = _other_model(recipe, data, model)
        digests = {"lora.init": adaptation.init_digest}
        if other:
            digests[recipe.objective.reference_key] = other.fingerprint
        teacher = digests.pop("objective.teacher", None)  # checkpoints have a field of its own for this one
        from_hub = not Path(recipe.model.name).is_dir() and recipe.model.init_seed is None
        record = InputRecord(
            recipe=recipe.model_dump(mode="json"),
            total=data.steps(recipe),
            model=model.fingerprint,
            commit=model.folder.name if from_hub else None,
            files=list(data.train.digests.items()),
            tokens=data.train.tokens,
            new_tokens=new_tokens,
            teacher=teacher,
            frozen=frozen,
            digests={key: digest for key, digest in digests.items() if digest},
            adaptation=adaptation.model_dump(mode="json"),
            context=data.context_length(recipe),
        )
        return cls(model.adapted(adaptation), other, data, data.longest(recipe), record, model)

    def as_recorded(self, recorded: InputRecord) -> "RunInputs":
        """Return the inputs for resuming a run, which keeps the adaptation that it began with."""
        model = self.unadapted.adapted(Adaptation.model_validate(recorded.adaptation))
        digests = {**recorded.digests, **self.record.digests}
        return replace(self, model=model, record=replace(self.record, digests=digests, adaptation=recorded.adaptation))

    @property
    def total(self) -> int:
        """The number of steps in the run."""
        return self.record.total

    def excerpts(self) -> list[Excerpt]:
        """Return the text of the first samples, for the report."""

        def excerpt(sample: Sample) -> Excerpt:
            pairs = zip(sample.tokens.tolist(), sample.labels, strict=True)
            stretches = itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE)
            decode = self.data.encoder.tokenizer.decode
            return [(decode([token for token, _ in stretch]), supervised) for supervised, stretch in stretches]

        return [excerpt(sample) for sample in self.data.train.samples[:3]]


def _other_model(recipe: Recipe, data: RunData, trained: SourceModel) -> SourceModel | None:
    """Open the teacher or the named reference, and check that it can read the trained model's samples."""
    settings = recipe.objective.reference_model
    if not isinstance(settings, ModelSettings):
        return None
    key = recipe.objective.reference_key
    role = recipe.objective.frozen_role
    try:
        theirs = hub.model_tokenizer(settings).get_vocab()
        ours = data.encoder.tokenizer.get_vocab()
        added = set(trained.new_tokens) - set(theirs.values()) if role.gains_new_tokens else set()
        differing = [token for token, number in ours.items() if theirs.get(token) != number and number not in added]
        if differing:
            raise InputError(
                f"{key}: its tokenizer is not the {role.trained_name}'s: {min(differing)!r} is another token there. "
                "Name a model with the same tokenizer"
            )
        other = SourceModel.open(settings)
        vocabulary = other.config.get_text_config().vocab_size
        without_row = {token for token in trained.new_tokens if token >= vocabulary}
        other = with_adapter_merged(other.prepared(sorted(added | without_row), FrozenBase()), settings.adapter)
    except InputError as error:
        message = str(error).replace("model.name", key, 1)
        raise InputError(re.sub(r"\bmodel\.(?=config|extra_tensors|trust_remote_code)", f"{key}.", message)) from None
    if data.kinds and other.config.model_type != trained.config.model_type:
        raise InputError(f"{key}: with media it must be of the same family as model.name, to share its processor")
    return other
