"""Tokenises passages into tokens with weights. Memory use depends on the tokens that are kept, not on the text."""

import functools
import json
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from treadle.data.chat.control_tokens import ESCAPE
from treadle.data.messages.passage import Passage, Span

# The tokenizer needs about 200 bytes for each character that it is given at once, so it gets bounded amounts.
WINDOW = 1 << 16  # the most characters of one text
BATCH = 1 << 18  # the most characters of a batch of texts
OVERLAP = 1 << 12  # characters of context on each side of the seam between two windows
MAX_COUNTED = 1 << 17  # up to this many tokens, a text's length is counted exactly. Beyond it, it is estimated

# Returns a span's first token, the token after its last, and whether a token lies across its start.
Locate = Callable[[Span], tuple[int, int, bool]]


@dataclass(frozen=True, slots=True)
class TokensNeeded:
    """How many tokens of a text might be kept, and from which end.

    Little more than these is returned for a long text.
    """

    count: int
    from_end: bool = False


@dataclass(frozen=True, slots=True)
class EncodedPassage:
    """A tokenised passage."""

    ids: NDArray[np.int32]  # [length]
    weights: NDArray[np.float32]  # [length], unshifted
    merged: bool = False  # whether a token lies across the start of a span
    omitted: int = 0  # how many more tokens the text has. It is an estimate beyond `MAX_COUNTED`
    # The token at which each message ends. Only set if the text is too long.
    turn_ends: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Window:
    """The tokens of one window of a long text."""

    ids: NDArray[np.int32]  # [length]
    offsets: NDArray[np.int32]  # [length, 2], in characters

    def __getitem__(self, part: slice) -> "_Window":
        return _Window(self.ids[part], self.offsets[part])

    def first_from(self, character: int) -> int:
        """Return the index of the first token that starts at or after this character."""
        return int(np.searchsorted(self.offsets[:, 0], character))


