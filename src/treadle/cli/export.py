"""`treadle export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.runtime import terminal


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or a model's folder to convert.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    step: Annotated[int | None, typer.Option(metavar="N", help="The checkpoint, if not the run's result.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into the model's weights.")] = False,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="auto, fp32, bf16 or fp16, if not output.dtype.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The run's source model, if it has moved.")] = None,
    experts: Annotated[str | None, typer.Option(metavar="LAYOUT", help="LLaDA2's: per-expert or merged.")] = None,
) -> None:
    """Write a run's result as a transformers or PEFT folder."""
    import treadle

    options: dict[str, Any] = {"dtype": dtype, "model": model, "experts": experts}
    terminal.output(f"The model is in {treadle.export(run, out, step=step, merge=merge, **options)}")
