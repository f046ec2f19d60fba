"""Marking a model's mixers, and making them follow the layout of a pack."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.backends import OPERATIONS, Kernel, ScanCall, backend_name, choose_backend
from treadle.models.mixers.finding import MixerTraits
from treadle.models.mixers.packed_functions import WITHOUT_FUSED, PackedFunctions, forward_with
from treadle.models.mixers.per_sample import PerTokenTensors, run_each_sample
from treadle.models.mixers.splitting import SequenceSplit
from treadle.models.patching import wrap_forward
from treadle.models.sparse.modules import sparse_attention_of
from treadle.models.stock import Model, language_model_of, layers_of
from treadle.models.tiling.token_wise import Role, roles_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Mixer:
    """How one mixer runs on a pack. Sequence parallelism, tiling and the planner each set their part."""

    traits: MixerTraits
    kernels: dict[ScanCall, Kernel]
    split: SequenceSplit = field(default_factory=SequenceSplit)
    most_groups: Callable[[int], int] = lambda tokens: 1  # of heads, for a pack of this many tokens


def mark_mixers(model: Model, found: Mapping[Role, MixerTraits]) -> None:
    """Mark the modules that `probe` found, for `mixers_of`. They still run as stock, but for their fused kernels."""
    for module, role in roles_of(model).items():
        if traits := found.get(role):
            kernels = {scan: OPERATIONS[scan.operation].backends["reference"] for scan in traits.scans}
            vars(module)["treadle_mixer"] = Mixer(traits, kernels)
            if unfused := forward_with(module, WITHOUT_FUSED):
                vars(module)["forward"] = unfused


def mixers_of(model: nn.Module) -> dict[nn.Module, Mixer]:
    """Return the mixers of a model that `build_model` built, or of a part of it."""
    return {module: vars(module)["treadle_mixer"] for module in model.modules() if "treadle_mixer" in vars(module)}


def choose_scan_kernels(model: Model, wanted: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Give each scan its back end, as `kernels.scan` asks. Returns a line that names them, if the model has mixers."""
    parts = []
    for module, mixer in mixers_of(model).items():
        if not mixer.kernels:
            parts.append(f"{type(module).__name__} runs for each sample")
        for scan in mixer.kernels:
            backend = choose_backend(scan, device, dtype) if wanted == "auto" else wanted
            mixer.kernels[scan] = OPERATIONS[scan.operation].backends[backend]
            parts.append(f"{scan.operation} {backend_name(scan.operation, backend)}")
            if device.type == "cuda" and backend == "reference":
                parts[-1] += f" (far slower than {backend_name(scan.operation, 'library')})"
    return ", ".join(dict.fromkeys(parts)) or None


_layout: ContextVar[AttentionLayout | None] = ContextVar("layout", default=None)


@contextmanager
def mixing(layout: AttentionLayout) -> Iterator[None]:
    """Make the mixers that `pack_mixers` has changed follow this layout, in the forward passes inside."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def pack_mixers(model: Model) -> None:
    """Give each sample its own state in every mixer. Outside `mixing`, they run as before."""
    mixers = mixers_of(model)
    if not mixers:
        return
    hide_padding_mask(model)
    relay = _LayoutRelay()
    for layer in filter(mixers_of, layers_of(model)):
        layer.register_forward_pre_hook(_give_to_layer, with_kwargs=True)
        wrap_forward(layer, relay.take_from_layer)
    for module, mixer in mixers.items():
        module.register_forward_pre_hook(relay.give_to_mixer, with_kwargs=True)
        wrap_forward(module, functools.partial(_run_mixer, module, mixer))


def hide_padding_mask(model: Model) -> None:
    """Give the padding mask a third dimension. With two, a hybrid waits for the device to see that it is all ones."""
    if mixers_of(model):
        decoder = language_model_of(model)
        hook = _drop_padding_mask if sparse_attention_of(model) else _add_dimension_to_mask
        if hook not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(hook, with_kwargs=True)


def _add_dimension_to_mask(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    mask = kwargs.get("attention_mask")
    if _layout.get() is not None and isinstance(mask, Tensor) and mask.ndim == 2:
        kwargs = kwargs | {"attention_mask": mask[:, None]}
    return args, kwargs


def _drop_padding_mask(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Remove the padding mask instead. Sparse attention counts tokens along it, so it cannot have three dimensions."""
    return args, kwargs if _layout.get() is None else kwargs | {"attention_mask": None}


def _give_to_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return args, kwargs | {"pack_layout": _layout.get()}


class _LayoutRelay:
    """Passes the layout from a layer's arguments to those of its mixers, past the stock code between them.

    It must be an argument of both, since either may be recomputed in the backward pass, after other packs have run.
    """

    def __init__(self) -> None:
        self.layout: AttentionLayout | None = None

    def take_from_layer(
        self, forward: Callable[..., Any], /, *args: Any, pack_layout: AttentionLayout | None, **kwargs: Any
    ) -> Any:
        self.layout = pack_layout
        return forward(*args, **kwargs)

    def give_to_mixer(self, mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return args, kwargs | {"pack_layout": self.layout}


def _run_mixer(
    module: nn.Module,
    mixer: Mixer,
    forward: Callable[..., Any],
    /,
    *args: Any,
    pack_layout: AttentionLayout | None,
    **kwargs: Any,
) -> Any:
    if pack_layout is None:
        return forward(*args, **kwargs)
    if isinstance(kwargs.get("attention_mask"), Tensor):
        kwargs["attention_mask"] = None  # a pack has no padding to mask
    places = mixer.traits.places
    own = mixer.split.own
    given = len(PerTokenTensors((args, kwargs), places.arguments).tensors[0])
    if given != len(own.span(pack_layout)):
        raise RuntimeError(
            f"the model gives {type(module).__name__} only {given:,} of a pack's tokens at a time; "
            f"set batch.micro_tokens to at most {given}, or kernels.attention: stock"
        )
    if not mixer.kernels:
        return run_each_sample(forward, args, kwargs, places, pack_layout, own)
    most_groups = mixer.most_groups(sum(pack_layout.lengths))
    functions = PackedFunctions(pack_layout, mixer.kernels.__getitem__, mixer.split, most_groups)
    packed_forward = forward_with(module, functions.by_stock_name())
    assert packed_forward is not None
    return packed_forward(*args, **kwargs)
