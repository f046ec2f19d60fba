"""Tiles of sparse attention that are small enough for tiny rows. Other ranks can import this."""

import pytest

from treadle.kernels import sparse_attention
from treadle.models.tiling import tiler


def with_small_tiles(work, *args, gather_cost=0):
    """Run `work` with several tiles in each long segment. At no cost, keys are gathered wherever there are picks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sparse_attention.TILE_ELEMENTS, "cpu", 20_000)
        patch.setattr(sparse_attention, "MOST_TILE_QUERIES", 25)
        patch.setattr(sparse_attention, "GATHER_COST", gather_cost)
        patch.setattr(tiler, "TILE_TOKENS", 32)
        return work(*args)
