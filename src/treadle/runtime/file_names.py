"""The names of the files by which several layers recognise a model's folder."""

ADAPTER_CONFIG = "adapter_config.json"  # PEFT's, in a folder that holds an adapter
ADAPTER_WEIGHTS = "adapter_model.safetensors"
EXPORT_STAMP = "treadle.json"  # the last file that an export writes, so one that has it is whole
PROMPTING = "prompting.json"  # in an export: how it was asked in training
EXTRA_TENSORS = "extra_tensors.json"  # in an export: the `model.extra_tensors` of its run
QUANTISED = "base_quantization.json"  # in an adapter that was trained on a quantised model
CONFIG_OVERRIDES = "config_overrides.json"  # in an adapter that was trained with `model.config`

# A GGUF export has either the whole model, or a base and an adapter.
GGUF_MODEL = "model.gguf"
GGUF_BASE = "base.gguf"
GGUF_ADAPTER = "adapter.gguf"
MODELFILE = "Modelfile"  # Ollama's
GGUF_TOKENIZER = "tokenizer"  # a folder, with the tokenizer, template and stop tokens as transformers reads them
