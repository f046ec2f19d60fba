"""`treadle preview`: what the model will be trained on, without loading its weights."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile

if TYPE_CHECKING:
    from treadle.data.prepare import Prepared
    from treadle.data.sample import Sample

SHOWN = 3


def preview(
    recipe: RecipeFile,
    overrides: Overrides = None,
    rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help=f"Samples to show: {SHOWN} unless given, or all with --json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts, ids and labels as JSON.")] = False,
) -> None:
    """Show the supervised tokens and the row counts, without loading weights."""
    import json

    from treadle.api import checked

    settings = checked(recipe, overrides or ())
    from treadle.data.rows import printable
    from treadle.training.data import read_data

    encoder, train, held_out = read_data(settings)
    if as_json:
        samples = [{"input_ids": sample.tokens.tolist(), "labels": sample.labels} for sample in train.samples[:rows]]
        typer.echo(
            json.dumps(_counts(train) | {"samples": samples} | ({"eval": _counts(held_out)} if held_out else {}))
        )
    else:
        typer.echo(
            "What the model samples after these prompts is trained.\n"
            if train.prompts
            else "Supervised tokens are between [[ and ]].\n"
        )
        for sample, origin in zip(train.samples[: SHOWN if rows is None else rows], train.origins, strict=False):
            typer.secho(f"{printable(origin)}: {len(sample):,} tokens, {sample.trained:,} supervised", bold=True)
            typer.echo("".join(_marked(sample, encoder.tokenizer)) + "\n")
    for line in train.summary() + (held_out.summary() if held_out else []):
        typer.echo(line, err=as_json)


def _counts(prepared: "Prepared") -> dict[str, Any]:
    return {"read": prepared.read, "kept": prepared.kept, "dropped": prepared.dropped}


def _marked(sample: "Sample", tokenizer: Any) -> Iterator[str]:
    """The sample's text, in runs of equal weight."""
    import os
    import sys

    from treadle.data.rows import printable

    encoding = sys.stdout.encoding or "utf-8"
    ids, end, before = sample.tokens.tolist(), 0, ""
    for weight, run in groupby([0.0, *sample.weights[:-1].tolist()]):
        end += len(list(run))
        # Decoded from the start, because many tokenizers drop the space before a first token.
        upto = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text, before = upto[len(before) :], upto
        text = "\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)
        if weight:
            text = f"[[{text}]]" + ("" if weight == 1 else f"(weight {weight:g})")
        yield typer.style(text, fg="green") if weight and not os.environ.get("NO_COLOR") else text
