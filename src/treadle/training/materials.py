"""What a run starts from: the source model's files, the tokenizer and the samples."""

import copy
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.encode import Encoder
from treadle.data.prepare import Prepared, prepare
from treadle.data.sample import IGNORE, Sample
from treadle.data.source import DataSource, Source
from treadle.models.weights import SourceModel
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Inputs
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
    source: Source
    inputs: Inputs

    @classmethod
    def read(cls, recipe: Recipe) -> "Materials":
        data = recipe.data
        encoder = Encoder.load(recipe.model, data)
        train = prepare(data.train, data, encoder, "data.train")
        held_out = prepare(data.eval, data, encoder, "data.eval") if data.eval else None
        model, source = SourceModel.open(recipe.model), DataSource(train.samples, recipe)
        files = list(train.digests.items())
        commit = None if Path(recipe.model.name).is_dir() else model.folder.name
        inputs = Inputs(
            recipe.model_dump(mode="json"), source.total, model.fingerprint, commit, files, digest(train.samples)
        )
        return cls(model, encoder, train, held_out, source, inputs)

    @property
    def longest(self) -> int:
        return max(map(len, self.train.samples + (self.held_out.samples if self.held_out else [])))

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
