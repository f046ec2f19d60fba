"""The planner's view of a recipe, on hardware that need not be here."""

from pathlib import Path

import treadle
from treadle.api import plan_workload
from treadle.api.plan_cluster import ClusterOptions, cluster_of
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import MemoryEstimator

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU = ClusterOptions(device="cpu", memory=90)
H100 = ClusterOptions(gpu="h100")


def recipe_of(config, **sections):
    """Return a recipe without rows, for a model in examples/cluster/configs."""
    data = {"train": "absent.jsonl"} | sections.pop("data", {})
    return {"model": {"name": str(EXAMPLES / "cluster" / "configs" / config)}, "data": data, **sections}


def workload_of(recipe, options=CPU):
    recipe = treadle.load_recipe(recipe)
    hardware = cluster_of(recipe, options)
    return plan_workload.workload_of(recipe, hardware.kind, hardware.memory, True, hardware.cluster)[0]


def estimator_of(recipe, options=CPU, **sizes):
    return MemoryEstimator(workload_of(recipe, options), MeshSizes(**sizes))
