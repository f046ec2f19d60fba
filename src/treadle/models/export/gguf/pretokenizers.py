"""Byte-level BPE: llama.cpp's name for the way that a tokenizer splits text into words.

A GGUF file holds no regex, only a name in `tokenizer.ggml.pre` for one that is compiled into llama.cpp.
"""

import json
from dataclasses import dataclass
from typing import Any

from gguf import Keys
from transformers.convert_slow_tokenizer import bytes_to_unicode

from treadle.models.export.gguf.tokenizer_json import Step, TokenizerJson, listed, unsupported

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()"""
    r"""*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)

ASCII_CASE_NOTE = (
    "llama.cpp only approximates this tokenizer's regex: words with combining marks (as in Hindi and Thai), or with "
    "both a capital and a letter beyond A-Z, may get other tokens than in training."
)
TILDE_NOTE = (
    "llama.cpp does not count ~ as a symbol, as this tokenizer's regex does: text next to one may get other tokens "
    "than in training."
)
WIDE_SPACE_NOTE = (
    "llama.cpp only approximates this tokenizer's regex: whitespace beyond ASCII, such as the ideographic space, may "
    "get other tokens than in training."
)
NFC_NOTE = (
    "llama.cpp and Ollama lack this tokenizer's NFC normalizer: an accent typed as a separate character gets other "
    "tokens than in training. Most text is in NFC already; normalise any that is not before you send it."
)
# llama.cpp requires merges, and `gguf` writes no empty list. No byte is written as this character.
IDLE_MERGE = "▁ ▁"
# The bytes of UTF-8 text, but for those that begin only characters of the unassigned planes 4 to 11.
TEXT_BYTES = (*range(0xC0), *range(0xC2, 0xF1), 0xF3, 0xF4)


@dataclass(frozen=True)
class Pretokenizer:
    """One of llama.cpp's pre-tokenizers."""

    name: str
    regexes: tuple[str, ...]  # each splits the pieces that the one before it has left
    ignore_merges: bool = False
    note: str | None = None


PRETOKENIZERS = (
    Pretokenizer("gpt-2", (GPT2,)),
    # "smollm" and "starcoder" split alike, but Ollama's own engine knows only this name.
    Pretokenizer("refact", (DIGIT, GPT2)),
    Pretokenizer("llama-bpe", (LLAMA3,), ignore_merges=True),
    Pretokenizer("dbrx", (LLAMA3,)),  # Phi-4 and Granite 4
    Pretokenizer("qwen2", (QWEN2,)),
    Pretokenizer("tekken", (TEKKEN,), ignore_merges=True, note=ASCII_CASE_NOTE),
    Pretokenizer("gpt-4o", (GPT4O,), note=ASCII_CASE_NOTE),  # Phi-4-mini
    Pretokenizer("deepseek-v3", DEEPSEEK3, note=TILDE_NOTE),
    Pretokenizer("deepseek-coder", DEEPSEEK_CODER, note=WIDE_SPACE_NOTE),
)


def is_byte_level(config: TokenizerJson) -> bool:
    return any(step["type"] == "ByteLevel" for step in config.pretokenizers)


def byte_level_keys(config: TokenizerJson) -> tuple[dict[str, Any], list[str]]:
    """Return the GGUF keys of a byte-level BPE model, and notes on where llama.cpp differs from it."""
    pretokenizer = _identify(config)
    notes = [pretokenizer.note] if pretokenizer.note else []
    for step in config.normalizers:
        if step["type"] != "NFC":
            raise unsupported(f"has a {step['type']} normalizer, which llama.cpp lacks")
        notes.append(NFC_NOTE)
    if pretokenizer.ignore_merges != config.ignore_merges and (words := list(config.unreachable_tokens())):
        notes.append(
            f"llama.cpp's pre-tokenizer {pretokenizer.name} differs from this tokenizer in ignore_merges, so these "
            f"words get other tokens than in training: {listed(words)}."
        )
    characters = bytes_to_unicode()
    if missing := [f"0x{byte:02X}" for byte in TEXT_BYTES if characters[byte] not in config.vocab]:
        notes.append(
            f"This tokenizer has no token for the bytes {listed(missing)}. In llama.cpp, the text around one may get "
            "other tokens than in training."
        )
    keys = {
        Keys.Tokenizer.MODEL: "gpt2",
        Keys.Tokenizer.PRE: pretokenizer.name,
        Keys.Tokenizer.MERGES: [f"{left} {right}" for left, right in config.merges] or [IDLE_MERGE],
    }
    return keys, notes


def _identify(config: TokenizerJson) -> Pretokenizer:
    """Return the pre-tokenizer with the tokenizer's regexes, and if there is a choice, with its `ignore_merges`."""
    *splits, last = config.pretokenizers
    regexes = [_regex_of(step) for step in splits]
    if last.get("use_regex"):
        regexes.append(GPT2)
    matches = [known for known in PRETOKENIZERS if known.regexes == tuple(regexes)]
    if last["type"] != "ByteLevel" or not matches:
        raise unsupported(
            f"has a pre-tokenizer that is none of {', '.join(known.name for known in PRETOKENIZERS)} "
            f"(it is {json.dumps(config.pretokenizers, ensure_ascii=False)})"
        )
    if last["add_prefix_space"]:
        raise unsupported("sets add_prefix_space, which llama.cpp lacks for byte-level BPE")
    return min(matches, key=lambda known: known.ignore_merges != config.ignore_merges)


def _regex_of(step: Step) -> str | None:
    """Return the regex whose matches a step makes into pieces of their own, or None if it does something else."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return DIGIT
    if step["type"] != "Split":
        return None
    regex = str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    isolates = step["behavior"] == "Isolated"
    # Removing what lies between the matches changes nothing if the regex matches every character, as these do.
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and regex in (LLAMA3, QWEN2, TEKKEN, GPT4O)
    return regex if isolates or keeps_matches else None
