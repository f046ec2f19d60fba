"""Stand-ins for what a memory trace on one CPU lacks or can spare: other ranks, a GPU's kernels, and most tiles."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from treadle.kernels import sparse_attention
from treadle.kernels.attention import Attend, reference, repeat_kv
from treadle.kernels.keep import keep
from treadle.kernels.scans.backends import GPU_PACKAGES
from treadle.models.sparse import paths
from treadle.models.tiling.tiles import TiledFunction
from treadle.parallel.mesh import Axis


def without_outside_kernels() -> contextlib.AbstractContextManager[None]:
    """Return a context in which transformers runs its plain PyTorch code in place of the kernels of other packages.

    Those kernels read raw GPU memory, and transformers 5.17 hands them tensors of any device, fake ones too. It does
    without them while torch exports a model, which is also a trace on fake tensors, so this enters that state.
    """
    if not any(package in sys.modules for package in GPU_PACKAGES):  # a model's file has imported those it uses
        return contextlib.nullcontext()
    from torch._export.utils import _compiling_state_context

    return _compiling_state_context()


def without_repeated_tiles() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a tiled module runs only its last two tiles. Its results keep their whole size.

    The first tile allocates the sums. Each later one reuses the memory of the one before, so it adds nothing to a peak.
    """
    all_spans = TiledFunction._spans

    def last_spans(tiled: TiledFunction, tokens: int) -> Iterator[range]:
        return iter(list(all_spans(tiled, tokens))[-2:])

    return mock.patch.object(TiledFunction, "_spans", last_spans)


@contextlib.contextmanager
def with_one_sparse_tile(device: torch.device) -> Iterator[None]:
    """Run only the largest tile of sparse attention and of an indexer, at its size on `device`.

    No tile keeps any memory, and a long sample has thousands.
    """
    attention_tiles = sparse_attention.tiles_of
    indexer_tiles = paths.query_tiles

    def largest_attention_tile(*args: Any) -> list[Any]:
        return [max(attention_tiles(*args), key=lambda tile: (tile.queries.stop - tile.queries.start) * tile.end)]

    def largest_indexer_tile(*args: Any) -> list[Any]:
        return [max(indexer_tiles(*args), key=lambda tile: len(tile.queries) * tile.end)]

    with (
        mock.patch.dict(sparse_attention.TILE_ELEMENTS, cpu=sparse_attention.tile_elements(device)),
        mock.patch.object(sparse_attention, "tiles_of", largest_attention_tile),
        mock.patch.object(paths, "query_tiles", largest_indexer_tile),
    ):
        yield


class _EchoGroup:
    """A process group in which every peer sends what this rank does."""

    def allreduce(self, *_: Any) -> None:
        pass

    def all_to_all_single(self, received: Tensor, sent: Tensor, *_: Any) -> None:
        if received.shape == sent.shape:
            received.copy_(sent)

    alltoall_base = all_to_all_single  # its name in earlier releases of torch


def fake_axis(size: int) -> Axis:
    """Return a mesh axis of this size, as its first rank sees it, whose collectives need no peers."""
    group: Any = _EchoGroup()
    return Axis(tuple(range(size)), 0, group)


class _FakeFlashAttention(torch.autograd.Function):
    """Saves what a flash kernel saves: its inputs, its output, and the log-sum-exp of each head and token."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:2], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_ = ctx.saved_tensors
        return torch.empty_like(query, dtype=torch.float32), torch.empty_like(key), torch.empty_like(value)


def fake_flash_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Allocate as flash attention does, and compute nothing."""
    return keep(_FakeFlashAttention.apply, query, key, value)


def fake_sdpa(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Allocate as SDPA's memory-efficient kernel does, which takes a key and a value for each query head."""
    heads = query.shape[1]
    return fake_flash_attention(query, repeat_kv(key, heads), repeat_kv(value, heads))


# What is traced for each of the kinds that `attention_kinds` returns.
ATTENTION: dict[str, Attend] = {"flash": fake_flash_attention, "sdpa": fake_sdpa, "eager": reference}
