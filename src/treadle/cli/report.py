"""`treadle report`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page: comparison.html, or one run's own report.html.")
    ] = None,
) -> None:
    """Compare runs: print their results and the settings that differ, and draw their curves on one page."""
    from treadle.data.rows import printable
    from treadle.training.folder import REPORT, RunFolder, replace_text
    from treadle.training.report import comparison, page

    folders = [RunFolder(path) for path in dict.fromkeys(run.resolve() for run in runs)]
    out = out or (Path("comparison.html") if folders[1:] else folders[0].path / REPORT)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} should end in .html")
    try:
        lines = [list(map(printable, line)) for line in comparison(folders)]
        replace_text(out, page(folders))
    except OSError as error:
        raise InputError(f"{out} could not be made: {error}") from None
    widths = [min(40, max(map(len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print(f"The report is in {out}")
