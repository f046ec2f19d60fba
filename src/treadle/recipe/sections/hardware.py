"""The `parallel` and `kernels` sections, which change only speed and memory."""

import math
from typing import Literal, Self

from pydantic import model_validator

from treadle.recipe.sections.values import (
    Auto,
    Count,
    Positive,
    Section,
)


class ParallelSettings(Section):
    """The `parallel` section: the sizes of the device mesh, and how FSDP saves memory."""

    processes: Count | Auto = "auto"
    """replicate x shard x tensor x sequence x pipeline. `auto` is one for each accelerator, or what the sizes need."""
    replicate: Count = 1
    """Copies of the model, each with its own samples."""
    shard: Count | Auto = "auto"
    """FSDP2: ranks that split the weights and the samples. `auto` takes the ranks that are left."""
    tensor: Count = 1
    """Ranks that split each layer's heads and hidden units."""
    sequence: Count = 1
    """Ulysses: ranks that split each pack's tokens. They shard the weights too."""
    expert: Count = 1
    """Ranks that split the experts. It regroups the replicate x shard x sequence ranks."""
    pipeline: Count = 1
    """Stages that split the layers."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which FSDP adds up gradients: over ranks, and over the packs that it reduces together."""
    reshard_after_forward: bool | Auto = "auto"
    """Free each layer's gathered weights after use. `auto` keeps them through a step where memory allows."""
    reduce_every: Literal["auto", "step", "pack"] = "auto"
    """When ranks add up gradients. `auto` is once a step where memory allows."""
    offload: bool = False
    """Keep weights, gradients and optimizer state in the host's memory."""
    offload_activations: bool | Auto = "auto"
    """Keep what each block saves for the backward pass in the host's memory. `auto` does so on an accelerator, if that
    is needed or faster and the host has room."""
    timeout: Positive = 1800
    """Seconds that a rank waits for the others."""

    @property
    def fixed(self) -> int:
        """The product of the sizes that were given."""
        shard = 1 if self.shard == "auto" else self.shard
        return math.prod([self.replicate, shard, self.tensor, self.sequence, self.pipeline])

    @property
    def fewest(self) -> int:
        """The fewest processes that these sizes allow."""
        return math.lcm(self.fixed, self.expert * self.tensor * self.pipeline)

    def shard_for(self, processes: int) -> int:
        """Return the shard size at this rank count, or raise a ValueError if the sizes do not multiply to it."""
        if processes % self.fixed or (self.shard != "auto" and processes != self.fixed):
            raise ValueError(
                f"parallel.processes is {processes}, but replicate x shard x tensor x sequence x pipeline is "
                f"{self.replicate} x {self.shard} x {self.tensor} x {self.sequence} x {self.pipeline}"
            )
        ranks = processes // (self.tensor * self.pipeline)
        if ranks % self.expert:
            raise ValueError(f"parallel.expert is {self.expert}, but must divide replicate x shard x sequence, {ranks}")
        return ranks // (self.replicate * self.sequence)

    @model_validator(mode="after")
    def _sizes_multiply(self) -> Self:
        if self.processes != "auto":
            self.shard_for(self.processes)
        elif self.shard != "auto":
            self.shard_for(self.fixed)
        return self


class KernelSettings(Section):
    """The `kernels` section: the back end of each slot."""

    attention: Literal[
        "auto",
        "flash3",
        "flash4",
        "cudnn",
        "flash2",
        "varlen",
        "ascend",
        "flex",
        "native",
        "sdpa",
        "reference",
        "stock",
    ] = "auto"
    """`varlen` is torch's flash kernel, and `cudnn` adds cuDNN for long samples. `stock` is the model's own."""
    linear: Literal["auto", "native", "reference"] = "auto"
    """The matmuls. `native`, here and in other slots, is C that gcc compiles for the processor."""
    rms_norm: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`fused` runs anywhere, and keeps only its input for the backward pass."""
    swiglu: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`fused` runs anywhere, and keeps only its two inputs for the backward pass."""
    rope: Literal["auto", "triton", "liger", "ascend", "native", "fused", "reference"] = "auto"
    """`reference` is the model's own rotation."""
    head: Literal["auto", "triton", "liger", "chunked", "reference"] = "auto"
    """All form logits a few targets at a time, but for `reference`, which takes the model's own full logits."""
    experts: Literal["auto", "grouped", "reference"] = "auto"
    """`grouped` runs all experts in one matmul; `reference` loops over them."""
    scan: Literal["auto", "reference"] = "auto"
    """Recurrences and short convolutions. `auto` takes C, or flash-linear-attention, mamba-ssm and causal-conv1d."""
    symmetric: Literal["auto", "triton", "strips", "reference"] = "auto"
    """Muon's matmuls. `triton` and, on a CPU, `strips` compute little more than one triangle of each."""
    optimizer: Literal["auto", "triton", "reference"] = "auto"
    """The update of bf16 weights or 8-bit state. `triton` is one pass; `reference` works on fp32 slices."""
    max_logits: Literal["auto", "triton", "reference"] = "auto"
    """QK-clip's maxima. `triton` never stores the logits."""
