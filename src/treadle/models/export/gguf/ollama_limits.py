"""Where Ollama 0.24 differs from llama.cpp on a file's weights, in ways that no key can mend.

It runs some families with an older llama.cpp, and the others with an engine of its own.
"""

from collections.abc import Iterator

from treadle.models.export.gguf.hyperparameters import Hyperparameters, layer_pattern

SCALED_GEMMA3_LAYERS = (34, 48, 62)  # with this many, it scales RoPE by 8 whatever the file says
UNCAPPED_GEMMA3_LAYERS = 26  # with this many, it ignores a cap on the logits
LOADED_ROPE_FACTORS = {"llama": {"rope_freqs"}, "phi3": {"rope_factors_long", "rope_factors_short"}}


def ollama_notes(model: Hyperparameters, as_adapter: bool) -> Iterator[str]:
    """Yield a note for each way in which Ollama would fail on the model, or answer differently."""
    architecture = model.family.architecture
    if as_adapter and model.family.ollama_engine:
        yield f"Ollama 0.24 loads no adapter for {architecture}. For Ollama, leave out --no-merge."
    for setting in _unloadable(model):
        yield f"Ollama 0.24 cannot load {architecture} with this {setting}, so run it in llama.cpp."
    for setting in _ignored(model):
        yield f"Ollama 0.24 ignores this model's {setting} and will answer differently, so run it in llama.cpp."
    if architecture == "gemma3":
        window = model.keys["attention.sliding_window"]
        yield f"Ollama 0.24 makes the sliding window one token longer, so beyond {window:,} tokens it differs slightly."


def _unloadable(model: Hyperparameters) -> Iterator[str]:
    config = model.config
    if model.rope_factors.keys() - LOADED_ROPE_FACTORS.get(model.family.architecture, set()):
        yield "rope_type"
    if getattr(config, "attention_bias", False) and model.head_dim * config.num_attention_heads != config.hidden_size:
        yield "head_dim and attention_bias"


def _ignored(model: Hyperparameters) -> Iterator[str]:
    config = model.config
    period = model.family.window_period
    if period and list(config.layer_types) != layer_pattern(period, config.num_hidden_layers):
        yield "layer_types"
    if model.family.architecture != "gemma3":
        return
    layers = model.keys["block_count"]
    if layers in SCALED_GEMMA3_LAYERS and model.keys.get("rope.scaling.factor") != 8:
        yield "RoPE scaling"
    if layers == UNCAPPED_GEMMA3_LAYERS and "final_logit_softcapping" in model.keys:
        yield "final_logit_softcapping"
