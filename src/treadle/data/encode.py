"""A model's tokenizer, template and limits, and the step from text with spans to tokens with weights."""

import functools
import hashlib
import inspect
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import AddedToken

from treadle import hub
from treadle.data.conversation import Conversation
from treadle.data.frames import Frames
from treadle.data.media import Shelf
from treadle.data.processor import FILES, Processor
from treadle.data.rows import BadRow, check_text
from treadle.data.spans import Passage, Span
from treadle.data.template import CHATML, Template, any_of
from treadle.errors import InputError
from treadle.machine import cache_folder
from treadle.recipe.data import DataSettings, is_jinja
from treadle.recipe.media import MediaSettings
from treadle.recipe.model import ModelSettings

USUAL_LENGTH = 4096
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
SPECIAL = re.compile(r"<\|.*\|>")
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
# A config with one of these computes its positions; any other is taken to look them up in a table.
COMPUTED_POSITION_KEYS = ("rope_parameters", "rope_theta", "rotary_dim", "rotary_pct", "alibi")


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: list[int]
    weights: NDArray[np.float32]  # [length], unshifted
    merged: bool  # a token lies across the start of a span


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    template: Template | str  # or why there is none, which matters only once a row needs it
    processor: Processor
    stop_ids: list[int]
    start_ids: list[int]  # what the tokenizer puts before raw text
    special: re.Pattern[str]  # finds special tokens in text
    max_length: int
    vocabulary: int
    positions: int | None  # the longest sequence that the model was made for
    position_table: bool  # a longer one would not even run
    mask: int | None = None  # diffusion's token, which no text may hold
    new_tokens: tuple[int, ...] = ()  # those that the model has never seen

    @classmethod
    def load(cls, model: ModelSettings, data: DataSettings, media: MediaSettings | None = None) -> Self:
        folder = hub.fetch(model, weights=False)
        whole = hub.read_config(folder, model.trust_remote_code)
        config = whole.get_text_config()
        tokenizer = hub.read_tokenizer(folder, model.trust_remote_code)
        start_ids, vocabulary = _start_ids(tokenizer), getattr(config, "vocab_size", None) or len(tokenizer)
        wanted = data.chat_template or (None if tokenizer.chat_template else data.fallback_template)
        texts = (*data.add_tokens, *(CHATML_TOKENS if wanted == "chatml" else ()))
        new = [token for text in texts for token in _add(tokenizer, text, bool(SPECIAL.fullmatch(text)), vocabulary)]
        added = tokenizer.added_tokens_decoder
        special = [token.content for token in added.values() if token.special]

        stop_ids = named_stops(tokenizer, hub.read_generation_config(folder, whole))
        # Ordinary text may stop generation, but it also stands between turns, so it cannot tell where an answer ends.
        stops = [tokenizer.decode([i]).strip() for i in stop_ids if i in added]
        stops += filter(str.strip, data.stop_tokens)
        stop_ids += [_token_id(tokenizer, token, "data.stop_tokens") for token in data.stop_tokens]
        if wanted == "chatml":
            stops.append(CHATML_TOKENS[1])
            tokenizer.chat_template = tokenizer.decode(start_ids) + CHATML
        elif wanted:
            tokenizer.chat_template = wanted if is_jinja(wanted) else _read_template(Path(wanted))
        template = _probe(tokenizer, data, wanted, [stop for stop in stops if stop], special)
        if isinstance(template, Template):
            stop_ids += [tokenizer.encode(stop, add_special_tokens=False)[-1] for stop in template.stops]

        return cls(
            tokenizer=tokenizer,
            template=template,
            processor=Processor(
                folder,
                model.trust_remote_code,
                Shelf(media or MediaSettings(), Path(data.cache) if data.cache else cache_folder()),
                template.shows if isinstance(template, Template) else None,
            ),
            stop_ids=list(dict.fromkeys(stop_ids)),
            start_ids=start_ids,
            special=any_of(special),
            max_length=max_length_of(data, whole),
            vocabulary=max([vocabulary, *(token + 1 for token in new)]),
            positions=positions_of(whole),
            position_table=not any(getattr(config, key, None) for key in COMPUTED_POSITION_KEYS),
            new_tokens=tuple(dict.fromkeys(new)),
        )

    def with_mask(self, token: str) -> Self:
        new, mask = _add(self.tokenizer, token, True, self.vocabulary), self.tokenizer.convert_tokens_to_ids(token)
        if mask in self.stop_ids:
            raise InputError(f"objective.mask_token: {token} is a stop token")
        return replace(self, mask=mask, new_tokens=(*self.new_tokens, *new), vocabulary=max(self.vocabulary, mask + 1))

    def encode(self, passages: Sequence[Passage]) -> Iterator[Encoded]:
        """Tokenise each text once, whole. A token is supervised if any of its characters is."""
        if not passages:
            return
        texts = [passage.text for passage in passages]
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for index, (passage, ids) in enumerate(zip(passages, batch["input_ids"], strict=True)):
            weights, merged = np.zeros(len(ids), dtype=np.float32), False
            for span in passage.spans:
                if batch.encodings:
                    first, end, across = _by_offsets(batch.encodings[index].token_to_chars, len(ids), span)
                else:
                    first, across = self._shared(ids, passage.text[: span.start])
                    end = sum(self._shared(ids, passage.text[: span.end]))
                weights[first:end] = span.weight
                merged |= across
            yield Encoded(ids, weights, merged)

    def prompt_passage(self, asked: str | Conversation) -> Passage:
        """All that comes before an answer."""
        if isinstance(asked, str):
            return Passage(asked, ())
        if isinstance(self.template, str):
            raise BadRow(f"this is a conversation, but {self.template}")
        self.processor.check(asked.media)
        return Passage(self.template.render(asked, len(asked.messages)), (), asked.media)

    def prompt_ids(self, asked: str | Conversation) -> list[int]:
        passage = self.processor.expand(self.prompt_passage(asked), "", []).passage
        check_text(passage.text)
        (encoded,) = self.encode([passage])
        return self.started(encoded.ids) if isinstance(asked, str) else encoded.ids

    def started(self, ids: list[int]) -> list[int]:
        """Raw text gets the tokenizer's own start, once."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else [*self.start_ids, *ids]

    @property
    def prints_calls(self) -> bool:
        """Whether the chat template prints tool calls and their results."""
        return isinstance(self.template, Template) and self.template.prints_calls

    @functools.cached_property
    def frames(self) -> Frames:
        assert isinstance(self.template, Template)
        return Frames(self.template)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all in it that a sample depends on."""
        tokenizer, processor = self.tokenizer, self.processor
        words = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        template = {} if isinstance(self.template, str) else vars(self.template)
        plain = {k: v for k, v in (vars(self) | template).items() if isinstance(v, int | str | list | tuple | dict)}
        files = [path.read_text() for name in FILES if (path := processor.folder / name).is_file()]
        given = [type(tokenizer).__name__, words, tokenizer.chat_template, tokenizer.special_tokens_map, plain, files]
        settings = processor.shelf.settings.model_dump(mode="json", exclude={"dir"})
        return hashlib.sha256(json.dumps([given, settings], default=str).encode()).hexdigest()

    def enclose(self, raw: Encoded) -> Encoded:
        """Give text that no template wrote the tokenizer's own start, and a supervised EOS, each only once."""
        if not self.stop_ids:
            raise InputError("the model names no EOS token to end raw text with; name one in data.stop_tokens")
        start = [] if raw.ids[: len(self.start_ids)] == self.start_ids else self.start_ids
        end = [] if raw.ids[-1:] == self.stop_ids[:1] and raw.weights[-1] else self.stop_ids[:1]
        weights = np.concatenate([np.zeros(len(start)), raw.weights, np.ones(len(end))], dtype=np.float32)
        return Encoded([*start, *raw.ids, *end], weights, raw.merged)

    def _shared(self, ids: list[int], prefix: str) -> tuple[int, bool]:
        """Without offsets: how many tokens the text shares with a prefix of it, and whether the prefix has more."""
        own = self.tokenizer.encode(prefix, add_special_tokens=False, verbose=False)
        count = next((i for i, (a, b) in enumerate(zip(ids, own, strict=False)) if a != b), min(len(ids), len(own)))
        return count, count < len(own)