@dataclass(frozen=True)
class TextTokenizer:
    """A model's tokenizer, which reads escaped control tokens as text and adds no tokens of its own."""

    tokenizer: Any
    escaped: tuple[str, ...] = ()  # the tokens that a text may hold in escaped form

    def encode(self, passages: Iterable[tuple[Passage, TokensNeeded | None]], limit: int) -> Iterator[EncodedPassage]:
        """Tokenise each passage. A token is supervised if any of its characters is.

        A passage with more than `limit` tokens also gets the ends of its turns.
        """
        for batch in _batches(passages):
            texts = [passage.text for passage, _ in batch]
            if not self.tokenizer.is_fast:
                for passage, needed in batch:
                    yield self._encode_without_offsets(passage, needed, limit)
            elif len(texts[0]) > WINDOW:
                yield self._encode_long(*batch[0], limit)
            else:
                for (passage, _), encoding in zip(batch, self._encodings(texts), strict=True):
                    ids = np.array(encoding.ids, np.int32)
                    locate = functools.partial(_locate_by_offsets, encoding.token_to_chars, len(ids))
                    yield _with_weights(passage, ids, locate, limit)

    def ids(self, text: str) -> list[int]:
        """Return all the tokens of a text."""
        if not self.tokenizer.is_fast:
            pieces = (self.tokenizer.encode(p, add_special_tokens=False, verbose=False) for p in text.split(ESCAPE))
            return [token for piece in pieces for token in piece]
        return [token for window in self._windows(text) for token in window.ids.tolist()]

    def reach(self, text: str, count: int) -> int:
        """Return a length of text, in characters, that has more than `count` tokens or else covers the whole text."""
        size = count
        while size < len(text) and len(self.ids(text[:size])) <= count:
            size += size // 4 + 1
        return size

    def _encodings(self, texts: list[str]) -> list[Any]:
        plain = [text for text in texts if not self._has_escape(text)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        stock = iter(self.tokenizer(plain, **options).encodings if plain else ())
        return [
            self._unescaping.encode(text, add_special_tokens=False) if self._has_escape(text) else next(stock)
            for text in texts
        ]

    def _has_escape(self, text: str) -> bool:
        return bool(self.escaped) and ESCAPE in text

    @functools.cached_property
    def _unescaping(self) -> Any:
        """A copy of the fast tokenizer that removes `ESCAPE` after it has matched the added tokens."""
        config = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in config["added_tokens"]:
            if token["content"] in self.escaped:
                token["normalized"] = False  # otherwise it would be matched after the normaliser has removed `ESCAPE`
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        steps = [step for step in (remove, config["normalizer"]) if step]
        backend = Tokenizer.from_str(json.dumps(config | {"normalizer": {"type": "Sequence", "normalizers": steps}}))
        encodings = (
            (token, backend.encode(token[0] + ESCAPE + token[1:], add_special_tokens=False)) for token in self.escaped
        )
        if not any(token in encoding.tokens for token, encoding in encodings):
            return backend
        # A Unigram model makes such a token from plain text too, unless its word is split.
        split = {"type": "Split", "pattern": {"String": ESCAPE}, "behavior": "Removed", "invert": False}
        steps = [step for step in (config["pre_tokenizer"], split) if step]
        return Tokenizer.from_str(json.dumps(config | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}))

    def _encode_long(self, passage: Passage, needed: TokensNeeded | None, limit: int) -> EncodedPassage:
        """Tokenise a long text a window at a time, and keep only the windows that are needed."""
        kept: deque[_Window] = deque()
        held = 0  # tokens in `kept`
        total = 0
        for window in self._windows(passage.text):
            total += len(window.ids)
            if needed is None or needed.from_end or held <= needed.count:
                kept.append(window)
                held += len(window.ids)
            elif total > MAX_COUNTED:
                # Estimate the rest, with a margin, so that the length limit which is advised for this row is enough.
                total = int(1.05 * total * len(passage.text) / int(window.offsets[-1, 1]))
                break
            while needed and needed.from_end and held - len(kept[0].ids) > needed.count:
                held -= len(kept.popleft().ids)
        ids = np.concatenate([window.ids for window in kept])
        offsets = np.concatenate([window.offsets for window in kept])
        locate = functools.partial(_locate_by_offsets, lambda token: offsets[token].tolist(), held)
        return _with_weights(passage, ids, locate, limit, total - held)

    def _windows(self, text: str) -> Iterator[_Window]:
        """Yield a text's tokens, a window at a time.

        They equal those of the whole text, unless a token depends on text more than `OVERLAP` characters away.
        """
        start = 0
        end = WINDOW
        lead = ""
        done = 0
        window = self._window(text, start, end, lead)
        while end < len(text):
            seam = end - OVERLAP
            if following := self._next_window(text, window, seam):
                yield window[window.first_from(done) : window.first_from(seam)]
                window, start, lead = following
                end = start + WINDOW
                done = seam
            else:  # no next window agrees at the seam, so this one doubles
                end += end - start
                window = self._window(text, start, end, lead)
        yield window[window.first_from(done) :]

    def _next_window(self, text: str, window: _Window, seam: int) -> tuple[_Window, int, str] | None:
        """Return a next window that agrees with this one on the tokens around the seam, with its start and its lead.

        The lead is text that is put before the window. The result is None if no window agrees.
        """
        at = window.first_from(seam)
        if at == len(window.ids):
            return None
        start = int(window.offsets[window.first_from(seam - OVERLAP), 0])
        old = window[at - 2 : at + 2]
        # SentencePiece puts a space before a text, which would shift the tokens of a run of one letter. A leading line
        # break absorbs it.
        for lead in ("", "\n"):
            following = self._window(text, start, start + WINDOW, lead)
            at = following.first_from(seam)
            new = following[at - 2 : at + 2]
            if len(old.ids) and np.array_equal(old.ids, new.ids) and np.array_equal(old.offsets, new.offsets):
                return following, start, lead
        return None

    def _window(self, text: str, start: int, end: int, lead: str) -> _Window:
        (encoding,) = self._encodings([lead + text[start:end]])
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        return _Window(np.array(encoding.ids, np.int32), offsets + (start - len(lead)))

    def _encode_without_offsets(self, passage: Passage, needed: TokensNeeded | None, limit: int) -> EncodedPassage:
        """Tokenise with a slow tokenizer, which gives no offsets.

        A span starts where the whole text's tokens first differ from those of the text before the span.
        """
        ids = self.ids(passage.text)
        reach = self.reach(passage.text, needed.count) if needed and not needed.from_end else len(passage.text)

        def common_tokens(characters: int) -> tuple[int, bool]:
            """Return how many tokens the first characters share with the whole text, and whether a token is split."""
            if characters >= len(passage.text) or characters > reach:
                return len(ids), False
            prefix_ids = self.ids(passage.text[:characters])
            count = next(
                (i for i, (a, b) in enumerate(zip(ids, prefix_ids, strict=False)) if a != b),
                min(len(ids), len(prefix_ids)),
            )
            return count, count < len(prefix_ids)

        def locate(span: Span) -> tuple[int, int, bool]:
            first, across = common_tokens(span.start)
            end, end_is_inside_token = common_tokens(span.end)
            return first, end + end_is_inside_token, across

        return _with_weights(passage, np.array(ids, np.int32), locate, limit)


def _batches(
    passages: Iterable[tuple[Passage, TokensNeeded | None]],
) -> Iterator[list[tuple[Passage, TokensNeeded | None]]]:
    """Group passages in their order. One that is longer than a window is a batch of its own."""
    batch: list[tuple[Passage, TokensNeeded | None]] = []
    size = 0
    for passage, needed in passages:
        cost = len(passage.text) if len(passage.text) <= WINDOW else BATCH + 1
        if batch and size + cost > BATCH:
            yield batch
            batch = []
            size = 0
        batch.append((passage, needed))
        size += cost
    if batch:
        yield batch


def _with_weights(
    passage: Passage, ids: NDArray[np.int32], locate: Locate, limit: int, omitted: int = 0
) -> EncodedPassage:
    """Give each token the weight of the span that it lies in."""
    weights = np.zeros(len(ids), np.float32)
    merged = False
    for span in passage.spans:
        first, end, across = locate(span)
        weights[first:end] = span.weight
        merged |= across
    turns = passage.turns if len(ids) > limit else ()
    return EncodedPassage(ids, weights, merged, omitted, {index: locate(Span(0, end))[1] for index, end in turns})


def _locate_by_offsets(offsets: Callable[[int], Sequence[int]], count: int, span: Span) -> tuple[int, int, bool]:
    """Locate a span among `count` tokens by their character offsets. See `Locate`."""
    first = bisect_right(range(count), span.start, key=lambda token: offsets(token)[1])
    end = bisect_left(range(count), span.end, key=lambda token: offsets(token)[0])
    # This goes by where the previous token ends, because some tokenizers leave a leading space out of the offsets.
    return first, end, first < end and (offsets(first - 1)[1] if first else 0) < span.start
