"""The reward of `verify`'s trials. It gives every group signal."""

import zlib
from typing import Any


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
