"""Kernels in C, for x86 processors. Each file is compiled for the processor at hand on first use, and then cached."""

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

from treadle.runtime.machine import cache_folder, processor_info

# No OpenMP library is linked, so the calls go to the one that torch has loaded. Two would fight over the cores.
FLAGS = (
    "-O3 -march=native -mprefer-vector-width=512 -ffp-contract=fast -fno-math-errno -fno-trapping-math "
    "-fopenmp -shared -fPIC -nodefaultlibs"
)
SOURCES = Path(__file__).parent


def lacking() -> str | None:
    if platform.libc_ver()[0] != "glibc" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "it needs Linux, and a processor with AVX2"
    return None if shutil.which("gcc") else "it needs gcc"


@functools.cache
def library(name: str, *defines: str) -> ctypes.CDLL:
    source = SOURCES / f"{name}.c"
    options = [*FLAGS.split(), *(f"-D{define}" for define in defines)]
    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # also where ATEN_CPU_CAPABILITY holds torch back
        options.append("-mno-avx512f")
    texts = [path.read_text() for path in (source, *sorted(SOURCES.glob("*.h")))]
    machine = [processor_info("model name"), processor_info("flags"), platform.libc_ver()]  # a home may be shared
    kept = (
        cache_folder()
        / "kernels"
        / f"{name}-{hashlib.sha256(repr([texts, options, machine]).encode()).hexdigest()[:16]}.so"
    )
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        built = Path(folder, kept.name)
        done = subprocess.run(["gcc", *options, source, "-o", built, "-lm", "-lc"], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"gcc says: {(re.findall('.*error.*', done.stderr) or [done.stderr])[0]}")
        with suppress(OSError):  # without a cache, each process compiles
            _keep(built.read_bytes(), kept)
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(built))


def _keep(content: bytes, path: Path) -> None:
    """Whole or not at all: to load half a library would crash the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as folder,
        (partial := Path(folder, "partial")).open("wb") as file,
    ):
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


def is_real(tensor: Tensor) -> bool:
    """The estimate of memory runs the kernels on tensors that have no values."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def labelled(function: Any) -> AbstractContextManager[Any]:
    """For a profile, which would not show a call that is none of torch's operators."""
    return record_function(f"treadle::{function.__name__}") if torch.autograd._profiler_enabled() else nullcontext()


def call(function: Any, *arguments: Tensor | int | float) -> None:
    """Each is passed as a pointer, a long or a float. The first is a tensor."""
    assert isinstance(arguments[0], Tensor)
    if is_real(arguments[0]):
        with labelled(function):
            function(*map(_for_c, arguments))


def _for_c(value: Tensor | int | float) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_void_p(value.data_ptr())
