"""A conversation with a trained model, through the built-in sampler."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.answer_rows import conversation_of
from treadle.data.formats.prompting import Prompting, Question
from treadle.data.media.loader import MediaLoader
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow, Row, replace_surrogates
from treadle.data.sample import Media
from treadle.parallel import devices
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError
from treadle.sampling.engine.block_decoder import BlockConfig
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import PRECISIONS, load_model
from treadle.sampling.sampler import Request, SamplingParams, complete

BATCH_SIZE = 32  # prompts that are answered at once

Show = Callable[[str], object]


@dataclass(frozen=True)
class GenerationOptions:
    """The options of `generate` that decide an answer."""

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
    passes: int  # forward passes


@dataclass(frozen=True)
class _EncodedPrompt:
    ids: list[int]
    media: tuple[Media, ...]


class Chat:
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
        self.device = devices.claim(devices.kind_of(device), 0)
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
        self.history: list[Message] = []

    def answer(
        self, prompt: str, options: GenerationOptions, show: Show | None = None, media: Row | None = None
    ) -> Answer:
        """Answer the next turn of the conversation. Without a chat template, each prompt stands alone.

        `show` gets the text so far, again and again; a diffusion model's has its masks. `media` has lists of `images`,
        `videos` and `audios`.
        """
        turn = _with_media(Question(Conversation((Message("user", replace_surrogates(prompt)),))), media)
        messages = (*self.history, *turn.conversation.messages)
        encoded = self._encode(Question(Conversation(messages)))
        (answer,) = self._answers([encoded], options, show)
        if self.prompting.templated:
            # With the think block that the prompt opened, the template treats the reasoning as it did in training.
            text = self.encoder.reasoning.prefill(encoded.ids) + answer.text
            self.history = [*messages, Message("assistant", text)]
        return answer

    def answer_each(
        self, questions: Sequence[Question], options: GenerationOptions, media: Row | None = None
    ) -> Iterator[Answer]:
        """Answer independent prompts, in batches."""
        for start in range(0, len(questions), BATCH_SIZE):
            batch = [self._encode(_with_media(question, media)) for question in questions[start : start + BATCH_SIZE]]
            yield from self._answers(batch, options, None)

    def _encode(self, question: Question) -> _EncodedPrompt:
        try:
            encoded = _EncodedPrompt(*self.encoder.encode_prompt(self.prompting.apply(question)))
        except BadRow as problem:
            raise InputError(f"{question.where}: {problem}") from None
        limit = self.max_length or math.inf
        if not 0 < len(encoded.ids) < limit:
            raise InputError(
                f"{question.where}: it has {len(encoded.ids):,} tokens; this model takes from 1 to {limit:,}"
            )
        return encoded

    def _answers(
        self, prompts: Sequence[_EncodedPrompt], options: GenerationOptions, show: Show | None
    ) -> list[Answer]:
        self._check_options(options)
        seed = int(torch.randint(2**62, ()))
        requests = [
            Request(
                prompt.ids,
                max_tokens=min(options.max_tokens, (self.max_length or 2**62) - len(prompt.ids)),
                seed=seed + index,
                params=options.params,
                stop_ids=self.encoder.stop_ids,
                media=prompt.media,
                on_tokens=(lambda _, partial: show(self._text(partial.tokens))) if show else None,
            )
            for index, prompt in enumerate(prompts)
        ]
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        sampler = build_engine(self.model, self.attend, self.dtype, len(requests), length, self.loader, self.blocks)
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
            return self.encoder.reasoning.decode(tokens)
        mask = self.blocks.mask
        pieces = []
        answer = (token for token in tokens if token not in self.encoder.stop_ids)
        for is_masked, group in itertools.groupby(answer, lambda token: token == mask):
            run = list(group)
            pieces.append("\N{LIGHT SHADE}" * len(run) if is_masked else self.encoder.reasoning.decode(run))
        return "".join(pieces)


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
