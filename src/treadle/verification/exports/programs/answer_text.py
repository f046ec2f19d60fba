"""Finds the tokens of an answer that a server gives as text, or as the texts of its tokens."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.sampling.detokenizer import BROKEN
from treadle.sampling.token_text import BYTE_TOKEN, TokenText
from treadle.verification.exports.programs.program import Answer, Step

Entry = dict[str, Any]  # a token in `logprobs`, as OpenAI and Ollama write it


class AnswerReader:
    """Turns what a server shows of an answer into steps. It ends the answer where a token cannot be told."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        self._text = TokenText(encoder.tokenizer)
        self._stops = tuple(encoder.stop_ids)
        added = encoder.tokenizer.added_tokens_decoder
        self._special = tuple(token for token in added if added[token].special and token not in self._stops)

    def from_log_probs(self, entries: Sequence[Entry], text: str, stopped: bool) -> Answer:
        """Return the answer with one entry for each token, except perhaps for the one that it stopped on."""
        candidates = [self._tokens_of(entry) for entry in entries]
        if not all(candidates):  # Ollama garbles a token that is part of a character, but the text is whole
            usual = self._tokenizer.encode(text, add_special_tokens=False)
            pairs = list(zip(usual, candidates, strict=False))
            if len(usual) == len(entries) and all(token in known for token, known in pairs if known):
                candidates = [known or self._spelling(self._text.bytes(token)) + self._parts for token, known in pairs]
        steps = []
        for entry, tokens in zip(entries, candidates, strict=True):
            steps.append(Step(tokens or self._parts, self._top_of(entry)))
            if not tokens:
                return Answer(steps, stopped=False)
        if stopped and not (steps and steps[-1].tokens[0] in self._stops):
            steps.append(Step(self._stops + self._special))
        return Answer(steps, stopped)

    def from_text(self, text: str, stopped: bool) -> Answer:
        """Return an answer of which there is only the text, without special tokens and perhaps stripped."""
        readable, broken, _ = text.partition(BROKEN)
        remaining = readable.encode()
        steps: list[Step] = []
        for token in self._tokenizer.encode(readable, add_special_tokens=False):
            starts = [remaining[:length] for length in range(1, min(len(remaining), self._longest) + 1)]
            if not steps:
                starts += [space + start for space in (b" ", b"\n") for start in starts]
            others = [other for start in starts for other in self._spelling(start)]
            unseen = self._special if steps else self._special + self._blank
            steps.append(Step((token, *others, *unseen)))
            remaining = remaining.removeprefix(self._text.bytes(token))
        if stopped and not broken:
            steps.append(Step(self._stops + self._special + self._blank))
        return Answer(steps, stopped and not broken)

    def _tokens_of(self, entry: Entry) -> tuple[int, ...]:
        spelling = bytes(entry.get("bytes") or entry["token"].encode(errors="replace"))
        return () if BROKEN.encode() in spelling else self._spelling(spelling)

    def _top_of(self, entry: Entry) -> dict[int, float]:
        """Return the log-probabilities of those of the likeliest tokens that their text identifies."""
        named = [(self._tokens_of(other), other["logprob"]) for other in entry.get("top_logprobs") or ()]
        return {tokens[0]: log_prob for tokens, log_prob in named if len(tokens) == 1}

    def _spelling(self, spelling: bytes) -> tuple[int, ...]:
        return tuple(self._by_bytes.get(spelling, ()))

    @functools.cached_property
    def _by_bytes(self) -> dict[bytes, list[int]]:
        """The tokens of each spelling. SentencePiece's byte tokens come after the ordinary ones that they repeat."""
        vocabulary = self._tokenizer.get_vocab()
        tokens = defaultdict(list)
        for name in sorted(vocabulary, key=lambda name: bool(BYTE_TOKEN.fullmatch(name))):
            tokens[self._text.bytes(vocabulary[name])].append(vocabulary[name])
        return tokens

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self._by_bytes))

    @functools.cached_property
    def _blank(self) -> tuple[int, ...]:
        """The tokens of whitespace."""
        return tuple(token for spelling, tokens in self._by_bytes.items() if not spelling.strip() for token in tokens)

    @functools.cached_property
    def _parts(self) -> tuple[int, ...]:
        """The tokens that a server may fail to spell: parts of characters, and special tokens."""
        garbled = [tokens for spelling, tokens in self._by_bytes.items() if BROKEN in spelling.decode(errors="replace")]
        return (*(token for tokens in garbled for token in tokens), *self._special, *self._stops)
