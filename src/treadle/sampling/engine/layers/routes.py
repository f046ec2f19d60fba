"""The sampler's side of routing replay: recording the experts that each token goes to."""

import functools
from typing import Any

import torch
from torch import Tensor

from treadle.models.moe import learned_routers
from treadle.models.patching import wrap_forward
from treadle.models.routes.choice import RouteLayout
from treadle.models.stock import Model
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.storage import Stream
from treadle.sampling.engine.layers.passes import Prefill, Step


class RouteRecorder:
    """Watches a model's routers."""

    def __init__(self, model: Model, layout: RouteLayout) -> None:
        self.layout = layout
        self.routers = list(learned_routers(model).values())
        self._picks: dict[int, Tensor] = {}  # of each router, [tokens, picks]
        for column, router in enumerate(self.routers):
            keep = functools.partial(self._picks.__setitem__, column)
            wrap_forward(router, functools.partial(layout.run_router, keep))

    def take(self) -> Tensor:
        """Return the routes of the latest forward pass, [tokens, layers, picks], without waiting for the device.

        A token's experts are sorted, so that equal choices give equal routes, and the trainer can share their prefix.
        """
        picks = [self._picks.pop(column) for column in range(self.layout.layers)]
        return torch.stack(picks, 1).sort().values.to(self.layout.dtype)


class RouteStream:
    """A `StatefulModule` around the last router, which stores the routes as one more stream of the KV cache.

    So a route stays with the keys and values that were computed under it, wherever their page is shared or copied.
    """

    def __init__(self, recorder: RouteRecorder) -> None:
        self.module = recorder.routers[-1]
        self._forward = self.module.forward
        self._recorder = recorder
        self._stream: Stream | None = None  # known from the first pass that stores anything

    def prefill(self, prefill: Prefill, /, *args: Any, **kwargs: Any) -> Any:
        result = self._forward(*args, **kwargs)
        self._stream = prefill.extend(self._recorder.take()) or self._stream
        return result

    def step(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        result = self._forward(*args, **kwargs)
        step.extend(self._recorder.take())
        return result

    def read(self, context: Context, start: int) -> Tensor:
        """Return the routes of the tokens that a context has read, from the one at `start` on."""
        assert self._stream
        pages = self._stream.pages  # [pages, layers, tokens in a page, picks]
        first_column, skipped = divmod(start, pages.shape[2])
        table = torch.from_numpy(context.tables[self._stream.pool, first_column : context.columns])
        routes = pages[table.to(pages.device, non_blocking=True)].transpose(1, 2).flatten(0, 1)
        return routes[skipped : skipped + max(0, context.length - start)]
