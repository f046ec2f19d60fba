"""The parts of a tokenizer that decide its tokens, read from the loaded tokenizer.

The `tokenizer.json` on disk would not do: many classes of transformers replace its normalizer and pre-tokenizer.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

from tokenizers import AddedToken
from tokenizers.models import BPE

from treadle.runtime.errors import InputError

Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as `tokenizer.json` writes it
UNSUPPORTED_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
LISTED = 5  # the tokens that a message names


@dataclass(frozen=True)
class TokenizerJson:
    """A BPE tokenizer, with its sequences of normalizers and pre-tokenizers flattened."""

    normalizers: list[Step]
    pretokenizers: list[Step]
    vocab: dict[str, int]
    merges: list[tuple[str, str]]
    added: dict[int, AddedToken]
    ignore_merges: bool  # whether a word that is in `vocab` becomes that token without being merged
    byte_fallback: bool

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """Read a transformers tokenizer. Raise InputError unless it is plain BPE."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise unsupported(f"is a {type(tokenizer).__name__}, which has no tokenizer.json")
        config = json.loads(tokenizer.backend_tokenizer.to_str())
        model = config["model"]
        if model["type"] != "BPE":
            raise unsupported(f"is a {model['type']} model, not BPE")
        for option in UNSUPPORTED_OPTIONS:
            if model[option]:
                raise unsupported(f"sets {option}, which llama.cpp lacks")
        return cls(
            normalizers=_flattened(config["normalizer"], "normalizers"),
            pretokenizers=_flattened(config["pre_tokenizer"], "pretokenizers"),
            vocab=model["vocab"],
            merges=[(left, right) for left, right in model["merges"]],
            added=tokenizer.backend_tokenizer.get_added_tokens_decoder(),
            ignore_merges=model["ignore_merges"],
            byte_fallback=model["byte_fallback"],
        )

    def unreachable_tokens(self) -> dict[str, int]:
        """Return the tokens that the merges do not build from their own text, with the number of pieces they leave."""
        model = BPE(self.vocab, self.merges, cache_capacity=0)
        pieces = {token: len(model.tokenize(token)) for token, index in self.vocab.items() if index not in self.added}
        return {token: count for token, count in pieces.items() if count > 1}


def unsupported(reason: str) -> InputError:
    """Return the error for a tokenizer that llama.cpp cannot imitate."""
    return InputError(
        f"--format gguf: the model's tokenizer {reason}, so llama.cpp would read text as other tokens than the model "
        "was trained on. Leave out --format to export safetensors, which transformers, vLLM and `treadle serve` run"
    )


def listed(tokens: list[str]) -> str:
    """Return the first few tokens for a message, and how many more there are."""
    shown = ", ".join(repr(token) for token in tokens[:LISTED])
    return shown if len(tokens) <= LISTED else f"{shown} and {len(tokens) - LISTED:,} more"


def _flattened(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for child in step[key] for inner in _flattened(child, key)]
