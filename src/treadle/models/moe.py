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


def routers_of(model: nn.Module) -> dict[int, nn.Module]:
    """Return the router beside each stack of experts that has one, by the stack's index in `experts_of`."""
    routers = {}
    for layer, name in enumerate(experts_of(model)):
        block = model.get_submodule(name.rpartition(".")[0])
        router = next((getattr(block, router) for router in ROUTERS if hasattr(block, router)), None)
        if isinstance(router, nn.Module):
            routers[layer] = router
    return routers


def learned_routers(model: nn.Module) -> dict[int, nn.Module]:
    """Return the routers without those that pick from a table of tokens, as DeepSeek-V4's first do."""
    return {layer: router for layer, router in routers_of(model).items() if not hasattr(router, "tid2eid")}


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
        self.counts_by_logits = torch.zeros_like(self.counts)  # what the routers would pick with no bias or replay
        self.logits: list[Tensor] = []  # of the current pack, [tokens, experts] for each layer that is not `hashed`
        self.routers = routers_of(model)
        self.biased: dict[int, Any] = {}  # the modules that hold a router's balancing bias, such as DeepSeek's
        self.hashed = self.routers.keys() - learned_routers(model).keys()  # the layers with a hash router
        self._top_k: int = picks_per_token(model.config.get_text_config())
        self._copies: Tensor | None = None
        for layer, (name, stack) in enumerate(stacks.items()):
            block = model.get_submodule(name.rpartition(".")[0])
            stack.register_forward_pre_hook(functools.partial(self._count, layer), with_kwargs=True)
            if (router := self.routers.get(layer)) is not None:
                if layer not in self.hashed:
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

    @property
    def is_recording(self) -> bool:
        return self._copies is not None

    def count_own_picks(self, layer: int, picked: Tensor) -> None:
        """Count the experts that a router picked before replay replaced them. A biased one's logits are counted."""
        if self._copies is not None and not (self.biased or self.hashed):
            self._add(self.counts_by_logits[layer], picked, self._copies)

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
