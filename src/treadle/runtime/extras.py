"""Optional packages."""

import importlib
import importlib.util
import logging
import sys

from treadle.runtime.errors import InputError


def require(package: str, key: str, module: str | None = None) -> None:
    """Raise InputError if the package, which the recipe's `key` needs, is not installed."""
    parts = (module or package.replace("-", "_")).split(".")
    if not all(importlib.util.find_spec(".".join(parts[: depth + 1])) for depth in range(len(parts))):
        raise InputError(f"{key} needs {package}; install it with `pip install {package}`")


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without its request to the hub. Call this before using it or PEFT.

    On a processor with bf16 instructions, its import downloads and runs a kernel that treadle never uses. It does
    without when the `kernels` package is missing, so that package is hidden for as long as the import takes.
    """
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it would advise installing `kernels`
    level = logger.level
    kernels = sys.modules.get("kernels")
    logger.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
