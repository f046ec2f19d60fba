"""`treadle.plan`."""

from collections.abc import Callable
from typing import Any

from treadle.api.objects import Objects
from treadle.recipe.load import Overrides, RecipeLike
from treadle.training.inputs.hub_adapters import download_adapter


def plan(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    device: str | None = None,
    memory: float | None = None,
    data: bool = True,
    gpu: str | None = None,
    host_memory: float | None = None,
    per_machine: int | None = None,
    link: float | None = None,
    network: float | None = None,
    pcie: float | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> dict[str, Any]:
    """Predict each rank's memory and the run's time, and pick a layout.

    `device` is a kind, and `gpu` names a card. `memory` is the GiB of one device, and `host_memory` of one machine,
    which has `per_machine` devices. `link`, `network` and `pcie` are each device's GB/s within a machine, between
    machines, and to its host. `progress` is told of each stage of the work as it begins.
    """
    loaded = Objects().load(recipe, overrides, download_adapter=download_adapter)
    progress("importing torch and transformers")
    from treadle.api.plan_cluster import ClusterOptions
    from treadle.api.plan_report import plan_recipe

    options = ClusterOptions(device, gpu, memory, host_memory, per_machine, link, network, pcie)
    return plan_recipe(loaded, options, data, progress)
