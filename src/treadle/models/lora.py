"""LoRA: PEFT's layers, with first values that do not depend on how the model is split."""

import difflib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of
from treadle.models.storage import Shape, region
from treadle.models.tokens import train_rows
from treadle.recipe.settings import LoraSettings

A, B = ".lora_A.weight", ".lora_B.weight"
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
        target_modules=sorted(kinds if short else modules),
        fan_in_fan_out=all(isinstance(module, Conv1D) for module in modules.values()),
        task_type="CAUSAL_LM",
        **more,
    )


def add_adapters(model: Model, settings: LoraSettings, new_tokens: Sequence[int] = ()) -> str:
    """Freeze the model and adapt its targets. Returns a line that says what was adapted."""
    from peft import inject_adapter_in_model

    names = list(_targets(model, settings))
    inject_adapter_in_model(peft_config(model, settings), model, low_cpu_mem_usage=True)
    expected = {f"{name}.lora_{half}.default.weight" for name in names for half in "AB"}
    if odd := expected ^ {name for name, weight in model.named_parameters() if weight.requires_grad}:
        raise InputError(
            f"lora.targets: this PEFT misreads them (at {min(odd)}); install 0.22 or later, or name others"
        )
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    frozen = "; routers and stacked experts stay frozen" if experts_of(model) else ""
    if new_tokens:
        train_rows(model, new_tokens)
    rows = ", and the rows of the new tokens" if new_tokens else ""
    return f"rank {settings.rank} on {len(names)} layers ({kinds}){rows}{frozen}"


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """PEFT's own switch also freezes the adapters, which FSDP must not see."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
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
    adapters: Mapping[str, Tensor],
    model: Model,
    settings: LoraSettings,
    offset: Shape = (0, 0),
) -> Tensor:
    """A weight, or its piece from `offset` on, with its adapter added in fp32 if it has one."""
    module = name.removesuffix(".weight")
    if module + A not in adapters:
        return base
    left, right = adapters[module + B].float(), adapters[module + A].float()
    if isinstance(model.get_submodule(module), Conv1D):
        left, right = right.T, left.T
    rows, columns = region(offset, base.shape)
    return base.float() + (left[rows] @ right[:, columns]).mul_(settings.alpha / settings.rank)


def first_value(name: str, shape: Shape, seed: int) -> Tensor:
    """PEFT's distribution: A uniform within 1 / sqrt(inputs), and B zero."""
    if name.endswith(B):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[1] ** -0.5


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
