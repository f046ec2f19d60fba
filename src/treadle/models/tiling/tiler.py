"""The tiling of one model: which modules run in tiles, and in how many."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.moe import experts_of
from treadle.models.patching import wrap_forward
from treadle.models.stock import Model
from treadle.models.tiling.tiles import TiledFunction, TokenDims
from treadle.models.tiling.token_wise import Nested, Role, is_norm, roles_of, tensors_in
from treadle.models.weights.four_bit.modules import PackedLinear

TILE_TOKENS = 1024  # a pack is cut only into tiles of about this size or more, since smaller matmuls are slow
MOST_TILES = 16  # with this many, all of a tile's activations together are about the size of the pack's hidden states
STACK_DIMS = TokenDims(inputs=(0, 0, 0), outputs=(0,))  # hidden states, picked experts and their weights


class Tiler:
    """While `enabled`, runs token-wise modules in tiles, and attention and recurrent layers a few heads at a time."""

    def __init__(self, model: Model, token_wise: Mapping[Role, TokenDims]) -> None:
        """Wrap the modules that `probe` found to be token-wise. The stacks of experts wait for `wrap_experts`."""
        self.enabled = False
        self._stacks = list(experts_of(model).values())
        self._hidden_size: int = model.get_input_embeddings().weight.shape[1]
        self.has_mlp = bool(self._stacks)  # some families, such as OPT, spell theirs out in the layer's own code
        for module, role in roles_of(model).items():
            if role in token_wise and module not in self._stacks and not _is_bare_projection(module):
                wrap_forward(module, functools.partial(self._forward, module, token_wise[role], None))
                self.has_mlp |= role.kind != "linear" and not is_norm(module)

    def wrap_experts(self, across_ranks: bool) -> None:
        """Wrap the stacks of experts, once they have their token dispatch, whose copies are then tiled too.

        With `across_ranks` each tile makes all-to-alls, so all ranks take as many tiles, whatever their packs.
        """
        tiles = MOST_TILES if across_ranks else None
        for stack in self._stacks:
            wrap_forward(stack, functools.partial(self._forward, stack, STACK_DIMS, tiles))

    def by_heads(self, attend: Attend) -> Attend:
        """Wrap an attention back end, so that its fp32 buffers and repeated keys exist for only a few heads at once."""

        def tiled(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            groups = min(self.most_groups(len(query)), key.shape[1])
            if groups <= 1:
                return attend(query, key, value, layout, rule)
            return _attend_in_groups(attend, groups, query, key, value, layout, rule)

        return tiled

    def most_groups(self, tokens: int) -> int:
        """Return into how many groups the heads of a pack of this size may be cut."""
        return _tiles_for(tokens) if self.enabled else 1

    def _forward(
        self,
        module: nn.Module,
        dims: TokenDims,
        tiles: int | None,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.enabled:
            return forward(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if tiles is None:
            tiles = self._tiles_of(inputs, dims)
        if tiles <= 1:
            return forward(*args, **kwargs)
        arguments = Nested((args, kwargs))
        results: list[Nested] = []
        # Some norms return fp32, which the next matmul would round anyway.
        dtype = inputs[0].dtype if is_norm(module) else None

        def on_tile(tile: Sequence[Tensor]) -> list[Tensor]:
            tile_args, tile_kwargs = arguments.with_tensors(tile)
            result = forward(*tile_args, **tile_kwargs)
            results[:] = [Nested(result)]
            return [output.to(dtype or output.dtype) for output in tensors_in(result)]

        outputs = TiledFunction(on_tile, module, dims, tiles)(inputs)
        return results[0].with_tensors(outputs)

    def _tiles_of(self, inputs: Sequence[Tensor], dims: TokenDims) -> int:
        """Return the number of tiles for one call, which is 1 if the call is unlike the one that was probed."""
        if len(inputs) != len(dims.inputs):
            return 1
        # If an output has the rows of a padded batch end to end, a tile of each row is not one piece of it.
        if dims.inputs[0] > 0 and len(inputs[0]) > 1 and 0 in dims.outputs:
            return 1
        return min(_tiles_for(inputs[0].numel() // self._hidden_size), inputs[0].shape[dims.inputs[0]])


def _tiles_for(tokens: int) -> int:
    return min(MOST_TILES, math.ceil(tokens / TILE_TOKENS))


def _is_bare_projection(module: Any) -> bool:
    """Return whether the module is a linear layer that makes no copy of its input, so that tiles would save nothing.

    LoRA's dropout, DoRA and fp8 all make copies.
    """
    if hasattr(module, "lora_A"):
        has_dropout = any(isinstance(dropout, nn.Dropout) for dropout in module.lora_dropout.values())
        return not has_dropout and not module.lora_magnitude_vector
    return type(module) in (nn.Linear, PackedLinear, Conv1D)


def _attend_in_groups(
    attend: Attend, groups: int, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule
) -> Tensor:
    """Attend with each of `groups` groups of key-value heads and their queries in turn."""
    key_heads = key.shape[1]
    key_sizes = [(key_heads + index) // groups for index in range(groups)]
    query_sizes = [size * query.shape[1] // key_heads for size in key_sizes]
    sinks = [None] * groups if rule.sinks is None else rule.sinks.split(query_sizes)
    parts = zip(query.split(query_sizes, 1), key.split(key_sizes, 1), value.split(key_sizes, 1), sinks, strict=True)
    outputs = []
    for q, k, v, own_sinks in parts:
        own_rule = dataclasses.replace(rule, sinks=own_sinks)
        # With copies, each group's memory is freed as soon as its backward pass is done.
        outputs.append(attend(q.contiguous(), k.contiguous(), v.contiguous(), layout, own_rule))
    return torch.cat(outputs, 1)