def _by_offsets(offsets: Callable[[int], tuple[int, int]], count: int, span: Span) -> tuple[int, int, bool]:
    first = bisect_right(range(count), span.start, key=lambda token: offsets(token)[1])
    end = bisect_left(range(count), span.end, key=lambda token: offsets(token)[0])
    # Judged by where the token before ends, since some tokenizers leave a leading space out of a token's offsets.
    return first, end, first < end and (offsets(first - 1)[1] if first else 0) < span.start


def _add(tokenizer: Any, token: str, special: bool, vocabulary: int) -> list[int]:
    """Its id, if the model has never seen it."""
    if (known := tokenizer.get_vocab().get(token)) is not None:
        return [known] if known >= vocabulary else []
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)], special_tokens=special)
    return [tokenizer.convert_tokens_to_ids(token)]


def _start_ids(tokenizer: Any) -> list[int]:
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return list(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else []


def positions_of(config: Any) -> int | None:
    limits = (getattr(config.get_text_config(), key, None) for key in LENGTH_KEYS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def max_length_of(data: DataSettings, config: Any) -> int:
    return min(USUAL_LENGTH, positions_of(config) or USUAL_LENGTH) if data.max_length == "auto" else data.max_length


def named_stops(tokenizer: Any, generation_config: Any) -> list[int]:
    named = generation_config.eos_token_id
    stops = [tokenizer.eos_token_id, *(named if isinstance(named, list | tuple) else [named])]
    return [stop for stop in stops if stop is not None and stop >= 0 and tokenizer.decode([stop])]


def _token_id(tokenizer: Any, token: str, key: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 or tokenizer.decode(ids).strip() != token.strip():
        raise InputError(f"{key}: {token!r} is not one token of this model")
    return int(ids[0])


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not UTF-8 text")
        raise InputError(f"data.chat_template: {path}: {reason}; give chatml or a Jinja file") from None


def _probe(
    tokenizer: Any, data: DataSettings, wanted: str | None, stops: list[str], special: list[str]
) -> Template | str:
    for name in data.template_args:
        if name == "messages" or name in inspect.signature(tokenizer.apply_chat_template).parameters:
            raise InputError(f"data.template_args: {name} is not a template's variable, and cannot be set")
    try:
        if not tokenizer.chat_template:
            raise BadRow("the file is empty" if wanted else "the model has no chat template")
        return Template.probe(tokenizer, data.template_args, stops, special)
    except BadRow as problem:
        if wanted:
            raise InputError(f"data.chat_template: {'its text' if is_jinja(wanted) else wanted}: {problem}") from None
        return f"{problem}; set data.chat_template to chatml or a Jinja file"
