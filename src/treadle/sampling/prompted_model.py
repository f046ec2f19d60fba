"""A trained model with its encoder and its engine: what `generate` and `serve` both answer from."""

from pathlib import Path
from typing import Any

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompting import Prompting
from treadle.data.media.loader import MediaLoader
from treadle.data.rows import BadRow, replace_surrogates
from treadle.parallel import devices
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.loading import PRECISIONS, load_model


class PromptedModel:
    """A loaded model that is prompted as it was in training, as far as its folder records that."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool,
        *,
        system: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        raw: bool | None = None,
        prompting: Prompting | None = None,
        media_dir: Path | None = None,
    ) -> None:
        """Load an export, an adapter or a hub model.

        `system` replaces the system message of training, and "" removes it. With `raw` the prompt is continued as plain
        text, and with `raw=False` it goes through the chat template, however the model was trained.
        """
        if precision not in PRECISIONS:
            raise InputError(f"The precision {precision} is not one of {', '.join(PRECISIONS)}")
        self.device = devices.claim(devices.kind_of(device, "--device"), 0)
        folder = hub.fetch(ModelSettings(name=name), weights=True)
        if (folder / "recipe.yaml").is_file() and (folder / "model").is_dir():
            folder /= "model"
        loaded = load_model(folder, trust_remote_code, self.device, precision)
        self.model = loaded.model
        self.attend = loaded.attend
        self.dtype = loaded.dtype
        self.blocks = _block_config(loaded.diffusion, loaded.tokenizer) if loaded.diffusion else None
        self.max_length = loaded.max_length

        trained = prompting or Prompting.read(loaded.tokenizer_folder) or Prompting()
        self.prompting = _with_overrides(trained, system, raw, bool(loaded.tokenizer.chat_template))
        try:
            self.encoder = Encoder.for_inference(
                loaded.tokenizer,
                loaded.tokenizer_folder,
                self.model.config,
                self.prompting,
                weights_folder=loaded.weights_folder,
                trust_remote_code=trust_remote_code,
                media_dir=media_dir,
            )
        except BadRow as problem:
            raise InputError(f"{loaded.tokenizer_folder}: {problem}; to do without the template, give --raw") from None
        self.loader = MediaLoader(self.encoder.processor)

    def engine(self, slots: int, max_length: int, cache_bytes: int | None = None) -> Engine | BlockDecoder:
        """Build a sampler for `slots` completions at once. Without `cache_bytes`, each has room for `max_length`."""
        tokenizer = self.encoder.tokenizer
        return build_engine(
            self.model, self.attend, self.dtype, slots, max_length, self.loader, self.blocks, tokenizer, cache_bytes
        )


def _block_config(settings: dict[str, Any], tokenizer: Any) -> BlockConfig:
    mask = tokenizer.get_vocab().get(settings.get("mask_token", "<|mask|>"))
    size = settings.get("block_size")
    shift = settings.get("shift")
    if mask is None or not isinstance(size, int | None) or (size or 1) < 1 or not isinstance(shift, bool):
        raise InputError(f"{hub.DIFFUSION} must give a block_size, shift, and a mask_token that the tokenizer has")
    return BlockConfig(mask, size, shift)


def _with_overrides(trained: Prompting, system: str | None, raw: bool | None, has_template: bool) -> Prompting:
    """Return the prompting of training, changed as the user asks."""
    if raw is False and not has_template:
        raise InputError("The model has no chat template; leave out --no-raw")
    if raw is None and trained.templated and not has_template:
        raw = True
    changes: dict[str, object] = {}
    if raw is not None:
        changes = {"raw": raw, "prompt_format": None}
    if system is not None:
        changes |= {"system": replace_surrogates(system), "system_withheld": False}
    prompting = trained.model_copy(update=changes)
    if system and prompting.raw:
        advice = "give --no-raw, or put" if has_template else "put"
        raise InputError(f"A system message needs a chat template, and none is in use; {advice} its text in the prompt")
    return prompting
