"""What a run starts from: the source model's files, the tokenizer and the samples."""

import copy
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.encode import Encoder
from treadle.data.prepare import Prepared
from treadle.data.sample import IGNORE, Sample
from treadle.data.source import DataSource
from treadle.models.weights import SourceModel
from treadle.recipe.rl import GrpoSettings
from treadle.recipe.settings import Recipe
from treadle.rl.tickets import count_steps
from treadle.training.checkpoint import Inputs
from treadle.training.data import read_data
from treadle.training.export import is_current, write_export
from treadle.training.folder import RunFolder
from treadle.training.report import Excerpt
from treadle.training.resume import digest


@dataclass(frozen=True)
class Materials:
    """All that is read before the model is built. Each rank reads it for itself."""

    model: SourceModel
    encoder: Encoder
    train: Prepared
    held_out: Prepared | None
    longest: int  # tokens in a sample
    inputs: Inputs

    @classmethod
    def read(cls, recipe: Recipe) -> "Materials":
        (encoder, train, held_out), settings = read_data(recipe), recipe.objective
        model, longest = (
            SourceModel.open(recipe.model),
            max(map(len, train.samples + (held_out.samples if held_out else []))),
        )
        if isinstance(settings, GrpoSettings):
            total, longest = count_steps(recipe, settings, len(train.samples)), longest + settings.max_completion_length
            if settings.environment_factory:  # it may add to a prompt
                longest = min(encoder.max_length, encoder.positions or encoder.max_length)
        else:
            total = DataSource(train.samples, recipe).total
        files = list(train.digests.items())
        commit = None if Path(recipe.model.name).is_dir() else model.folder.name
        inputs = Inputs(recipe.model_dump(mode="json"), total, model.fingerprint, commit, files, digest(train.samples))
        return cls(model, encoder, train, held_out, longest, inputs)

    @property
    def total(self) -> int:
        """The number of steps in the run."""
        return self.inputs.total

    def excerpts(self) -> list[Excerpt]:
        def excerpt(sample: Sample) -> Excerpt:
            pairs = zip(sample.tokens.tolist(), sample.labels, strict=True)
            stretches = itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE)
            return [(self.encoder.tokenizer.decode([token for token, _ in part]), on) for on, part in stretches]

        return [excerpt(sample) for sample in self.train.samples[:3]]

    def save_tokenizer(self, folder: RunFolder) -> None:
        self.encoder.tokenizer.save_pretrained(folder.tokenizer)
        generation = copy.copy(hub.read_generation_config(self.model.folder, self.model.config))
        stops = self.encoder.stop_ids
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        generation._from_model_config = False  # or transformers would go back to the config's stop token
        generation.to_json_file(folder.tokenizer / "generation_config.json")
        (folder.tokenizer / hub.TEMPLATE_ARGS).write_text(
            json.dumps(self.inputs.recipe["data"]["template_args"]) + "\n"
        )

    def export(self, recipe: Recipe, folder: RunFolder, step: int | None) -> None:
        """A step's checkpoint to `exports/`, or else the latest to `model/`."""
        checkpoint, dtype = folder.open(step), recipe.output.dtype
        assert checkpoint is not None
        out = folder.model if step is None else folder.path / "exports" / f"step-{step}"
        if step is not None or not is_current(out, checkpoint.state.step, dtype):
            write_export(folder, checkpoint, self.model, recipe, out, merge=False, dtype=dtype)
