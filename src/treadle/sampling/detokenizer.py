"""From tokens to text as they are sampled, and finding stop strings in that text."""

from collections.abc import Sequence
from typing import Any

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
CHARACTER_TOKENS = 4  # the most tokens that one character can take
MAX_WINDOW = 32  # tokens


class Detokenizer:
    """Decodes one token at a time, in constant time for each. Special tokens appear as their text.

    A token's text depends on its neighbours: a character may take several tokens, and SentencePiece drops the space
    before a first word. So it decodes a short window of tokens, and returns what the newest one adds.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        """`context` has the tokens before the first one, such as a prompt."""
        self._tokenizer = tokenizer
        endings = (list(context[-count:]) for count in range(1, CHARACTER_TOKENS + 1))
        self._window = next((ending for ending in endings if BROKEN not in self._decode(ending)), [])
        self._context_tokens = len(self._window)  # the window's first tokens, which end with a whole character
        self._returned = len(self._decode(self._window))  # characters of the window's text

    def add(self, token: int) -> str:
        """Add a token, and return the whole characters that are new."""
        if self._tokenizer.convert_ids_to_tokens(token) is None:  # a model may have more rows than there are tokens
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        unfinished = text.endswith(BROKEN)
        if len(self._window) > MAX_WINDOW:  # a run of bytes that are no text
            new = text.removesuffix(BROKEN)[self._returned :]
            self._restart(self._window[-CHARACTER_TOKENS:], held_back=int(unfinished))
            return new
        new = text.rstrip(BROKEN)[self._returned :]
        self._returned += len(new)
        if new and not unfinished:
            self._restart(self._window[self._context_tokens :])
        return new

    def rest(self) -> str:
        """Return what is held back: the replacement characters of a text that ends inside a character."""
        return self._decode(self._window)[self._returned :]

    def _restart(self, context: list[int], held_back: int = 0) -> None:
        self._window = context
        self._context_tokens = len(context)
        self._returned = len(self._decode(context)) - held_back

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


class StopStrings:
    """Watches the text of one completion for its request's stop strings."""

    def __init__(self, strings: Sequence[str], tokenizer: Any, prompt: Sequence[int]) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._tail = ""

    def add(self, token: int) -> str | None:
        """Add a token, and return the stop string that it completes. Of several, it is the one that starts first."""
        self._tail = self._tail[-self._longest :] + self._detokenizer.add(token)
        return min((string for string in self._strings if string in self._tail), key=self._tail.index, default=None)
