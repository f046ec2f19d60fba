"""LoRA: PEFT's layers, with first values that do not depend on how the model is split."""

import difflib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError, first_line
from treadle.models import nf4
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of
from treadle.models.storage import Entry, Shape, read_header, read_whole, region
from treadle.models.tokens import ROWS, train_rows
from treadle.models.weights import SourceModel
from treadle.recipe.settings import LoraSettings

A, B, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector.weight"
PEFT = "base_model.model."  # before each name in an adapter's file


def peft_config(model: Model, settings: LoraSettings, **more: Any) -> Any:
    from peft import LoraConfig  # a second or two, so only when it is needed

    modules = _targets(model, settings)
    kinds = {name.rpartition(".")[2] for name in modules}
    # Whole names where short ones would say more. Beside stacked experts, PEFT takes `up_proj` to mean those too.
    namesakes = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds]
    short = len(namesakes) == len(modules) and not experts_of(model)
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        target_modules=sorted(kinds if short else modules),
        fan_in_fan_out=all(isinstance(module, Conv1D) for module in modules.values()),
        task_type="CAUSAL_LM",
        **more,
    )


def add_adapters(model: Model, settings: LoraSettings, source: SourceModel, dtype: torch.dtype) -> str:
    """Freeze the model and adapt its targets. Returns a line that says what was adapted."""
    from peft import inject_adapter_in_model

    targets, whole = _targets(model, settings), _trained_whole(model, settings, source)
    if settings.dora and any(isinstance(module, Conv1D) for module in targets.values()):
        raise InputError("lora.dora: this model stores its weights transposed, which is not supported")
    inject_adapter_in_model(peft_config(model, settings), model, low_cpu_mem_usage=True)
    expected = {name + part for name in targets for part in (A, B, MAGNITUDE)[: 2 + settings.dora]}
    if odd := expected ^ {name.replace(".default", "") for name, w in model.named_parameters() if w.requires_grad}:
        raise InputError(
            f"lora.targets: this PEFT misreads them (at {min(odd)}); install 0.22 or later, or name others"
        )
    for weight in whole:
        weight.requires_grad_()
    if source.new_tokens:
        train_rows(model, source.new_tokens)
    nf4.pack_layers(model, source.nf4, dtype)
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets))
    parts = {
        f"rank {settings.rank} on {len(targets)} layers ({kinds})": True,
        f"{len(whole)} weights are trained whole": whole,
        "the new tokens' rows are trained": source.new_tokens,
        f"{len(source.nf4)} layers are in nf4": source.nf4,
        "routers and stacked experts stay frozen": experts_of(model),
    }
    return "; ".join(part for part, applies in parts.items() if applies)


