"""One rank's model as a run would build it, with its kernels, adapters and cuts, but without memory or peers."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.chunked_head import ChunkedHead, chunk_logits
from treadle.kernels.head import Head
from treadle.models.build import ModelSpec, build_model
from treadle.models.linears import entry_pays, use_entry
from treadle.models.replacements.activation_checkpoint import recompute_layers
from treadle.models.stock import Model, layers_of, replace_parameters, tower_blocks
from treadle.optim.muon import roles
from treadle.optim.optimizer import muon_roles
from treadle.parallel.mesh import Axis, MeshSizes
from treadle.parallel.parallelize import split_within_layers
from treadle.planning.memory_trace import Stretch, Trace, make_fake, trace
from treadle.planning.workload import Workload
from treadle.recipe.settings import KernelSettings
from treadle.runtime.errors import first_line

CPU = torch.device("cpu")


class FakeModel:
    """It has all the layers, and whole weights: what pipelines and FSDP do to memory is arithmetic."""

    def __init__(self, work: Workload, sizes: MeshSizes, gathers: bool) -> None:
        """With `gathers`, FSDP hands the modules their weights in the compute dtype."""
        self.work = work
        self.sizes = sizes
        self.untraced: str | None = None  # why its activations are only reckoned from its matrices
        self._traces: dict[tuple[int, str], Trace] = {}

        spec = _cpu_spec(work)
        network = build_model(spec).network()
        model = network.model
        self.model = model
        self.muon = _orthogonal(model, work)
        self.whole = {name: weight.numel() for name, weight in model.named_parameters()}

        if network.attend and work.device != CPU and spec.kernels.attention == "auto":
            network.attend = _flash
        split_within_layers(network, _axis(sizes.tensor), _axis(sizes.expert), _axis(sizes.sequence))
        if entry_pays(model, work.device, work.dtype) and not work.compiled:
            use_entry(model)
        self.stored = {name: weight.element_size() for name, weight in model.named_parameters()}
        if gathers:
            cast = {
                weight: weight.detach().to(work.dtype) for weight in model.parameters() if weight.dtype != work.dtype
            }
            replace_parameters(model, cast)
        self._mode = make_fake(model)
        embedding = model.get_input_embeddings()
        if work.device == CPU and sizes.pipeline == 1 and embedding.weight is model.get_output_embeddings().weight:
            # There a tied embedding adds only its few rows to the head's gradient.
            embedding.register_forward_hook(_detach_output, prepend=True)
        self._network = network.train(work.needs.dropout)

    def trace(self, tokens: int, recompute: str) -> Trace:
        """Of a pack of the longest samples, in which every token is a target."""
        if (tokens, recompute) not in self._traces:
            found = self._traced(tokens, recompute) or self._reckoned(tokens, recompute)
            if self.work.recipe.parallel.offload_activations and self.work.device != CPU:
                found = _offloaded(found)
            self._traces[tokens, recompute] = self._with_rest(found, tokens / self.sizes.sequence, recompute)
        return self._traces[tokens, recompute]

    def _traced(self, tokens: int, recompute: str) -> Trace | None:
        length = max(self.work.rows.longest, tokens // 8)
        lengths = [min(length, tokens - start) for start in range(0, tokens, length)]
        samples = [[Sample.from_labels(np.zeros(count), np.ones(count))] for count in lengths]
        pack = Pack.of(samples, 0, self.sizes.sequence, batch=not self.work.packable)
        forwards = {module: module.forward for module in self.model.modules()}
        recompute_layers(self.model, recompute)
        log = logging.getLogger("torch._subclasses.fake_tensor")  # it would print what it then raises
        was = log.disabled
        log.disabled = True
        try:
            return trace(self.model, self._mode, lambda: self._network(pack, self._score)[0])
        except Exception as error:  # whatever a model does with values that are not there
            self.untraced = first_line(error)
            return None
        finally:
            log.disabled = was
            for module in (module for module, forward in forwards.items() if module.forward != forward):
                vars(module)["forward"] = forwards[module]

    def _score(self, pack: Pack, head: Head | None) -> Tensor:
        assert head is not None
        count = len(pack.targets)
        if isinstance(head, ChunkedHead) and len(chunks := head.chunks()) > 2:  # later ones add nothing
            count = chunks[1].stop
            head = dataclasses.replace(head, hidden=head.hidden[:count], targets=head.targets[:count])
        if self.work.recipe.objective.name == "sft":
            return head.cross_entropy(torch.ones(count))
        return head.scores().log_probs.sum()

    def _reckoned(self, tokens: int, recompute: str) -> Trace:
        """A layer keeps its matrices' results, and more than as much again."""
        config: Any = self.model.config.get_text_config()
        head = self.model.get_output_embeddings().weight
        low = self.work.dtype.itemsize
        count = tokens / self.sizes.sequence
        picks = getattr(config, "num_experts_per_tok", None) or 1
        inputs = count * head.shape[1] * low
        forward = [Stretch()]
        backward = [Stretch()]
        for layer in layers_of(self.model):
            rows = sum(w.shape[-2] * (picks if w.ndim == 3 else 1) for w in layer.parameters() if w.ndim in (2, 3))
            whole = 2.6 * count * rows * low
            if not self.work.packable:
                whole += 10 * count * self.work.rows.longest * getattr(config, "num_attention_heads", 0)
            kept = {"none": whole, "selective": inputs + count * rows * low, "full": inputs}[recompute]
            forward.append(Stretch(whole, kept, made=whole))
            backward.append(Stretch(2 * whole - kept, -kept))
        logits = (
            count * len(head) if self._network.logit_transform is None else min(count * len(head), chunk_logits(CPU))
        )
        scoring = Stretch(12 * logits + 8 * head.numel() * head.requires_grad)
        return Trace([*forward, scoring], [*backward, Stretch()])

    def _with_rest(self, found: Trace, tokens: float, recompute: str) -> Trace:
        """What a CPU does not show on text: an accelerator's larger chunks of logits, and the towers."""
        logits = tokens * len(self.model.get_output_embeddings().weight)
        larger = 0.0
        if self._network.logit_transform is not None:
            larger = 12 * (min(logits, chunk_logits(self.work.device)) - min(logits, chunk_logits(CPU)))
        kept, passing = self._towers(tokens * self.work.rows.media, recompute)

        def added(stretches: Any, peak: float, end: float) -> list[Stretch]:
            first, *layers, head = stretches
            return [
                dataclasses.replace(first, peak=first.peak + peak, end=first.end + end, made=first.made + peak),
                *layers,
                dataclasses.replace(head, peak=head.peak + larger),
            ]

        return Trace(added(found.forward, kept + passing, kept), added(found.backward, passing, -kept))

    def _towers(self, tokens: float, recompute: str) -> tuple[float, float]:
        """What they keep, and what one block needs in passing. Their inputs are a processor's, so this is reckoned."""
        config = self.model.config
        merged = getattr(getattr(config, "vision_config", None), "spatial_merge_size", None)
        patches = tokens * (merged or getattr(config, "scale_factor", 2)) ** 2
        kept = 0.0
        passing = 0.0
        for block in tower_blocks(self.model):
            sides = [len(w) * patches * self.work.dtype.itemsize for w in block.parameters() if w.ndim == 2]
            passing = max(passing, 2 * sum(sides))
            if sides and any(weight.requires_grad for weight in block.parameters()):
                kept += {"none": 2 * sum(sides), "selective": sum(sides) + sides[0], "full": sides[0]}[recompute]
        return kept, passing


