"""Where the tokenizer of Ollama 0.24's own engine differs from llama.cpp's, in ways that no key can mend."""

from collections.abc import Iterator
from typing import Any

from gguf import Keys, TokenType

from treadle.models.export.gguf.tokenizer_json import TokenizerJson, listed

# The architectures that the engine runs, and the pre-tokenizers that it has for each. "default" is SentencePiece's.
PRETOKENIZERS = {"qwen3": {"qwen2"}, "qwen3moe": {"qwen2"}, "gemma3": {"default", "gpt-2"}}
BYTE_CHARACTERS = range(0x80, 0x144)  # it prints each of these as one byte, even within an added token
# Its `\s` is ASCII only, and of equal pairs it does not always merge the leftmost.
SPLITTING_NOTE = (
    "Ollama 0.24 may give other tokens than in training for whitespace beyond ASCII, such as a no-break space, and "
    "for some runs of three or more of one character, such as a dozen newlines."
)


def own_engine_notes(config: TokenizerJson, keys: dict[str, Any], architecture: str) -> Iterator[str]:
    """Yield a note for each way in which Ollama would read or print other tokens than llama.cpp does."""
    if architecture not in PRETOKENIZERS:
        return
    if keys[Keys.Tokenizer.PRE] not in PRETOKENIZERS[architecture] or keys.get(Keys.Tokenizer.ADD_PREFIX):
        yield (
            f"Ollama 0.24 cannot run {architecture} with this kind of tokenizer: it would read text as other tokens "
            "than in training, so run it in llama.cpp."
        )
        return
    typed = zip(keys[Keys.Tokenizer.LIST], keys[Keys.Tokenizer.TOKEN_TYPE], strict=True)
    added = [token for token, kind in typed if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    if shadowed := _holding_earlier_ones(added):
        yield f"Ollama 0.24 never reads the added tokens {listed(shadowed)}: it finds a shorter one within each first."
    if keys[Keys.Tokenizer.MODEL] != "gpt2":
        return
    yield SPLITTING_NOTE
    if garbled := [token for token in added if any(ord(character) in BYTE_CHARACTERS for character in token)]:
        yield f"Ollama 0.24 garbles the accented letters of the added tokens {listed(garbled)} in an answer."
    if not config.ignore_merges and (words := list(config.unreachable_tokens())):
        yield f"Ollama 0.24 reads the words {listed(words)} as one token each, which this tokenizer does not."


def _holding_earlier_ones(tokens: list[str]) -> list[str]:
    """Return the tokens that contain an earlier one. Ollama looks for added tokens in the order of their ids."""
    earlier: set[str] = set()
    holders = []
    for token in tokens:
        parts = (token[start:end] for end in range(len(token) + 1) for start in range(end))
        if not earlier.isdisjoint(parts):
            holders.append(token)
        earlier.add(token)
    return holders
