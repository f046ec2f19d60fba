"""Recognising any device's out-of-memory error, and turning it into one message with advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.runtime.errors import MEMORY_ADVICE, OutOfMemory, first_line

# Only CUDA's allocator has an error class of its own. The others, and cuBLAS, are known by their words.
ALLOCATOR_WORDS = re.compile(r"DefaultCPUAllocator: [^.]*|std::bad_alloc|\w+_ALLOC_FAILED|.*\bout of memory[^.]*")


def allocation_failure(error: MemoryError | RuntimeError) -> str | None:
    """Return the allocator's own words if the error is a failed allocation, or else None."""
    words = ALLOCATOR_WORDS.search(str(error))
    if isinstance(error, torch.OutOfMemoryError) or (isinstance(error, MemoryError) and not words):
        return first_line(error).partition(". GPU")[0]
    return words[0] if words else None


def out_of_memory(cause: str, note: str = "") -> OutOfMemory:
    """Return the error that ends a run, which names the settings that save memory."""
    return OutOfMemory(f"Out of memory ({cause}). {MEMORY_ADVICE} {note}".rstrip())


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Raise a failed allocation as the error of `out_of_memory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if cause := allocation_failure(error):
            raise out_of_memory(cause) from None
        raise
