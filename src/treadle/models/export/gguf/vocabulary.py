"""A transformers tokenizer as the `tokenizer.ggml.*` keys of a GGUF file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from gguf import GGUFValueType, GGUFWriter, Keys, TokenType

from treadle.models.export.gguf.ollama_tokenizer import own_engine_notes
from treadle.models.export.gguf.pretokenizers import byte_level_keys, is_byte_level
from treadle.models.export.gguf.sentencepiece import BYTE_TOKENS, merged_added_tokens, sentencepiece_keys
from treadle.models.export.gguf.stop_tokens import OLLAMA_STOP_KEY, STOPS_BY_TEXT, stop_keys
from treadle.models.export.gguf.tokenizer_json import TokenizerJson, listed
from treadle.runtime.errors import InputError

# llama-server drops control tokens from an answer. Clients need these to find its reasoning and tool calls.
VISIBLE_TAG = re.compile(r"think|reasoning|tool|function|python_tag|\[ARGS\]|\[CALL_ID\]", re.IGNORECASE)
# If `general.name` has this, llama.cpp strips the whitespace after every added token but `PHI3_UNSTRIPPED`.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
PHI3_REQUIRED = PHI3_UNSTRIPPED | {"</s>"}  # without these, llama.cpp cannot load a model of that name
ASCII_STRIP_NOTE = (
    "After an added token, llama.cpp strips only ASCII whitespace, and training also a no-break space and the like."
)
SAMPLE_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2 + ("user",)]


@dataclass(frozen=True)
class Vocabulary:
    """What makes llama.cpp and Ollama tokenise text as transformers does, and stop where treadle stops."""

    keys: dict[str, Any]
    notes: list[str]  # for the user: where no value of the keys achieves that
    strips_like_phi3: bool
    config: TokenizerJson

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        rows: int,
        stop_ids: list[int],
        adds_bos: bool,
        templated: bool = True,
        plain_prompt: str = "Hello",
    ) -> Self:
        """Convert a tokenizer for an embedding of `rows` rows. Raise InputError if llama.cpp cannot imitate it.

        `adds_bos` says whether the program puts BOS before each prompt, and `templated` whether prompts are chats.
        If they are not, `plain_prompt` is a typical one.
        """
        config = TokenizerJson.of(tokenizer)
        stop_ids = _usable_stops(stop_ids, rows)
        texts, row_notes = _texts_within(config, rows)
        if is_byte_level(config):
            texts = _without_false_stops(texts, tokenizer, stop_ids)
            tokens = _padded(texts, rows)
            model_keys, model_notes = byte_level_keys(config)
            types = _added_types(config, stop_ids)
        else:
            tokens = _padded(texts, rows)
            prompt = _usual_chat(tokenizer) if templated and tokenizer.chat_template else plain_prompt
            model_keys, model_notes = sentencepiece_keys(config, tokens, prompt)
            types = _added_types(config, stop_ids)
            types |= dict.fromkeys(merged_added_tokens(config), TokenType.NORMAL)
            types |= dict.fromkeys(BYTE_TOKENS, TokenType.BYTE)
        token_keys = {
            Keys.Tokenizer.LIST: tokens,
            Keys.Tokenizer.TOKEN_TYPE: [
                int(types.get(text, TokenType.NORMAL) if index in texts else TokenType.UNUSED)
                for index, text in enumerate(tokens)
            ],
        }
        end_keys, stop_notes = stop_keys(tokens, stop_ids)
        strips_like_phi3, strip_notes = _stripping(config, tokens)
        return cls(
            keys=model_keys | token_keys | _named_tokens(tokenizer, rows, stop_ids[0], adds_bos) | end_keys,
            notes=[*model_notes, *strip_notes, *_overlap_notes(config), *row_notes, *stop_notes],
            strips_like_phi3=strips_like_phi3,
            config=config,
        )

    def ollama_notes(self, architecture: str) -> list[str]:
        """Return the further notes for a GGUF architecture that Ollama runs with an engine of its own."""
        return list(own_engine_notes(self.config, self.keys, architecture))

    def hidden_token_notes(self, new_tokens: Iterable[int], template: str) -> list[str]:
        """Return a note on the special tokens that a run added, but for its stop tokens and those of its template."""
        texts = self.keys[Keys.Tokenizer.LIST]
        types = self.keys[Keys.Tokenizer.TOKEN_TYPE]
        stops = self.keys[OLLAMA_STOP_KEY]
        controls = [texts[token] for token in new_tokens if types[token] == TokenType.CONTROL and token not in stops]
        hidden = [text for text in controls if text not in template]
        note = (
            f"Ollama shows {listed(hidden)} in an answer. llama-server and `treadle generate` drop it, as they do "
            "any special token. To keep it in llama-server, start that with --special."
        )
        return [note] if hidden else []

    def write(self, writer: GGUFWriter) -> None:
        """Add the keys to a file. Its `general.name` must come from `model_name`."""
        for key, value in self.keys.items():
            is_token_id = type(value) is int
            writer.add_key_value(key, value, GGUFValueType.UINT32 if is_token_id else GGUFValueType.get_type(value))

    def model_name(self, name: str) -> str:
        """Return `name` for `general.name`, changed so that llama.cpp takes the tokenizer for Phi-3's only if it is."""
        if not self.strips_like_phi3:
            return PHI3_NAME.sub(r"\1 \2", name)
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"


