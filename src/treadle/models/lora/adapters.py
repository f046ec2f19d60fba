"""LoRA: PEFT's layers, with first values that do not depend on how the model is split."""

import difflib
import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.kernels.linear import linear
from treadle.models.linears import entry_in, is_plain
from treadle.models.moe import experts_of
from treadle.models.replacements import experts
from treadle.models.stock import Model, layers_of, towers_of
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, read_whole
from treadle.models.weights.token_rows import ROWS, train_rows
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes

A = ".lora_A.weight"
B = ".lora_B.weight"
MAGNITUDE = ".lora_magnitude_vector.weight"


def peft_config(model: Model, settings: LoraSettings, **more: Any) -> Any:
    import_bitsandbytes()
    from peft import LoraConfig  # a second or two, so only when it is needed

    modules, stacks = targets_in(model, settings)
    kinds = {name.rpartition(".")[2] for name in modules}
    # Whole names where short ones would say more. Beside stacked experts, PEFT takes `up_proj` to mean those too.
    namesakes = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds]
    short = len(namesakes) == len(modules) and not experts_of(model)
    stacked = sorted(
        {
            f"{'.'.join(path.split('.')[-2:])}.{name}"
            for path, stack in stacks.items()
            for name in experts.matrices_of(stack)
        }
    )
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        target_modules=sorted(kinds if short else modules),
        **({"target_parameters": stacked} if stacked else {}),
        fan_in_fan_out=bool(modules) and all(isinstance(module, Conv1D) for module in modules.values()),
        task_type="CAUSAL_LM",
        **more,
    )


def add_adapters(model: Model, settings: LoraSettings, source: SourceModel) -> str:
    """Freeze the model and adapt its targets. Returns a line that says what was adapted."""
    import_bitsandbytes()
    from peft import inject_adapter_in_model

    (targets, stacks) = targets_in(model, settings)
    whole = _trained_whole(model, settings, source)
    if settings.dora and any(isinstance(module, Conv1D) for module in targets.values()):
        raise InputError(
            "lora.dora: this model stores its weights transposed, which is not supported; remove lora.dora"
        )
    config = peft_config(model, settings)
    config.target_parameters = None  # PEFT's wrapper would form each adapted stack whole, in every forward pass
    model.requires_grad_(False)
    if targets:
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    expected = {name + part for name in targets for part in (A, B, MAGNITUDE)[: 2 + settings.dora]}
    if odd := expected ^ {name.replace(".default", "") for name, w in model.named_parameters() if w.requires_grad}:
        raise InputError(
            f"lora.targets: this PEFT misreads them (at {min(odd)}); install 0.22 or later, or name others"
        )
    for layer in () if settings.dora else map(model.get_submodule, targets):
        vars(layer)["forward"] = functools.partial(_adapted, layer)
    for stack in stacks.values():
        experts.adapt(stack, settings.rank, settings.scale)
    for weight in whole:
        weight.requires_grad_()
    trains_rows = bool(source.trained_tokens) and train_rows(model, source.trained_tokens)
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets | stacks))
    parts = {
        f"rank {settings.rank} on {len(targets | stacks)} layers ({kinds})": True,
        f"{len(whole)} weights are trained whole": whole,
        "some rows of the embedding and the head are trained": trains_rows,
        f"{len(source.nf4)} layers are in nf4": source.nf4,
        "stacked experts stay frozen, unless lora.targets has experts": experts_of(model) and not stacks,
    }
    return "; ".join(part for part, applies in parts.items() if applies)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's own pass widens the input to fp32, and goes over the result twice more."""
    base = layer.base_layer
    a = layer.lora_A.default
    b = layer.lora_B.default
    dropout = layer.lora_dropout.default
    if layer.disable_adapters:
        return base(x)
    scale = layer.scaling["default"]
    if is_plain(base) and not (layer.training and isinstance(dropout, nn.Dropout)):
        low = base.weight.dtype
        adapter = (a.weight * scale).to(low), b.weight.to(low)
        return linear(x.to(low), base.weight, None if base.bias is None else base.bias.to(low), entry_in(base), adapter)
    result = base(rows := x.reshape(-1, x.shape[-1]))
    result = torch.addmm(result, a(dropout(rows)).to(result.dtype), b.weight.T.to(result.dtype), alpha=scale)
    return result.view(*x.shape[:-1], result.shape[1])


