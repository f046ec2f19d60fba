"""One rank's model as a run would build it, with its kernels, adapters and splits, but on fake tensors."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.attention_choice import attend_by_kind
from treadle.kernels.chunked_head import ChunkedHead, chunk_logits
from treadle.kernels.head import Head
from treadle.kernels.sparse_attention import with_sparse
from treadle.models.build import ModelSpec, build_model
from treadle.models.linears import linear_backend_is_faster, use_linear_backend
from treadle.models.replacements.activation_checkpoint import ActivationCheckpointing
from treadle.models.stock import Model, layers_of, replace_parameters
from treadle.optim.muon import roles
from treadle.optim.optimizer import muon_roles
from treadle.parallel import devices
from treadle.parallel.mesh import MeshSizes
from treadle.parallel.parallelize import split_within_layers
from treadle.planning.card_support import attention_kinds, unsupported_reason
from treadle.planning.memory_trace import Phase, Trace, make_fake, trace_memory
from treadle.planning.model_shape import ModelShape
from treadle.planning.scan_stand_ins import use_scan_stand_ins
from treadle.planning.stand_ins import (
    ATTENTION,
    fake_axis,
    with_one_sparse_tile,
    without_outside_kernels,
    without_repeated_tiles,
)
from treadle.planning.tower_memory import tower_activations
from treadle.planning.workload import Workload
from treadle.recipe.sections.hardware import KernelSettings
from treadle.runtime.errors import first_line

CPU = torch.device("cpu")


class FakeModel:
    """A model whose activations can be traced without memory or peers.

    It has all the layers and no FSDP, since `MemoryEstimator` works out what pipelines and FSDP do to memory.
    """

    def __init__(self, workload: Workload, sizes: MeshSizes, uses_fsdp: bool) -> None:
        self.workload = workload
        self.sizes = sizes
        self.trace_error: str | None = None  # why its activations are estimated by formula instead
        self._traces: dict[tuple[int, str], Trace] = {}

        spec = _cpu_spec(workload)
        network = build_model(spec).network()
        model = network.model
        self.model = model
        self.muon_weights = _muon_weights(model, workload)
        self.shape = ModelShape.of(model, workload, self.muon_weights)

        if network.attend and workload.device != CPU and spec.kernels.attention == "auto":
            stand_ins = {layer: ATTENTION[kind] for layer, kind in attention_kinds(workload).items()}
            network.attend = network.tiler.by_heads(with_sparse(attend_by_kind(stand_ins)))
        if workload.device != CPU and workload.recipe.kernels.scan == "auto":
            use_scan_stand_ins(model, workload.device.type)
        split_within_layers(network, fake_axis(sizes.tensor), fake_axis(sizes.expert), fake_axis(sizes.sequence))
        if linear_backend_is_faster(model, workload.device, workload.dtype):
            use_linear_backend(model)
        self._checkpointing = ActivationCheckpointing(network)
        self.element_bytes = {name: weight.element_size() for name, weight in model.named_parameters()}
        if uses_fsdp:
            _cast_as_gathered(model, workload)
        self._mode = make_fake(model)
        embedding = model.get_input_embeddings()
        if workload.device == CPU and sizes.pipeline == 1 and embedding.weight is model.get_output_embeddings().weight:
            # On a CPU a tied embedding adds only its few rows to the head's gradient.
            embedding.register_forward_hook(_detach_output, prepend=True)
        self._network = network.train(workload.needs.dropout)

    def trace(self, tokens: int, recompute: str) -> Trace:
        """Return the memory trace of a pack of the longest samples, in which every token is a target."""
        if (tokens, recompute) not in self._traces:
            trace = self._measure(tokens, recompute) or self._estimate(tokens, recompute)
            self._traces[tokens, recompute] = self._with_untraced_parts(trace, tokens / self.sizes.sequence, recompute)
        return self._traces[tokens, recompute]

    def lower_bound(self, tokens: int, recompute: str) -> Trace:
        """Return a trace that is at most this pack's, without tracing: a larger pack's scaled down, or else nothing.

        It is a bound because scaling also shrinks what does not depend on the tokens.
        """
        larger = [size for size, mode in self._traces if mode == recompute and size >= tokens]
        if not larger:
            empty = [Phase()] * (self.shape.layers + 2)
            return Trace(empty, empty)
        return self._traces[min(larger), recompute].scaled(tokens / min(larger))

    def saved_per_token(self, recompute: str) -> float:
        """Return the bytes that the layers keep of a token on this rank, or 0 if no pack was traced in this mode."""
        sizes = [size for size, mode in self._traces if mode == recompute]
        if not sizes:
            return 0
        layers = self._traces[max(sizes), recompute].forward[1:-1]
        return sum(phase.retained for phase in layers) * self.sizes.sequence / max(sizes)

    def _measure(self, tokens: int, recompute: str) -> Trace | None:
        """Trace a forward and a backward pass. Returns None if the model cannot run on fake tensors."""
        length = max(self.workload.rows.longest, tokens // 8)
        lengths = [min(length, tokens - start) for start in range(0, tokens, length)]
        samples = [[Sample.from_labels(np.zeros(count), np.ones(count))] for count in lengths]
        pack = Pack.of(samples, 0, self.sizes.sequence, batch=not self.workload.packable)
        self._checkpointing.mode = recompute
        # The holes in a CPU's heap follow from all that is allocated, so there every tile counts.
        tiles = contextlib.nullcontext() if self.workload.device == CPU else without_repeated_tiles()
        log = logging.getLogger("torch._subclasses.fake_tensor")  # it would print what it then raises
        was_disabled = log.disabled
        log.disabled = True
        try:
            with without_outside_kernels(), with_one_sparse_tile(self.workload.device), tiles:
                return trace_memory(
                    self.model, self._mode, lambda: self._network(pack, self._score)[0], self.workload.device
                )
        except Exception as error:  # whatever a model does with values that are not there
            self.trace_error = first_line(error)
            return None
        finally:
            log.disabled = was_disabled

    def _score(self, pack: Pack, head: Head | None) -> Tensor:
        assert head is not None
        count = len(pack.targets)
        if isinstance(head, ChunkedHead) and len(head.chunks()) > 2:  # later chunks add nothing to the peak
            count = head.chunks()[1].stop
            head = dataclasses.replace(head, hidden=head.hidden[:count], targets=head.targets[:count])
        if self.workload.recipe.objective.is_cross_entropy:
            return head.cross_entropy(torch.ones(count))
        return head.scores().log_probs.sum()

    def _estimate(self, tokens: int, recompute: str) -> Trace:
        """Estimate a trace by formula: a layer saves 2.6 times the size of its matmuls' outputs."""
        config: Any = self.model.config.get_text_config()
        head = self.model.get_output_embeddings().weight
        itemsize = self.workload.dtype.itemsize
        own_tokens = tokens / self.sizes.sequence
        top_k = self.shape.top_k
        inputs = own_tokens * head.shape[1] * itemsize
        forward = [Phase()]
        backward = [Phase()]
        for layer in layers_of(self.model):
            features = sum(weight.shape[0] for weight in layer.parameters() if weight.ndim == 2)
            features += sum(weight.shape[1] * top_k for weight in layer.parameters() if weight.ndim == 3)
            whole = 2.6 * own_tokens * features * itemsize
            if not self.workload.packable:  # stock attention saves its scores
                whole += 10 * own_tokens * self.workload.rows.longest * getattr(config, "num_attention_heads", 0)
            saved = {"none": whole, "selective": inputs + own_tokens * features * itemsize}.get(recompute, inputs)
            offloadable = [saved if recompute == "none" else inputs]
            forward.append(Phase(whole, saved, allocated=whole, offloadable=offloadable))
            backward.append(Phase(2 * whole - saved, -saved))
        logits = own_tokens * len(head)
        if self._network.logit_transform is not None:
            logits = min(logits, chunk_logits(CPU))
        head_gradient = 8 * head.numel() if head.requires_grad else 0
        return Trace([*forward, Phase(12 * logits + head_gradient)], [*backward, Phase()])

    def _with_untraced_parts(self, trace: Trace, tokens: float, recompute: str) -> Trace:
        """Add what a trace of text on a CPU does not show: an accelerator's larger chunks of logits, and the towers."""
        logits = tokens * len(self.model.get_output_embeddings().weight)
        larger_chunks = 0.0
        if self._network.logit_transform is not None:
            added_logits = min(logits, chunk_logits(self.workload.device)) - min(logits, chunk_logits(CPU))
            larger_chunks = _bytes_per_logit(self.workload) * added_logits
        media_tokens = tokens * self.workload.rows.media
        saved, transient = tower_activations(self.model, media_tokens, recompute, self.workload.dtype)

        def added(phases: Sequence[Phase], peak: float, retained: float) -> list[Phase]:
            first, *layers, head = phases
            first = dataclasses.replace(
                first, peak=first.peak + peak, retained=first.retained + retained, allocated=first.allocated + peak
            )
            return [first, *layers, dataclasses.replace(head, peak=head.peak + larger_chunks)]

        return Trace(added(trace.forward, saved + transient, saved), added(trace.backward, transient, -saved))