def _trained_whole(model: Model, settings: LoraSettings, source: SourceModel) -> set[nn.Parameter]:
    taken = {*(f"{name}.weight" for name in _targets(model, settings)), *source.nf4}
    chosen = set()
    for ending in settings.modules_to_save:
        modules = [(name, module) for name, module in model.named_modules() if f".{name}".endswith(f".{ending}")]
        if not (weights := {key: w for name, module in modules for key, w in module.named_parameters(name)}):
            raise InputError(f"lora.modules_to_save: {ending} matches no module that has weights")
        if both := weights.keys() & taken:
            raise InputError(
                f"lora.modules_to_save: {min(both)} is adapted or quantised, so it cannot be trained whole"
            )
        chosen |= set(weights.values())
    return chosen


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """PEFT's own switch also freezes the adapters, which FSDP must not see."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A") or hasattr(module, "token_adapter")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merged(
    base: Tensor,
    name: str,
    trained: Mapping[str, Tensor],
    source: SourceModel,
    model: Model,
    settings: LoraSettings,
    offset: Shape = (0, 0),
) -> Tensor:
    """Whole rows of a weight, from `offset` on, with what a run has added to them, in fp32 if there is any."""
    module, base = name.removesuffix(".weight"), source.as_seen(name, base)
    if module + ROWS in trained:
        base = base.to(torch.float32, copy=True)
        for token, row in zip(source.new_tokens, trained[module + ROWS], strict=True):
            if offset[0] <= token < offset[0] + len(base):
                base[token - offset[0]] = row
    if module + A not in trained:
        return base
    left, right = trained[module + B].float(), trained[module + A].float()
    if isinstance(model.get_submodule(module), Conv1D):
        left, right = right.T, left.T
    rows, columns = region(offset, base.shape)
    value = base.float() + (left[rows] @ right[:, columns]).mul_(settings.scale)
    return value * (trained[module + MAGNITUDE][rows] / value.norm(dim=1))[:, None] if settings.dora else value


def key_of(name: str) -> str:
    """A tensor's name in an adapter's file."""
    return PEFT + (name.removesuffix(".weight") if name.endswith(MAGNITUDE) else name)


def first_value(name: str, shape: Shape, source: SourceModel, seed: int) -> Tensor | None:
    """As in PEFT: A uniform within 1 / sqrt(inputs), B zero, and DoRA's lengths the weight's own."""
    if name.endswith(ROWS):
        return source.new_rows(name.removesuffix(ROWS))
    if name.endswith(MAGNITUDE):
        weight = name.removesuffix(MAGNITUDE) + ".weight"
        if source.pieces is None:
            raise InputError("lora.dora: treadle cannot read single tensors of this model")
        return read_whole(source.pieces[weight]).float().norm(dim=1)
    if not name.endswith(A):
        return torch.zeros(shape) if name.endswith(B) else None
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[1] ** -0.5


def read_adapter(settings: LoraSettings, shapes: Mapping[str, Shape], ties: Mapping[str, str]) -> dict[str, Entry]:
    """The tensors of `lora.init`, by their names in the model. `shapes` are those of all the trained ones."""
    folder = Path(settings.init or "")
    try:
        config = {**json.loads((folder / "adapter_config.json").read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"lora.init: {folder} has no readable adapter_config.json ({first_line(error)})") from None
    if config.get("peft_type") != "LORA" or config.get("rank_pattern") or config.get("alpha_pattern"):
        raise InputError(f"lora.init: {folder} is not a LoRA adapter with one rank and one alpha")
    for ours, theirs in {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}.items():
        if getattr(settings, ours) != (value := config.get(theirs, False)):
            raise InputError(f"lora.init: {folder} needs lora.{ours}: {json.dumps(value)}")
    names = {key_of(name): name for name in shapes} | {
        key_of(path): name for path, name in ties.items() if name in shapes
    }
    found = {}
    for entry in read_header(folder / "adapter_model.safetensors")[0]:
        if entry.key not in names or entry.shape != shapes[names[entry.key]]:
            raise InputError(
                f"lora.init: {entry.key} has no place here; match lora.targets and lora.modules_to_save to it"
            )
        found[names[entry.key]] = entry
    if missing := [name for name in shapes if name.endswith((A, B, MAGNITUDE)) and name not in found]:
        raise InputError(f"lora.init: {folder} has no {missing[0]}; match lora.targets to it")
    return found


def _targets(model: Model, settings: LoraSettings) -> dict[str, nn.Module]:
    inside = set(layers_of(model).modules())
    blocks = {name.rpartition(".")[0] for name in experts_of(model)}
    routers = tuple(f"{block}.{router}." for block in blocks for router in ("gate", "router"))
    linear = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module in inside and not f"{name}.".startswith(routers)
    }
    chosen: set[str] = set()
    for target in settings.targets:
        matches = {name for name in linear if target == "all-linear" or f".{name}".endswith(f".{target}")}
        if not matches:
            kinds = sorted({name.rpartition(".")[2] for name in linear})
            close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(target, kinds, 1))
            raise InputError(
                f"lora.targets: {target} matches no linear layer in the model's blocks, which have {', '.join(kinds)}."
                f"{close} Embeddings, the output head, routers and stacked experts cannot be adapted."
            )
        chosen |= matches
    return {name: module for name, module in linear.items() if name in chosen}
