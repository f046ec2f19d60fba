"""`torch.compile` with dynamic shapes, so that one graph serves packs of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

BACKEND = "inductor"
RECOMPILE_LIMIT = 64  # graphs per function: with and without gradients, dropout or adapters, and for each kind of layer


@dataclass(frozen=True)
class Compiler:
    """How traced graphs are compiled. Functions with equal compilers share their compiled code."""

    selective: bool = False  # save only a graph's inputs and its matmuls' outputs, and recompute the rest
    on_failure: Callable[[Exception], None] | None = None  # if given, a graph that fails to compile runs uncompiled

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._dynamo.exc import RestartAnalysis
        from torch._functorch import config as autograd

        try:
            # Otherwise the backward graph is compiled in the backward pass, too late to do without it.
            with autograd.patch(aggressive_recomputation=self.selective, force_non_lazy_backward_lowering=True):
                return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)
        except Exception as error:
            if self.on_failure is None or isinstance(error, RestartAnalysis):  # which asks only for a second trace
                raise
            self.on_failure(error)
            return graph.forward


def compiled(
    function: Callable[..., Any], fullgraph: bool = False, compiler: Compiler | None = None
) -> Callable[..., Any]:
    """Return the compiled function. With `fullgraph`, a graph break is an error."""
    from torch.fx.experimental import _config as shapes

    compiler = compiler or Compiler()
    compiled_function = torch.compile(function, backend=compiler, dynamic=True, fullgraph=fullgraph)
    tracing = {
        "recompile_limit": RECOMPILE_LIMIT,
        "specialize_float": True,
        "suppress_errors": bool(compiler.on_failure),
    }

    def call(*args: Any, **kwargs: Any) -> Any:
        # Duck shaping would tie a pack's length to any other dimension that happens to equal it.
        with torch._dynamo.config.patch(tracing), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled_function(*args, **kwargs)

    return call
