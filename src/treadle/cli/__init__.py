"""The command line: one thin file for each command, and heavy imports only inside them."""

import os
import sys

import typer

from treadle.cli import (
    compare,
    evaluate,
    export,
    generate,
    importing,
    init,
    plan,
    preview,
    report,
    schema,
    serve,
    train,
    verify,
)
from treadle.runtime import terminal
from treadle.runtime.errors import RankError, Stopped, TreadleError
from treadle.runtime.machine import rank_among
from treadle.runtime.signals import on_signals, stop_now

app = typer.Typer(
    help="Post-train open language models.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command()(preview.preview)
app.command()(verify.verify)
app.command()(compare.compare)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(export.export)
app.command()(plan.plan)
app.command()(report.report)
app.command("eval")(evaluate.evaluate)
app.command("import")(importing.import_recipe)
app.command()(init.init)
app.command()(schema.schema)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn treadle's own errors into one message and an exit status."""
    if not terminal.is_terminal(sys.stderr):
        os.environ.setdefault("TQDM_DISABLE", "1")  # transformers draws its bars into a log too
    try:
        with on_signals(stop_now):
            app(arguments, prog_name="treadle")
    except (TreadleError, Stopped) as error:
        # Under torchrun or Slurm, every rank meets the same error. Each machine says so once.
        if isinstance(error, RankError) or rank_among("machine") == 0:
            terminal.say(f"treadle: {error}", err=True)
        sys.exit(error.status)
    except Exception:
        sys.excepthook = terminal.show_traceback  # its message may quote a file's name
        raise
