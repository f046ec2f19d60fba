"""Building a model: a stock transformers class, with the module replacements of `REPLACEMENTS` applied in order.

The trainer, the reference model, the sampler, `generate` and the planner all call `build_model`. They differ only in
their `ModelSpec`. To train or score, wrap the result with `BuiltModel.network` and pass that to `parallelize`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from treadle.data.media.loader import MediaLoader
from treadle.kernels.attention_choice import AttentionChoice
from treadle.kernels.backends import backend_of
from treadle.kernels.slots import Kernels
from treadle.models.last_layer import prune_last_layer
from treadle.models.lora.adapters import add_adapters
from treadle.models.mixers.gated_norm import fuse_gated_norms
from treadle.models.mixers.packing import choose_scan_kernels, mark_mixers, mixers_of
from treadle.models.network import Network
from treadle.models.objective_head import on_meta_device
from treadle.models.probe import ModelTraits
from treadle.models.replacements import fp8
from treadle.models.replacements.kernel_slots import apply_kernels, attention_for
from treadle.models.stock import (
    Model,
    allocate,
    apply_family_fixes,
    cast_frozen_weights,
    replace_parameters,
    stored_names,
    tensors_of,
)
from treadle.models.tiling.tiler import Tiler
from treadle.models.weights.four_bit.modules import pack_modules
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.hardware import KernelSettings
from treadle.recipe.sections.model import LoraSettings


@dataclass(frozen=True)
class ModelSpec:
    """A description of the model to build."""

    source: SourceModel
    traits: ModelTraits  # from `probe`
    device: torch.device  # kernels are chosen for it; the weights are not moved to it
    dtype: torch.dtype  # the compute dtype
    kernels: KernelSettings = field(default_factory=KernelSettings)
    weight_dtype: torch.dtype = torch.float32  # of the weights that training changes, even if `frozen`
    lora: LoraSettings | None = None
    objective_head: nn.Module | None = None  # with its initial values; the network gets a copy without them
    frozen: bool = False  # no weight takes a gradient, so all matrices are held in the compute dtype
    load_weights: bool = False  # read the whole model: onto `device` if it has packed weights, and else the CPU
    block_attention: bool = False  # the attention back end must support block diffusion's masks
    prune_last_layer: bool = False  # only the outputs at a pack's targets are used
    fp8: bool = False
    tensor_parallel_size: int = 1  # fp8 needs to know, as each rank's part of a matrix must be aligned


@dataclass
class BuiltModel:
    """A model with its replacements, and a record of what they did."""

    spec: ModelSpec
    model: Model
    attention: AttentionChoice = field(init=False)
    kernels: Kernels = field(init=False)  # the back end in each slot
    tiler: Tiler = field(init=False)  # off until activation checkpointing turns it on
    trained_names: frozenset[str] = frozenset()  # stored names of the weights that training changes, even if `frozen`
    fp8_summary: str | None = None
    lora_summary: str | None = None
    mixers_summary: str | None = None  # set by `network`, since only packs use their kernels

    def network(self, loader: MediaLoader | None = None) -> Network:
        """Wrap the model so that it runs on packs. `loader` decodes their media."""
        spec = self.spec
        attend = self.attention.attend
        if attend is not None:
            self.mixers_summary = choose_scan_kernels(self.model, spec.kernels.scan, spec.device, spec.dtype)
        full_logits = self.kernels.head == "reference"
        logit_transform = None if full_logits else spec.traits.logit_transform
        make_head = backend_of("head", "chunked" if full_logits else self.kernels.head)
        head = None if spec.objective_head is None else on_meta_device(spec.objective_head, spec.weight_dtype)
        routes = spec.traits.routes
        return Network(
            self.model, self.tiler, attend, make_head, logit_transform, spec.device, spec.dtype, loader, head, routes
        )


def build_model(spec: ModelSpec) -> BuiltModel:
    """Build the model that `spec` describes. Unless it asks for weights, none is read and none takes memory."""
    source = spec.source
    if not spec.load_weights:
        return _with_replacements(spec, source.skeleton())
    if not source.packed:
        model = source.load_whole(spec.dtype)
        apply_family_fixes(model)
        return _with_replacements(spec, model)
    # transformers would widen the whole model first.
    built = _with_replacements(spec, source.skeleton().requires_grad_(False))
    allocate(built.model, spec.device, spec.device)
    source.fill_whole(built.model)
    return built


def _with_replacements(spec: ModelSpec, model: Model) -> BuiltModel:
    built = BuiltModel(spec, model)
    for replace in REPLACEMENTS:
        replace(built)
    return built


def _use_fp8(built: BuiltModel) -> None:
    spec = built.spec
    if spec.fp8:
        built.fp8_summary = fp8.convert_to_fp8(built.model, spec.device, spec.tensor_parallel_size)


def _mark_mixers(built: BuiltModel) -> None:
    mark_mixers(built.model, built.spec.traits.mixers)


def _use_kernels(built: BuiltModel) -> None:
    spec = built.spec
    wanted = spec.kernels.attention
    built.attention = attention_for(built.model, spec.traits, wanted, spec.device, spec.dtype, spec.block_attention)
    built.kernels = apply_kernels(built.model, spec.traits, spec.kernels, spec.device, spec.dtype, built.attention)
    fuse_gated_norms(built.model, spec.kernels, spec.device, spec.dtype)


def _add_lora(built: BuiltModel) -> None:
    spec = built.spec
    if spec.lora:
        built.lora_summary = add_adapters(built.model, spec.lora, spec.source)


def _quantize(built: BuiltModel) -> None:
    spec = built.spec
    pack_modules(built.model, spec.source.packed, spec.device, spec.dtype)


def _cast_trained_weights(built: BuiltModel) -> None:
    """Cast every weight that takes a gradient. Vectors are cast too, as FSDP needs one dtype in a unit."""
    dtype = built.spec.weight_dtype
    if dtype != torch.float32:
        trained = [weight for weight in built.model.parameters() if weight.requires_grad]
        replace_parameters(built.model, {weight: weight.detach().to(dtype) for weight in trained})


def _freeze(built: BuiltModel) -> None:
    names = stored_names(built.model)
    built.trained_names = frozenset(names[path] for path, tensor in tensors_of(built.model) if tensor.requires_grad)
    if built.spec.frozen:
        built.model.requires_grad_(False)


def _cast_frozen_weights(built: BuiltModel) -> None:
    cast_frozen_weights(built.model, built.spec.dtype)


def _cast_residual_stream(built: BuiltModel) -> None:
    """Cast the embedding's output to the compute dtype. Autocast alone would leave the residual stream in fp32."""
    dtype = built.spec.dtype
    if dtype != torch.float32:
        built.model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.to(dtype))


def _prepare_tiling(built: BuiltModel) -> None:
    built.tiler = Tiler(built.model, built.spec.traits.token_wise)
    for mixer in mixers_of(built.model).values():
        mixer.most_groups = built.tiler.most_groups


def _prune_last_layer(built: BuiltModel) -> None:
    spec = built.spec
    tiler = built.tiler
    if spec.prune_last_layer and spec.traits.prunable and not spec.fp8:  # fp8 needs one shape for all layers
        prune_last_layer(built.model, short_of_memory=lambda: tiler.enabled)


REPLACEMENTS: tuple[Callable[[BuiltModel], None], ...] = (
    _use_fp8,  # first, as it swaps whole linear layers for new ones
    _mark_mixers,  # before any step that wraps a forward pass, as it may replace one
    _use_kernels,  # before LoRA, as it recognises modules by their stock structure
    _add_lora,
    _quantize,  # after LoRA, as PEFT sizes its adapters from unpacked layers
    _cast_trained_weights,  # after every step that adds a weight
    _freeze,
    _cast_frozen_weights,
    _cast_residual_stream,
    _prepare_tiling,  # before pruning, which picks from all of a pack's tokens
    _prune_last_layer,  # last, as it wraps the forward passes that the others have set
)
