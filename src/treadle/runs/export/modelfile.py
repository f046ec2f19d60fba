"""Writes the Modelfile from which `ollama create` makes a model that prompts and stops as in training."""

from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.data.chat.portable.prompt import PortablePrompt
from treadle.models.export.gguf.sampling import Sampling
from treadle.models.rope_scaling import table_limits

# Ollama allocates the whole context's KV cache at once, so a model's full length could take tens of gigabytes.
USUAL_CONTEXT = 8192


def context_length(config: Any, positions: int, trained_length: int) -> int:
    """Return the context to run a model with. It holds `trained_length` tokens, if the model has the positions.

    llama.cpp and Ollama pick LongRoPE's factors by the size of the context, and training by the length of the text.
    So the context stays within the original length, unless the run went beyond it.
    """
    original = table_limits(config).get("longrope")
    if original and trained_length <= original:
        return min(positions, original)
    return min(positions, max(USUAL_CONTEXT, trained_length))


def modelfile(
    prompt: PortablePrompt,
    encoder: Encoder,
    sampling: Sampling,
    model_file: str,
    adapter_file: str | None,
    context: int,
) -> str:
    """Return the Modelfile for GGUF files in its own folder."""
    lines = [f"FROM ./{model_file}"]
    if adapter_file:
        lines.append(f"ADAPTER ./{adapter_file}")

    # A Modelfile has no escapes, but a Go template has.
    has_own_line = prompt.system is not None and _can_be_quoted(prompt.system)
    if prompt.system and has_own_line:
        lines.append(f'SYSTEM """{prompt.system}"""')

    stops = dict.fromkeys(encoder.tokenizer.decode([token]) for token in encoder.stop_ids)
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops if _can_be_quoted(stop)]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.ollama_parameters.items()]
    lines.append(f"# Ollama drops the first messages of a longer chat. The model takes {encoder.max_length} tokens.")
    lines.append(f"PARAMETER num_ctx {context}")
    lines.append(f'TEMPLATE """{prompt.go.text(None if has_own_line else prompt.system)}"""')
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """Return whether Ollama reads this text back unchanged from between triple quotes."""
    return '"""' not in text and all(character.isprintable() or character in "\n\t" for character in text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'
