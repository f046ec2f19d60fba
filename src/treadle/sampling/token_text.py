"""Single tokens as the log-probabilities name them: by their text and their bytes."""

import functools
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from treadle.sampling.detokenizer import BROKEN

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE's


class TokenText:
    """A tokenizer's tokens, each on its own."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a first word, so each token is decoded after this one.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self._decode(self._anchor))
        self.bytes = functools.cache(self._bytes)

    def name(self, token: int) -> str:
        r"""Return a token's text. A part of a character is written as OpenAI writes it, such as `bytes:\xe2\x80`."""
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def _bytes(self, token: int) -> bytes:
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if piece is None:  # a model may have more rows than there are tokens
            return b""
        text = self._decode([*self._anchor, token])[self._anchor_length :]
        if BROKEN in text:
            if byte := BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in BYTES for character in piece):
                return bytes(BYTES[character] for character in piece)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
