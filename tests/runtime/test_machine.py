"""The host's memory that a run may plan with, under the limits of a container or a Slurm job."""

import pytest
import torch

from treadle.parallel import devices
from treadle.runtime import machine

LIMIT = 10**8
NO_LIMIT_IN_V1 = 2**63 - 4096
LAYOUTS = {
    "container": ("0::/\n", {"memory.max": LIMIT}),
    "slurm": ("0::/slurm/job_7/task_0\n", {"slurm/job_7/memory.max": LIMIT, "slurm/job_7/task_0/memory.max": "max"}),
    "slurm v1": (
        "5:cpuset:/other\n4:memory:/slurm/job_7/task_0\n",
        {"memory/memory.limit_in_bytes": NO_LIMIT_IN_V1, "memory/slurm/job_7/memory.limit_in_bytes": LIMIT},
    ),
    "container v1": ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": LIMIT}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_plans_within_the_limit_of_its_control_group(layout, tmp_path, monkeypatch):
    own_groups, files = LAYOUTS[layout]
    for name, text in ({"own": own_groups} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    assert devices.memory(torch.device("cpu"), 2) == int(devices.USABLE["cpu"] * LIMIT / 2)
