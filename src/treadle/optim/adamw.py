"""AdamW. It works element by element, so each rank updates its own shards and needs no other."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle.parallel.shard import Shard
from treadle.recipe.settings import OptimizerSettings


class AdamW:
    def __init__(self, shards: Sequence[Shard], settings: OptimizerSettings) -> None:
        self.shards, self.settings = [shard for shard in shards if shard.tensor.requires_grad], settings
        self.updates = 0
        self.moments = {
            kind: {shard.name: torch.zeros_like(shard.local) for shard in self.shards}
            for kind in ("exp_avg", "exp_avg_sq")
        }

    def state(self) -> list[Shard]:
        """The moments, each placed like its weight."""
        return [
            s.holding(f"{kind}/{s.name}", values[s.name]) for kind, values in self.moments.items() for s in self.shards
        ]

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float) -> None:
        clip = self.settings.clip
        for matrices in (True, False):
            found = [
                (s, g) for s in self.shards if (g := s.grad) is not None and g.numel() and (g.ndim > 1) == matrices
            ]
            if not found:
                continue
            shards, grads = [shard for shard, _ in found], [grad for _, grad in found]
            if clip and grad_norm + 1e-6 > clip:
                torch._foreach_mul_(grads, clip / (grad_norm + 1e-6))
            fused = grads[0].device.type in ("cpu", "cuda", "mps")
            counts: list[Tensor] = list(
                torch.full((len(grads),), float(self.updates), device=grads[0].device if fused else "cpu")
            )
            adamw(
                [shard.local for shard in shards],
                grads,
                [self.moments["exp_avg"][shard.name] for shard in shards],
                [self.moments["exp_avg_sq"][shard.name] for shard in shards],
                [],
                counts,
                fused=fused or None,
                amsgrad=False,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                lr=lr,
                weight_decay=self.settings.weight_decay if matrices else 0.0,
                eps=self.settings.eps,
                maximize=False,
            )
        self.updates += 1

    def clear_gradients(self) -> None:
        for shard in self.shards:
            shard.tensor.grad = None
