"""`treadle report`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.runtime import terminal
from treadle.runtime.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page: comparison.html, or one run's own report.html.")
    ] = None,
) -> None:
    """Compare runs: print their results and the settings that differ, and draw their curves on one page."""
    from treadle.reporting.report import page
    from treadle.reporting.report_tables import comparison
    from treadle.runs.folder import RunFolder
    from treadle.runs.ownership import REPORT, NotOurs, write_page

    folders = [RunFolder(path) for path in dict.fromkeys(run.resolve() for run in runs)]
    if out is None:
        out = Path("comparison.html") if len(folders) > 1 else folders[0].path / REPORT
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} should end in .html")
    try:
        lines = [list(map(terminal.printable, line)) for line in comparison(folders)]
        write_page(out, page(folders))
    except NotOurs:
        raise InputError(f"{out} exists and is not a report of treadle's; name another page with --out") from None
    except OSError as error:
        raise InputError(f"{out} could not be made: {error}") from None
    widths = [min(40, max(map(len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        terminal.output("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    terminal.output(f"The report is in {out}")
