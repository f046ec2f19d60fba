"""Post-train open language models. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.api.evaluate import evaluate as evaluate
    from treadle.api.export import export as export
    from treadle.api.generate import generate as generate
    from treadle.api.plan import plan as plan
    from treadle.api.read_rows import read_rows as read_rows
    from treadle.api.serve import serve as serve
    from treadle.api.train import Result as Result
    from treadle.api.train import train as train
    from treadle.api.verify import verify as verify
    from treadle.objectives.metrics import Measure as Measure
    from treadle.objectives.objective import Needs as Needs
    from treadle.objectives.objective import Objective as Objective
    from treadle.optim.muon.optimizer import Muon as Muon
    from treadle.recipe.load import load_recipe as load_recipe
    from treadle.recipe.settings import Recipe as Recipe
    from treadle.runtime.errors import InputError as InputError
    from treadle.runtime.errors import Stopped as Stopped
    from treadle.runtime.errors import TreadleError as TreadleError
    from treadle.training.trainer import Trainer as Trainer

_MODULES = {
    "InputError": "treadle.runtime.errors",
    "Measure": "treadle.objectives.metrics",
    "Muon": "treadle.optim.muon.optimizer",
    "Needs": "treadle.objectives.objective",
    "Objective": "treadle.objectives.objective",
    "Recipe": "treadle.recipe.settings",
    "Result": "treadle.api.train",
    "Stopped": "treadle.runtime.errors",
    "Trainer": "treadle.training.trainer",
    "TreadleError": "treadle.runtime.errors",
    "evaluate": "treadle.api.evaluate",
    "export": "treadle.api.export",
    "generate": "treadle.api.generate",
    "load_recipe": "treadle.recipe.load",
    "plan": "treadle.api.plan",
    "read_rows": "treadle.api.read_rows",
    "serve": "treadle.api.serve",
    "train": "treadle.api.train",
    "verify": "treadle.api.verify",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that `treadle --help` is quick."""
    if name not in _MODULES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
