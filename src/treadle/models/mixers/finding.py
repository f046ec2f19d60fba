"""Finding a model's mixers, by repeating the calls that `probe` recorded of each module in its layers."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.backends import OPERATIONS, Kernel, ScanCall
from treadle.models.mixers.packed_functions import REPLACED, PackedFunctions, forward_with
from treadle.models.mixers.per_sample import PerTokenTensors, TokenPlaces, run_each_sample
from treadle.models.mixers.splitting import SequenceSplit
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of
from treadle.models.tiling.token_wise import ModuleCall, Role, roles_of


@dataclass(frozen=True)
class MixerTraits:
    """What `probe` found out about the mixers of one role."""

    places: TokenPlaces
    scans: tuple[ScanCall, ...]  # what it calls when it runs on a whole pack. Empty if it must run for each sample


def find_mixers(model: Model, calls: Mapping[nn.Module, ModuleCall], tokens: int) -> dict[Role, MixerTraits]:
    """Return the layers' largest modules that mix tokens and hold no attention. Each call has `tokens` tokens."""
    roles = roles_of(model)
    tried: dict[Role, MixerTraits | None] = {}
    pending = [child for layer in layers_of(model) for child in layer.children()]
    while pending:
        module = pending.pop()
        role = roles[module]
        if role not in tried and module in calls and not _is_container(module):
            tried[role] = _traits(module, calls[module], tokens)
        if not tried.get(role):
            pending.extend(module.children())
    return {role: traits for role, traits in tried.items() if traits}


def scanned_elements(model: Model, found: Mapping[Role, MixerTraits]) -> int:
    """Return the size of one token's inputs and outputs in all of a model's scans, which sequence parallelism sends."""
    roles = roles_of(model).values() if found else ()
    total = 0
    for scan in (scan for role in roles if role in found for scan in found[role].scans):
        if scan.operation != "convolution":  # which sends only a few tokens
            sizes = [math.prod(shape) for shape in scan.shapes[: OPERATIONS[scan.operation].activations]]
            total += sum(sizes) + max(sizes)
    return total


def _is_container(module: nn.Module) -> bool:
    """Return whether only parts of the module can be mixers: it attends, has experts, or holds a mixer that scans."""
    if experts_of(module) or any(map(calls_attention, module.modules())):
        return True
    stand_ins: dict[str, Any] = dict.fromkeys(REPLACED)
    scanning = [part for part in module.modules() if forward_with(part, stand_ins)]
    return bool(scanning) and module not in scanning


def calls_attention(module: nn.Module) -> bool:
    """Return whether the module itself attends through transformers' attention interface."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _traits(module: nn.Module, call: ModuleCall, tokens: int) -> MixerTraits | None:
    """Return a module's traits, or None if it is no mixer that can be given one sample's tokens."""
    if not call.inputs:
        return None
    args, kwargs = call.arguments.with_tensors([tensor.clone() for tensor in call.inputs])
    layout = AttentionLayout.of((tokens // 2, tokens - tokens // 2)).to(call.inputs[0].device)
    try:
        whole = module.forward(*args, **kwargs)
        places = TokenPlaces.of((args, kwargs), whole, tokens)
        if not _mixes(module, (args, kwargs), places):
            return None
        apart = run_each_sample(module.forward, args, kwargs, places, layout)
    except Exception:  # whatever a module does with a part of its input
        return None
    first_sample = slice(layout.lengths[0])
    if not _agree(apart, whole, places, first_sample):
        return None
    return MixerTraits(places, _scans(module, (args, kwargs), places, layout, apart))


def _mixes(module: nn.Module, arguments: Any, places: TokenPlaces) -> bool:
    """Return whether a NaN at the first token reaches the output of another token, however small its weight."""
    inputs = PerTokenTensors(arguments, places.arguments)
    poisoned = [x.clone() for x in inputs.tensors]
    for x in poisoned:
        if x.is_floating_point():
            x[0] = torch.nan
    args, kwargs = inputs.replaced(poisoned)
    outputs = PerTokenTensors(module.forward(*args, **kwargs), places.result).tensors
    return any(y[1:].isnan().any() for y in outputs)


def _scans(
    module: nn.Module, arguments: Any, places: TokenPlaces, layout: AttentionLayout, expected: Any
) -> tuple[ScanCall, ...]:
    """Return the scans that the module calls, if replacing them is enough to keep the samples of a pack apart."""
    scans: list[ScanCall] = []

    def kernel_for(scan: ScanCall) -> Kernel:
        scans.append(scan)
        return OPERATIONS[scan.operation].backends["reference"]

    forward = forward_with(module, PackedFunctions(layout, kernel_for, SequenceSplit()).by_stock_name())
    if forward is None:
        return ()
    args, kwargs = arguments
    try:
        found = forward(*args, **kwargs)
    except Exception:  # it calls a function in a way that has no packed form
        return ()
    return tuple(dict.fromkeys(scans)) if _agree(found, expected, places, slice(None)) else ()


def _agree(found: Any, expected: Any, places: TokenPlaces, tokens: slice) -> bool:
    """Return whether two results agree at each of these tokens."""

    def close(x: Tensor, y: Tensor) -> bool:
        limit = 1e-3 if x.device.type == "cpu" else 1e-2  # on a GPU the stock kernels multiply in TF32
        x, y = (tensor.reshape(len(tensor), -1)[tokens].float() for tensor in (x, y))
        return bool(((x - y).norm(dim=1) <= limit * y.norm(dim=1)).all())

    return all(map(close, *(PerTokenTensors(result, places.result).tensors for result in (found, expected))))
