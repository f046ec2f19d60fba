"""The `native` back ends: C kernels for x86 processors, compiled for this processor on first use and then cached."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.profiler import record_function

from treadle.runtime.machine import cache_folder, cpu_info

# No OpenMP library is linked, so the kernels use the one that torch has loaded. Two would compete for the cores.
FLAGS = (
    "-O3 -march=native -mprefer-vector-width=512 -ffp-contract=fast -fno-math-errno -fno-trapping-math "
    "-fopenmp -shared -fPIC -nodefaultlibs"
)
SOURCES = Path(__file__).parent


def missing_requirement() -> str | None:
    """Return what this machine lacks to build the kernels, or None if it lacks nothing."""
    if platform.libc_ver()[0] != "glibc" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "it needs Linux, and a processor with AVX2"
    return None if shutil.which("gcc") else "it needs gcc"


@functools.cache
def library(name: str, *defines: str) -> ctypes.CDLL:
    """Load the library built from `name`.c with these preprocessor symbols. Compile it first if it is not cached."""
    source = SOURCES / f"{name}.c"
    options = [*FLAGS.split(), *(f"-D{define}" for define in defines)]
    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # also when ATEN_CPU_CAPABILITY limits torch to AVX2
        options.append("-mno-avx512f")
    texts = [path.read_text() for path in (source, *sorted(SOURCES.glob("*.h")))]
    # The cache folder may be shared by machines of different kinds.
    machine = [cpu_info("model name"), cpu_info("flags"), platform.libc_ver()]
    digest = hashlib.sha256(repr([texts, options, machine]).encode()).hexdigest()
    cached = cache_folder() / "kernels" / f"{name}-{digest[:16]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        built = Path(folder, cached.name)
        gcc = subprocess.run(["gcc", *options, source, "-o", built, "-lm", "-lc"], capture_output=True, text=True)
        if gcc.returncode:
            errors = re.findall(".*error.*", gcc.stderr)
            raise RuntimeError(f"gcc says: {errors[0] if errors else gcc.stderr}")
        with suppress(OSError):  # if the cache cannot be written, each process compiles its own
            _write_atomically(built.read_bytes(), cached)
            return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))


def _write_atomically(content: bytes, path: Path) -> None:
    """Write a file atomically, because loading half a library would crash the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "partial")
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def is_real(tensor: Tensor) -> bool:
    """Return whether a tensor has values. The memory estimate runs the kernels on fake and meta tensors."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def profiler_label(function: Any) -> AbstractContextManager[Any]:
    """Return a context that names a C call in torch's profiler, which otherwise shows only torch's operators."""
    return record_function(f"treadle::{function.__name__}") if torch.autograd._profiler_enabled() else nullcontext()


def call(function: Any, *arguments: Tensor | int | float) -> None:
    """Call a C function with tensors as pointers, ints as longs, and floats. The first argument must be a tensor."""
    assert isinstance(arguments[0], Tensor)
    if is_real(arguments[0]):
        with profiler_label(function):
            function(*map(_to_ctype, arguments))


def _to_ctype(value: Tensor | int | float) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_void_p(value.data_ptr())
