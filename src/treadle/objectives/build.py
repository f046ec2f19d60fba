"""From an objective's settings to the objective."""

from treadle.objectives.diffusion import Diffusion
from treadle.objectives.distill import Distill
from treadle.objectives.grpo import Grpo
from treadle.objectives.objective import Objective
from treadle.objectives.preference import Kto, Pairs
from treadle.objectives.sft import Sft
from treadle.recipe.sections import objectives
from treadle.recipe.sections.rl import GrpoSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.user_imports import import_callable


def objective_of(settings: objectives.ObjectiveSettings, max_length: int) -> Objective:
    match settings:
        case objectives.SftSettings() | objectives.AsftSettings():
            return Sft(settings)
        case objectives.DistillSettings():
            return Distill(settings)
        case objectives.DpoSettings() | objectives.SimpoSettings() | objectives.OrpoSettings():
            return Pairs(settings)
        case objectives.KtoSettings():
            return Kto(settings, max_length)
        case GrpoSettings():
            return Grpo(settings)
        case objectives.DiffusionSettings():
            return Diffusion(settings)
    kind = import_callable(settings.path, "objective.path")
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"objective.path: {settings.path} is not a subclass of treadle.Objective")
    try:
        return kind(**settings.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"objective.args: {first_line(error)}") from None
