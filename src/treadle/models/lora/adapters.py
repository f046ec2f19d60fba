"""LoRA: PEFT's layers, with first values that do not depend on how the model is split."""

import difflib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.kernels.linear import linear
from treadle.models import vocabulary_lora
from treadle.models.families.names import PEFT_REFUSES, ROUTERS, UNCALLED_LINEARS
from treadle.models.linears import is_plain, linear_backend_of
from treadle.models.moe import experts_of
from treadle.models.replacements import experts
from treadle.models.stock import Model, is_named_by, layers_of, towers_of
from treadle.models.weights.four_bit.selection import describe_weights
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, read_whole
from treadle.models.weights.token_rows import ROWS, train_rows
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes

A = ".lora_A.weight"
B = ".lora_B.weight"
MAGNITUDE = ".lora_magnitude_vector.weight"
EXPERT_MATRICES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")  # before they were stacked


def peft_config(model: Model, settings: LoraSettings, **options: Any) -> Any:
    """Return the `LoraConfig` with which PEFT adapts the same layers of this model."""
    import_bitsandbytes()
    from peft import LoraConfig  # a second or two, so only when it is needed

    modules, stacks = targets_in(model, settings)
    kinds = {name.rpartition(".")[2] for name in modules}
    # Short names serve only if they match nothing else. Beside stacked experts, PEFT takes `up_proj` to mean those too.
    namesakes = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds]
    all_stacks = experts_of(model)
    short = len(namesakes) == len(modules) and not all_stacks
    stacked = set()
    for path, stack in stacks.items():
        ending = ".".join(path.split(".")[-2:]) if stacks == all_stacks else path
        stacked |= {f"{ending}.{name}" for name in experts.matrices_of(stack)}
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        target_modules=sorted(kinds if short else modules),
        target_parameters=sorted(stacked) or None,
        fan_in_fan_out=bool(modules) and all(isinstance(module, Conv1D) for module in modules.values()),
        task_type="CAUSAL_LM",
        **options,
    )


def add_adapters(model: Model, settings: LoraSettings, source: SourceModel) -> str:
    """Freeze the model and adapt its targets. Returns a line that says what was adapted."""
    import_bitsandbytes()
    from peft import inject_adapter_in_model

    targets, stacks = targets_in(model, settings)
    whole = _trained_whole(model, settings, source)
    if settings.dora and any(isinstance(module, Conv1D) for module in targets.values()):
        raise InputError(
            "lora.dora: this model stores its weights transposed, which is not supported; remove lora.dora"
        )
    ends = adapted_ends(model, settings)
    if settings.dora and ends:
        raise InputError(f"lora.dora cannot be used with the target {min(ends)}; remove either")
    layers = [name for name in targets if name not in ends]
    config = peft_config(model, settings)
    config.target_modules -= {*ends, *(name.rpartition(".")[2] for name in ends)}
    config.target_parameters = None  # PEFT's wrapper would form each adapted stack whole, in every forward pass
    model.requires_grad_(False)
    if layers:
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    if not settings.dora:
        for layer in map(model.get_submodule, layers):
            vars(layer)["forward"] = MethodType(_lora_forward, layer)  # `torch.compile` would tell partials apart
    for stack in stacks.values():
        experts.adapt(stack, settings.rank, settings.scale)
    for weight in whole:
        weight.requires_grad_()
    trains_rows = bool(source.trained_tokens) and train_rows(model, source.trained_tokens)
    for end in ends.values():  # after the rows, whose forward pass it wraps
        vocabulary_lora.adapt(end, settings)
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets | stacks))
    summary = [f"rank {settings.rank} on {len(targets | stacks)} layers ({kinds})"]
    if whole:
        summary.append(f"weights that are trained whole: {len(whole)}")
    if trains_rows:
        summary.append("some rows of the embedding and the head are trained")
    summary += describe_weights(source.architecture, source.packed, source.stored_grids, source.quantization)
    if experts_of(model) and not stacks:
        summary.append("stacked experts stay frozen, unless lora.targets has experts")
    return "; ".join(summary)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """Run a LoRA layer. PEFT's own forward pass casts the input to fp32, and goes over the result twice more."""
    base = layer.base_layer
    a = layer.lora_A.default
    b = layer.lora_B.default
    dropout = layer.lora_dropout.default
    if layer.disable_adapters:
        return base(x)
    scale = layer.scaling["default"]
    if is_plain(base) and not (layer.training and isinstance(dropout, nn.Dropout)):
        dtype = base.weight.dtype
        adapter = (a.weight * scale).to(dtype), b.weight.to(dtype)
        bias = None if base.bias is None else base.bias.to(dtype)
        return linear(x.to(dtype), base.weight, bias, linear_backend_of(base), adapter)
    rows = x.reshape(-1, x.shape[-1])
    result = base(rows)
    result = torch.addmm(result, a(dropout(rows)).to(result.dtype), b.weight.T.to(result.dtype), alpha=scale)
    return result.view(*x.shape[:-1], result.shape[1])


