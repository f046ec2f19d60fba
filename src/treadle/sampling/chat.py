"""A conversation with a trained model, through the built-in sampler."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from treadle import hub
from treadle.data.conversation import Conversation, Message
from treadle.data.encode import named_stops, positions_of
from treadle.data.formats import IN_FRONT, conversation_of
from treadle.data.media import Shelf
from treadle.data.parts import KINDS
from treadle.data.processor import FILES, Processor
from treadle.data.rows import BadRow, Row, mended
from treadle.data.sample import Media
from treadle.data.spans import Passage
from treadle.data.template import Template
from treadle.data.workers import Loader
from treadle.errors import InputError
from treadle.machine import cache_folder
from treadle.models.probe import probe
from treadle.models.swaps import fill_slots
from treadle.models.weights import SourceModel
from treadle.parallel import devices
from treadle.recipe.model import ModelSettings
from treadle.recipe.rl import SamplingSettings
from treadle.recipe.settings import KernelSettings
from treadle.sampling.blocks import BlockDecoder, Blocks
from treadle.sampling.blocks import Row as BlockRow
from treadle.sampling.decoder import decoder_of
from treadle.sampling.engine import Engine
from treadle.sampling.sampler import Request

ROWS = 32  # prompts that are answered at once
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Wishes:
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    # For a diffusion model.
    threshold: float | None = None
    steps: int | None = None

    @property
    def sampling(self) -> SamplingSettings:
        return SamplingSettings.model_construct(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int  # with the stop token
    passes: int  # of the model


class Chat:
    def __init__(
        self,
        name: str,
        trust_remote_code: bool,
        *,
        system: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        raw: bool = False,
    ) -> None:
        """`raw` continues the prompt as plain text, as is done for a model that has no chat template."""
        if precision not in PRECISIONS:
            raise InputError(f"The precision {precision} is not one of {', '.join(PRECISIONS)}")
        self.device = devices.claim(devices.kind_of(device), 0)
        folder = _find(ModelSettings(name=name))
        adapter = folder / "adapter_config.json"
        base = ModelSettings(name=str(folder), trust_remote_code=trust_remote_code)
        if adapter.is_file():
            config = json.loads(adapter.read_bytes())
            base = base.model_copy(
                update={"name": config["base_model_name_or_path"], "revision": config.get("revision")}
            )
        source, self.dtype = SourceModel.open(base), devices.compute_dtype(precision, self.device)
        own = hub.read_diffusion(folder)
        self.diffusion = hub.read_diffusion(source.folder) if own is None else own
        home = folder if (folder / "tokenizer_config.json").is_file() else hub.fetch(base, weights=False)
        self.tokenizer = hub.read_tokenizer(home, trust_remote_code)
        if adapter.is_file():  # it brings the rows of any tokens that were added
            grown = range(source.config.get_text_config().vocab_size, len(self.tokenizer))
            brings = config.get("trainable_token_indices") or config.get("modules_to_save")
            source = source.prepared(grown if brings else (), (folder / hub.QUANTISED).is_file())
        self.limit = positions_of(source.config)
        traits = probe(source.config, trust_remote_code, self.limit or 1, self.device)
        self.model = source.load_whole(self.dtype)
        for name in source.nf4:
            (weight := self.model.get_parameter(name).data).copy_(source.as_seen(name, weight))
        self.attention = fill_slots(self.model, traits, KernelSettings(), self.device, self.dtype).attention
        if self.diffusion:
            windows = (call.rule.window for call in traits.calls)
            whole = None if self.diffusion.get("block_size") else self.diffusion.get("max_length")
            self.limit = min(filter(None, [self.limit, whole, *windows]), default=None)
            if self.limit and isinstance(size := self.diffusion.get("block_size"), int) and 0 < size <= self.limit:
                self.limit -= self.limit % size  # the last block is decoded at its full width
        if adapter.is_file():
            from peft import PeftModel

            if not (folder / "adapter_model.safetensors").is_file():
                raise InputError(f"{folder} has no adapter_model.safetensors; other formats are pickles")
            adapted = PeftModel.from_pretrained(self.model, str(folder))
            if adapted.active_peft_config.is_prompt_learning:
                raise InputError(f"{folder} is a learned prompt, and only adapters of layers are supported")
            self.model = adapted.get_base_model()
        self.model.to(self.device).eval()
        self.stop_ids = named_stops(self.tokenizer, hub.read_generation_config(home, self.model.config))
        given = home / hub.TEMPLATE_ARGS
        variables, self.template = json.loads(given.read_bytes()) if given.is_file() else {}, None
        if self.tokenizer.chat_template and not raw:
            with _explaining():
                self.template = Template.probe(self.tokenizer, variables, [], [])
        elif system:
            raise InputError("A system message needs a chat template, and none is in use")
        self.messages = [Message("system", mended(system))] if system else []
        shelf = Shelf(hub.read_media(home), cache_folder())
        takes = home if any((home / name).is_file() for name in FILES) else source.folder
        self.loader = Loader(Processor(takes, trust_remote_code, shelf, self.template.shows if self.template else None))

    def answer(
        self, prompt: str, wishes: Wishes, show: Callable[[str], object] | None = None, media: Row | None = None
    ) -> Answer:
        """The conversation goes on. `show` gets the text so far, again and again; a diffusion model's has its masks.

        `media` has lists of `images`, `videos` and `audios`.
        """
        (answer,) = self._answers([turn := self._turn(prompt, media or {})], wishes, show)
        self.messages += [turn, Message("assistant", answer.text)]
        return answer

    def answer_each(self, prompts: Sequence[str], wishes: Wishes, media: Row | None = None) -> Iterator[Answer]:
        for start in range(0, len(prompts), ROWS):
            yield from self._answers(
                [self._turn(text, media or {}) for text in prompts[start : start + ROWS]], wishes, None
            )

    def _answers(self, turns: Sequence[Message], wishes: Wishes, show: Callable[[str], object] | None) -> list[Answer]:
        encoded, seed = list(map(self._encoded, turns)), int(torch.randint(2**62, ()))
        asked = [ids for ids, _ in encoded]
        limits = [min(wishes.max_tokens, (self.limit or 2**62) - len(ids)) for ids in asked]
        if self.diffusion:
            return self._by_blocks(asked, limits, seed, wishes, show)
        if wishes.threshold is not None or wishes.steps:
            raise InputError("A threshold and a number of steps are for diffusion models, and this is none")
        length = max(len(ids) + limit for ids, limit in zip(asked, limits, strict=True))
        decoder = decoder_of(self.model, self.attention, self.dtype, len(asked), length, self.loader)
        engine = Engine(decoder, len(asked), wishes.sampling, self.stop_ids)
        found = [
            engine.add(Request(ids, limit, seed + index, media=media))[0]
            for index, ((ids, media), limit) in enumerate(zip(encoded, limits, strict=True))
        ]
        while engine.busy:
            engine.step()
            if show:
                show(self._text(found[0].tokens))
        return [Answer(self._text(one.tokens), len(one.tokens), len(one.tokens)) for one in found]

    def _by_blocks(
        self, asked: list[list[int]], limits: list[int], seed: int, wishes: Wishes, show: Callable[[str], object] | None
    ) -> list[Answer]:
        settings = self.diffusion or {}
        mask = self.tokenizer.get_vocab().get(settings.get("mask_token", "<|mask|>"))
        size, shift = settings.get("block_size"), settings.get("shift")
        if mask is None or not isinstance(size, int | None) or (size or 1) < 1 or not isinstance(shift, bool):
            raise InputError(f"{hub.DIFFUSION} must give a block_size, shift, and a mask_token that the tokenizer has")
        if size and (wishes.steps or 1) > size:
            raise InputError(f"The number of steps must not exceed the block size, {size}")

        def watch(rows: list[BlockRow]) -> None:
            tokens = itertools.takewhile(lambda token: token not in self.stop_ids, rows[0].tokens[rows[0].prompt :])
            runs = ((masked, list(run)) for masked, run in itertools.groupby(tokens, lambda token: token == mask))
            if show:
                show("".join("\N{LIGHT SHADE}" * len(run) if masked else self._text(run) for masked, run in runs))

        threshold = BlockDecoder.threshold if wishes.threshold is None else wishes.threshold
        decoder = BlockDecoder(
            self.model, self.dtype, Blocks(mask, size, shift), self.stop_ids, wishes.sampling, threshold, wishes.steps
        )
        rows = decoder.decode(asked, limits, seed, watch)
        return [Answer(self._text(row.answer or []), len(row.answer or []) + row.stopped, row.passes) for row in rows]

    def _turn(self, prompt: str, media: Row) -> Message:
        row = {name: list(values) for name, values in media.items() if values} | {IN_FRONT: KINDS}
        with _explaining():
            return conversation_of(row, [Message("user", mended(prompt))]).messages[0]

    def _encoded(self, turn: Message) -> tuple[list[int], tuple[Media, ...]]:
        asked = Conversation((*self.messages, turn))
        with _explaining():
            if self.template is None and turn.media:
                raise BadRow("media need a chat template, and none is in use")
            text = self.template.render(asked, len(asked.messages)) if self.template else turn.content
            expanded = self.loader.processor.expand(Passage(text, (), asked.media), "", [])
            ids = self.tokenizer.encode(mended(expanded.passage.text), add_special_tokens=not self.template)
            if not 0 < len(ids) < (self.limit or math.inf):
                raise BadRow(f"it has {len(ids):,} tokens; this model takes from 1 to {self.limit or math.inf:,}")
            return list(ids), expanded.placed(ids)

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except BadRow as problem:
        raise InputError(f"The prompt: {problem}") from None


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
