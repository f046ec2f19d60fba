"""Post-train open language models. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.api import Result, export, generate, train, verify
    from treadle.errors import InputError, Stopped, TreadleError
    from treadle.optim.muon.optimizer import Muon
    from treadle.recipe.load import load_recipe
    from treadle.recipe.settings import Recipe

__all__ = [
    "InputError",
    "Muon",
    "Recipe",
    "Result",
    "Stopped",
    "TreadleError",
    "export",
    "generate",
    "load_recipe",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `treadle --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    places = ["treadle.optim.muon.optimizer"] if name == "Muon" else ["treadle.errors", "treadle.api"]
    homes = map(importlib.import_module, places)
    return next(getattr(home, name) for home in homes if hasattr(home, name))
