"""A conversation with a trained model, through the built-in sampler."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from treadle.data.formats.answer_rows import conversation_of
from treadle.data.formats.prompting import Question
from treadle.data.messages.conversation import Conversation, Message
from treadle.data.rows import BadRow, Row, replace_surrogates
from treadle.data.sample import Media
from treadle.runtime.errors import InputError
from treadle.sampling.prompted_model import PromptedModel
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
    """Answers prompts, and remembers the turns of a conversation."""

    def __init__(self, model: PromptedModel) -> None:
        self.model = model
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
        if self.model.prompting.templated:
            # With the think block that the prompt opened, the template treats the reasoning as it did in training.
            text = self.model.encoder.reasoning.prefill(encoded.ids) + answer.text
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
            encoded = _EncodedPrompt(*self.model.encoder.encode_prompt(self.model.prompting.apply(question)))
        except BadRow as problem:
            raise InputError(f"{question.where}: {problem}") from None
        limit = self.model.max_length or math.inf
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
                max_tokens=min(options.max_tokens, (self.model.max_length or 2**62) - len(prompt.ids)),
                seed=seed + index,
                params=options.params,
                stop_ids=self.model.encoder.stop_ids,
                media=prompt.media,
                on_tokens=(lambda _, partial: show(self._text(partial.tokens))) if show else None,
            )
            for index, prompt in enumerate(prompts)
        ]
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        sampler = self.model.engine(len(requests), length)
        return [
            Answer(self._text(completion.tokens), len(completion.tokens), completion.passes or len(completion.tokens))
            for (completion,) in complete(sampler, requests)
        ]

    def _check_options(self, options: GenerationOptions) -> None:
        if not self.model.blocks:
            if options.threshold is not None or options.steps:
                raise InputError("A threshold and a number of steps are for diffusion models, and this is none")
        elif self.model.blocks.size and (options.steps or 1) > self.model.blocks.size:
            raise InputError(f"The number of steps must not exceed the block size, {self.model.blocks.size}")

    def _text(self, tokens: Sequence[int]) -> str:
        """Return an answer's text. A diffusion model's masks are shown as shaded cells."""
        if not self.model.blocks:
            return self.model.encoder.reasoning.decode(tokens)
        mask = self.model.blocks.mask
        pieces = []
        answer = (token for token in tokens if token not in self.model.encoder.stop_ids)
        for is_masked, group in itertools.groupby(answer, lambda token: token == mask):
            run = list(group)
            pieces.append("\N{LIGHT SHADE}" * len(run) if is_masked else self.model.encoder.reasoning.decode(run))
        return "".join(pieces)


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
