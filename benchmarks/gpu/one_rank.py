"""One rank of a large run under FSDP, on torch's fake process group: its real memory and compute, and no network."""

import contextlib
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import treadle
from gpu import inputs
from gpu.treadle_runs import GIB, measured, plan_errors, recipe_of
from treadle.data.sample import Sample
from treadle.data.sources.source import Step
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.reporting.display import Display
from treadle.training.build import build_policy
from treadle.training.inputs.run_inputs import RunInputs


class _LocalCollective:
    """Stands in for one of FSDP's collectives. The fake group's may leave its output unwritten, and so not finite."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)


class _RepeatOwnShard(_LocalCollective):
    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        # The input is the output's first part, which is rank 0's.
        output_tensor.view(group.size(), -1)[1:].copy_(input_tensor)


class _KeepOwnShard(_LocalCollective):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        output_tensor.copy_(input_tensor.view(group.size(), -1)[0])


def train(bench, workload, world):
    """Train as rank 0 of `world`, and report that rank's own tokens a second. Its plan counts the network too."""
    recipe = treadle.load_recipe(recipe_of(bench, workload, workload.steps, ranks=world))
    run_inputs = RunInputs.read(recipe)
    device = devices.claim(bench.device, 0)
    history = []
    with devices.working_on(device, deterministic=False), _fake_process_group(world):
        mesh = Mesh(recipe.parallel, device)
        policy = build_policy(recipe, run_inputs, mesh, devices.memory(device, 1), Display(speaks=True))
        for unit in policy.model.sharding.units:
            unit.set_custom_all_gather(_RepeatOwnShard())
            unit.set_custom_reduce_scatter(_KeepOwnShard())
        policy.load(None)
        trainer = treadle.Trainer.of(policy)
        for rows in inputs.token_steps(bench, workload, workload.steps, ranks=world):
            history.append(_timed_step(trainer, rows, device))
            bench.report(**measured(history, workload, bench.device))

    if any(row.get("skipped") for row in history):
        raise RuntimeError("A step's loss or gradient was not finite")
    plan = policy.memory_plan
    peak_gib = plan.peak and plan.peak.total / GIB
    step_seconds = plan.time and plan.time.seconds
    planned = {"peak_gib": peak_gib, "step_seconds": step_seconds, "seconds": plan.time and dict(plan.time.parts)}
    bench.report(plan=planned | plan_errors(peak_gib, step_seconds, measured(history, workload, bench.device)))


def _timed_step(trainer, rows, device):
    samples = [Sample.from_labels(tokens, np.ones(len(tokens))) for tokens in rows]
    batch = trainer.pack(Step(samples, position=None))  # untimed, since a run packs beside the step before
    began = time.perf_counter()
    metrics = trainer.forward_backward(batch) | trainer.optim_step()
    torch.get_device_module(device).synchronize()
    return metrics | {
        "seconds": time.perf_counter() - began,
        "tokens": sum(len(sample) for pack in batch.packs for sample in pack.samples),
        "peak_memory_mb": devices.peak_memory_mb(device),
    }


@contextlib.contextmanager
def _fake_process_group(world):
    """Be rank 0 of a group whose collectives return at once. The other ranks' Python values are taken to be its own."""
    new_group = dist.distributed_c10d.new_group

    def new_fake_group(ranks=None, timeout=None, backend=None, *args, **kwargs):  # gloo would wait for its peers
        return new_group(ranks, timeout, None, *args, **kwargs)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    try:
        with (
            mock.patch.object(dist.distributed_c10d, "new_group", new_fake_group),
            mock.patch.object(Mesh, "gather", lambda mesh, value: [value] * world),
            mock.patch.object(Mesh, "broadcast", lambda mesh, value: value),
        ):
            yield
    finally:
        dist.destroy_process_group()
