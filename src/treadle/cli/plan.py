"""`treadle plan`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from treadle.cli.arguments import Overrides, RecipeFile
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
from treadle.runtime.stages import telling_if_slow

BAR = 30  # the length of a bar that stands for the whole peak, or the whole step


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="A card, such as h100, for its memory and its speeds.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="GiB", help="The memory of one device, as a program sees it: 79 for an 80 GB H100."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="cuda, npu, mps or cpu. With --memory, cuda by default.")
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="GiB", help="The memory of one machine, for checkpoints and offloading.")
    ] = None,
    per_machine: Annotated[str | None, typer.Option(metavar="N", help="The devices in one machine.")] = None,
    link: Annotated[
        str | None, typer.Option(metavar="GB/s", help="A device's speed to the others in its machine, each way.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="GB/s", help="A device's speed to other machines: 50 for 400 Gb/s.")
    ] = None,
    pcie: Annotated[str | None, typer.Option(metavar="GB/s", help="A device's speed to its host, each way.")] = None,
    data: Annotated[bool, typer.Option(help="Read the rows for their lengths, if they are on this machine.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Predict each rank's memory and the run's time, and pick a layout. It needs only the model's config."""
    import treadle

    hardware: dict[str, Any] = {
        "device": device,
        "gpu": gpu,
        "memory": _number(memory),
        "host_memory": _number(host_memory),
        "per_machine": _number(per_machine),
        "link": _number(link),
        "network": _number(network),
        "pcie": _number(pcie),
    }
    with telling_if_slow("reading the recipe") as progress:
        try:
            estimate = treadle.plan(recipe, overrides or (), data=data, progress=progress, **hardware)
        except InputError as error:
            if str(error) != "data.train: is required":
                raise
            overrides = [*(overrides or ()), "data.train=none.jsonl"]
            estimate = treadle.plan(recipe, overrides, data=False, progress=progress, **hardware)
    if as_json:
        terminal.output(json.dumps(estimate))
        return
    for topic, text in _lines(estimate):
        terminal.output(f"{topic:<10}{text}")


def _number(text: str | None) -> float | str | None:
    """Return an option's number. Other text is returned as it is, for `treadle.plan` to say what the option takes."""
    if text is None:
        return None
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    return text


def _lines(estimate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the topic and text of each line of a plan."""
    verdict = ["it fits"] if estimate["fits"] else estimate["problems"] or ["it does not fit"]
    yield from _under("verdict", verdict)
    yield from _choices(estimate)
    peak = estimate["peak_memory_mb"] / 1024
    usable = estimate["available_mb"] / 1024
    yield "memory", f"{peak:.1f} of {usable:.1f} usable GiB on the fullest rank, in {estimate['peak_at']}"
    yield from _bars(estimate["memory_mb"], unit=1024)
    if host := estimate["host_memory_mb"]:
        usable = estimate["host_available_mb"] / 1024
        yield "host", f"{sum(host.values()) / 1024:.1f} of {usable:.1f} usable GiB on each machine"
        yield from _bars(host, unit=1024)
    if estimate["fits"] and estimate["step_seconds"]:
        yield "time", _speed(estimate)
        yield from _bars(estimate["seconds"], unit=1)
    if estimate["assumed"]:
        yield from _under("assumed", _assumptions(estimate))
    yield from _under("notes", (note for note in estimate["notes"] if note not in verdict))


def _under(topic: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the lines, with the topic beside the first."""
    for number, line in enumerate(lines):
        yield "" if number else topic, line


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
    reason = estimate["why_not_compiled"]
    yield "", f"compile {str(estimate['compile']).lower()}" + (f", since {reason}" if reason else "")


def _bars(parts: dict[str, float], unit: float) -> Iterator[tuple[str, str]]:
    """Yield a line for each part of a total, the largest first."""
    total = sum(parts.values())
    for name, size in sorted(parts.items(), key=lambda part: -part[1]):
        yield "", f"{size / unit:7.2f}  {name:<18}{'#' * round(BAR * size / total)}".rstrip()


def _speed(estimate: dict[str, Any]) -> str:
    text = (
        f"about {estimate['tokens_per_second']:,.0f} tokens a second, and {_seconds(estimate['step_seconds'])} s a step"
    )
    if estimate["hours"] is None:
        return text
    return f"{text}: {_duration(estimate['steps'] * estimate['step_seconds'])} for {estimate['steps']:,} steps"


def _duration(seconds: float) -> str:
    """Return a time in the largest of hours, minutes and seconds that it reaches."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.2f} hours"
    if seconds >= 60:
        return f"{seconds / 60:.1f} minutes"
    return f"{_seconds(seconds)} seconds"


def _seconds(seconds: float) -> str:
    """Return seconds with two decimals, or with two significant digits if that is more."""
    return f"{seconds:,.2f}" if seconds >= 0.1 else f"{seconds:.2g}"


def _assumptions(estimate: dict[str, Any]) -> Iterator[str]:
    """Yield the figures that the plan follows from, as far as they play a part."""
    assumed = estimate["assumed"]
    card = (
        f"{assumed['teraflops']:,} TFLOPS and {assumed['memory_gib']:g} GiB at {assumed['memory_gb_per_second']:,} GB/s"
    )
    yield f"{assumed['gpu']}: {card}, at efficiencies that are assumed and not measured"
    links = [f"PCIe {assumed['pcie_gb_per_second']:g} GB/s"]
    ranks = assumed["ranks_per_machine"]
    if ranks > 1:
        links.append(f"{assumed['link_gb_per_second']:g} between devices")
    if estimate["parallel"]["processes"] > ranks:
        links.append(f"{assumed['network_gb_per_second']:g} for each device between machines")
    machine = f"{ranks} {'ranks' if ranks > 1 else 'rank'} and {assumed['host_memory_gb']:,} GiB in a machine"
    yield f"{machine}; {', '.join(links)}"
