"""A chat with a run, an export or a hub model: what `treadle generate` and `treadle.generate` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from treadle.data.prompting import Prompting
from treadle.recipe.data import DataSettings
from treadle.sampling.chat import Chat
from treadle.training.result import model_to_ask


@contextmanager
def open_chat(name: str, trust_remote_code: bool, **options: Any) -> Iterator[tuple[Chat, str | None]]:
    """Yield the chat and, for a run, a note on which of its steps answers. `options` are `Chat`'s."""
    with model_to_ask(name) as model:
        prompting = _from_recipe(model.run) if model.run and not Prompting.read(Path(model.name)) else None
        yield Chat(model.name, trust_remote_code, prompting=prompting, **options), model.note


def _from_recipe(run: Path) -> Prompting:
    """Return the prompting of a run whose export does not record it."""
    settings = yaml.safe_load((run / "recipe.yaml").read_bytes())
    return Prompting.of(DataSettings.model_validate(settings["data"]))
