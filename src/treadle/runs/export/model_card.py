"""An export's model card. It may be published, so it holds no text or path of the user's data."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from treadle import hub
from treadle.data.formats.prompting import Prompting
from treadle.hub.llada2 import is_llada2
from treadle.models.weights.formats.scaled import Scaled
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.runs.export.exportable import Exportable, RunStep
from treadle.runs.export.shared_settings import MetricNames, shared_settings, without_folder
from treadle.runs.folder import Metrics
from treadle.runs.held_out_scores import is_unscored_count, score_text
from treadle.runtime.file_names import GGUF_ADAPTER, GGUF_BASE, GGUF_MODEL, MODELFILE
from treadle.runtime.terminal import printable

SECTIONS = ("model", "lora", "data", "objective", "optimizer", "batch", "train")
RARE_SECTIONS = ("towers", "media", "moe")  # shown only where they were changed
WITHHELD = "It was trained with a system message, which is not in this folder. Ask it with the same one."

# With these transformers decodes a base as it loads it. PEFT cannot add an adapter to the layers that it has otherwise.
DECODING_CONFIGS = {
    "mxfp4": "Mxfp4Config",
    "fp8": "FineGrainedFP8Config",
    "compressed-tensors": "CompressedTensorsConfig",
}


def model_card(run: RunStep, merged: bool) -> str:
    """Return the README.md of a transformers or PEFT export."""
    recipe = run.recipe
    source = run.source
    adapter = bool(recipe.lora) and not merged
    use = [_block("sh", 'treadle generate PATH --prompt "Hello"')]
    needs_other_code = source.trust_remote_code or is_llada2(source.config) or not recipe.objective.autoregressive
    if adapter and not _stock_loads(source):
        use.append("Stock transformers cannot load its quantised base. Merge it: `treadle export RUN --merge`.")
    elif not needs_other_code:
        # A local folder's last part alone could be taken for another model on the hub.
        base = "BASE_FOLDER" if Path(recipe.model.name).is_absolute() else recipe.model.name
        code = _adapter_code(source, base) if adapter else _model_code(source)
        use.append(_block("python", code))
    if adapter and recipe.quantised:
        use.append("It was trained on the base model in 4 bits, and gives other results on the original weights.")
    if recipe.data.system:
        use.append(WITHHELD)
    if any(file.prompt_format for file in recipe.data.train):
        use.append(f"It was trained with the prompt format in `{hub.PROMPTING}`. Ask it in that format.")
    return _card_of_run(run, "peft" if adapter else "transformers", merged, use)


def gguf_card(exported: Exportable, prompting: Prompting, quant: str, as_adapter: bool, context: int) -> str:
    """Return the README.md of a GGUF export."""
    files = f"--model {GGUF_BASE} --lora {GGUF_ADAPTER}" if as_adapter else f"--model {GGUF_MODEL}"
    use = [
        f"The weights are in {_code(quant)}. In this folder, with llama.cpp:",
        _block("sh", f"llama-server {files} --ctx-size {context}"),
        "Or with Ollama, which takes the template and the stop tokens from the Modelfile:",
        _block("sh", f"ollama create my-model --file {MODELFILE}\nollama run my-model"),
        "Ollama's `/v1` routes ignore the Modelfile's `temperature` and `top_p`, so send those with each request.",
    ]
    if prompting.system_withheld:
        use.append(WITHHELD)
    if isinstance(exported, RunStep):
        return _card_of_run(exported, "gguf", not as_adapter, use)
    parts = [
        _front_matter({"library_name": "gguf", "tags": ["treadle"]}),
        f"# {_code(exported.name)}",
        "A model converted to GGUF with treadle. The original's licence applies.",
        "## Use",
        *use,
    ]
    return "\n\n".join(parts) + "\n"


def _card_of_run(run: RunStep, library: str, merged: bool, use: list[str]) -> str:
    """Return a card with the run's results and settings around `use`, the paragraphs on how to use the export."""
    recipe = run.recipe
    inputs = run.checkpoint.state.inputs
    adapter = bool(recipe.lora) and not merged
    base = without_folder(recipe.model.name)

    header: dict[str, Any] = {"library_name": library}
    start = _code(base)
    if recipe.model.init_seed is not None:
        start = f"random weights in the shape of {start}"
    if inputs.commit is not None:  # the base is on the hub
        header |= {"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"}
        start += f", at commit {_code(inputs.commit)}"
    header["tags"] = ["treadle", recipe.objective.name, *(["lora"] if recipe.lora else [])]

    rows = [row for row in run.folder.metrics() if row["step"] <= run.step]
    facts = {
        "Started from": start,
        "Objective": recipe.objective.name,
        "Trained": _trained(recipe, merged),
        "Steps": f"{run.step:,} of {inputs.total:,}" if inputs.total else f"{run.step:,}",
        **_training_results(rows, run.step),
        **_held_out_results(rows, MetricNames(recipe)),
        "Exported with": ", ".join(f"{name} {_version(name)}" for name in ("treadle", "torch", "transformers")),
    }
    table = ["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items())]
    parts = [
        _front_matter(header),
        f"# {_code(run.name)}",
        f"{'An adapter' if adapter else 'A model'} trained with treadle. Its base model's and data's licences apply.",
        "\n".join(table),
        "## Use",
        *use,
        "## Settings",
        "Those that can hold private text or paths are left out.",
        _block("yaml", yaml.safe_dump(_settings(recipe), sort_keys=False).rstrip()),
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(header: dict[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def _model_code(source: SourceModel) -> str:
    """Return the Python that loads a full or merged export."""
    kind = hub.auto_class(source.config).__name__
    return f'from transformers import {kind}\n\nmodel = {kind}.from_pretrained("PATH")'


def _stock_loads(source: SourceModel) -> bool:
    """Return whether stock transformers can load the model's files."""
    if source.quantization is None:
        return True
    experts = [entry.encoding for entry in source.entries if entry.encoding and ".experts." in entry.key]
    if source.quantization.format == "bitsandbytes":  # it takes 4-bit weights only for linear layers
        return not experts
    if any(isinstance(encoding, Scaled) and encoding.zero_points for encoding in experts):
        return False
    return source.quantization.settings.get("quant_method") in DECODING_CONFIGS


def _adapter_code(source: SourceModel, base: str) -> str:
    """Return the Python that loads an adapter onto its base, with the config and the vocabulary of training."""
    kind = hub.auto_class(source.config).__name__
    imports = [kind]
    arguments = [repr(base)]
    setup = []
    if source.overrides:
        imports.append("AutoConfig")
        setup.append(f'config = AutoConfig.from_pretrained("PATH/{hub.BASE_CONFIG}")')
        arguments.append("config=config")
    if source.quantization and (decoding := DECODING_CONFIGS.get(source.quantization.format)):
        imports.append(decoding)
        arguments.append(f"quantization_config={decoding}(dequantize=True)")
    lines = ["from peft import PeftModel", f"from transformers import {', '.join(sorted(imports))}\n", *setup]
    lines.append(f"base = {kind}.from_pretrained({', '.join(arguments)})")
    if source.new_tokens:
        lines.append(f"base.resize_token_embeddings({source.config.get_text_config().vocab_size})")
    lines.append('model = PeftModel.from_pretrained(base, "PATH")')
    return "\n".join(lines)


def _trained(recipe: Recipe, merged: bool) -> str:
    if not recipe.lora:
        return "all weights that the recipe does not freeze"
    parts = [f"a LoRA adapter of rank {recipe.lora.rank}"]
    if merged:
        parts.append("now merged")
    if recipe.quantised:
        parts.append("on the base model in 4 bits")
    return ", ".join(parts)


def _training_results(rows: list[Metrics], step: int) -> dict[str, str]:
    results = {}
    if len(rows) == step:
        results["Tokens"] = f"{sum(row.get('tokens', 0) for row in rows):,}"
    for name in ("loss", "reward"):
        if rows and rows[-1].get(name) is not None:
            results[f"Last {name}"] = f"{rows[-1][name]:.4g}"
    return results


def _held_out_results(rows: list[Metrics], names: MetricNames) -> dict[str, str]:
    """Return the scores of the latest evaluation among the rows."""
    row = next((row for row in reversed(rows) if {"eval/loss", "eval/reward"} & row.keys()), {})
    results = {}
    for name, value in row.items():
        is_score = name.startswith("eval/") and isinstance(value, int | float | None) and not is_unscored_count(name)
        if is_score and names.shared(name):
            label = f"Held-out {_code(name.removeprefix('eval/'))} at step {row['step']:,}"
            results[label] = score_text(row, name, ".4g")
    return results


def _settings(recipe: Recipe) -> dict[str, Any]:
    changed = [name for name in RARE_SECTIONS if getattr(recipe, name).model_dump(exclude_defaults=True)]
    return shared_settings(recipe.model_dump(mode="json", include={*SECTIONS, *changed}))


def _code(text: str) -> str:
    """Return Markdown that shows the text as it is, also in a table's cell."""
    return "`" + printable(text).replace("`", " ").replace("|", r"\|") + "`"


def _block(language: str, text: str) -> str:
    """Return a fenced code block that no backticks in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
