"""GRPO's reward, in a file of its own, since a worker process imports it."""

import zlib


def checksum(completions, **_):
    """Every group gets different rewards, so no work can be skipped."""
    return [zlib.crc32(completion.encode()) / 2**32 for completion in completions]
