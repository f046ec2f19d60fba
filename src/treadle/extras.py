"""Optional packages."""

import importlib.util

from treadle.errors import InputError


def require(package: str, key: str) -> None:
    if not importlib.util.find_spec(package.replace("-", "_")):
        raise InputError(f"{key} needs {package}; install it with `pip install {package}`")
