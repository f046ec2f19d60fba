"""`treadle verify`."""

import json
from collections.abc import Iterable
from typing import Any

import typer

from treadle.cli.arguments import AsJson, Overrides, RecipeFile
from treadle.runtime import terminal


def verify(
    recipe: RecipeFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check that a recipe trains right: against stock transformers, in its layout, and through a resume."""
    from treadle.api.recipes import load_checked

    settings = load_checked(recipe, overrides or ())
    from treadle.verification.checks import run_checks

    print_checks(run_checks(settings), as_json)


def print_checks(results: Iterable[Any], as_json: bool) -> None:
    """Print each check as it finishes, and exit with status 1 if any has failed."""
    checks = []
    for check in results:
        checks.append(check)
        terminal.say(f"{check.status:<8}{check.name:<12}{check.detail}", err=as_json)
    if as_json:
        terminal.output(json.dumps({"checks": [vars(check) for check in checks]}))
    if any(check.status == "fail" for check in checks):
        raise typer.Exit(1)
