"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.completion import complete_override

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
