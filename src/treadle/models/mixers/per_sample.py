"""Running a stock module once for each sample of a pack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.paths import ALL_TOKENS, TokenSlice, on_each_path


@dataclass(frozen=True)
class TokenPlaces:
    """The token dimension of each tensor that has one, by its path in a call's `(args, kwargs)` and in its result."""

    arguments: Mapping[str, int]
    result: Mapping[str, int]

    @classmethod
    def of(cls, arguments: Any, result: Any, tokens: int) -> Self:
        """Find them in one call on `tokens` tokens: a number that is no other size of the model."""
        return cls(_token_dims(arguments, tokens), _token_dims(result, tokens))


def _token_dims(value: Any, tokens: int) -> dict[str, int]:
    leaves, _ = tree_flatten_with_path(value)
    shapes = {keystr(path): list(leaf.shape) for path, leaf in leaves if torch.is_tensor(leaf)}
    return {path: shape.index(tokens) for path, shape in shapes.items() if shape.count(tokens) == 1}


class PerTokenTensors:
    """A call's arguments or result, with its per-token tensors taken out as [tokens, ...]."""

    def __init__(self, value: Any, dims: Mapping[str, int]) -> None:
        leaves, self._structure = tree_flatten_with_path(value)
        self._leaves = [leaf for _, leaf in leaves]
        paths = {index: keystr(path) for index, (path, leaf) in enumerate(leaves) if torch.is_tensor(leaf)}
        self._dims = {index: dims[path] for index, path in paths.items() if path in dims}
        self.tensors = [self._leaves[index].movedim(dim, 0) for index, dim in self._dims.items()]

    def replaced(self, tensors: list[Tensor]) -> Any:
        """Return the value with these tensors, of any number of tokens, in place of its own."""
        leaves = list(self._leaves)
        for (index, dim), tensor in zip(self._dims.items(), tensors, strict=True):
            leaves[index] = tensor.movedim(0, dim)
        return tree_unflatten(leaves, self._structure)


def run_each_sample(
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    places: TokenPlaces,
    layout: AttentionLayout,
    own: TokenSlice = ALL_TOKENS,
) -> Any:
    """Call a causal module's `forward` on each sample's tokens, shared prefix included, and join the results.

    Arguments without tokens go to every call. Results without tokens, such as a last state, are those of one call.
    """
    arguments = PerTokenTensors((args, kwargs), places.arguments)
    results: list[PerTokenTensors] = []

    def on_sample(tensors: list[Tensor]) -> list[Tensor]:
        length = len(tensors[0])
        if length == 1:
            # Only a second token reaches RWKV's decay, and FSDP needs gradients for the same weights on every rank.
            tensors = [torch.cat([x, x]) for x in tensors]
        sample_args, sample_kwargs = arguments.replaced(tensors)
        results[:] = [PerTokenTensors(forward(*sample_args, **sample_kwargs), places.result)]
        return [y[:length] for y in results[0].tensors]

    outputs = on_each_path(on_sample, arguments.tensors, layout, own)
    return results[0].replaced(outputs)
