"""`treadle compare`."""

from typing import Annotated

import typer

from treadle.cli.arguments import AsJson, Overrides, RecipeFile
from treadle.cli.verify import print_checks


def compare(
    recipe: RecipeFile,
    overrides: Overrides = None,
    device: Annotated[str, typer.Option(metavar="KIND", help="auto, cuda, npu, mps or cpu.")] = "auto",
    precision: Annotated[str, typer.Option(metavar="P", help="The precision on the device: fp32 or bf16.")] = "fp32",
    as_json: AsJson = False,
) -> None:
    """Compare a step's loss and gradients on an accelerator with the CPU's, and name the weights that differ."""
    from treadle.api.recipes import load_checked

    settings = load_checked(recipe, overrides or ())
    from treadle.verification.compare import compare_devices

    print_checks(compare_devices(settings, device, precision), as_json)
