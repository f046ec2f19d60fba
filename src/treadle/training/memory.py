"""A rough estimate of one rank's memory, and the `auto` settings that follow from it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from treadle.errors import InputError
from treadle.kernels.head import chunk_logits
from treadle.kernels.slots import Kernels
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, towers_of
from treadle.parallel.fsdp import Thrift
from treadle.parallel.mesh import Sizes
from treadle.recipe.settings import Recipe

# Tokens on one rank in one pack, from which a larger pack is hardly faster. In bf16 products are quicker, so the
# work for each pack (casting weights, adding gradients) weighs more.
ENOUGH = {("cpu", torch.float32): 640, ("cpu", torch.bfloat16): 1024}
ENOUGH_ELSEWHERE = 16384


@dataclass(frozen=True)
class Plan:
    micro_tokens: int
    recompute: str
    thrift: Thrift
    needed: float  # bytes
    available: float

    def describe(self, sharded: bool) -> str:
        parts = [f"packs of up to {self.micro_tokens:,} tokens", f"recompute {self.recompute}"]
        if sharded:
            parts.append(f"reshard_after_forward {str(self.thrift.reshard).lower()}")
            parts.append(f"reduce_every {'pack' if self.thrift.reduce_each_pack else 'step'}")
        warning = ", so it may run out" if self.needed > self.available else ""
        return f"{', '.join(parts)}; about {self.needed / 2**30:.1f} of {self.available / 2**30:.1f} GiB{warning}"


@dataclass(frozen=True)
class Estimate:
    model: Model
    kernels: Kernels
    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    offload: bool
    muon: Collection[str] = ()  # these weights have one moment, and the others two
    copies: float = 0  # of the whole model in the compute dtype, for a reference or a sampler
    media: bool = False  # packs may be full of them

    def weights(self, thrift: Thrift) -> float:
        """Weights, gradients and moments, with the whole copies that a step makes of them."""
        sizes, low = self.sizes, self.dtype.itemsize
        layers = layers_of(self.model)
        inside = set(layers.parameters())
        experts = {weight for stack in experts_of(self.model).values() for weight in stack.parameters()}
        total = self.copies * low * sum(weight.numel() for weight in self.model.parameters())
        for name, weight in self.model.named_parameters():
            count = weight.numel() / (sizes.pipeline * sizes.tensor if weight in inside else 1)
            count /= sizes.expert if weight in experts else 1
            shards = sizes.expert_shards if weight in experts else sizes.weight_shards
            trained = 12 if name in self.muon else 16
            total += 0 if self.offload else count * (trained if weight.requires_grad else low) / shards
            in_use = min(1, 2 * sizes.pipeline / len(layers)) if weight in inside else 1
            if shards * sizes.replicate > 1 or self.offload:
                total += count * low * (in_use if thrift.reshard else 1)
                total += count * 4 * weight.requires_grad * (in_use if thrift.reduce_each_pack else 1)
            elif low < 4 and weight.requires_grad:
                total += count * low
        head = self.model.get_output_embeddings().weight
        return total + head.numel() * 8 * head.requires_grad

    def activations(self, tokens: int, longest: int, recompute: str) -> float:
        config: Any = self.model.config.get_text_config()
        layers, width = layers_of(self.model), self.model.get_input_embeddings().weight.shape[1]
        # What a layer keeps for each token follows from its matrices: their outputs, and about as much again.
        picks = getattr(config, "num_experts_per_tok", None) or 1
        outputs = sum(w.shape[-2] * (picks if w.ndim == 3 else 1) for w in layers.parameters() if w.ndim in (2, 3))
        outputs = outputs * self.dtype.itemsize // self.sizes.tensor
        whole = outputs * (1.7 if self.kernels.swiglu == self.kernels.rms_norm == "fused" else 2.6)
        if self.kernels.attention in ("reference", "stock"):
            whole += len(layers) * getattr(config, "num_attention_heads", 0) * longest * 10
        inputs = len(layers) * width * self.dtype.itemsize
        kept = {"none": whole, "selective": inputs + outputs, "full": inputs}[recompute]
        # A pipeline's first stage has a share of the layers, but as many packs in flight as there are stages.
        total = tokens / self.sizes.sequence * (kept + 2 * whole / max(1, len(layers)))
        for tower in towers_of(self.model).values() if self.media else ():
            # A token stands for several patches. A frozen tower holds about one block's results at a time.
            vision = getattr(self.model.config, "vision_config", None)
            patches = (
                getattr(vision, "spatial_merge_size", None) or getattr(self.model.config, "scale_factor", 2)
            ) ** 2
            widths = 2.6 * self.dtype.itemsize * sum(len(w) for w in tower.parameters() if w.ndim == 2)
            keeps = recompute == "none" and any(w.requires_grad for w in tower.parameters())
            total += (
                tokens
                / self.sizes.sequence
                * patches
                * widths
                * (1 if keeps else 0.5 if recompute == "selective" else 0.1)
            )
        logits = tokens / self.sizes.sequence * self.model.get_output_embeddings().weight.shape[0]
        return total + 12 * (min(logits, chunk_logits(self.device)) if self.kernels.head == "chunked" else logits)


def plan(
    recipe: Recipe, estimate: Estimate, longest: int, available: float, selective: bool = True, family: int = 0
) -> Plan:
    """The fastest settings that fit, or else the leanest. A pack must hold the longest sample in any case.

    It is made larger to hold the tokens of a `family` of samples that share their prefix.
    """
    if recipe.train.recompute == "selective" and not selective:
        raise InputError("train.recompute: this model changes its products in place, so use full in place of selective")
    enough = ENOUGH.get((estimate.device.type, estimate.dtype), ENOUGH_ELSEWHERE) * estimate.sizes.sequence

    roomy = [size for halvings in range(3) if (size := min(family, 8 * enough) >> halvings) > enough]

    def choices(given: Any, fastest_first: list[Any]) -> list[Any]:
        return fastest_first if given == "auto" else [given]

    options = itertools.product(
        choices(recipe.train.recompute, ["none", "selective", "full"] if selective else ["none", "full"]),
        choices(recipe.parallel.reduce_every, ["step", "pack"]),
        choices(recipe.parallel.reshard_after_forward, [False, True]),
        choices(recipe.batch.micro_tokens, roomy + [enough >> halvings for halvings in range(4)]),
    )
    for recompute, reduce_every, reshard, tokens in options:
        thrift = Thrift(reshard, reduce_each_pack=reduce_every == "pack")
        held = longest if estimate.kernels.attention == "stock" else max(tokens, longest)
        needed = estimate.weights(thrift) + estimate.activations(held, longest, recompute)
        if needed <= available:
            break
    return Plan(tokens, recompute, thrift, needed, available)
