"""Files as read-only arrays, mapped into memory without a file descriptor.

Python's `mmap`, and so `np.memmap`, keeps a descriptor for each map, and a process may have as few as 256.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_MAPS = 30_000  # Linux allows a process 65,530 by default. Further files are read into memory

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class FileMap:
    """A memory map of a file. It stays mapped for as long as an array refers to it."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # a thread may still be reading at exit


_maps = weakref.WeakSet[FileMap]()


def map_array(path: Path, dtype: Any) -> NDArray[Any]:
    """Return a file as an array. It stays valid if the file is deleted or replaced."""
    if path.stat().st_size < mmap.PAGESIZE or len(_maps) >= MAX_MAPS:
        return np.fromfile(path, dtype)
    file_map = FileMap(path)
    _maps.add(file_map)
    return np.asarray(file_map).view(dtype)
