"""The reference RL job: the first GSM8K questions in order, 4 a step, each with 8 completions of up to 64 tokens."""

import time
import zlib

PROMPTS, GROUP, NEW_TOKENS = 4, 8, 64


def checksum(completions, seconds=0, **_):
    """Every group has signal, so no work can be skipped. `seconds` is the sleep for a whole step's completions."""
    time.sleep(seconds * len(completions) / (PROMPTS * GROUP))
    return [zlib.crc32(turns[0]["content"].encode()) / 2**32 for turns in completions]
