"""Finding where a model's routers choose, and checking on random weights that their choice can be replaced."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.moe import experts_of, learned_routers, routers_of
from treadle.models.network import run_stock
from treadle.models.patching import wrap_forward
from treadle.models.probe import ModelTraits, with_random_weights, without_fallback_warnings
from treadle.models.routes.choice import RouteLayout, TopKCalls
from treadle.models.stock import ConfigKey, Model, skeleton
from treadle.models.tiling.token_wise import Role, roles_of
from treadle.runtime.errors import InputError

TOKENS = 11


def with_routes(traits: ModelTraits, config: Any, trust_remote_code: bool, device: torch.device) -> ModelTraits:
    """Return the traits of a model whose routes are recorded and replayed. Raises InputError if they cannot be."""
    layout, routers = _self_test(ConfigKey.of(config, trust_remote_code), device)
    # A router must see the whole pack at once, to be matched with its routes.
    token_wise = {role: dims for role, dims in traits.token_wise.items() if role not in routers}
    return dataclasses.replace(traits, routes=layout, token_wise=token_wise)


@functools.cache
def _self_test(key: ConfigKey, device: torch.device) -> tuple[RouteLayout, set[Role]]:
    model = skeleton(key.config, key.trust_remote_code)
    if not learned_routers(model):
        raise _refusal("the model is dense, or has no learned routers over stacked experts")
    if len(routers_of(model)) < len(experts_of(model)):
        raise _refusal("some of the model's experts have no router of a known name")
    trial = _Trial(with_random_weights(model, device).eval(), device)
    with torch.no_grad(), without_fallback_warnings():
        layout = trial.find_layout()
        trial.check(layout)
    roles = roles_of(model)
    return layout, {roles[router] for router in trial.routers.values()}


def _refusal(reason: str) -> InputError:
    return InputError(f"moe.routing_replay cannot be used, since {reason}; remove it")


class _Trial:
    """Runs a model on a few tokens, with something around each of its routers."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.routers = learned_routers(model)
        self.stacks = list(experts_of(model).values())
        self.name = type(next(iter(self.routers.values()))).__name__
        tokens = (7 * np.arange(TOKENS) + 11) % model.get_input_embeddings().weight.shape[0]
        self.pack = Pack.of([[Sample.from_labels(tokens, np.ones(TOKENS))]]).to(device)

    def find_layout(self) -> RouteLayout:
        """Return the layout that the routers' calls of `topk` show."""
        seen: list[tuple[tuple[int, int], ...]] = []

        def watch(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with TopKCalls() as calls:
                result = forward(*args, **kwargs)
            seen.append(tuple(calls.shapes))
            return result

        self._gate_weights(watch)
        if len(seen) != len(self.routers):
            raise _refusal(f"the model does not call each {self.name} once in a forward pass")
        if not all(seen):
            raise _refusal(f"the model's {self.name} does not choose its experts by topk")
        if len(set(seen)) > 1:
            raise _refusal("the model's routers differ from layer to layer")
        experts, picks = seen[0][-1]
        return RouteLayout(len(self.routers), picks, experts, top_k_calls=len(seen[0]))

    def check(self, layout: RouteLayout) -> None:
        """Refuse routers that change when given their own choice, or that do not follow another."""
        experts = min(layout.experts, *(stack.num_experts for stack in self.stacks))  # a higher index is no expert
        scores = torch.rand(TOKENS, experts, generator=torch.Generator().manual_seed(0))
        planted = scores.topk(layout.picks).indices.to(self.pack.tokens.device)

        def plant(own: Tensor) -> Tensor:
            if own.shape != planted.shape:
                raise _refusal(f"the model's {self.name} does not see each token once")
            return planted

        found = self._gate_weights(functools.partial(layout.run_router, plant))
        wanted = torch.zeros_like(found[0], dtype=torch.bool).scatter(1, planted, True)
        if not found.isfinite().all() or ((found != 0) != wanted).any():
            raise _refusal(f"the model's {self.name} cannot be made to pick given experts")

        stock = self._gate_weights(functools.partial(layout.run_router, lambda own: None))
        reordered = self._gate_weights(functools.partial(layout.run_router, lambda own: own.flip(1)))
        if not torch.allclose(reordered, stock, rtol=1e-3, atol=1e-5):
            raise _refusal(f"the model's {self.name} gives other gate weights when its own choice is replayed")

    def _gate_weights(self, around: Callable[..., Any]) -> Tensor:
        """Run the model with `around` around each router. Return the gate weights, [layers, tokens, experts]."""
        experts = max(stack.num_experts for stack in self.stacks)
        weights = torch.zeros(len(self.routers), TOKENS, experts, device=self.pack.tokens.device)

        def add(column: int, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            _, picked, gates = *args, *kwargs.values()
            if len(picked) == TOKENS:
                weights[column].scatter_add_(1, picked.long().clamp(max=experts - 1), gates.float())

        with ExitStack() as hooks:
            for column, (layer, router) in enumerate(self.routers.items()):
                wrap_forward(router, around)
                hooks.callback(vars(router).pop, "forward")
                hook = functools.partial(add, column)
                hooks.enter_context(self.stacks[layer].register_forward_pre_hook(hook, with_kwargs=True))
            run_stock(self.model, self.pack, None)
        return weights
