"""The trainer's side of routing replay: its routers take each token's experts from the pack."""

import functools

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.models.moe import Routing, learned_routers
from treadle.models.patching import wrap_forward
from treadle.models.routes.choice import RouteLayout
from treadle.models.stock import Model


class RoutingReplay:
    """Makes the routers follow the routes of `pack`. A token without a route keeps the router's own choice.

    Set `pack` before a pack's forward pass, and again before its backward pass, which may recompute the routers. It is
    made before the model is split, so that every pipeline stage numbers the layers alike.
    """

    def __init__(self, model: Model, layout: RouteLayout, routing: Routing) -> None:
        self.pack: Pack | None = None
        # The replayed choices, one for each token and layer, and how many of them the router would not have made.
        self.counts = routing.counts.new_zeros(2)
        self._routing = routing
        for column, (layer, router) in enumerate(learned_routers(model).items()):
            choose = functools.partial(self._choose, layer, column)
            wrap_forward(router, functools.partial(layout.run_router, choose))

    def _choose(self, layer: int, column: int, own: Tensor) -> Tensor | None:
        self._routing.count_own_picks(layer, own)
        pack = self.pack
        if pack is None or pack.routes is None or pack.has_route is None:
            return None
        picked = pack.routes[:, column].long().where(pack.has_route[:, None], own)
        if self._routing.is_recording:
            replayed = pack.copies * pack.has_route
            differs = (picked[:, :, None] != own[:, None, :]).all(2).any(1)
            self.counts += torch.stack([replayed.sum(), (replayed * differs).sum()])
        return picked
