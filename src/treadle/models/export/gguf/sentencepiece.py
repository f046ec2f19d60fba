"""SentencePiece-style BPE (Llama 2, Mistral, Phi-3, Gemma), as llama.cpp's `llama` tokenizer runs it.

transformers merges the pair that comes first in its list of merges. llama.cpp has no such list: it merges the pair
whose joined text is the token with the highest score.
"""

import json
from typing import Any

from gguf import Keys

from treadle.data.messages.passage import any_of
from treadle.models.export.gguf.tokenizer_json import TokenizerJson, listed, unsupported

SPACE = "▁"
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
LOWEST_SCORE = -1e9
PREPEND = {"type": "Prepend", "prepend": SPACE}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# Gemma's. It does nothing, since `REPLACE` has left no spaces.
SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
METASPACE = {"type": "Metaspace", "replacement": SPACE, "split": False}
# The normalizers and pre-tokenizers that llama.cpp can imitate, and where each puts a space that the text lacks.
# A segment is the text between two added tokens.
PREPEND_SCHEMES: tuple[tuple[list[Any], str], ...] = (
    ([PREPEND, REPLACE], "legacy"),  # before every segment, as llama.cpp's add_space_prefix does
    ([METASPACE | {"prepend_scheme": "always"}], "always"),  # before every segment that does not begin with one
    ([METASPACE | {"prepend_scheme": "first"}], "first"),  # likewise, but only at the very start of the text
    ([METASPACE | {"prepend_scheme": "never"}], "never"),
    ([REPLACE], "never"),
    ([REPLACE, SPLIT], "never"),
)


def sentencepiece_keys(config: TokenizerJson, tokens: list[str], prompt: str) -> tuple[dict[str, Any], list[str]]:
    """Return the GGUF keys of a SentencePiece-style model, and notes on where llama.cpp differs from it.

    `tokens` are those of the file. `prompt` is a typical one, which decides where llama.cpp cannot match all texts.
    """
    scheme = _prepend_scheme(config)
    _require_every_byte(config)
    add_space_prefix, notes = _space_prefix(config, scheme, prompt)
    if scheme == "legacy" and (normalized := [token.content for token in config.added.values() if token.normalized]):
        notes.append(
            f"transformers matches the added tokens {listed(normalized)} together with the space before them "
            "(normalized: true), and llama.cpp does not: the text around them gets other tokens than in training."
        )
    if words := [word for word, pieces in config.unreachable_tokens().items() if pieces == 2]:
        notes.append(f"llama.cpp builds the tokens {listed(words)}, for which this tokenizer has no merge.")
    if any(SPACE in text for text in merged_added_tokens(config)):
        notes.append(
            f"In llama.cpp, text with a run of the character {SPACE} (U+2581) may get other tokens than in training."
        )

    scores: dict[str, float] = {run: len(run) for run in _whitespace_runs(config)}
    for rank, (left, right) in enumerate(config.merges):
        scores.setdefault(left + right, -rank)
    keys = {
        Keys.Tokenizer.MODEL: "llama",
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.SCORES: [float(scores.get(token, LOWEST_SCORE)) for token in tokens],
        Keys.Tokenizer.ADD_PREFIX: add_space_prefix,
    }
    return keys, notes


def merged_added_tokens(config: TokenizerJson) -> set[str]:
    """Return the added tokens that llama.cpp and Ollama must build by merging, and not look for in the text.

    These are Gemma's runs of whitespace. Text has spaces where "▁▁" has its marks, so transformers merges that too.
    """
    added = (token.content for token in config.added.values() if not token.special)
    spaces = {text for text in added if set(text) == {SPACE} and text in config.vocab}
    return spaces | _whitespace_runs(config)


def _whitespace_runs(config: TokenizerJson) -> set[str]:
    """Return the added runs of newlines or tabs, if merging them with the longest first finds the same tokens.

    Ollama looks for added tokens in the order of their ids, so it would read "\\n\\n" as two of "\\n".
    """
    if _prepend_scheme(config) != "never":  # otherwise a space may follow an added token
        return set()
    added = {token.content for token in config.added.values() if not token.special}
    runs: set[str] = set()
    for character in "\n\t":
        holders = {token for token in (*config.vocab, *added) if character in token}
        every_length = {character * length for length in range(1, len(holders) + 1)}
        if holders == every_length and holders - {character} <= added:
            runs |= holders
    return runs


def _prepend_scheme(config: TokenizerJson) -> str:
    steps = [*config.normalizers, *config.pretokenizers]
    for known, scheme in PREPEND_SCHEMES:
        if steps == known:
            return scheme
    raise unsupported(
        "is neither byte-level BPE nor SentencePiece-style as in Llama 2 and Gemma "
        f"(its normalizer and pre-tokenizer are {json.dumps(steps, ensure_ascii=False)})"
    )


def _require_every_byte(config: TokenizerJson) -> None:
    """Refuse a tokenizer that has characters it cannot write. llama.cpp crashes on those."""
    if not config.byte_fallback:
        raise unsupported("does not set byte_fallback")
    # An ASCII character may stand in for its byte, as the tab does in Gemma 2.
    characters = {token for token, byte in BYTE_TOKENS.items() if byte < 128 and chr(byte) in config.vocab}
    if missing := [token for token in BYTE_TOKENS if token not in config.vocab and token not in characters]:
        raise unsupported(f"lacks the byte tokens {listed(missing)}")


def _space_prefix(config: TokenizerJson, scheme: str, prompt: str) -> tuple[bool, list[str]]:
    """Return whether llama.cpp should put a space before every segment or before none, and a note if neither fits."""
    if scheme in ("legacy", "never"):
        return scheme == "legacy", []
    segments = any_of(token.content for token in config.added.values()).split(prompt)
    gets_space = [
        not segment.startswith(" ") and (scheme == "always" or position == 0)
        for position, segment in enumerate(segments)
        if segment
    ]
    add_space_prefix = 2 * sum(gets_space) > len(gets_space)
    misfits = gets_space.count(not add_space_prefix)
    if add_space_prefix:
        where = "after an added token" if scheme == "first" else "after an added token that a space follows"
        difference = f"llama.cpp adds a space before text that begins with one, and {where}"
    else:
        where = "" if scheme == "first" else ", or after an added token"
        difference = f"llama.cpp adds no space before text at the very start of a prompt{where}"
    effect = "The model's usual prompts are not affected"
    if misfits:
        effect = f"A usual prompt of this model gets other tokens in {misfits} of its {len(gets_space)} parts"
    return add_space_prefix, [f"Unlike this tokenizer (prepend_scheme: {scheme}), {difference}. {effect}."]
