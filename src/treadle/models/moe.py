"""A mixture of experts' parts, and a record of where its routers send tokens."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.stock import Model


def experts_of(model: nn.Module) -> dict[str, Any]:
    """The modules behind transformers' experts interface: `(hidden, picked experts, their weights) -> hidden`."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "_apply_gate")}


class Routing:
    """Made before the model is split, so that every pipeline stage numbers the layers alike."""

    def __init__(self, model: Model, device: torch.device) -> None:
        stacks = experts_of(model)
        self.layers = len(stacks)
        self.experts: int = max((stack.num_experts for stack in stacks.values()), default=0)
        self.counts = torch.zeros(self.layers, self.experts, dtype=torch.int64, device=device)
        self.logits: list[Tensor] = []  # of the current pack, [tokens, experts] for each layer
        self.routers: dict[int, nn.Module] = {}
        self.biased: dict[int, Any] = {}  # DeepSeek-style routers
        self._copies: Tensor | None = None
        for layer, (name, stack) in enumerate(stacks.items()):
            block = model.get_submodule(name.rpartition(".")[0])
            stack.register_forward_pre_hook(functools.partial(self._count, layer), with_kwargs=True)
            router = getattr(block, "gate", getattr(block, "router", None))
            if isinstance(router, nn.Module):
                self.routers[layer] = router
                router.register_forward_hook(self._keep)
                if hasattr(router, "e_score_correction_bias"):
                    self.biased[layer] = router

    @contextmanager
    def recording(self, copies: Tensor) -> Iterator[None]:
        """Around one forward pass, so that recomputation is not counted. Each token counts `copies` times."""
        self._copies = copies
        try:
            yield
        finally:
            self._copies = None
            self.logits = []

    def _count(self, layer: int, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._copies is not None:
            picked = [*args, *kwargs.values()][1].long()  # [tokens, picks]
            real = picked < self.experts  # a higher index stands for no expert
            self.counts[layer].index_add_(0, (picked * real).flatten(), (real * self._copies[:, None]).flatten())

    def _keep(self, router: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._copies is not None:
            outputs = output if isinstance(output, tuple) else (output,)
            logits = [
                t for t in outputs if torch.is_tensor(t) and t.is_floating_point() and t.shape[-1] == self.experts
            ]
            self.logits += logits[:1]
