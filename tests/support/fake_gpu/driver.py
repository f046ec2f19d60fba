"""Compiles and loads `driver.cpp`, and allocates tensors with it."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("driver.cpp")
COMPILER = os.environ.get("CXX", "c++")


class Usage(ctypes.Structure):
    """An allocator's counts, in bytes. An allocation that would take `live` past `limit` runs out of memory."""

    _fields_ = [("live", ctypes.c_int64), ("peak", ctypes.c_int64), ("limit", ctypes.c_int64)]


def unsupported_reason():
    if torch.backends.cuda.is_built():
        return "the fake GPU needs a CPU build of torch"
    return None if shutil.which(COMPILER) else "the fake GPU needs a C++ compiler"


@functools.cache
def library():
    """Return the compiled driver. It is built once for each source and version of torch."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = Path(__file__).with_name("__pycache__") / f"driver-{digest}.so"
    if not path.exists():
        _compile(path)
    loaded = ctypes.PyDLL(str(path))
    loaded.device_usage.restype = ctypes.POINTER(Usage)
    loaded.pinned_usage.restype = ctypes.POINTER(Usage)
    loaded.place.argtypes = [ctypes.c_void_p]
    loaded.place.restype = ctypes.c_bool
    loaded.resize.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    loaded.resize.restype = ctypes.c_bool
    return loaded


def _compile(path):
    root = Path(torch.__file__).parent
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other test workers may be building it too
        built = Path(folder, path.name)
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
        subprocess.run([COMPILER, *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", built], check=True)
        built.replace(path)


def device_memory():
    return library().device_usage().contents


def pinned_memory():
    return library().pinned_usage().contents


def allocate(shape, stride, dtype):
    """Return a tensor of zeros on the device."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    if not library().place(tensor._cdata):
        raise _out_of_memory(tensor.nbytes)
    return tensor


def resize(storage, size):
    if not library().resize(storage._cdata, size):
        raise _out_of_memory(size)
    return storage


def on_host(tensor):
    """Return a CPU tensor that shares a device tensor's memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())


def _out_of_memory(size):
    in_use = device_memory().live
    return torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes, with {in_use:,} in use.")
