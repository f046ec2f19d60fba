"""The experts and routers of an MoE model, and a record of where its routers send tokens."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.families.names import ROUTER_LOGITS_INDEX, ROUTERS, SOFTMAX_ROUTERS, TOP_K_KEYS
from treadle.models.stock import Model


def experts_of(model: nn.Module) -> dict[str, Any]:
    """Return the stacks of experts by name. Each computes `(hidden, picked experts, their weights) -> hidden`."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "_apply_gate")}


def packed_kernels_of(stack: Any) -> dict[str, str]:
    """Return the `kernel_key` of each of a stack's matrices that is held in 4 bits."""
    return vars(stack).get("packed_kernels", {})


def picks_per_token(config: Any) -> int:
    """Return how many experts a token picks, given the decoder's config."""
    return next(filter(None, (getattr(config, key, None) for key in TOP_K_KEYS)), 1)


class Routing:
    """The routers' logits and the experts' token counts, recorded by hooks.

    It is made before the model is split, so that every pipeline stage numbers the layers alike.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        stacks = experts_of(model)
        self.layers = len(stacks)
        self.experts: int = max((stack.num_experts for stack in stacks.values()), default=0)
        self.counts = torch.zeros(self.layers, self.experts, dtype=torch.int64, device=device)
        self.counts_by_logits = torch.zeros_like(self.counts)  # what the routers would pick without their biases
        self.logits: list[Tensor] = []  # of the current pack, [tokens, experts] for each layer that is not `hashed`
        self.routers: dict[int, nn.Module] = {}
        self.biased: dict[int, Any] = {}  # the modules that hold a router's balancing bias, such as DeepSeek's
        self.hashed: set[int] = set()  # the layers whose picks come from a table of tokens, as DeepSeek-V4's first do
        self._top_k: int = picks_per_token(model.config.get_text_config())
        self._copies: Tensor | None = None
        for layer, (name, stack) in enumerate(stacks.items()):
            block = model.get_submodule(name.rpartition(".")[0])
            stack.register_forward_pre_hook(functools.partial(self._count, layer), with_kwargs=True)
            router = next((getattr(block, router) for router in ROUTERS if hasattr(block, router)), None)
            if isinstance(router, nn.Module):
                self.routers[layer] = router
                if hasattr(router, "tid2eid"):
                    self.hashed.add(layer)
                else:
                    router.register_forward_hook(functools.partial(self._keep_logits, layer))
                for holder in (block, router):  # MiniMax-M2 keeps the bias beside its router
                    if hasattr(holder, "e_score_correction_bias"):
                        self.biased[layer] = holder

    @contextmanager
    def recording(self, copies: Tensor) -> Iterator[None]:
        """Record one forward pass, and not its recomputation in the backward pass. Each token counts `copies` times."""
        self._copies = copies
        try:
            yield
        finally:
            self._copies = None
            self.logits = []

    def probabilities(self) -> list[Tensor]:
        """Return the softmax of each of `logits`, [tokens, experts]."""
        layers = [logits.flatten(0, -2).float() for logits in self.logits]
        are_softmax = any(type(router).__name__ in SOFTMAX_ROUTERS for router in self.routers.values())
        return layers if are_softmax else [logits.softmax(-1) for logits in layers]

    def reset_counts(self) -> None:
        self.counts.zero_()
        self.counts_by_logits.zero_()

    def _count(self, layer: int, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._copies is not None:
            picked = [*args, *kwargs.values()][1].long()  # [tokens, picks]
            self._add(self.counts[layer], picked, self._copies)

    def _add(self, counts: Tensor, picked: Tensor, copies: Tensor) -> None:
        real = picked < self.experts  # a higher index stands for no expert
        counts.index_add_(0, (picked * real).flatten(), (real * copies[:, None]).flatten())

    def _keep_logits(self, layer: int, router: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._copies is None:
            return
        outputs = output if isinstance(output, tuple) else (output,)
        for value in outputs[ROUTER_LOGITS_INDEX.get(type(router).__name__, 0) :]:
            if torch.is_tensor(value) and value.is_floating_point() and value.shape[-1] == self.experts:
                self.logits.append(value)
                if self.biased or self.hashed:
                    best = value.detach().flatten(0, -2).topk(self._top_k).indices
                    self._add(self.counts_by_logits[layer], best, self._copies)
                return
