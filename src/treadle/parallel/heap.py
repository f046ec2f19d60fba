"""Tuning glibc's allocator, which is where a CPU's tensors live."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# mallopt's option: its value during training, and glibc's default.
FAST = {
    -4: (0, 65536),  # M_MMAP_MAX: no fresh pages for each large tensor, which cost a fault for every 4 KiB
    -1: (-1, 128 << 10),  # M_TRIM_THRESHOLD: keep what is freed
    1: (0, 128),  # M_MXFAST: the scraps left by aligning must merge again, or they wedge the heap apart
}
# M_MMAP_THRESHOLD. Unless it is set, glibc raises it to 32 MB, and freed layers leave holes that it keeps.
FRUGAL = {-3: (128 << 10, 128 << 10)}


@contextmanager
def tuned_heap(expected: int) -> Iterator[None]:
    """Reuse freed memory, and ask for huge pages under the next `expected` bytes.

    With 0, give each freed tensor back to the system at once. Either way, all that is free goes back at the end.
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
