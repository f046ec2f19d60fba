"""The reward of `verify`'s trial runs."""

import zlib
from typing import Any


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Reward each completion with a hash of its tokens, so that even a random model's groups have advantages."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
