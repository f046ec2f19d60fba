"""`ServedModel`: all that a server knows of a model besides its sampler, and the way from a call to a `Request`."""

import functools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.tool_calls import ToolCallParser
from treadle.data.formats.prompting import Prompting
from treadle.data.messages.conversation import Conversation
from treadle.data.rows import BadRow, check_text
from treadle.data.sample import Media
from treadle.sampling.sampler import Request
from treadle.sampling.token_text import TokenText
from treadle.serving.calls import Call
from treadle.serving.errors import ApiError, invalid
from treadle.serving.limits import Limits
from treadle.serving.media import MediaSources, without_paths

CHARACTERS_PER_TOKEN = 4  # in usual text. A prompt with more than this for each place in the context is suspect
DIFFUSION_TOKENS = 256  # the default answer of a diffusion model, which pays for tokens that it does not use
CUT_TOKENS = 64  # more than cutting a text can add to its tokens


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model's encoder, prompting and limits. Any number of handlers and threads may share one."""

    encoder: Encoder
    max_length: int  # of a prompt with its answer
    name: str = "policy"
    prompting: Prompting = field(default_factory=Prompting)
    limits: Limits = field(default_factory=Limits)
    media_sources: MediaSources = field(default_factory=MediaSources)
    mask: int | None = None  # a diffusion model's mask token
    length_setting: str | None = None  # the setting that makes `max_length` shorter than the model's context
    created: int = field(default_factory=lambda: int(time.time()))

    @functools.cached_property
    def parser(self) -> ToolCallParser | str:
        """The reader of tool calls, or the reason why this model has none."""
        if not self.prompting.templated:
            return "the model was trained without a chat template, and tools need one"
        try:
            return ToolCallParser.for_template(self.encoder)
        except BadRow as problem:
            return str(problem)

    @functools.cached_property
    def shows_calls(self) -> bool:
        """Whether earlier tool calls reach the prompt. Some templates print them in a form that no parser reads."""
        return not isinstance(self.parser, str) or self.encoder.prints_calls

    @functools.cached_property
    def token_text(self) -> TokenText:
        return TokenText(self.encoder.tokenizer)

    def encode(
        self, prompt: Conversation | str | list[int], key: str = "messages"
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Return a prompt's tokens and media. It blocks, so call it in a thread. `key` names the prompt in errors."""
        if isinstance(prompt, list):
            return prompt, ()
        try:
            self._refuse_huge(self.encoder.prompt_passage(prompt).text, key)
            ids, media = self.encoder.encode_prompt(prompt)
        except BadRow as problem:
            raise invalid(key, without_paths(str(problem), prompt)) from None
        except RecursionError:
            raise invalid(key, "a tool call's arguments are nested too deep") from None
        if self.mask is not None and (media or self.mask in ids):
            raise invalid(key, "a diffusion model takes text only, and none that holds its mask token")
        return ids, media

    def request(self, call: Call, prompt: Sequence[int], media: tuple[Media, ...] = ()) -> Request:
        """Return the sampler's request for a call whose prompt has these tokens. Refuse one that does not fit."""
        if not prompt:
            raise invalid(call.prompt_key, "it has no tokens")
        if call.tool_choice.required:
            prompt = [*prompt, *self._end_of_reasoning(prompt), *self.answer_start(call)]
        max_tokens = call.max_tokens
        if max_tokens is None:
            room = max(self.max_length - len(prompt), 1)
            max_tokens = room if self.mask is None else min(room, DIFFUSION_TOKENS)
        self.check_length(len(prompt), call.prompt_key, max_tokens)
        return Request(
            prompt,
            max_tokens=max_tokens,
            seed=secrets.randbits(62) if call.seed is None else call.seed,
            count=call.count,
            params=call.params,
            stop_ids=(*(() if call.ignore_eos else self.encoder.stop_ids), *call.stop_ids),
            stop_strings=call.stop_strings,
            media=media,
            top_log_probs=call.top_log_probs or 0,
            score_prompt=call.echo and (call.top_log_probs is not None or not max_tokens),
        )

    def answer_start(self, call: Call) -> list[int]:
        """Return the tokens with which a demanded tool call begins. They end the prompt, and the model goes on."""
        if not call.tool_choice.required or isinstance(self.parser, str):
            return []
        return self.encoder.text_tokenizer.ids(self.parser.call_start(call.tool_choice.name))

    def check_length(self, prompt_tokens: int, key: str, max_tokens: int = 0) -> None:
        """Refuse a prompt that does not fit in the context together with its answer."""
        if prompt_tokens + max_tokens > self.max_length:
            raise self._too_long(str(prompt_tokens), key, max_tokens if prompt_tokens < self.max_length else 0)

    def _too_long(self, prompt_tokens: str, key: str, max_tokens: int = 0) -> ApiError:
        answer = f", and its answer may have {max_tokens}" if max_tokens else ""
        remedies = [f"Shorten the {key}"]
        if max_tokens:
            remedies.append("lower max_tokens")
        if self.length_setting:
            remedies.append(f"raise {self.length_setting}")
        # Agent frameworks look for the first sentence, which is OpenAI's.
        message = (
            f"This model's maximum context length is {self.max_length} tokens. "
            f"The prompt has {prompt_tokens} tokens{answer}. {', or '.join(remedies)}."
        )
        return ApiError(400, message, param=key, code="context_length_exceeded")

    def _refuse_huge(self, text: str, key: str) -> None:
        """Refuse a text whose beginning alone overflows the context, without tokenising the rest."""
        size = CHARACTERS_PER_TOKEN * (self.max_length + CUT_TOKENS)
        while size < len(text):
            check_text(text[:size])
            if len(self.encoder.text_tokenizer.ids(text[:size])) > self.max_length + CUT_TOKENS:
                raise self._too_long("more", key)
            size *= 2

    def _end_of_reasoning(self, prompt: Sequence[int]) -> list[int]:
        """Return the tokens that close a think block which the prompt has opened."""
        marks = self.encoder.reasoning
        return self.encoder.text_tokenizer.ids(f"\n{marks.closing}\n\n") if marks.prefill(prompt) else []
