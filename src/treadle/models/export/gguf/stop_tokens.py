"""The GGUF keys that make llama.cpp and Ollama end generation on a model's stop tokens."""

from typing import Any

from gguf import Keys

from treadle.models.export.gguf.tokenizer_json import listed

# llama.cpp stops on the token that each of these keys names. The last three are meant for infilling.
STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
SPARE_KEYS = {
    Keys.Tokenizer.FIM_PAD_ID: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    Keys.Tokenizer.FIM_REP_ID: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    Keys.Tokenizer.FIM_SEP_ID: ("<|file_sep|>",),
}  # with the tokens that llama.cpp takes by their text where the key is missing
OLLAMA_STOP_KEY = "tokenizer.ggml.eos_token_ids"  # read by Ollama's own engine only
# llama.cpp stops on these whatever the keys say, and so does the older copy of it within Ollama.
ALWAYS_STOPS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|return|>",
    "<|call|>",
    "<EOT>",
    "_<EOT>",
)
# Only some versions stop on these.
NEWER_STOPS = (
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|flush|>",
    "<|calls|>",
    "[EOT]",
    "[EOS]",
    "<\uff5cend▁of▁sentence\uff5c>",
)
STOPS_BY_TEXT = frozenset(ALWAYS_STOPS + NEWER_STOPS)


def stop_keys(tokens: list[str], stop_ids: list[int]) -> tuple[dict[str, Any], list[str]]:
    """Return the keys that name `stop_ids`, and notes on the tokens at which llama.cpp does not do as treadle does."""
    first, *others = stop_ids
    needs_key = [first, *(token for token in others if tokens[token] not in ALWAYS_STOPS)]
    slots = [*STOP_KEYS, *SPARE_KEYS]
    keys: dict[str, Any] = dict(zip(slots, needs_key, strict=False))
    # Without this key, Ollama stops Gemma 3 on token 106, whatever that is.
    keys.setdefault(Keys.Tokenizer.EOT_ID, stop_ids[-1])
    keys[OLLAMA_STOP_KEY] = stop_ids

    notes = []
    if left_out := [tokens[token] for token in needs_key[len(slots) :] if tokens[token] not in STOPS_BY_TEXT]:
        notes.append(
            f"A GGUF file can name {len(slots)} stop tokens, so llama.cpp does not stop on {listed(left_out)}. "
            "Send them as `stop` with each request, and start llama-server with --special."
        )
    by_text = STOPS_BY_TEXT.union(*(texts for key, texts in SPARE_KEYS.items() if key not in keys))
    if extra := [text for token, text in enumerate(tokens) if text in by_text and token not in stop_ids]:
        notes.append(f"llama.cpp also ends an answer at {listed(extra)}, where treadle goes on.")
    return keys, notes
