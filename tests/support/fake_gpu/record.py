"""What the fake GPU saw."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fake_gpu import driver

_PLUMBING = (str(Path(__file__).parent), str(Path(torch.__file__).parent), "<", contextlib.__file__)
_open_records = []


class MixedDevicesError(RuntimeError):
    """An operation got tensors on the host and on the device, which CUDA would refuse."""


@dataclass
class Record:
    """The work of one stretch of a program. Sizes are in bytes, and count what was allocated before it too."""

    read_backs: Counter = field(default_factory=Counter)  # each wait for the device, by "what at file:line function"
    launches: Counter = field(default_factory=Counter)  # by the name of the operator or the Triton kernel
    peak: int = 0
    live: int = 0  # at its end
    pinned_peak: int = 0
    pinned_live: int = 0


@contextlib.contextmanager
def recording():
    """Yield a `Record`, which is complete when the block ends. Blocks may be nested."""
    _note_peaks()
    record = Record()
    _open_records.append(record)
    try:
        yield record
    finally:
        _note_peaks()
        _open_records.pop()
        record.live = driver.device_memory().live
        record.pinned_live = driver.pinned_memory().live


def _note_peaks():
    """Pass the allocators' peaks to the open records, and start them again."""
    device = driver.device_memory()
    pinned = driver.pinned_memory()
    for record in _open_records:
        record.peak = max(record.peak, device.peak)
        record.pinned_peak = max(record.pinned_peak, pinned.peak)
    device.peak = device.live
    pinned.peak = pinned.live


def note_launch(name):
    for record in _open_records:
        record.launches[name] += 1


def note_read_back(what):
    for record in _open_records:
        record.read_backs[f"{what} at {_call_site()}"] += 1


def _call_site():
    """Return the innermost caller outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    folder_and_file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    return f"{folder_and_file}:{frame.f_lineno} {frame.f_code.co_name}"