def _cpu_spec(work: Workload) -> ModelSpec:
    """Describe the run's model on CPU kernels. Except in attention, they save the same tensors as a GPU's."""
    recipe = work.recipe
    kernels = {slot: backend for slot, backend in vars(recipe.kernels).items() if backend in ("reference", "stock")}
    kernels["linear"] = recipe.kernels.linear if work.device == CPU else "reference"
    return ModelSpec(
        work.model,
        work.traits,
        CPU,
        work.dtype,
        kernels=KernelSettings(**kernels),
        lora=recipe.lora,
        block_attention=work.needs.blocks,
    )


def _detach_output(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.detach().requires_grad_(output.requires_grad)


def _offloaded(found: Trace) -> Trace:
    """What a layer keeps leaves the device after its forward pass, and comes back for its backward pass."""
    forward = list(found.forward)
    backward = list(found.backward)
    for place in range(1, len(forward) - 1):
        there = forward[place]
        back = backward[place]
        gone = there.end - there.lapsing
        forward[place] = dataclasses.replace(there, end=there.lapsing)
        backward[place] = dataclasses.replace(back, peak=back.peak + gone, end=back.end + gone)
    return Trace(forward, backward)


def _orthogonal(model: Model, work: Workload) -> set[str]:
    """The weights that get Muon."""
    if not (muon := work.recipe.optimizer.muon):
        return set()
    assigned = muon_roles(model, muon)
    return {path for path, w in model.named_parameters() if w.requires_grad and assigned[roles.plain_name(path)].blocks}


class _Echo:
    """In place of a process group: every peer sends what this rank does."""

    def allreduce(self, *_: Any) -> None:
        pass

    def all_to_all_single(self, received: Tensor, sent: Tensor, *_: Any) -> None:
        if received.shape == sent.shape:
            received.copy_(sent)

    alltoall_base = all_to_all_single  # its name in earlier releases


def _axis(size: int) -> Axis:
    group: Any = _Echo()
    return Axis(tuple(range(size)), 0, group)


class _Flash(torch.autograd.Function):
    """Keeps what a flash kernel keeps: its inputs, its result, and a number for each head and token."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = query.new_empty(*query.shape[:2], value.shape[2])
        ctx.save_for_backward(query, key, value, result, query.new_empty(query.shape[:2], dtype=torch.float32))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_ = ctx.saved_tensors
        return torch.empty_like(query, dtype=torch.float32), torch.empty_like(key), torch.empty_like(value)


def _flash(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return _Flash.apply(query, key, value)
