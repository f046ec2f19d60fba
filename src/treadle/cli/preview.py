"""`treadle preview`: what the model will be trained on, without loading its weights."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal

if TYPE_CHECKING:
    from treadle.data.sample import Sample
    from treadle.data.sources.prepare import Prepared
    from treadle.training.inputs.run_data import RunData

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

    from treadle.api.recipes import load_checked

    settings = load_checked(recipe, overrides or ())
    from treadle.training.inputs.run_data import RunData

    data = RunData.read(settings)
    encoder = data.encoder
    train = data.train
    held_out = data.held_out
    if as_json:
        samples = [
            {"input_ids": sample.tokens.tolist(), "labels": sample.labels} | _spans(sample)
            for sample in train.samples[:rows]
        ]
        for index, shown in enumerate(samples):
            if noisy := _noisy_tokens(data, index):
                shown["noisy_ids"] = noisy
            if values := _own_values(data, index):
                shown["values"] = values
        typer.echo(
            json.dumps(_counts(train) | {"samples": samples} | ({"eval": _counts(held_out)} if held_out else {}))
        )
    else:
        typer.echo(
            "What the model samples after these prompts is trained.\n"
            if settings.objective.sampling
            else "Supervised tokens are between [[ and ]].\n"
        )
        for index, sample in enumerate(train.samples[: SHOWN if rows is None else rows]):
            origin = "{}, row {}".format(*train.samples.origin(index))
            typer.secho(
                _plain(f"{terminal.printable(origin)}: {len(sample):,} tokens, {sample.trained:,} supervised"),
                bold=True,
            )
            typer.echo("".join(_marked(sample, encoder.tokenizer)) + "\n")
            if values := _own_values(data, index):
                typer.echo(_plain(", ".join(f"{name}: {value:g}" for name, value in values.items())) + "\n")
            if noisy := _noisy_tokens(data, index):
                response = noisy[-sample.trained :]
                typer.secho("Its response in the first epoch's noisy copy, whose masks are the targets:", bold=True)
                typer.echo(_plain(encoder.tokenizer.decode(response)) + "\n")
    if data.streamed:
        terminal.say("These counts are of the stream's first rows.", err=as_json)
    for line in train.summary() + (held_out.summary() if held_out else []):
        terminal.say(line, err=as_json)


def _noisy_tokens(data: "RunData", index: int) -> list[int] | None:
    """Return a training sample's tokens with the first epoch's noise, if the objective adds any."""
    return data.transform.noisy_tokens(data.train.samples[index], index) if data.transform else None


def _own_values(data: "RunData", index: int) -> dict[str, float]:
    """Return the numbers of a training sample, if the objective has its own row format."""
    if not data.asking.row_format:
        return {}
    return {name: value.item() for name, value in data.train.samples[index].values.items()}


def _plain(text: str) -> str:
    import sys

    encoding = sys.stdout.encoding or "utf-8"
    return terminal.printable_lines(text).encode(encoding, "backslashreplace").decode(encoding)


def _spans(sample: "Sample") -> dict[str, Any]:
    spans = [{"kind": m.kind, "start": m.start, "length": m.length, "files": m.files} for m in sample.media]
    return {"media": spans} if spans else {}


def _counts(prepared: "Prepared") -> dict[str, Any]:
    return {"read": prepared.account.read, "kept": prepared.account.kept, "dropped": dict(prepared.account.dropped)}


def _marked(sample: "Sample", tokenizer: Any) -> Iterator[str]:
    """Yield the sample's text, in runs of equal weight. A medium's tokens are only counted."""
    import os

    ids = sample.tokens.tolist()
    context = start = 0
    kinds: list[Any] = [0.0, *sample.weights[:-1].tolist()]
    for media in sample.media:
        kinds[media.start : media.end] = [media] * media.length
    for weight, run in groupby(kinds):
        end = start + len(list(run))
        # Decoded together with the run before, because many tokenizers drop the space before a first token.
        before = tokenizer.decode(ids[context:start], clean_up_tokenization_spaces=False)
        text = _plain(tokenizer.decode(ids[context:end], clean_up_tokenization_spaces=False)[len(before) :])
        context = start
        start = end
        if not isinstance(weight, float):
            yield _plain(f"<<{weight.kind} {os.path.basename(weight.files[0])[:40]}: {weight.length:,} tokens>>")  # noqa: PTH119
            continue
        if weight:
            text = f"[[{text}]]" + ("" if weight == 1 else f"(weight {weight:g})")
        yield typer.style(text, fg="green") if weight and not os.environ.get("NO_COLOR") else text
