"""Writes the Modelfile from which `ollama create` makes a model that prompts and stops as in training."""

from pathlib import Path
from typing import Any

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.chat.portable.prompt import PortablePrompt
from treadle.models.rope_scaling import table_limits

# Ollama allocates the whole context's KV cache at once, so a model's full length could take tens of gigabytes.
USUAL_CONTEXT = 8192
# Ollama's name for each sampling setting of a generation config, and the value at which it does nothing.
# Ollama's own defaults would sample at 0.8 from the top 40 and 0.9, and penalise repeats by 1.1.
SAMPLING = {
    "temperature": ("temperature", 1),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0),
    "repetition_penalty": ("repeat_penalty", 1),
}


def context_length(config: Any, positions: int, trained_length: int) -> int:
    """Return the context to run a model with. It holds `trained_length` tokens, if the model has the positions.

    llama.cpp and Ollama pick LongRoPE's factors by the size of the context, and training by the length of the text.
    So the context stays within the original length, unless the run went beyond it.
    """
    original = table_limits(config).get("longrope")
    if original and trained_length <= original:
        return min(positions, original)
    return min(positions, max(USUAL_CONTEXT, trained_length))


def modelfile(prompt: PortablePrompt, encoder: Encoder, model_file: str, adapter_file: str | None, context: int) -> str:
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
    generation = hub.read_object(Path(encoder.tokenizer.name_or_path) / "generation_config.json")
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(generation).items()]
    lines.append(f"# Ollama drops the first messages of a longer chat. The model takes {encoder.max_length} tokens.")
    lines.append(f"PARAMETER num_ctx {context}")
    lines.append(f'TEMPLATE """{prompt.go.text(None if has_own_line else prompt.system)}"""')
    return "\n".join(lines) + "\n"


def _sampling(generation: dict[str, Any]) -> dict[str, float]:
    """Return the sampling that the generation config asks for. Without `do_sample` it is greedy."""
    settings = {
        name: neutral if generation.get(key) is None else generation[key] for key, (name, neutral) in SAMPLING.items()
    }
    return settings if generation.get("do_sample") else settings | {"temperature": 0}


def _can_be_quoted(text: str) -> bool:
    """Return whether Ollama reads this text back unchanged from between triple quotes."""
    return '"""' not in text and all(character.isprintable() or character in "\n\t" for character in text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'
