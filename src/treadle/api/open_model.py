"""Loading a run, an export or a hub model to answer from, for `generate` and `serve`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.data.formats.prompting import Prompting
from treadle.recipe.sections.data import DataSettings
from treadle.runs.folder import RECIPE, RunFolder
from treadle.runs.result import model_to_ask
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
from treadle.sampling.prompted_model import PromptedModel


@contextmanager
def open_model(name: str, trust_remote_code: bool, **options: Any) -> Iterator[PromptedModel]:
    """Yield the model, loaded with these options. For a run, say on standard error which of its steps answers."""
    with model_to_ask(name) as model:
        prompting = _prompting_of(RunFolder(model.run)) if model.run else None
        loaded = PromptedModel(model.name, trust_remote_code, prompting=prompting, **options)
        if model.note:
            terminal.say(model.note, err=True)
        if loaded.prompting.system_withheld and not loaded.prompting.raw:
            terminal.say(
                "This model was trained with a system message, which stays in its run's folder. "
                "Give it with --system, or ask that folder.",
                err=True,
            )
        yield loaded


def _prompting_of(run: RunFolder) -> Prompting:
    """Return a run's own record, which is whole. A format-1 run has only its recipe."""
    if recorded := Prompting.read(run.tokenizer):
        return recorded
    try:
        return Prompting.of(DataSettings.model_validate(run.settings().get("data")))
    except ValueError:
        raise InputError(
            f"{run.path / RECIPE} is not as treadle wrote it. Undo the edit, or ask a copy of {run.model}"
        ) from None
