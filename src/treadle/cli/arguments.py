"""Arguments that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.completion import complete_override
from treadle.runtime.errors import InputError, ModelSettingError

RecipeFile = Annotated[
    Path,
    typer.Argument(
        metavar="RECIPE", help="A YAML recipe: treadle's, or one that `treadle import` takes.", show_default=False
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Dotted keys with YAML values.",
        show_default=False,
        autocompletion=complete_override,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")]

# Of the commands that load a model without a recipe.
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, an export, an adapter or a hub name.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, in place of that of training.")]
Raw = Annotated[
    bool | None,
    typer.Option(help="Continue the prompt as plain text, or use the chat template. By default, as in training."),
]
Device = Annotated[str, typer.Option(metavar="KIND", help="auto, cpu, cuda, npu or mps.")]
Precision = Annotated[str, typer.Option(metavar="TYPE", help="auto, fp32, bf16 or fp16.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


@contextmanager
def without_recipe_keys() -> Iterator[None]:
    """Keep a recipe's keys out of the errors about the model, for a command that has no recipe."""
    try:
        yield
    except ModelSettingError as error:
        raise InputError(error.without_recipe) from None
    except InputError as error:
        raise InputError(str(error).removeprefix("model.name: ")) from None
