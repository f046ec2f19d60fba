"""Memory that training has freed must not stay with the process."""

import platform
import subprocess
import sys

import psutil
import pytest

from treadle.parallel.heap import tuned_heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@pytest.mark.parametrize("expected", [0, 2**30], ids=["plain", "tuned"])
def test_freed_memory_goes_back_to_the_system(expected):
    with tuned_heap(expected):
        blocks = [bytes([n % 255 + 1]) * 50_000 for n in range(4000)]
        blocks = blocks[::100] + blocks[-1:]  # those that are left keep the heap from shrinking by itself
        held = psutil.Process().memory_info().rss
    assert held - psutil.Process().memory_info().rss > 150e6


def test_a_frugal_heap_gives_back_each_large_block_at_once():
    program = """
import psutil
from treadle.parallel.heap import tuned_heap
size = 2**20
len(b"x" * 16 * size)  # once freed, this raises glibc's threshold
with tuned_heap(0):
    blocks = [b"x" * size for _ in range(100)]
    held = psutil.Process().memory_info().rss
    del blocks[:-1]
    print(held - psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 90e6
