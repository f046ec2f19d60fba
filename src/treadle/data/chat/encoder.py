"""`Encoder`: a model's tokenizer, chat template, stop tokens and length limits, in one place."""

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import AddedToken

from treadle import hub
from treadle.data.chat.edited_templates import ignored_edits
from treadle.data.chat.frames import FrameCache
from treadle.data.chat.positions import USUAL_LENGTH, has_position_table, max_length_of, positions_of, uncounted_token
from treadle.data.chat.reasoning import ReasoningMarks
from treadle.data.chat.template import CHATML, ChatTemplate
from treadle.data.chat.template_probe import probe_template
from treadle.data.chat.tokenising import EncodedPassage, TextTokenizer, TokensNeeded
from treadle.data.formats.prompting import Prompting
from treadle.data.media.decoders import MediaStore
from treadle.data.media.processor import FILES, MediaProcessor
from treadle.data.media.support import MediaSupport
from treadle.data.messages.conversation import Conversation
from treadle.data.messages.passage import Passage, any_of
from treadle.data.rows import BadRow, check_text
from treadle.data.sample import Media
from treadle.hub import tekken
from treadle.recipe.sections.data import DataSettings, is_jinja
from treadle.recipe.sections.media import MediaSettings
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cache_folder

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
SPECIAL = re.compile(r"<\|.*\|>")


