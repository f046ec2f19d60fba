"""The export must not come on top of the memory that training has freed."""

import platform

import psutil
import pytest

from treadle.parallel.heap import tuned_heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("expected", [0, 2**30], ids=["plain", "tuned"])
def test_freed_memory_goes_back_to_the_system(expected):
    with tuned_heap(expected):
        blocks = [bytes([n % 255 + 1]) * 50_000 for n in range(4000)]
        blocks = blocks[::100] + blocks[-1:]  # those that are left keep the heap from shrinking by itself
        held = psutil.Process().memory_info().rss
    assert held - psutil.Process().memory_info().rss > 150e6
