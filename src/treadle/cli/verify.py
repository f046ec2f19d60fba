"""`treadle verify`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli.arguments import AsJson, Overrides, TrustRemoteCode
from treadle.runtime import terminal

Target = Annotated[
    Path,
    typer.Argument(
        metavar="RECIPE|EXPORT",
        help="A YAML recipe; or an export's folder, its .gguf file, or a run, whose result is checked.",
        show_default=False,
    ),
]
Program = Annotated[
    str | None,
    typer.Option(
        "--in",
        metavar="PROGRAM",
        help="transformers, llama.cpp or ollama. By default llama.cpp for GGUF, and otherwise transformers.",
    ),
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Check the export as this OpenAI-compatible server runs it. The server is sent the run's held-out "
        "prompts and system message. Its key is read from TREADLE_API_KEY.",
    ),
]
ServedName = Annotated[str | None, typer.Option(metavar="NAME", help="The model at --url, if it has several.")]
Run = Annotated[Path | None, typer.Option("--run", metavar="RUN", help="The export's run, if that has moved.")]
Data = Annotated[Path | None, typer.Option(metavar="FILE", help="Prompts, in place of the run's held-out ones.")]
Rows = Annotated[int | None, typer.Option(metavar="N", help="How many of those prompts to use. By default 6.")]


def verify(
    target: Target,
    overrides: Overrides = None,
    program: Program = None,
    url: Url = None,
    served_name: ServedName = None,
    run: Run = None,
    data: Data = None,
    rows: Rows = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: AsJson = False,
) -> None:
    """Check that a recipe trains right, or that an export answers as it was trained in the program that will run it."""
    from treadle.api.verify import ExportOptions, checks_of

    options = ExportOptions(program, url, served_name, run, data, rows, trust_remote_code)
    print_checks(checks_of(target, overrides or (), options), as_json)


def print_checks(results: Iterable[Any], as_json: bool) -> None:
    """Print each check as it finishes, and exit with status 1 if any has failed."""
    checks = []
    for check in results:
        checks.append(check)
        terminal.say(str(check), err=as_json)
    if as_json:
        terminal.output(json.dumps({"checks": [vars(check) for check in checks]}))
    if any(check.status == "fail" for check in checks):
        raise typer.Exit(1)
