"""What a run starts from: the source model's files, the tokenizer and the samples."""

import copy
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.sample import IGNORE, Sample
from treadle.models.weights import SourceModel
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Inputs
from treadle.training.data import Data
from treadle.training.export import is_current, write_export
from treadle.training.folder import RunFolder
from treadle.training.report import Excerpt
from treadle.training.resume import digest


@dataclass(frozen=True)
class Materials:
    """All that is read before the model is built. Each rank reads it for itself."""

    model: SourceModel
    data: Data
    longest: int  # tokens in a sample
    inputs: Inputs

    @classmethod
    def read(cls, recipe: Recipe) -> "Materials":
        data = Data.read(recipe)
        model, new = SourceModel.open(recipe.model), data.encoder.new_tokens
        commit = None if Path(recipe.model.name).is_dir() else model.folder.name
        files, tokens = list(data.train.digests.items()), digest(data.train.samples)
        inputs = Inputs(
            recipe.model_dump(mode="json"), data.steps(recipe), model.fingerprint, commit, files, tokens, new
        )
        return cls(model.with_tokens(new), data, data.longest(recipe), inputs)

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

    def save_tokenizer(self, folder: RunFolder) -> None:
        self.data.encoder.tokenizer.save_pretrained(folder.tokenizer)
        generation = copy.copy(hub.read_generation_config(self.model.folder, self.model.config))
        stops = self.data.encoder.stop_ids
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        generation._from_model_config = False  # or transformers would go back to the config's stop token
        generation.to_json_file(folder.tokenizer / "generation_config.json")
        if noise := self.data.noise:
            settings = noise.settings.model_dump(include={"block_size", "shift", "mask_token"})
            more = {"mask_token_id": noise.mask, "new_tokens": self.model.new_tokens, "max_length": noise.max_length}
            (folder.tokenizer / hub.DIFFUSION).write_text(json.dumps(settings | more, indent=2) + "\n")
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