def _trained_whole(model: Model, settings: LoraSettings, source: SourceModel) -> set[nn.Parameter]:
    targets, stacks = targets_in(model, settings)
    taken = {*(f"{name}.weight" for name in targets), *(f"{name}.down_proj" for name in stacks), *source.nf4}
    chosen = set()
    for ending in settings.modules_to_save:
        modules = [(name, module) for name, module in model.named_modules() if f".{name}".endswith(f".{ending}")]
        if not (weights := {key: w for name, module in modules for key, w in module.named_parameters(name)}):
            kinds = {name.split(".")[-2] for name, _ in model.named_parameters() if "." in name}
            raise InputError(
                f"lora.modules_to_save: {ending} matches no module that has weights; "
                f"this model has {', '.join(sorted(kinds))}"
            )
        if both := weights.keys() & taken:
            raise InputError(
                f"lora.modules_to_save: {min(both)} is adapted or quantised, so it cannot be trained whole; "
                "leave it out of lora.targets, and do without lora.quantize"
            )
        chosen |= set(weights.values())
    return chosen


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """PEFT's own switch also freezes the adapters, which FSDP must not see."""
    layers = [
        module
        for module in model.modules()
        if any(hasattr(module, name) for name in ("lora_A", "lora_scale", "token_adapter"))
    ]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_b(name: str) -> bool:
    return name.endswith((B, experts.B))


def first_value(name: str, shape: Shape, source: SourceModel, seed: int) -> Tensor | None:
    """As in PEFT: A uniform within 1 / sqrt(inputs), B zero, and DoRA's lengths the weight's own."""
    if name.endswith(ROWS):
        return source.first_rows(name.removesuffix(ROWS))
    if name.endswith(MAGNITUDE):
        weight = name.removesuffix(MAGNITUDE) + ".weight"
        if source.pieces is None:
            raise InputError("lora.dora: treadle cannot read single tensors of this model; remove lora.dora")
        return read_whole(source.pieces[weight]).float().norm(dim=1)
    if not name.endswith((A, experts.A)):
        return torch.zeros(shape) if is_b(name) else None
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[-1] ** -0.5


def targets_in(model: Model, settings: LoraSettings) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Return the linear layers and the stacks of experts that get adapters, by name."""
    inside = set(layers_of(model).modules())
    stacks = experts_of(model)
    towers = {module for tower in towers_of(model).values() for module in tower.modules()}
    routers = tuple(f"{name.rpartition('.')[0]}.{router}." for name in stacks for router in ("gate", "router"))
    linear = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and (module in inside or (module in towers and all(weight.requires_grad for weight in module.parameters())))
        and not f"{name}.".startswith(routers)
    }
    words = {
        "all-linear": set(linear),
        "towers": {name for name in linear if linear[name] in towers},
        "experts": set(stacks),
    }
    chosen: set[str] = set()
    for target in settings.targets:
        if not (matches := words.get(target, {name for name in linear if f".{name}".endswith(f".{target}")})):
            kinds = sorted({name.rpartition(".")[2] for name in linear} | {word for word in words if words[word]})
            close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(target, kinds, 1))
            frozen = ", and towers that are frozen or that no row uses" if towers else ""
            raise InputError(
                f"lora.targets: {target} matches nothing; this model has {', '.join(kinds)}.{close} Embeddings, the "
                f"output head and routers cannot be adapted{frozen}."
            )
        chosen |= matches
    return {n: module for n, module in linear.items() if n in chosen}, {n: s for n, s in stacks.items() if n in chosen}
