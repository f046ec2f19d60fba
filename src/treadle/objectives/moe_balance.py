"""MoE load balancing that no split of the step can change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.families.names import WITHOUT_BALANCE_LOSS
from treadle.models.moe import Routing, picks_per_token
from treadle.recipe.sections.training import MoeSettings
from treadle.runtime.errors import InputError


class MoeBalance:
    """The router's auxiliary balance loss, DeepSeek-V3's bias update, and the experts' load metrics.

        loss = weight * E * sum over e of f_e * P_e

    E is the number of experts, f_e how often expert e is picked and P_e its mean probability, both over all tokens and
    layers. A product of two means depends on the split, so f is fixed before the step, which leaves a sum over tokens.
    f counts each token's highest logits, whatever a router's bias makes it pick. Hash-routed layers are left out.
    """

    def __init__(self, routing: Routing, settings: MoeSettings, config: Any, by_default: bool = True) -> None:
        self.routing = routing
        self.settings = settings
        usable = routing.layers > len(routing.hashed) and len(routing.routers) == routing.layers
        by_default = by_default and getattr(config, "model_type", None) not in WITHOUT_BALANCE_LOSS
        if settings.balance_loss == "auto":
            self.weight = float(getattr(config, "router_aux_loss_coef", 0) or 0) if usable and by_default else 0.0
            self.origin = "the model's router_aux_loss_coef"
        else:
            self.weight = settings.balance_loss
            self.origin = "moe.balance_loss"
        if self.weight and not usable:
            raise InputError("moe.balance_loss: the model has no routers over stacked experts")
        if settings.bias_rate and not routing.biased:
            raise InputError("moe.bias_rate: the model's routers have no bias to move")
        picks = picks_per_token(config) if usable else 0
        self.shares = torch.full((routing.experts,), picks / max(1, routing.experts), device=routing.counts.device)

    def __str__(self) -> str:
        return f"{self.weight:g} x router balance (from {self.origin}; {self.settings.counts} counts)"

    @property
    def needs_counts_first(self) -> bool:
        """Whether an extra forward pass must count the experts before the step."""
        return bool(self.weight) and self.settings.counts == "exact"

    @property
    def counts_every_token(self) -> bool:
        """Whether every sample matters to the balance, so that none may be skipped."""
        return bool(self.weight or self.settings.bias_rate)

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"balance": self._routed_tokens(samples)} if self.weight else {}

    def terms(self, pack: Pack) -> dict[str, Tensor]:
        if not self.weight or not self.routing.logits:
            return {}
        layers = [layer * pack.copies[:, None] for layer in self.routing.probabilities()]
        probability = torch.stack([layer.sum(0) for layer in layers]).sum(0)
        return {"balance": self.weight * self.routing.experts * (self.shares * probability).sum()}

    def observe(self, counts: Tensor, samples: Sequence[Sample]) -> None:
        """Set f from `counts`, which is [layers, experts] and summed over the whole step."""
        self.shares = counts.sum(0).float() / max(1, self._routed_tokens(samples))

    def move_bias(self, counts: Tensor) -> None:
        """Raise the bias of idle experts and lower that of busy ones, as DeepSeek-V3 does."""
        if not self.settings.bias_rate:
            return
        for layer, router in self.routing.biased.items():
            change = self.settings.bias_rate * torch.sign(counts[layer].sum() - counts[layer] * counts.shape[1])
            router.e_score_correction_bias += change - change.mean()

    def metrics(self, counts: Tensor) -> dict[str, float]:
        if not self.routing.layers:
            return {}
        counts = counts.cpu()  # one wait for the device, instead of one for each metric
        load = counts / counts.float().mean(1, keepdim=True)
        return {
            "moe/max_load": load.max().item(),
            "moe/min_load": load.min().item(),
            "moe/idle_experts": int((counts == 0).sum()),
        }

    def _routed_tokens(self, samples: Sequence[Sample]) -> int:
        return (self.routing.layers - len(self.routing.hashed)) * sum(map(len, samples))
