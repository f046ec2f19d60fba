"""`treadle plan`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal
from treadle.runtime.errors import InputError

BAR = 30  # the length of a bar that stands for the whole peak, or the whole step


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="A card, such as h100, for its memory and its speeds.")
    ] = None,
    memory: Annotated[
        float | None, typer.Option(metavar="GB", help="The memory of one device, if it is not this machine's.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="cuda, npu, mps or cpu. With --memory, cuda by default.")
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="The memory of one machine, which offloading uses.")
    ] = None,
    per_machine: Annotated[int | None, typer.Option(metavar="N", help="The devices in one machine.")] = None,
    link: Annotated[
        float | None, typer.Option(metavar="GB/s", help="A device's speed to the others in its machine, each way.")
    ] = None,
    network: Annotated[
        float | None, typer.Option(metavar="GB/s", help="A device's speed to other machines: 50 for 400 Gb/s.")
    ] = None,
    pcie: Annotated[float | None, typer.Option(metavar="GB/s", help="A device's speed to its host, each way.")] = None,
    data: Annotated[bool, typer.Option(help="Read the rows for their lengths, if they are on this machine.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Predict each rank's memory and the run's time, and pick a layout. It needs only the model's config."""
    import treadle

    hardware: dict[str, Any] = {
        "device": device,
        "gpu": gpu,
        "memory": memory,
        "host_memory": host_memory,
        "per_machine": per_machine,
        "link": link,
        "network": network,
        "pcie": pcie,
    }
    try:
        estimate = treadle.plan(recipe, overrides or (), data=data, **hardware)
    except InputError as error:
        if str(error) != "data.train: is required":
            raise
        overrides = [*(overrides or ()), "data.train=none.jsonl"]
        estimate = treadle.plan(recipe, overrides, data=False, **hardware)
    if as_json:
        terminal.output(json.dumps(estimate))
        return
    for topic, text in _lines(estimate):
        terminal.output(f"{topic:<10}{text}")


def _lines(estimate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the topic and text of each line of a plan."""
    yield from _choices(estimate)
    peak = estimate["peak_memory_mb"] / 1024
    usable = estimate["available_mb"] / 1024
    yield "memory", f"{peak:.1f} of {usable:.1f} usable GiB on the fullest rank, in {estimate['peak_at']}"
    yield from _bars(estimate["memory_mb"], unit=1024)
    if host := estimate["host_memory_mb"]:
        usable = estimate["host_available_mb"] / 1024
        yield "host", f"{sum(host.values()) / 1024:.1f} of {usable:.1f} usable GiB on each machine"
        yield from _bars(host, unit=1024)
    if estimate["step_seconds"]:
        yield "time", _speed(estimate)
        yield from _bars(estimate["seconds"], unit=1)
        for number, line in enumerate(_assumptions(estimate)):
            yield "" if number else "assumed", line
    for number, note in enumerate(estimate["notes"]):
        yield "" if number else "notes", note


def _choices(estimate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the lines of the devices, the layout and the settings."""
    parallel = dict(estimate["parallel"])
    fsdp_policy = {key: str(parallel.pop(key)).lower() for key in ("reshard_after_forward", "reduce_every")}
    offloads = parallel.pop("offload_activations")
    yield "devices", f"{parallel.pop('processes')} x {estimate['device']}, {estimate['precision']} compute"
    yield "layout", ", ".join(f"{key} {size}" for key, size in parallel.items() if size > 1) or "one process"
    if estimate["overrides"]:
        yield "", f"to train so, add: {' '.join(estimate['overrides'])}"
    settings = [f"packs of up to {estimate['micro_tokens']:,} tokens", f"recompute {estimate['recompute']}"]
    fsdp_ranks = parallel["replicate"] * parallel["shard"] * parallel["sequence"]
    if fsdp_ranks > 1 or "gathered weights" in estimate["memory_mb"]:
        settings += [f"{key} {value}" for key, value in fsdp_policy.items()]
    if offloads:
        settings.append("offload_activations true")
    yield "settings", ", ".join(settings)


def _bars(parts: dict[str, float], unit: float) -> Iterator[tuple[str, str]]:
    """Yield a line for each part of a total, the largest first."""
    total = sum(parts.values())
    for name, size in sorted(parts.items(), key=lambda part: -part[1]):
        yield "", f"{size / unit:7.2f}  {name:<18}{'#' * round(BAR * size / total)}".rstrip()


def _speed(estimate: dict[str, Any]) -> str:
    text = f"about {estimate['tokens_per_second']:,.0f} tokens a second, and {estimate['step_seconds']:,.2f} s a step"
    if estimate["hours"] is None:
        return text
    return f"{text}: {estimate['hours']:,.2f} hours for {estimate['steps']:,} steps"


def _assumptions(estimate: dict[str, Any]) -> Iterator[str]:
    """Yield the figures that the time follows from, as far as they play a part."""
    assumed = estimate["assumed"]
    card = f"{assumed['teraflops']:,} TFLOPS and {assumed['memory_gb_per_second']:,} GB/s of memory"
    yield f"{assumed['gpu']}: {card}, at efficiencies that are assumed and not measured"
    links = [f"PCIe {assumed['pcie_gb_per_second']:g} GB/s"]
    ranks = assumed["ranks_per_machine"]
    if ranks > 1:
        links.append(f"{assumed['link_gb_per_second']:g} between devices")
    if estimate["parallel"]["processes"] > ranks:
        links.append(f"{assumed['network_gb_per_second']:g} for each device between machines")
    machine = f"{ranks} {'ranks' if ranks > 1 else 'rank'} and {assumed['host_memory_gb']:,} GB in a machine"
    yield f"{machine}; {', '.join(links)}"
