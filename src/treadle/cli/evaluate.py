"""`treadle eval`."""

import json
from typing import Annotated

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal
from treadle.runtime.machine import rank_among


def evaluate(
    recipe: RecipeFile,
    overrides: Overrides = None,
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="This checkpoint; 0 is the untrained model.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the metrics, as JSON.")] = False,
) -> None:
    """Measure a run's model on the held-out rows; before any training, the source model."""
    import treadle

    metrics = treadle.evaluate(recipe, overrides or (), step=step, quiet=as_json)
    if rank_among("run"):
        return
    if as_json:
        terminal.output(json.dumps(metrics))
        return
    for name, value in metrics.items():
        terminal.output(f"{name.removeprefix('eval/'):<28}{value if value is None else format(value, '.6g')}")
