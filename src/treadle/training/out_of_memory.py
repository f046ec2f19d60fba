"""Turning any device's out-of-memory error into one message with advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.runtime.errors import MEMORY_ADVICE, RankError, first_line

# Only CUDA's allocator has an error class of its own. The CPU's, Ascend's and Apple's are known by their words.
ALLOCATOR_WORDS = re.compile(r"DefaultCPUAllocator: [^.]*|std::bad_alloc|.*\bout of memory[^.]*")


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Raise a failed allocation as a `RankError` that names the settings which save memory."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _out_of_memory(first_line(error)) from None
    except (MemoryError, RuntimeError) as error:
        if words := ALLOCATOR_WORDS.search(str(error)):
            raise _out_of_memory(words[0]) from None
        if isinstance(error, MemoryError):
            raise _out_of_memory(first_line(error)) from None
        raise


def _out_of_memory(cause: str) -> RankError:
    return RankError(f"Out of memory ({cause.partition('. GPU')[0]}). {MEMORY_ADVICE}")
