"""torch.compile, for packs of any length."""

from collections.abc import Callable
from typing import Any

import torch

BACKEND = "inductor"
VARIANTS = 64  # of one function: with and without gradients, dropout or adapters, and for each kind of layer


def compiled(function: Callable[..., Any], whole: bool = False) -> Callable[..., Any]:
    """With `whole`, it is an error if any part of it cannot be compiled."""
    from torch.fx.experimental import _config as shapes

    fast = torch.compile(function, backend=BACKEND, dynamic=True, fullgraph=whole)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Duck shapes would tie a pack's length to any width that it happens to equal.
        with (
            torch._dynamo.config.patch(recompile_limit=VARIANTS, specialize_float=True),
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return fast(*args, **kwargs)

    return call
