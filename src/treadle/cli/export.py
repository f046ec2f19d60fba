"""`treadle export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.runtime import terminal

GGUF = "For --format gguf"
HUB = "For the hub"


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or a model's folder to convert.", show_default=False)
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder.")] = None,
    format: Annotated[str, typer.Option(metavar="F", help="safetensors, or gguf for llama.cpp and Ollama.")] = (
        "safetensors"
    ),
    step: Annotated[int | None, typer.Option(metavar="N", help="The checkpoint, if not the run's result.")] = None,
    merge: Annotated[
        bool | None,
        typer.Option("--merge/--no-merge", help="Merge the adapter into the model's weights, as GGUF does by default."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="auto, fp32, bf16 or fp16, if not output.dtype.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The run's source model, if it has moved.")] = None,
    experts: Annotated[str | None, typer.Option(metavar="LAYOUT", help="LLaDA2's: per-expert or merged.")] = None,
    quant: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="f16 (the default), bf16, q8_0, q4_k_m and so on.", rich_help_panel=GGUF),
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Check the export in llama.cpp, if that is installed.", rich_help_panel=GGUF)
    ] = True,
    with_system: Annotated[
        bool | None,
        typer.Option(
            "--with-system/--no-system",
            help="Include the run's system message. By default it is included, unless the export is pushed.",
            rich_help_panel=GGUF,
        ),
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Upload the export; without --out, RUN itself.", rich_help_panel=HUB),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let everyone see the repository.", rich_help_panel=HUB)
    ] = False,
) -> None:
    """Write a run's result for transformers, PEFT, llama.cpp or Ollama, or push it to the hub."""
    import treadle

    options: dict[str, Any] = {"format": format, "dtype": dtype, "model": model, "experts": experts, "quant": quant}
    options |= {"verify": verify, "with_system": with_system, "push": push, "public": public}
    folder = treadle.export(run, out, step=step, merge=merge, **options)
    if out is not None:
        terminal.output(f"The model is in {folder}")
