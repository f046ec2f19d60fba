"""Shortcuts through other libraries, for costs that a real run never notices but that thousands of tiny runs add up.

None of them replaces treadle's own code, and none changes a result.
"""

import functools
import gc
import importlib.metadata
import os

import yaml
from transformers import PreTrainedConfig


def install():
    """Apply the shortcuts to this process."""
    os.fsync = os.fstat  # no test cuts the power, and a closed descriptor is still an error
    importlib.metadata.version = functools.cache(importlib.metadata.version)
    yaml.safe_dump = _cached_by_repr(yaml.safe_dump)
    PreTrainedConfig.__repr__ = object.__repr__  # each load formats the config for a log line that nobody sees
    gc.set_threshold(20_000)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's network thread preempts the thread that holds its lock, and then spins.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _cached_by_repr(dump):
    """Cache `yaml.safe_dump`, which is slow and gets the same settings for most reports and model cards."""
    texts = {}

    def cached(data, stream=None, **options):
        if stream is not None:
            return dump(data, stream, **options)
        key = repr((data, options))
        if key not in texts:
            texts[key] = dump(data, **options)
        return texts[key]

    return cached
