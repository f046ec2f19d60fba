"""Post-train open language models. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.api.commands import Result, evaluate, export, generate, plan, train, verify
    from treadle.objectives.metrics import Measure
    from treadle.objectives.objective import Needs, Objective
    from treadle.optim.muon.optimizer import Muon
    from treadle.recipe.load import load_recipe
    from treadle.recipe.settings import Recipe
    from treadle.runtime.errors import InputError, Stopped, TreadleError

__all__ = [
    "InputError",
    "Measure",
    "Muon",
    "Needs",
    "Objective",
    "Recipe",
    "Result",
    "Stopped",
    "TreadleError",
    "evaluate",
    "export",
    "generate",
    "load_recipe",
    "plan",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `treadle --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    heavy = {"Muon": "optim.muon.optimizer", **dict.fromkeys(["Measure", "Needs", "Objective"], "objectives.objective")}
    places = (
        [f"treadle.{heavy[name]}"]
        if name in heavy
        else ["treadle.runtime.errors", "treadle.recipe.load", "treadle.api.commands"]
    )
    homes = map(importlib.import_module, places)
    return next(getattr(home, name) for home in homes if hasattr(home, name))
