"""LoRA: PEFT's layers, with first values that do not depend on how the model is split."""

import difflib
import functools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError, first_line
from treadle.kernels.linear import linear
from treadle.models import experts, nf4
from treadle.models.linears import entry_in, is_plain
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, stored_names, towers_of
from treadle.models.storage import Shape, read_header, read_whole, region
from treadle.models.tokens import ROWS, train_rows
from treadle.models.weights import SourceModel
from treadle.recipe.settings import LoraSettings

A, B, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector.weight"
PEFT = "base_model.model."  # before each name in an adapter's file


def peft_config(model: Model, settings: LoraSettings, **more: Any) -> Any:
    from peft import LoraConfig  # a second or two, so only when it is needed

    modules, stacks = _targets(model, settings)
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


def add_adapters(model: Model, settings: LoraSettings, source: SourceModel, dtype: torch.dtype) -> str:
    """Freeze the model and adapt its targets. Returns a line that says what was adapted."""
    from peft import inject_adapter_in_model

    (targets, stacks), whole = _targets(model, settings), _trained_whole(model, settings, source)
    if settings.dora and any(isinstance(module, Conv1D) for module in targets.values()):
        raise InputError("lora.dora: this model stores its weights transposed, which is not supported")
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
    if source.new_tokens:
        train_rows(model, source.new_tokens)
    nf4.pack_layers(model, source.nf4, dtype)
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets | stacks))
    parts = {
        f"rank {settings.rank} on {len(targets | stacks)} layers ({kinds})": True,
        f"{len(whole)} weights are trained whole": whole,
        "the new tokens' rows are trained": source.new_tokens,
        f"{len(source.nf4)} layers are in nf4": source.nf4,
        "stacked experts stay frozen, unless lora.targets has experts": experts_of(model) and not stacks,
    }
    return "; ".join(part for part, applies in parts.items() if applies)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's own pass widens the input to fp32, and goes over the result twice more."""
    base, a, b, dropout = layer.base_layer, layer.lora_A.default, layer.lora_B.default, layer.lora_dropout.default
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
    targets, stacks = _targets(model, settings)
    taken = {*(f"{name}.weight" for name in targets), *(f"{name}.down_proj" for name in stacks), *source.nf4}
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
    if name + experts.A in trained:
        some, *rest = region(offset, (1,) * (3 - base.ndim) + base.shape)
        halves = (trained[name + half][some].float() for half in (experts.A, experts.B))
        change = experts.change(model.get_submodule(name.rpartition(".")[0]), *halves)[:, rest[0], rest[1]]
        return base.float() + settings.scale * change.view_as(base)
    if module + A not in trained:
        return base
    left, right = trained[module + B].float(), trained[module + A].float()
    if isinstance(model.get_submodule(module), Conv1D):
        left, right = right.T, left.T
    rows, columns = region(offset, base.shape)
    value = base.float() + (left[rows] @ right[:, columns]).mul_(settings.scale)
    return value * (trained[module + MAGNITUDE][rows] / value.norm(dim=1))[:, None] if settings.dora else value


def beside(name: str, trained: Iterable[str]) -> list[str]:
    """The trained tensors that change this weight."""
    return [key for key in trained if key.startswith((name.removesuffix(".weight") + ".", name + "_lora_"))]


def key_of(name: str) -> str:
    """A tensor's name in an adapter's file."""
    return PEFT + (name.removesuffix(".weight") if name.endswith(MAGNITUDE) else name)


def peft_names(model: Model, names: Mapping[str, str]) -> dict[str, str]:
    """From paths in the model to keys in an adapter's file, each with the name under which it is stored."""
    stacked = {
        ours: theirs for path, stack in experts_of(model).items() for ours, theirs in experts.peft_keys(path, stack)
    }
    return {key_of(stacked.get(path, path)): name for path, name in names.items()}


def to_peft(name: str, tensor: Tensor) -> Tensor:
    return experts.to_peft(name, tensor) if name.endswith((experts.A, experts.B)) else tensor


def is_b(name: str) -> bool:
    return name.endswith((B, experts.B))


def first_value(name: str, shape: Shape, source: SourceModel, seed: int) -> Tensor | None:
    """As in PEFT: A uniform within 1 / sqrt(inputs), B zero, and DoRA's lengths the weight's own."""
    if name.endswith(ROWS):
        return source.new_rows(name.removesuffix(ROWS))
    if name.endswith(MAGNITUDE):
        weight = name.removesuffix(MAGNITUDE) + ".weight"
        if source.pieces is None:
            raise InputError("lora.dora: treadle cannot read single tensors of this model")
        return read_whole(source.pieces[weight]).float().norm(dim=1)
    if not name.endswith((A, experts.A)):
        return torch.zeros(shape) if is_b(name) else None
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[-1] ** -0.5


def read_adapter(settings: LoraSettings, shapes: Mapping[str, Shape], model: Model) -> dict[str, Tensor]:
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
    ties = {path: name for path, name in stored_names(model).items() if name in shapes}
    names = peft_names(model, {name: name for name in shapes} | ties)
    found = {}
    for entry in read_header(folder / "adapter_model.safetensors")[0]:
        name = names.get(entry.key, "")
        if not name or entry.shape != to_peft(name, torch.empty(shapes[name], device="meta")).shape:
            raise InputError(
                f"lora.init: {entry.key} has no place here; match lora.targets and lora.modules_to_save to it"
            )
        found[name] = (
            entry.read() if entry.shape == shapes[name] else experts.from_peft(name, entry.read(), shapes[name][0])
        )
    if missing := [name for name in shapes if "lora_" in name and name not in found]:
        raise InputError(f"lora.init: {folder} has no {missing[0]}; match lora.targets to it")
    return found


def _targets(model: Model, settings: LoraSettings) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """The linear layers, and the stacks of experts."""
    inside, stacks = set(layers_of(model).modules()), experts_of(model)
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
