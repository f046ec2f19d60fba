"""A conversation with a trained model, through transformers' own `generate`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig, TextStreamer

from treadle import hub
from treadle.errors import InputError, first_line
from treadle.models.weights import SourceModel
from treadle.parallel import devices
from treadle.recipe.settings import ModelSettings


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
        self.model = SourceModel.open(base).load_whole(devices.compute_dtype("auto", self.device))
        if adapter.is_file():
            from peft import PeftModel

            if not (folder / "adapter_model.safetensors").is_file():
                raise InputError(f"{folder} has no adapter_model.safetensors; other formats are pickles")
            self.model = PeftModel.from_pretrained(self.model, str(folder))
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
        ids = self.tokenizer(text, add_special_tokens=self.raw, return_tensors="pt").input_ids.to(self.device)
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        room = limit - ids.shape[1] if limit else max_tokens
        if not ids.numel() or room < 1:
            raise InputError(f"The prompt has {ids.shape[1]:,} tokens; this model takes from 1 to {limit:,}")
        sampling = (
            {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
            if temperature
            else {"do_sample": False}
        )
        settings = GenerationConfig(
            max_new_tokens=min(max_tokens, room),
            eos_token_id=self.stop_ids or None,
            pad_token_id=self.stop_ids[0] if self.stop_ids else None,
            **sampling,
        )
        output = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=settings,
            streamer=_Streamer(self.tokenizer, show) if show else None,
        )
        reply = str(self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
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
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)
