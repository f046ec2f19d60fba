"""From an objective's settings to the objective."""

from treadle.objectives.diffusion import Diffusion
from treadle.objectives.distill import Distill
from treadle.objectives.grpo import Grpo
from treadle.objectives.objective import Objective
from treadle.objectives.preference import Kto, Pairs
from treadle.objectives.sft import Sft
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.recipe.objectives.distill import DistillSettings
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.recipe.objectives.preference import DpoSettings, KtoSettings, OrpoSettings, SimpoSettings
from treadle.recipe.objectives.registry import ObjectiveSettings
from treadle.recipe.objectives.sft import AsftSettings, SftSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.user_imports import import_callable


def objective_of(settings: ObjectiveSettings, max_length: int) -> Objective:
    match settings:
        case SftSettings() | AsftSettings():
            return Sft(settings)
        case DistillSettings():
            return Distill(settings)
        case DpoSettings() | SimpoSettings() | OrpoSettings():
            return Pairs(settings)
        case KtoSettings():
            return Kto(settings, max_length)
        case GrpoSettings():
            return Grpo(settings)
        case DiffusionSettings():
            return Diffusion(settings)
    kind = import_callable(settings.path, "objective.path")
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"objective.path: {settings.path} is not a subclass of treadle.Objective")
    try:
        return kind(**settings.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"objective.args: {first_line(error)}") from None
