"""Tunes glibc's allocator, which holds the tensors of a CPU run."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# {mallopt's option: (its value during training, glibc's default)}
FAST = {
    -4: (0, 65536),  # M_MMAP_MAX: do not map fresh pages for each large tensor, at a page fault per 4 KiB
    -1: (-1, 128 << 10),  # M_TRIM_THRESHOLD: keep freed memory for reuse
    1: (0, 128),  # M_MXFAST: let the small gaps left by alignment merge again, or they fragment the heap
}
# M_MMAP_THRESHOLD. Unless it is set, glibc raises it to 32 MB, and then keeps the gaps that freed layers leave.
FRUGAL = {-3: (128 << 10, 128 << 10)}


@contextmanager
def tuned_heap(expected: int) -> Iterator[None]:
    """Tune the allocator for a run that will use about `expected` bytes: reuse freed memory, and use huge pages.

    With `expected=0`, each freed tensor goes back to the system at once. Either way, all free memory goes back when the
    context ends.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    options = FAST if expected else FRUGAL
    libc.malloc.restype = ctypes.c_void_p
    for option, (value, _) in options.items():
        libc.mallopt(option, value)
    if expected and (start := libc.malloc(ctypes.c_size_t(expected))):  # never touched, so it takes no memory
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(expected), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    try:
        yield
    finally:
        for option, (_, default) in options.items():
            libc.mallopt(option, default)
        libc.malloc_trim(0)
