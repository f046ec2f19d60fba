"""A conversation with a trained model, through the built-in sampler."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from treadle import hub
from treadle.data.chat.encoder import encode_prompt, encode_raw_prompt, named_stops
from treadle.data.chat.reasoning import ReasoningMarks
from treadle.data.chat.template import Template
from treadle.data.formats.answer_rows import conversation_of
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.media.decoders import MediaStore
from treadle.data.media.processor import FILES, Processor
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow, Row, mended
from treadle.data.sample import Media
from treadle.data.workers import Loader
from treadle.parallel import devices
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cache_folder
from treadle.sampling.engine.block_decoder import BlockConfig
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import PRECISIONS, load_model
from treadle.sampling.sampler import Request, SamplingParams, complete

ROWS = 32  # prompts that are answered at once

Show = Callable[[str], object]


@dataclass(frozen=True)
class GenerationOptions:
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    # For a diffusion model.
    threshold: float | None = None
    steps: int | None = None

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            threshold=SamplingParams.threshold if self.threshold is None else self.threshold,
            block_passes=self.steps,
        )


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int  # with the stop token
    passes: int  # of the model


@dataclass(frozen=True)
class _Encoded:
    ids: list[int]
    media: tuple[Media, ...]


class Chat:
    """It asks a model as the model was asked in training, if its folder records that."""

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
        self.device = devices.claim(devices.kind_of(device), 0)
        folder = hub.fetch(ModelSettings(name=name), weights=True)
        if (folder / "recipe.yaml").is_file() and (folder / "model").is_dir():
            folder /= "model"
        loaded = load_model(folder, trust_remote_code, self.device, precision)
        self.model = loaded.model
        self.attention = loaded.attention
        self.dtype = loaded.dtype
        self.tokenizer = loaded.tokenizer
        self.blocks = _block_config(loaded.diffusion, self.tokenizer) if loaded.diffusion else None
        self.limit = loaded.max_length

        home = loaded.tokenizer_folder
        self.stop_ids = named_stops(self.tokenizer, hub.read_generation_config(home, self.model.config))
        trained = prompting or Prompting.read(home) or Prompting()
        self.prompting = _chosen_prompting(trained, system, raw, bool(self.tokenizer.chat_template))
        self.template = self._probe_template(home) if self.prompting.templated else None
        self.reasoning = self.template.reasoning if self.template else ReasoningMarks(self.tokenizer)
        self.history: list[Message] = []

        limits = hub.read_media(home).model_copy(update={"dir": str(media_dir) if media_dir else None})
        processor_folder = home if any((home / file).is_file() for file in FILES) else loaded.weights_folder
        shows = self.template.shows if self.template else None
        self.loader = Loader(Processor(processor_folder, trust_remote_code, MediaStore(limits, cache_folder()), shows))

    def answer(
        self, prompt: str, options: GenerationOptions, show: Show | None = None, media: Row | None = None
    ) -> Answer:
        """Answer the next turn of the conversation. Without a chat template, each prompt stands alone.

        `show` gets the text so far, again and again; a diffusion model's has its masks. `media` has lists of `images`,
        `videos` and `audios`.
        """
        turn = _with_media(Question(Conversation((Message("user", mended(prompt)),))), media)
        messages = (*self.history, *turn.conversation.messages)
        encoded = self._encode(Question(Conversation(messages)))
        (answer,) = self._answers([encoded], options, show)
        if self.template:
            # With the think block that the prompt opened, the template treats the reasoning as it did in training.
            self.history = [*messages, Message("assistant", self.reasoning.prefill(encoded.ids) + answer.text)]
        return answer

    def answer_each(
        self, questions: Sequence[Question], options: GenerationOptions, media: Row | None = None
    ) -> Iterator[Answer]:
        """Answer independent prompts, in batches."""
        for start in range(0, len(questions), ROWS):
            batch = [self._encode(_with_media(question, media)) for question in questions[start : start + ROWS]]
            yield from self._answers(batch, options, None)

    def _probe_template(self, folder: Path) -> Template:
        variables = hub.read_object(folder / hub.TEMPLATE_ARGS)
        escape = self.prompting.control_tokens == "text"
        try:
            return Template.probe(self.tokenizer, variables, self.stop_ids, escape=escape)
        except BadRow as problem:
            raise InputError(f"{folder}: {problem}; to do without the template, give --raw") from None

    def _encode(self, question: Question) -> _Encoded:
        try:
            asked = self.prompting.apply(question)
            if isinstance(asked, str):
                encoded = _Encoded(encode_raw_prompt(asked, self.tokenizer), ())
            else:
                assert self.template
                encoded = _Encoded(*encode_prompt(asked, self.template, self.loader.processor))
        except BadRow as problem:
            raise InputError(f"{question.where}: {problem}") from None
        limit = self.limit or math.inf
        if not 0 < len(encoded.ids) < limit:
            raise InputError(
                f"{question.where}: it has {len(encoded.ids):,} tokens; this model takes from 1 to {limit:,}"
            )
        return encoded

    def _answers(self, prompts: Sequence[_Encoded], options: GenerationOptions, show: Show | None) -> list[Answer]:
        self._check_options(options)
        seed = int(torch.randint(2**62, ()))
        requests = [
            Request(
                prompt.ids,
                max_tokens=min(options.max_tokens, (self.limit or 2**62) - len(prompt.ids)),
                seed=seed + index,
                params=options.params,
                stop_ids=self.stop_ids,
                media=prompt.media,
                on_tokens=(lambda _, tokens: show(self._text(tokens))) if show else None,
            )
            for index, prompt in enumerate(prompts)
        ]
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        sampler = build_engine(self.model, self.attention, self.dtype, len(requests), length, self.loader, self.blocks)
        return [
            Answer(self._text(completion.tokens), len(completion.tokens), completion.passes or len(completion.tokens))
            for (completion,) in complete(sampler, requests)
        ]

    def _check_options(self, options: GenerationOptions) -> None:
        if not self.blocks:
            if options.threshold is not None or options.steps:
                raise InputError("A threshold and a number of steps are for diffusion models, and this is none")
        elif self.blocks.size and (options.steps or 1) > self.blocks.size:
            raise InputError(f"The number of steps must not exceed the block size, {self.blocks.size}")

    def _text(self, tokens: Sequence[int]) -> str:
        """Return an answer's text. A diffusion model's masks are shown as shaded cells."""
        if not self.blocks:
            return self.reasoning.decode(tokens)
        mask = self.blocks.mask
        pieces = []
        answer = (token for token in tokens if token not in self.stop_ids)
        for is_masked, group in itertools.groupby(answer, lambda token: token == mask):
            run = list(group)
            pieces.append("\N{LIGHT SHADE}" * len(run) if is_masked else self.reasoning.decode(run))
        return "".join(pieces)


def _block_config(settings: dict[str, Any], tokenizer: Any) -> BlockConfig:
    mask = tokenizer.get_vocab().get(settings.get("mask_token", "<|mask|>"))
    size = settings.get("block_size")
    shift = settings.get("shift")
    if mask is None or not isinstance(size, int | None) or (size or 1) < 1 or not isinstance(shift, bool):
        raise InputError(f"{hub.DIFFUSION} must give a block_size, shift, and a mask_token that the tokenizer has")
    return BlockConfig(mask, size, shift)


def _chosen_prompting(trained: Prompting, system: str | None, raw: bool | None, has_template: bool) -> Prompting:
    """Return the prompting of training, changed as the user asks."""
    if raw is False and not has_template:
        raise InputError("The model has no chat template; leave out --no-raw")
    if raw is None and trained.templated and not has_template:
        raw = True
    changes: dict[str, object] = {}
    if raw is not None:
        changes = {"raw": raw, "prompt_format": None}
    if system is not None:
        changes |= {"system": mended(system), "system_withheld": False}
    chosen = trained.model_copy(update=changes)
    if system and chosen.raw:
        advice = "give --no-raw, or put" if has_template else "put"
        raise InputError(f"A system message needs a chat template, and none is in use; {advice} its text in the prompt")
    return chosen


def _with_media(question: Question, media: Row | None) -> Question:
    """Put images, videos and sounds where the text has their placeholders, or else before it."""
    row = {name: list(values) for name, values in (media or {}).items() if values}
    if not row:
        return question
    try:
        messages = conversation_of(row, list(question.conversation.messages)).messages
    except BadRow as problem:
        raise InputError(f"{question.where}: {problem}") from None
    return replace(question, conversation=replace(question.conversation, messages=messages))