@dataclass(frozen=True)
class Encoder:
    """Turns messages and text into tokens. Training, rollouts, evaluation and `generate` all use it."""

    tokenizer: Any
    template: ChatTemplate | str  # or the reason why there is none, which is an error only once a row needs it
    processor: MediaProcessor
    stop_ids: list[int]  # the tokens that end generation
    start_ids: list[int]  # what the tokenizer puts before raw text, such as BOS
    special: re.Pattern[str]  # finds special tokens in text
    max_length: int
    vocabulary: int
    positions: int | None  # the longest sequence that the model was made for
    position_table: bool  # whether positions are looked up in a table, so that a longer sequence cannot even run
    uncounted: int | None = None  # RoBERTa's padding token, which has no position, so that no text may contain it
    mask: int | None = None  # diffusion's mask token, which no text may contain
    new_tokens: tuple[int, ...] = ()  # added tokens that the model has never seen

    @classmethod
    def load(cls, model: ModelSettings, data: DataSettings, media: MediaSettings | None = None) -> Self:
        """Build the encoder of a run. It adds the recipe's tokens and template to the model's tokenizer."""
        full_config = hub.model_config(model)
        config = full_config.get_text_config()
        tokenizer = hub.model_tokenizer(model)
        start_ids = start_ids_of(tokenizer)
        vocabulary = getattr(config, "vocab_size", None) or len(tokenizer)
        chosen_template = data.chat_template or (None if tokenizer.chat_template else data.fallback_template)
        texts = (*data.add_tokens, *(CHATML_TOKENS if chosen_template == "chatml" else ()))
        new_tokens = hub.tokens_of_adapter(model, tokenizer, vocabulary) + [
            token for text in texts for token in _add_token(tokenizer, text, bool(SPECIAL.fullmatch(text)), vocabulary)
        ]

        generation = hub.read_generation_config(hub.folder_with(model, "generation_config.json"), full_config)
        eos_ids = _named_stops(tokenizer, generation)
        stop_ids = [*eos_ids, *(_token_id(tokenizer, token, "data.stop_tokens") for token in data.stop_tokens)]
        stop_texts = list(data.stop_tokens)
        if chosen_template == "chatml":
            stop_texts.append(CHATML_TOKENS[1])
            tokenizer.chat_template = tokenizer.decode(start_ids) + CHATML
        elif chosen_template:
            tokenizer.chat_template = (
                chosen_template if is_jinja(chosen_template) else _read_template(Path(chosen_template))
            )
        template = _probe(tokenizer, data, chosen_template, eos_ids, stop_texts)
        folder = hub.folder_with(model, "*process*_config.json")
        media = hub.with_exports_processor(media or MediaSettings(), folder)
        media_store = MediaStore(media, Path(data.cache) if data.cache else cache_folder())
        support = MediaSupport.of(full_config)
        return cls._build(
            tokenizer,
            template,
            full_config,
            stop_ids=[*stop_ids, *_template_stops(template)],
            processor=MediaProcessor(folder, model.trust_remote_code, media_store, support, _shows(template)),
            max_length=max_length_of(data, full_config),
            new_tokens=tuple(dict.fromkeys(new_tokens)),
        )

    @classmethod
    def for_inference(
        cls,
        tokenizer: Any,
        folder: Path,
        config: Any,
        prompting: Prompting,
        *,
        weights_folder: Path,
        trust_remote_code: bool,
        media_dir: Path | None = None,
    ) -> Self:
        """Return the encoder of an export or a hub model, whose tokenizer is in `folder`.

        An export gets what its run had, and a hub model what a run would give it. Raise BadRow for a template that
        cannot be used.
        """
        for warning in ignored_edits(folder, prompting):
            terminal.say(f"warning: {warning}", err=True)
        stop_ids = _named_stops(tokenizer, hub.read_generation_config(folder, config))
        template: ChatTemplate | str = "the chat template is not in use"
        if prompting.templated:
            variables = hub.read_object(folder / hub.TEMPLATE_ARGS)
            template = probe_template(tokenizer, variables, stop_ids, escape=prompting.control_tokens == "text")
        is_export = (folder / hub.PROMPTING).is_file()
        if not is_export:  # an export's generation config already names all the stop tokens of its run
            stop_ids += _template_stops(template)
        media = hub.read_media(folder).model_copy(update={"dir": str(media_dir) if media_dir else None})
        processor_folder = folder if any((folder / file).is_file() for file in FILES) else weights_folder
        media_store = MediaStore(media, cache_folder())
        support = MediaSupport.of(config)
        processor = MediaProcessor(processor_folder, trust_remote_code, media_store, support, _shows(template))
        return cls._build(tokenizer, template, config, stop_ids, processor, positions_of(config) or USUAL_LENGTH)

    @classmethod
    def _build(
        cls,
        tokenizer: Any,
        template: ChatTemplate | str,
        config: Any,
        stop_ids: list[int],
        processor: MediaProcessor,
        max_length: int,
        new_tokens: tuple[int, ...] = (),
    ) -> Self:
        text_config = config.get_text_config()
        vocabulary = getattr(text_config, "vocab_size", None) or len(tokenizer)
        return cls(
            tokenizer=tokenizer,
            template=template,
            processor=processor,
            stop_ids=list(dict.fromkeys(stop_ids)),
            start_ids=start_ids_of(tokenizer),
            special=any_of(token.content for token in tokenizer.added_tokens_decoder.values() if token.special),
            max_length=max_length,
            vocabulary=max([vocabulary, *(token + 1 for token in new_tokens)]),
            positions=positions_of(config),
            position_table=has_position_table(config),
            uncounted=uncounted_token(config),
            new_tokens=new_tokens,
        )

    def with_mask(self, token: str) -> Self:
        """Return this encoder with diffusion's mask token, which is added to the tokenizer if it is new."""
        new = _add_token(self.tokenizer, token, True, self.vocabulary)
        mask = self.tokenizer.convert_tokens_to_ids(token)
        if mask in self.stop_ids:
            raise InputError(f"objective.mask_token: {token} is a stop token; choose another, such as <|mask|>")
        return replace(self, mask=mask, new_tokens=(*self.new_tokens, *new), vocabulary=max(self.vocabulary, mask + 1))

    def encode(self, passages: Iterable[tuple[Passage, TokensNeeded | None]]) -> Iterator[EncodedPassage]:
        """Tokenise passages. A long one may be tokenised only as far as it is needed."""
        return self.text_tokenizer.encode(passages, self.max_length)

    def prompt_passage(self, prompt: str | Conversation) -> Passage:
        """Return all that comes before an answer, as text."""
        if isinstance(prompt, str):
            return Passage(prompt)
        template = self._template()
        self.processor.check(prompt.media)
        conversation = template.adapt(prompt)
        return Passage(template.render(conversation, len(conversation.messages)), (), conversation.media)

    def encode_prompt(self, prompt: str | Conversation) -> tuple[list[int], tuple[Media, ...]]:
        """Return all that comes before an answer as tokens, and the media at their places among them.

        Raise BadRow if the template or the processor refuses the prompt.
        """
        passage = self.prompt_passage(prompt)
        check_text(passage.text)
        if isinstance(prompt, str):
            ids = TextTokenizer(self.tokenizer).ids(prompt)
            has_start = ids[: len(self.start_ids)] == self.start_ids
            return (ids if has_start else [*self.start_ids, *ids]), ()
        expanded = self.processor.expand(passage, "", [])
        ids = self.text_tokenizer.ids(expanded.passage.text)
        return ids, expanded.placed(ids)

    def prompt_ids(self, prompt: str | Conversation) -> list[int]:
        """Return all that comes before an answer, as tokens."""
        return self.encode_prompt(prompt)[0]

    def started(self, raw: EncodedPassage) -> EncodedPassage:
        """Put `start_ids` before raw text, unless it begins with them already."""
        if raw.ids[: len(self.start_ids)].tolist() == self.start_ids:
            return raw
        ids = np.concatenate([self.start_ids, raw.ids], dtype=np.int32)
        return replace(raw, ids=ids, weights=np.pad(raw.weights, (len(self.start_ids), 0)))

    def enclose(self, raw: EncodedPassage) -> EncodedPassage:
        """Put `start_ids` before raw text and a supervised EOS after it, unless it has them already."""
        if not self.stop_ids:
            raise InputError("the model names no EOS token to end raw text with; name one in data.stop_tokens")
        with_start = self.started(raw)
        if raw.ids[-1:].tolist() == self.stop_ids[:1] and raw.weights[-1]:
            return with_start
        ids = np.append(with_start.ids, np.int32(self.stop_ids[0]))
        return replace(with_start, ids=ids, weights=np.append(with_start.weights, np.float32(1)))

    @property
    def text_tokenizer(self) -> TextTokenizer:
        return (
            self.template.text_tokenizer if isinstance(self.template, ChatTemplate) else TextTokenizer(self.tokenizer)
        )

    @functools.cached_property
    def reasoning(self) -> ReasoningMarks:
        """The marks around the model's reasoning, for reading it from sampled tokens."""
        return self.template.reasoning if isinstance(self.template, ChatTemplate) else ReasoningMarks(self.tokenizer)

    @property
    def prints_calls(self) -> bool:
        """Whether the chat template prints tool calls and their results."""
        return isinstance(self.template, ChatTemplate) and self.template.prints_calls

    @functools.cached_property
    def frames(self) -> FrameCache:
        assert isinstance(self.template, ChatTemplate)
        return FrameCache(self.template)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of everything in the encoder that a sample depends on. It is part of the token cache's key."""
        tokenizer = self.tokenizer
        processor = self.processor
        vocabulary = (
            tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        )
        template = {} if isinstance(self.template, str) else vars(self.template)
        public = {name: value for name, value in (vars(self) | template).items() if not name.startswith("_")}
        plain: dict[str, Any] = {k: v for k, v in public.items() if isinstance(v, int | str | list | tuple | dict)}
        plain["controls"] = template.get("controls")
        files = [path.read_text() for name in FILES if (path := processor.folder / name).is_file()]
        contents = [
            type(tokenizer).__name__,
            vocabulary,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            plain,
            files,
            [processor.support.kinds, processor.support.two_way],
        ]
        settings = processor.media_store.settings.model_dump(mode="json", exclude={"dir"})
        return hashlib.sha256(json.dumps([contents, settings], default=str).encode()).hexdigest()

    def _template(self) -> ChatTemplate:
        if isinstance(self.template, str):
            raise BadRow(f"this is a conversation, but {self.template}")
        return self.template


