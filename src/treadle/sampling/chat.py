"""A conversation with a trained model, through the built-in sampler."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from treadle import hub
from treadle.errors import InputError, first_line
from treadle.models.probe import probe
from treadle.models.swaps import fill_slots
from treadle.models.weights import SourceModel
from treadle.parallel import devices
from treadle.recipe.rl import SamplingSettings
from treadle.recipe.settings import KernelSettings, ModelSettings
from treadle.sampling.decoder import decoder_of
from treadle.sampling.draw import GREEDY
from treadle.sampling.engine import Engine
from treadle.sampling.sampler import Request


class Chat:
    def __init__(
        self, name: str, trust_remote_code: bool, *, system: str | None = None, device: str = "auto", raw: bool = False
    ) -> None:
        """`raw` continues the prompt as plain text, as is done for a model that has no chat template."""
        self.device = devices.claim(devices.kind_of(device), 0)
        folder = _find(ModelSettings(name=name))
        adapter = folder / "adapter_config.json"
        base = ModelSettings(name=str(folder), trust_remote_code=trust_remote_code)
        if adapter.is_file():
            config = json.loads(adapter.read_bytes())
            base = base.model_copy(
                update={"name": config["base_model_name_or_path"], "revision": config.get("revision")}
            )
        source, self.dtype = SourceModel.open(base), devices.compute_dtype("auto", self.device)
        self.limit = getattr(source.config.get_text_config(), "max_position_embeddings", None)
        traits = probe(source.config, trust_remote_code, self.limit or 1, self.device)
        self.model = source.load_whole(self.dtype)
        self.attention = fill_slots(self.model, traits, KernelSettings(), self.device, self.dtype).attention
        if adapter.is_file():
            from peft import PeftModel

            if not (folder / "adapter_model.safetensors").is_file():
                raise InputError(f"{folder} has no adapter_model.safetensors; other formats are pickles")
            adapted = PeftModel.from_pretrained(self.model, str(folder))
            if adapted.active_peft_config.is_prompt_learning:
                raise InputError(f"{folder} is a learned prompt, and only adapters of layers are supported")
            self.model = adapted.get_base_model()
        self.model.to(self.device).eval()
        own = (folder / "tokenizer_config.json").is_file()
        home = folder if own else hub.fetch(base, weights=False)
        self.tokenizer = hub.read_tokenizer(home, trust_remote_code)
        named = hub.read_generation_config(home, self.model.config).eos_token_id
        stops = [self.tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
        self.stop_ids = [stop for stop in stops if stop is not None]
        given = home / hub.TEMPLATE_ARGS
        self.template_args = json.loads(given.read_bytes()) if given.is_file() else {}
        self.raw = raw or not self.tokenizer.chat_template
        if self.raw and system:
            raise InputError("A system message needs a chat template, and none is in use")
        self.messages = [{"role": "system", "content": system}] if system else []

    def answer(
        self, prompt: str, max_tokens: int, temperature: float, show: Callable[[str], None] | None = None
    ) -> str:
        """`show` gets the answer piece by piece, as it is made."""
        messages = [*self.messages, {"role": "user", "content": prompt}]
        text = prompt if self.raw else self._rendered(messages)
        ids = self.tokenizer.encode(text, add_special_tokens=self.raw)
        room = min(max_tokens, self.limit - len(ids)) if self.limit else max_tokens
        if not ids or room < 1:
            raise InputError(
                f"The prompt has {len(ids):,} tokens; this model takes from 1 to {self.limit or math.inf:,}"
            )
        decoder = decoder_of(self.model, self.attention, self.dtype, 1, len(ids) + room)
        engine = Engine(decoder, 1, SamplingSettings(temperature=temperature) if temperature else GREEDY, self.stop_ids)
        (completion,) = engine.add(Request(ids, room, seed=int(torch.randint(2**62, ()))))
        streamer, shown = _Streamer(self.tokenizer, show or len), 0
        while engine.busy:
            engine.step()
            streamer.put(torch.tensor(completion.tokens[shown:]))
            shown = len(completion.tokens)
        streamer.end()
        reply = str(self.tokenizer.decode(completion.tokens, skip_special_tokens=True))
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        return reply

    def _rendered(self, messages: list[dict[str, str]]) -> str:
        try:
            options = {"add_generation_prompt": True, "tokenize": False, **self.template_args}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {first_line(error)}") from None


def _find(model: ModelSettings) -> Path:
    folder = hub.fetch(model, weights=True)
    if (folder / "recipe.yaml").is_file() and not any(
        (folder / name).is_file() for name in ("config.json", "adapter_config.json")
    ):
        if not (folder / "model").is_dir():
            raise InputError(
                f"{folder} has no model yet; finish the run, or write a checkpoint out with `treadle export`"
            )
        return folder / "model"
    return folder


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)
