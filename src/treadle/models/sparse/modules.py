"""The indexers and compressors of a stock model, and calling one on a piece of a sample.

Both turn tokens into entries: one for each token, or for each group of `rate` tokens. A compressor's entries are keys
and values for attention. An indexer's are its own keys, which it scores to pick the best for each query. Both hand
their entries to transformers' cache, so a stand-in for that cache lets their stock code run on any piece of a sample.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

BUDGETS = ("index_topk", "token_budget")  # an indexer's names for the most that it picks for one query
PROBED_BUDGET = 4


def sparse_attention_of(model: nn.Module) -> list[Any]:
    """Return the attention modules that have a place for an indexer or a compressor, if all of those can be packed."""
    modules: list[Any] = list(model.modules())
    holders = [module for module in modules if hasattr(module, "indexer") or hasattr(module, "compressor")]
    compressors = {module.compressor for module in holders if getattr(module, "compressor", None)}
    indexers = {module.indexer for module in holders if getattr(module, "indexer", None)}
    parts = compressors | indexers
    if not parts or not all(map(_caches_entries, parts)) or not all(map(_budget_name, indexers)):
        return []
    return [module for module in holders if module not in compressors]


def indexer_of(attention: Any) -> Any:
    """Return an attention module's indexer, or None."""
    return getattr(getattr(attention, "compressor", attention), "indexer", None)


def _caches_entries(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "update_compressed_states" in code.co_names


def _budget_name(indexer: nn.Module) -> str | None:
    return next((name for name in BUDGETS if hasattr(indexer, name)), None)


def budget_of(indexer: nn.Module) -> int:
    """Return the most tokens, or entries of a compressor, that an indexer picks for one query by their scores."""
    return int(getattr(indexer, _budget_name(indexer) or ""))


def dense_length(indexer: nn.Module, rate: int) -> int:
    """Return the longest path on which an indexer picks everything. It picks among entries of `rate` tokens each."""
    if not getattr(indexer, "index_kpool_always_select_tail", True):  # it leaves out an unfinished group
        return 0
    return (budget_of(indexer) + 1) * rate - 1


def shrink_budgets(model: nn.Module) -> None:
    """Make the indexers pick so little that a sample of a few tokens has sparse attention. This is for `probe`."""
    for indexer in filter(None, map(indexer_of, sparse_attention_of(model))):
        group = max(getattr(indexer, name, 1) for name in ("compress_ratio", "index_kpool"))
        setattr(indexer, _budget_name(indexer) or "", min(budget_of(indexer), max(PROBED_BUDGET, group)))


@dataclass(frozen=True)
class Entries:
    """The entries that a module has made of some tokens."""

    values: Tensor  # [batch, entries, size]
    tail: Tensor | None  # what it needs of the last tokens to finish the next group
    rate: int


@dataclass(frozen=True)
class Call:
    """A call of an indexer or a compressor. Its arguments are tensors of [batch, tokens, ...], or tuples of them."""

    module: nn.Module
    arguments: dict[str, Any]  # without the mask and the cache

    @classmethod
    def of(cls, module: Any, *args: Any, **kwargs: Any) -> Self:
        names = _parameters(type(module).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        return cls(module, {name: given[name] for name in names if name not in ("attention_mask", "cache")})

    @property
    def hidden_states(self) -> Tensor:
        return self.arguments["hidden_states"]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return the call with `change` applied to each tensor."""
        return type(self)(self.module, tree_map_only(Tensor, change, self.arguments))

    def narrowed(self, start: int, length: int) -> Self:
        """Return the call on some of its tokens."""
        return self.mapped(lambda tensor: tensor.narrow(1, start, length))

    def split(self, lengths: Sequence[int]) -> list[Self]:
        """Cut the call into calls of these many tokens. Unlike a slice for each, that has a cheap backward pass."""
        tensors, structure = tree_flatten(self.arguments)
        pieces = zip(*(tensor.split(list(lengths), 1) for tensor in tensors), strict=True)
        return [type(self)(self.module, tree_unflatten(piece, structure)) for piece in pieces]

    def entries(self, counts: Tensor, tail: Tensor | None) -> Entries:
        """Run the module until it has made its entries. The last of them may be of an unfinished group.

        `counts` is [batch, 1 + tokens]: how many tokens precede these, and then how many each of them has seen.
        """
        try:
            self._forward(counts, _CatchingCache(tail))
        except _Caught as caught:
            return caught.entries
        raise RuntimeError(f"{type(self.module).__name__} gave no entries to its cache")

    @torch.no_grad()
    def picks(self, counts: Tensor, keys: Tensor) -> Tensor:
        """Run an indexer against its entries of the whole path, [batch, entries, size]. Return [batch, tokens, picks].

        `counts` is as for `entries`, but begins at the start of the path.
        """
        with _Fp32Matmuls():
            return self._forward(counts, _FilledCache(keys))

    def _forward(self, counts: Tensor, cache: Any) -> Any:
        return type(self.module).forward(self.module, **self.arguments, attention_mask=counts, cache=cache)


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments of a module's forward pass."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


class _Caught(Exception):
    """Ends a forward pass early, with the entries that it made."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries


@dataclass(frozen=True)
class _CatchingCache:
    """A cache that ends the forward pass as soon as it is given the new entries."""

    tail: Tensor | None

    def get_compression_tail(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tail

    def update_compressed_states(
        self, states: Tensor, *_: Any, group_size: int = 1, tail: Tensor | None = None, **__: Any
    ) -> Tensor:
        raise _Caught(Entries(states, tail, group_size))


@dataclass(frozen=True)
class _FilledCache:
    """A cache that holds all entries already, and ignores the new ones."""

    keys: Tensor

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        return None

    def update_compressed_states(self, *_: Any, **__: Any) -> Tensor:
        return self.keys


class _Fp32Matmuls(TorchFunctionMode):
    """Keeps `torch.matmul` of fp32 tensors out of autocast. Indexers score in fp32, as 16 bits would tie many keys."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and all(tensor.dtype == torch.float32 for tensor in args):
            with torch.autocast(args[0].device.type, enabled=False):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})
