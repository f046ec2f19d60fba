"""Optional packages."""

import importlib.util

from treadle.errors import InputError


def require(package: str, key: str, module: str | None = None) -> None:
    if not importlib.util.find_spec(module or package.replace("-", "_")):
        raise InputError(f"{key} needs {package}; install it with `pip install {package}`")
