"""Keeping a mixture's experts evenly used, in a way that no split of the step can change.

The balance loss is `weight * E * sum_e f_e * P_e`, where f is how often an expert is picked and P its mean
probability, both over all tokens and layers. A product of two means depends on the split. With f fixed before the
step it becomes a plain sum over tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.moe import Routing
from treadle.recipe.settings import MoeSettings
from treadle.runtime.errors import InputError


class MoeBalance:
    def __init__(self, routing: Routing, settings: MoeSettings, config: Any, by_default: bool = True) -> None:
        self.routing = routing
        self.settings = settings
        usable = routing.layers and len(routing.routers) == routing.layers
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
        picks = getattr(config, "num_experts_per_tok", 1) if usable else 0
        self.shares = torch.full((routing.experts,), picks / max(1, routing.experts), device=routing.counts.device)

    def __str__(self) -> str:
        return f"{self.weight:g} x router balance (from {self.origin}; {self.settings.counts} counts)"

    @property
    def needs_counts_first(self) -> bool:
        return bool(self.weight) and self.settings.counts == "exact"

    @property
    def counts_every_token(self) -> bool:
        return bool(self.weight or self.settings.bias_rate)

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"balance": self._rows(samples)} if self.weight else {}

    def terms(self, pack: Pack) -> dict[str, Tensor]:
        if not self.weight or not self.routing.logits:
            return {}
        rows = [logits.flatten(0, -2).float().softmax(-1) * pack.copies[:, None] for logits in self.routing.logits]
        probability = torch.stack([layer.sum(0) for layer in rows]).sum(0)
        return {"balance": self.weight * self.routing.experts * (self.shares * probability).sum()}

    def observe(self, counts: Tensor, samples: Sequence[Sample]) -> None:
        """`counts` is [layers, experts], summed over the whole step."""
        self.shares = counts.sum(0).float() / max(1, self._rows(samples))

    def move_bias(self, counts: Tensor) -> None:
        """DeepSeek-V3's balancing: raise the bias of idle experts and lower that of busy ones."""
        for layer, router in self.routing.biased.items() if self.settings.bias_rate else ():
            change = self.settings.bias_rate * torch.sign(counts[layer].sum() - counts[layer] * counts.shape[1])
            router.e_score_correction_bias += change - change.mean()

    def metrics(self, counts: Tensor) -> dict[str, float]:
        if not self.routing.layers:
            return {}
        load = counts / counts.float().mean(1, keepdim=True)
        return {
            "moe/max_load": load.max().item(),
            "moe/min_load": load.min().item(),
            "moe/idle_experts": int((counts == 0).sum()),
        }

    def _rows(self, samples: Sequence[Sample]) -> int:
        return self.routing.layers * sum(map(len, samples))
