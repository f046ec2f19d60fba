"""`torch.compile` with dynamic shapes, so that one graph serves packs of any length."""

from collections.abc import Callable
from typing import Any

import torch

BACKEND = "inductor"
RECOMPILE_LIMIT = 64  # graphs per function: with and without gradients, dropout or adapters, and for each kind of layer


def compiled(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    """Return the compiled function. With `fullgraph`, a graph break is an error."""
    from torch.fx.experimental import _config as shapes

    compiled_function = torch.compile(function, backend=BACKEND, dynamic=True, fullgraph=fullgraph)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Duck shaping would tie a pack's length to any other dimension that happens to equal it.
        with (
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, specialize_float=True),
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled_function(*args, **kwargs)

    return call
