"""`treadle preview`: what the model will be trained on, without loading its weights."""

import json
import os
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal

if TYPE_CHECKING:
    from treadle.data.sample import Sample
    from treadle.data.sources.prepare import PreparedData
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
    from treadle.api.recipes import load_checked

    settings = load_checked(recipe, overrides or ())
    from treadle.training.inputs.run_data import RunData

    data = RunData.read(settings)
    if as_json:
        _print_json(data, rows)
    elif data.row_spec.tasks:
        typer.echo("The agent gets each row's columns as keywords. What the model samples in its calls is trained.\n")
        _print_tasks(data, SHOWN if rows is None else rows)
    else:
        if settings.objective.sampling:
            typer.echo("What the model samples after these prompts is trained.\n")
        else:
            typer.echo("Supervised tokens are between [[ and ]].\n")
        _print_samples(data, SHOWN if rows is None else rows)
    if data.streamed:
        terminal.say("These counts are of the stream's first rows.", err=as_json)
    summary = data.train.summary()
    if data.held_out:
        summary = summary + data.held_out.summary()
    for line in summary:
        terminal.say(line, err=as_json)


def _print_json(data: "RunData", count: int | None) -> None:
    """Print the row counts and the first `count` samples, or all of them, as JSON."""
    samples = []
    for index, sample in enumerate(data.train.samples[:count]):
        entry: dict[str, Any] = {"input_ids": sample.tokens.tolist(), "labels": sample.labels}
        if data.row_spec.tasks:  # its tokens are not known before the agent runs
            entry = {"input_ids": [], "labels": [], "row": data.train.prompts[index].row}
        if sample.media:
            entry["media"] = _media_spans(sample)
        if noisy := _noisy_tokens(data, index):
            entry["noisy_ids"] = noisy
        if values := _own_values(data, index):
            entry["values"] = values
        samples.append(entry)
    result = _counts(data.train) | {"samples": samples}
    if data.held_out:
        result["eval"] = _counts(data.held_out)
    typer.echo(json.dumps(result, default=repr))


def _print_tasks(data: "RunData", count: int) -> None:
    """Print the columns of the first `count` rows."""
    for index, task in enumerate(data.train.prompts[:count]):
        file, row = data.train.samples.origin(index)
        typer.secho(_plain(terminal.printable(f"{file}, row {row}")), bold=True)
        typer.echo(_plain("".join(f"{name}={value!r:.2000}\n" for name, value in task.row.items())))


def _print_samples(data: "RunData", count: int) -> None:
    """Print the first `count` samples as text, with their supervised tokens marked."""
    tokenizer = data.encoder.tokenizer
    for index, sample in enumerate(data.train.samples[:count]):
        file, row = data.train.samples.origin(index)
        origin = terminal.printable(f"{file}, row {row}")
        typer.secho(_plain(f"{origin}: {len(sample):,} tokens, {sample.trained:,} supervised"), bold=True)
        typer.echo("".join(_marked(sample, tokenizer)) + "\n")
        if values := _own_values(data, index):
            typer.echo(_plain(", ".join(f"{name}: {value:g}" for name, value in values.items())) + "\n")
        if noisy := _noisy_tokens(data, index):
            response = noisy[-sample.trained :]
            typer.secho("Its response in the first epoch's noisy copy, whose masks are the targets:", bold=True)
            typer.echo(_plain(tokenizer.decode(response)) + "\n")


def _noisy_tokens(data: "RunData", index: int) -> list[int] | None:
    """Return a training sample's tokens with the first epoch's noise, if the objective adds any."""
    return data.transform.noisy_tokens(data.train.samples[index], index) if data.transform else None


def _own_values(data: "RunData", index: int) -> dict[str, float]:
    """Return the numbers of a training sample, if the objective has its own row format."""
    if not data.row_spec.row_format:
        return {}
    return {name: value.item() for name, value in data.train.samples[index].values.items()}


def _plain(text: str) -> str:
    """Return the text with control characters, and any that the terminal cannot encode, spelt out."""
    encoding = sys.stdout.encoding or "utf-8"
    return terminal.printable_lines(text).encode(encoding, "backslashreplace").decode(encoding)


def _media_spans(sample: "Sample") -> list[dict[str, Any]]:
    return [
        {"kind": span.kind, "start": span.start, "length": span.length, "files": span.files} for span in sample.media
    ]


def _counts(prepared: "PreparedData") -> dict[str, Any]:
    return {"read": prepared.counts.read, "kept": prepared.counts.kept, "dropped": dict(prepared.counts.dropped)}


def _marked(sample: "Sample", tokenizer: Any) -> Iterator[str]:
    """Yield the sample's text, in spans of equal weight. The tokens of an image or clip are only counted."""
    ids = sample.tokens.tolist()
    # Each token's loss weight, or the image or clip that it belongs to.
    tags: list[Any] = [0.0, *sample.weights[:-1].tolist()]
    for media in sample.media:
        tags[media.start : media.end] = [media] * media.length
    previous_start = 0
    start = 0
    for tag, span in groupby(tags):
        end = start + len(list(span))
        if isinstance(tag, float):
            # Decoded together with the span before, because many tokenizers drop the space before a first token.
            before = tokenizer.decode(ids[previous_start:start], clean_up_tokenization_spaces=False)
            both = tokenizer.decode(ids[previous_start:end], clean_up_tokenization_spaces=False)
            yield _with_weight(_plain(both[len(before) :]), tag)
        else:
            name = os.path.basename(tag.files[0])[:40]  # noqa: PTH119
            yield _plain(f"<<{tag.kind} {name}: {tag.length:,} tokens>>")
        previous_start = start
        start = end


def _with_weight(text: str, weight: float) -> str:
    """Return supervised text in brackets and in green, with its weight unless that is 1."""
    if not weight:
        return text
    text = f"[[{text}]]" if weight == 1 else f"[[{text}]](weight {weight:g})"
    return text if os.environ.get("NO_COLOR") else typer.style(text, fg="green")
