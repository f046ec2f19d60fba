"""The OpenAI protocol over any sampler. Start at `handler.py`; only `app.py` and `server.py` need the `serve` extra."""

import importlib.util

from treadle.runtime.errors import InputError


def require_extra(user: str) -> None:
    """Raise InputError if the `serve` extra is not installed. `user` is the command or the key that needs it."""
    if missing := [package for package in ("starlette", "uvicorn") if not importlib.util.find_spec(package)]:
        raise InputError(f"{user} needs {' and '.join(missing)}; run `pip install {' '.join(missing)}`")
