"""`treadle plan`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal
from treadle.runtime.errors import InputError

BAR = 30  # the length of a bar that stands for the whole peak


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    memory: Annotated[
        float | None, typer.Option(metavar="GB", help="The memory of one device, if it is not this machine's.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="cuda, npu, mps or cpu. With --memory, cuda by default.")
    ] = None,
    data: Annotated[bool, typer.Option(help="Read the rows for their lengths, if they are on this machine.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Predict each rank's memory, and pick a layout that fits. It needs only the model's config."""
    import treadle

    try:
        estimate = treadle.plan(recipe, overrides or (), device=device, memory=memory, data=data)
    except InputError as error:
        if str(error) != "data.train: is required":
            raise
        overrides = [*(overrides or ()), "data.train=none.jsonl"]
        estimate = treadle.plan(recipe, overrides, device=device, memory=memory, data=False)
    if as_json:
        terminal.output(json.dumps(estimate))
        return
    for topic, text in _lines(estimate):
        terminal.output(f"{topic:<10}{text}")


def _lines(estimate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the topic and text of each line of a plan."""
    parallel = dict(estimate["parallel"])
    peak = estimate["peak_memory_mb"]
    fsdp_policy = {key: str(parallel.pop(key)).lower() for key in ("reshard_after_forward", "reduce_every")}
    yield "devices", f"{parallel.pop('processes')} x {estimate['device']}, {estimate['precision']} compute"
    yield "layout", ", ".join(f"{key} {size}" for key, size in parallel.items() if size > 1) or "one process"
    if estimate["overrides"]:
        yield "", f"to train so, add: {' '.join(estimate['overrides'])}"
    settings = [f"packs of up to {estimate['micro_tokens']:,} tokens", f"recompute {estimate['recompute']}"]
    fsdp_ranks = parallel["replicate"] * parallel["shard"] * parallel["sequence"]
    if fsdp_ranks > 1 or "gathered weights" in estimate["memory_mb"]:
        settings += [f"{key} {value}" for key, value in fsdp_policy.items()]
    yield "settings", ", ".join(settings)
    usable = estimate["available_mb"] / 1024
    yield "memory", f"{peak / 1024:.1f} of {usable:.1f} usable GiB on the fullest rank, in {estimate['peak_at']}"
    for name, size in sorted(estimate["memory_mb"].items(), key=lambda part: -part[1]):
        yield "", f"{size / 1024:7.2f}  {name:<18}{'#' * round(BAR * size / peak)}".rstrip()
    for number, note in enumerate(estimate["notes"]):
        yield "" if number else "notes", note