def _add_token(tokenizer: Any, token: str, special: bool, vocabulary: int) -> list[int]:
    """Add a token to the tokenizer. Return its id in a list if the model has never seen it, and otherwise []."""
    if (known := tokenizer.get_vocab().get(token)) is not None:
        return [known] if known >= vocabulary else []
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)], special_tokens=special)
    return [tokenizer.convert_tokens_to_ids(token)]


def start_ids_of(tokenizer: Any) -> list[int]:
    """Return the tokens that the tokenizer puts before a text."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    with_special = tokenizer.encode("a")
    return list(with_special[: with_special.index(bare[0])]) if bare and bare[0] in with_special else []


def _shows(template: ChatTemplate | str) -> Callable[[str | None], str] | None:
    return template.shows if isinstance(template, ChatTemplate) else None


def _template_stops(template: ChatTemplate | str) -> list[int]:
    """Return the tokens with which the chat template ends an answer."""
    if isinstance(template, str):
        return []
    stops = [stop for stop in template.stops if stop not in template.inner_stops]
    return [template.tokenizer.encode(stop, add_special_tokens=False)[-1] for stop in stops]


def _named_stops(tokenizer: Any, generation_config: Any) -> list[int]:
    """Return the EOS tokens that the tokenizer and the generation config name."""
    named = generation_config.eos_token_id
    stops = [tokenizer.eos_token_id, *(named if isinstance(named, list | tuple) else [named])]
    return [stop for stop in stops if stop is not None and stop >= 0 and tokenizer.decode([stop])]


def _token_id(tokenizer: Any, token: str, key: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 or tokenizer.decode(ids).strip() != token.strip():
        raise InputError(
            f"{key}: {token!r} is not one token of this model; name one that is, or put it in data.add_tokens"
        )
    return int(ids[0])


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not UTF-8 text")
        raise InputError(f"data.chat_template: {path}: {reason}; give chatml or a Jinja file") from None


def _probe(
    tokenizer: Any, data: DataSettings, chosen_template: str | None, stop_ids: list[int], stop_texts: list[str]
) -> ChatTemplate | str:
    """Probe the chat template. If the model's own is unusable, return the reason. If the recipe's is, raise."""
    for name in data.template_args:
        if name == "messages" or name in inspect.signature(tokenizer.apply_chat_template).parameters:
            raise InputError(f"data.template_args: {name} is not a template's variable, and cannot be set; remove it")
    try:
        if not tokenizer.chat_template:
            raise BadRow("the file is empty" if chosen_template else "the model has no chat template")
        return probe_template(tokenizer, data.template_args, stop_ids, stop_texts, data.control_tokens == "text")
    except BadRow as problem:
        if chosen_template:
            raise InputError(
                f"data.chat_template: {'its text' if is_jinja(chosen_template) else chosen_template}: {problem}"
            ) from None
        advice = "" if tokenizer.chat_template else tekken.template_advice(Path(tokenizer.name_or_path))
        return f"{problem}; {advice}set data.chat_template to chatml or a Jinja file"