def _usable_stops(stop_ids: list[int], rows: int) -> list[int]:
    """Return the stop tokens that the model can write."""
    usable = [token for token in dict.fromkeys(stop_ids) if 0 <= token < rows]
    if not usable:
        raise InputError(
            "--format gguf: the model has no stop token, and llama.cpp would take an arbitrary token for one. "
            "Name one as eos_token_id in the model's generation_config.json, or in the recipe's data.stop_tokens"
        )
    return usable


def _texts_within(config: TokenizerJson, rows: int) -> tuple[dict[int, str], list[str]]:
    """Return the text of each token that has a row in the embedding, and a note on the added tokens that have none."""
    needed = max(config.vocab.values()) + 1
    if needed > rows:
        raise InputError(
            f"--format gguf: the tokenizer has {needed:,} tokens, but the model's embedding has only {rows:,} rows. "
            "Put the tokenizer that the model was trained with into its folder"
        )
    texts = {index: text for text, index in config.vocab.items()}
    texts |= {index: token.content for index, token in config.added.items() if index < rows}
    beyond = [token.content for index, token in sorted(config.added.items()) if index >= rows]
    note = f"The model has no embedding for {listed(beyond)}, so llama.cpp reads that as plain text."
    return texts, [note] if beyond else []


def _without_false_stops(texts: dict[int, str], tokenizer: Any, stop_ids: list[int]) -> dict[int, str]:
    """Leave out each token that no text becomes, but that llama.cpp would look for because it resembles a stop token.

    Qwen has such a "</s>", which its regex always splits.
    """
    suspects = {index for index, text in texts.items() if text in STOPS_BY_TEXT and index not in stop_ids}
    unused = {index for index in suspects if index not in tokenizer.encode(texts[index], add_special_tokens=False)}
    return {index: text for index, text in texts.items() if index not in unused}


def _padded(texts: dict[int, str], rows: int) -> list[str]:
    """Return a token for each row. llama.cpp needs them all to differ."""
    taken = set(texts.values())

    def filler(index: int) -> str:
        text = f"[PAD{index}]"
        while text in taken:
            text = f"[{text}]"
        return text

    return [texts.get(index) or filler(index) for index in range(rows)]


def _added_types(config: TokenizerJson, stop_ids: list[int]) -> dict[str, TokenType]:
    """Return the type of each added token. Both are looked for in a prompt, but control tokens are not printed."""
    types = {}
    for index, token in config.added.items():
        is_hidden = index in stop_ids or (token.special and not VISIBLE_TAG.search(token.content))
        types[token.content] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    return types


def _named_tokens(tokenizer: Any, rows: int, eos_id: int, adds_bos: bool) -> dict[str, Any]:
    """Return the keys for BOS, UNK and PAD, and for what is added around a prompt."""
    named = {
        Keys.Tokenizer.BOS_ID: tokenizer.bos_token_id,
        Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
        Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
    }
    keys: dict[str, Any] = {key: token for key, token in named.items() if token is not None and token < rows}
    if adds_bos and Keys.Tokenizer.BOS_ID not in keys:
        raise InputError(
            "--format gguf: prompts begin with a BOS token, but the tokenizer names none that the model has. "
            "Set bos_token in its tokenizer_config.json"
        )
    keys.setdefault(Keys.Tokenizer.BOS_ID, eos_id)  # llama.cpp's default is token 11, which is often a comma
    return keys | {Keys.Tokenizer.ADD_BOS: adds_bos, Keys.Tokenizer.ADD_EOS: False}


def _stripping(config: TokenizerJson, tokens: list[str]) -> tuple[bool, list[str]]:
    """Return whether Phi-3's rule for whitespace fits more added tokens than no rule, and a note on the misfits."""
    added = [token for index, token in sorted(config.added.items()) if index < len(tokens)]

    def misfits(as_phi3: bool) -> list[str]:
        return [
            token.content
            for token in added
            if token.lstrip or token.single_word or token.rstrip != (as_phi3 and token.content not in PHI3_UNSTRIPPED)
        ]

    # Phi-3's template has a newline after each role, so its tokens count for more than any number of added ones.
    as_phi3 = PHI3_REQUIRED.issubset(tokens) and any(token.rstrip and token.special for token in added)
    wrong = misfits(as_phi3)
    cause = "gives every added token Phi-3's rstrip, and " if as_phi3 else ""
    note = (
        f"llama.cpp {cause}cannot follow the lstrip, rstrip or single_word setting of {listed(wrong)}: "
        "whitespace or letters next to such a token get other tokens than in training."
    )
    notes = [note] if wrong else []
    return as_phi3, [*notes, ASCII_STRIP_NOTE] if as_phi3 else notes


def _overlap_notes(config: TokenizerJson) -> list[str]:
    """Return a note on added tokens whose end begins another. transformers takes the first, llama.cpp the longer."""
    added = [token.content for _, token in sorted(config.added.items())]
    mixed = [text for text in added if len(set(text)) > 1]  # both cut a run of one character alike
    starts = {text[:cut] for text in mixed for cut in range(1, len(text))}
    overlapping = [text for text in mixed if any(text[cut:] in starts for cut in range(1, len(text)))]
    note = (
        f"The end of {listed(overlapping)} is also the start of an added token. Where the two overlap in a text, "
        "llama.cpp may find the second, and training found the first."
    )
    return [note] if overlapping else []


def _usual_chat(tokenizer: Any) -> str:
    """Return a prompt like those that a chat model is given."""
    try:
        return str(tokenizer.apply_chat_template(SAMPLE_CHAT, tokenize=False, add_generation_prompt=True))
    except Exception:  # a template may raise anything, for example if it needs a system message or a variable
        return f"{tokenizer.bos_token or ''}Hello"
