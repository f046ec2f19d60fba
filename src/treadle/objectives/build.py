"""From an objective's settings to the objective, its row format and its head."""

import hashlib
import json
import marshal
import sys
from pathlib import Path

import torch
from torch import nn

from treadle.data.formats.row_format import RowFormat
from treadle.objectives.diffusion import Diffusion
from treadle.objectives.distill import Distill
from treadle.objectives.grpo import Grpo
from treadle.objectives.objective import Objective
from treadle.objectives.preference import Kto, Pairs
from treadle.objectives.sft import Sft
from treadle.recipe.objectives.custom import CustomSettings
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.recipe.objectives.distill import DistillSettings
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.recipe.objectives.preference import DpoSettings, KtoSettings, OrpoSettings, SimpoSettings
from treadle.recipe.objectives.section import ObjectiveSection
from treadle.recipe.objectives.sft import AsftSettings, SftSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.user_imports import import_callable

# Each of these takes its settings as its one argument.
BUILT_IN: dict[type[ObjectiveSection], type[Objective]] = {
    SftSettings: Sft,
    AsftSettings: Sft,
    DistillSettings: Distill,
    DpoSettings: Pairs,
    SimpoSettings: Pairs,
    OrpoSettings: Pairs,
    KtoSettings: Kto,
    GrpoSettings: Grpo,
    DiffusionSettings: Diffusion,
}


def objective_of(settings: ObjectiveSection) -> Objective:
    """Build the objective that the settings name. For `custom` this imports the user's file."""
    if not isinstance(settings, CustomSettings):
        return BUILT_IN[type(settings)](settings)  # type: ignore[call-arg]
    user_class = import_callable(settings.path, "objective.path")
    if not (isinstance(user_class, type) and issubclass(user_class, Objective)):
        raise InputError(f"objective.path: {settings.path} is not a subclass of treadle.Objective")
    try:
        return user_class(**settings.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"objective.args: {first_line(error)}") from None


def export_class(settings: ObjectiveSection) -> type[Objective]:
    """Return the class that writes the objective's head. An export runs no user code, so `custom` has the default."""
    return BUILT_IN.get(type(settings), Objective)


def row_format_of(objective: Objective, settings: ObjectiveSection) -> RowFormat | None:
    """Return the objective's own row format, or None if it does not define `read_row`."""
    if type(objective).read_row is Objective.read_row:
        return None
    # Its file and the reference model may move, so their paths are left out.
    ignored = {*settings.free_on_resume, settings.frozen_role.key, *(key for key, _ in settings.code)}
    own_settings = json.dumps(settings.model_dump(mode="json", exclude=ignored), sort_keys=True)
    digest = hashlib.sha256(own_settings.encode())
    for base in type(objective).__mro__:
        if base not in Objective.__mro__:
            digest.update(base.__qualname__.encode() + _source_of(base))
    return RowFormat(objective.read_row, digest.hexdigest())


def _source_of(cls: type) -> bytes:
    """Return the file that defines a class or, for one from a notebook, the bytecode of its methods."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and Path(file).is_file():
        return Path(file).read_bytes()
    return b"".join(marshal.dumps(member.__code__) for member in vars(cls).values() if hasattr(member, "__code__"))


def initial_head(objective: Objective, hidden_size: int, seed: int) -> nn.Module | None:
    """Build the objective's own head on the CPU, as after `torch.manual_seed(seed)`, so all layouts start alike."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        head = objective.build_head(hidden_size)
    if head is None:
        return None
    if not isinstance(head, nn.Module):
        raise InputError(f"objective.path: build_head should return a torch.nn.Module, not {type(head).__name__}")
    for name, weight in head.named_parameters():
        if not weight.ndim:
            raise InputError(
                f"objective.path: the head's {name} is a scalar, which cannot be sharded; give it shape [1]"
            )
    if len(list(head.parameters())) < len(list(head.named_parameters(remove_duplicate=False))):
        raise InputError("objective.path: the head holds one weight under two names; keep one, and use it twice")
    return head.to("cpu", torch.float32)