def _cpu_spec(workload: Workload) -> ModelSpec:
    """Describe the run's model on CPU kernels. Except in attention, they save the same tensors as a GPU's."""
    recipe = workload.recipe
    kernels = {slot: backend for slot, backend in vars(recipe.kernels).items() if backend in ("reference", "stock")}
    kernels["linear"] = recipe.kernels.linear if workload.device == CPU else "reference"
    kernels["scan"] = recipe.kernels.scan if workload.device == CPU else "reference"
    return ModelSpec(
        workload.model,
        workload.traits,
        CPU,
        workload.dtype,
        kernels=KernelSettings(**kernels),
        lora=recipe.lora,
        weight_dtype=devices.DTYPES[recipe.train.weights],
        block_attention=workload.needs.blocks,
    )


def _cast_as_gathered(model: Model, workload: Workload) -> None:
    """Give the weights the dtypes in which FSDP hands them over: the compute dtype, except beside packed ones."""
    in_layers = set(layers_of(model).parameters())
    units = [*(set(layer.parameters()) for layer in layers_of(model)), set(model.parameters()) - in_layers]
    quantised = [unit for unit in units if any(weight.dtype == torch.uint8 for weight in unit)]
    as_stored = {weight for unit in quantised for weight in unit}
    to_cast = (weight for weight in model.parameters() if weight.dtype != workload.dtype and weight not in as_stored)
    replace_parameters(model, {weight: weight.detach().to(workload.dtype) for weight in to_cast})


def _bytes_per_logit(workload: Workload) -> int:
    """Return the head's bytes for each logit of a chunk. Triton's cross-entropy writes the gradient over them."""
    recipe = workload.recipe
    has_triton = not unsupported_reason("triton", workload.device.type, workload.cluster.card)
    in_place = has_triton and recipe.kernels.head in ("auto", "triton")
    return workload.dtype.itemsize if in_place and recipe.objective.is_cross_entropy else 12


def _detach_output(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.detach().requires_grad_(output.requires_grad)


def _muon_weights(model: Model, workload: Workload) -> set[str]:
    """Return the paths of the weights that get Muon."""
    settings = workload.recipe.optimizer.muon
    if not settings:
        return set()
    assigned = muon_roles(model, settings)
    trained = (path for path, weight in model.named_parameters() if weight.requires_grad)
    return {path for path in trained if assigned[roles.plain_name(path)].blocks}
