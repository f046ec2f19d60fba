"""Reading and replacing a stock router's choice of experts, whatever its family.

Routers differ in how they score the experts and weigh the chosen ones, but each makes its choice by its last call of
`topk`. Only that call's result is replaced. The router's own code then computes the gate weights from its own logits,
so it still gets its gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

TOP_K = (torch.topk, Tensor.topk)
MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)

# Gets the experts that a router picks, [tokens, picks]. Returns those to use in their place, or None to keep them.
Choose = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class RouteLayout:
    """The form of a model's routes, which are [tokens, layers, picks], and where its routers choose."""

    layers: int  # those with a learned router. A hash router picks by the token alone, so it needs no replay
    picks: int  # experts for a token in one layer
    experts: int  # that a router chooses among
    top_k_calls: int  # in one forward pass of a router

    @property
    def dtype(self) -> torch.dtype:
        """The smallest type that holds an expert's index."""
        if self.experts <= 2**8:
            return torch.uint8
        return torch.int16 if self.experts <= 2**15 else torch.int32

    @property
    def token_bytes(self) -> int:
        return self.layers * self.picks * self.dtype.itemsize

    def run_router(self, choose: Choose, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a router's `forward`, and let `choose` see or replace its choice."""
        with TopKCalls(self.top_k_calls, choose) as calls:
            result = forward(*args, **kwargs)
        if len(calls.shapes) != self.top_k_calls:
            raise RuntimeError(f"a router called topk {len(calls.shapes)} times, and not {self.top_k_calls}")
        return result


class TopKCalls(TorchFunctionMode):
    """Notes the calls of `topk` inside, and gives the result of call number `choice`, from 1, to `choose`."""

    def __init__(self, choice: int = 0, choose: Choose = lambda picked: None) -> None:
        super().__init__()
        self.shapes: list[tuple[int, int]] = []  # of each call: among how many it picked, and how many
        self._choice = choice
        self._choose = choose
        self._masked: Tensor | None = None  # the result of the latest `masked_fill`
        self._unmasked: Tensor | None = None  # and its input

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in MASKED_FILL:
            self._masked = result
            self._unmasked = args[0]
        elif function in TOP_K:
            self.shapes.append((args[0].shape[-1], result.indices.shape[-1]))
            if len(self.shapes) == self._choice:
                return self._replaced(args[0], result)
        return result

    def _replaced(self, scores: Tensor, result: Any) -> Any:
        picked = self._choose(result.indices.flatten(0, -2))
        if picked is None:
            return result
        picked = picked.view_as(result.indices)
        # A grouped router masks the scores outside its best groups, where the given experts may lie.
        if scores is self._masked and self._unmasked is not None:
            scores = self._unmasked
        return torch.return_types.topk((scores.gather(-1, picked), picked))