def _trained_whole(model: Model, settings: LoraSettings, source: SourceModel) -> set[nn.Parameter]:
    """Return the weights of `lora.modules_to_save`."""
    targets, stacks = targets_in(model, settings)
    taken = {*(f"{name}.weight" for name in targets), *(f"{name}.down_proj" for name in stacks), *source.packed}
    tied = {end.weight for end in adapted_ends(model, settings).values()}
    taken |= {path for path, weight in model.named_parameters(remove_duplicate=False) if weight in tied}
    selected = set()
    for ending in settings.modules_to_save:
        modules = [(name, module) for name, module in model.named_modules() if is_named_by(name, [ending])]
        weights = {path: weight for name, module in modules for path, weight in module.named_parameters(name)}
        if not weights:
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
        selected |= set(weights.values())
    return selected


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """Run the model without its adapters. PEFT's own switch also freezes them, which FSDP must not see."""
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


def is_lora_b(name: str) -> bool:
    """Return whether this is the stored name of an adapter's B matrix."""
    return name.endswith((B, experts.B))


def first_value(name: str, shape: Shape, source: SourceModel, seed: int) -> Tensor | None:
    """Return the initial value of an adapter's tensor, or None for any other tensor.

    As in PEFT, A is uniform within 1 / sqrt(inputs), B is zero, and DoRA's magnitudes are the weight's row norms.
    On the embedding, A is zero and B is standard normal.
    """
    if name.endswith(ROWS):
        return source.first_rows(name.removesuffix(ROWS))
    if name.endswith(MAGNITUDE):
        weight = name.removesuffix(MAGNITUDE) + ".weight"
        if source.pieces is None:
            raise InputError("lora.dora: treadle cannot read single tensors of this model; remove lora.dora")
        return read_whole(source.pieces[weight]).float().norm(dim=1)
    if is_lora_b(name) or name.endswith(vocabulary_lora.EMBEDDING_A):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if name.endswith(vocabulary_lora.EMBEDDING_B):
        return torch.randn(shape, generator=generator)
    if not name.endswith((A, experts.A)):
        return None
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[-1] ** -0.5


def adapted_ends(model: Model, settings: LoraSettings) -> dict[str, Any]:
    """Return which of the embedding and the head get adapters, by name. They get one only if they are named."""
    ends = vocabulary_lora.adaptable_ends(model)
    return {name: end for name, end in ends.items() if is_named_by(name, settings.targets)}


def targets_in(model: Model, settings: LoraSettings) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Return the modules and the stacks of experts that get adapters, by name."""
    inside = set(layers_of(model).modules())
    stacks = experts_of(model)
    towers = {module for tower in towers_of(model).values() for module in tower.modules()}
    routers = tuple(f"{name.rpartition('.')[0]}.{router}." for name in stacks for router in ROUTERS)
    refused = PEFT_REFUSES.get(model.config.model_type, ())

    def adaptable(name: str, module: nn.Module) -> bool:
        if name.rpartition(".")[2] in refused:
            return False
        if type(module) not in (nn.Linear, Conv1D) or f"{name}.".startswith(routers):
            return False
        return module in inside or (module in towers and all(weight.requires_grad for weight in module.parameters()))

    linear = {name: module for name, module in model.named_modules() if adaptable(name, module)}
    modules = linear | vocabulary_lora.adaptable_ends(model)
    keywords = {
        "all-linear": {name for name in linear if name.rpartition(".")[2] not in UNCALLED_LINEARS},
        "towers": {name for name in linear if linear[name] in towers},
        "experts": set(stacks),
    }
    selected: set[str] = set()
    for target in settings.targets:
        if target.rpartition(".")[2] in refused:
            raise InputError(f"lora.targets: PEFT cannot load an adapter on this model's {target}; remove that target")
        matches = keywords.get(target, {name for name in modules | stacks if is_named_by(name, [target])})
        if not matches:
            kinds = sorted(
                {name.rpartition(".")[2] for name in modules} | {keyword for keyword in keywords if keywords[keyword]}
            )
            is_in_stacks = stacks and target in EXPERT_MATRICES
            close = ["experts"] if is_in_stacks else difflib.get_close_matches(target, kinds, 1)
            suggestion = "".join(f" Did you mean {name}?" for name in close)
            frozen = ", and towers that are frozen or that no row uses" if towers else ""
            raise InputError(
                f"lora.targets: {target} matches nothing; this model has {', '.join(kinds)}.{suggestion} "
                f"Routers cannot be adapted{frozen}."
            )
        selected |= matches
    return (
        {name: module for name, module in modules.items() if name in selected},
        {name: stack for name, stack in stacks.items() if name in selected},
    )
