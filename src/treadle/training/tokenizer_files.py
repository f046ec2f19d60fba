"""The files that tell an export how to prompt the model: its tokenizer, template, stop tokens and processor."""

import copy
import json
from pathlib import Path

from treadle import hub
from treadle.training.materials import Materials


def save_tokenizer(materials: Materials, out: Path) -> None:
    """Write the tokenizer files, as they were used in training, into the folder `out`."""
    encoder = materials.data.encoder
    encoder.tokenizer.save_pretrained(out)
    encoder.processor.save(out)
    generation = copy.copy(hub.read_generation_config(materials.model.folder, materials.model.config))
    stops = encoder.stop_ids
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    generation._from_model_config = False  # or transformers would go back to the config's stop token
    generation.to_json_file(out / "generation_config.json")
    if noise := materials.data.noise:
        settings = noise.settings.model_dump(include={"block_size", "shift", "mask_token"})
        more = {"mask_token_id": noise.mask, "new_tokens": materials.model.new_tokens, "max_length": noise.max_length}
        (out / hub.DIFFUSION).write_text(json.dumps(settings | more, indent=2) + "\n")
    (out / hub.TEMPLATE_ARGS).write_text(json.dumps(materials.inputs.recipe["data"]["template_args"]) + "\n")
