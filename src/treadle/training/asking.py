"""A chat with a run, an export or a hub model: what `treadle generate` and `treadle.generate` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.data.prompting import Prompting
from treadle.errors import InputError
from treadle.recipe.data import DataSettings
from treadle.sampling.chat import Chat
from treadle.training.folder import RunFolder
from treadle.training.result import model_to_ask


@contextmanager
def open_chat(name: str, trust_remote_code: bool, **options: Any) -> Iterator[tuple[Chat, str | None]]:
    """Yield the chat and, for a run, a note on which of its steps answers. `options` are `Chat`'s."""
    with model_to_ask(name) as model:
        prompting = _from_recipe(model.run) if model.run and not Prompting.read(Path(model.name)) else None
        yield Chat(model.name, trust_remote_code, prompting=prompting, **options), model.note


def _from_recipe(run: Path) -> Prompting:
    """Return the prompting of a run whose export does not record it."""
    try:
        return Prompting.of(DataSettings.model_validate(RunFolder(run).settings().get("data")))
    except ValueError:
        raise InputError(f"{run / 'recipe.yaml'} is not as treadle wrote it; name the folder {run / 'model'}") from None
