"""A `Trainer` on the fake GPU, for a model of which only the config exists."""

import contextlib
import gc
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import treadle
from fake_gpu import runtime
from fake_gpu.record import Record, recording
from treadle.api import plan_workload
from treadle.data.sources.source import Step
from treadle.models import probe, router_probe
from treadle.models.weights.source_model import SourceModel
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.planning.fake_model import FakeModel
from treadle.reporting.display import Display
from treadle.sampling.engine.decoders import decoding_check
from treadle.training.build import build_policy
from treadle.training.inputs import adaptation
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.own_loop.given_rows import GivenRows


@dataclass
class StepRecord(Record):
    """One whole step, from packing to the update, with the records of its two calls."""

    forward_backward: Record | None = None
    optim_step: Record | None = None
    packs: int = 0
    metrics: dict | None = None


@contextlib.contextmanager
def open_trainer(recipe, card=runtime.H100, rank=0, world=1):
    """Yield the recipe's `Trainer`, as one rank of `world` on torch's fake process group. No weight is read."""
    runtime.use_card(card)
    gc.collect()  # an earlier model's hooks are cycles, and its tensors would count
    recipe = treadle.load_recipe(recipe, ["train.device=cuda"])
    with _without_weights(), _fake_process_group(rank, world, needed=world > 1 or recipe.parallel.offload):
        device = devices.claim("cuda", 0)
        mesh = Mesh(recipe.parallel, device)
        inputs = RunInputs.read(recipe)
        policy = build_policy(recipe, inputs, mesh, devices.memory(device, 1), Display(speaks=False))
        with treadle.Trainer.of(policy) as trainer:
            del policy  # so that closing the trainer frees it
            yield trainer


def take_step(trainer, rows):
    """Train one step on rows, or on a ready `Step`, and return its `StepRecord`."""
    policy = trainer.policy
    if not isinstance(rows, Step):
        rows = GivenRows(policy.recipe, policy.inputs, policy.mesh, Display(speaks=False)).step(rows, trainer.step + 1)
    with recording() as whole:
        batch = trainer.pack(rows)
        with recording() as forward_backward:
            metrics = trainer.forward_backward(batch)
        with recording() as optim_step:
            metrics |= trainer.optim_step()
    assert "skipped" not in metrics, "the update did not run"
    parts = {"forward_backward": forward_backward, "optim_step": optim_step}
    return StepRecord(**vars(whole), **parts, packs=len(batch.packs), metrics=metrics)


def take_steps(recipe, steps, card, rank, world, traces=True):
    untraced = mock.patch.object(FakeModel, "_measure", return_value=None)
    with contextlib.nullcontext() if traces else untraced, open_trainer(recipe, card, rank, world) as trainer:
        return [take_step(trainer, rows) for rows in steps]


def run_recipe(recipe):
    """Run `treadle.train` on a tiny model that has its files, and return the `Record` of the whole run."""
    probe_for_real = probe._probe
    check_for_real = decoding_check._slot_support

    def probe_on_cpu(key, length_dependence, device):  # a probe compares values
        return probe_for_real(key, length_dependence, torch.device("cpu"))

    def check_on_cpu(architecture, device):
        return check_for_real(architecture, torch.device("cpu"))

    with (
        _routers_tested_on_cpu(),
        _fake_process_group(rank=0, world=1, needed=treadle.load_recipe(recipe).parallel.offload),
        mock.patch.object(probe, "_probe", probe_on_cpu),
        mock.patch.object(decoding_check, "_slot_support", check_on_cpu),
        recording() as record,
    ):
        treadle.train(recipe, ["train.device=cuda"])
    return record


def _routers_tested_on_cpu():
    for_real = router_probe._self_test
    return mock.patch.object(router_probe, "_self_test", lambda key, device: for_real(key, torch.device("cpu")))


@contextlib.contextmanager
def _without_weights():
    """Open models from their configs, and probe them as `treadle plan` does: a small copy, on the CPU."""
    probe_for_real = probe._probe

    def probe_small_copy(key, length_dependence, device):
        if device.type == "cpu":
            return probe_for_real(key, length_dependence, device)
        source = SourceModel(Path(), key.config, key.trust_remote_code, [], [], None)
        return plan_workload._traits(source, positions=1)

    with (
        mock.patch.object(SourceModel, "open", SourceModel.from_config),
        mock.patch.object(adaptation, "untrained_tokens", lambda *_: ()),  # only weights can tell
        mock.patch.object(probe, "_probe", probe_small_copy),
    ):
        yield


@contextlib.contextmanager
def _fake_process_group(rank, world, needed):
    """Join a group whose collectives return at once. Each rank gets its own values back in place of the others'."""
    if not needed:
        yield
        return
    new_group = dist.distributed_c10d.new_group

    def new_fake_group(ranks=None, timeout=None, backend=None, *args, **kwargs):  # gloo would wait for its peers
        return new_group(ranks, timeout, None, *args, **kwargs)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        with (
            mock.patch.object(dist.distributed_c10d, "new_group", new_fake_group),
            mock.patch.object(Mesh, "gather", lambda mesh, value: [value] * world),
            mock.patch.object(Mesh, "on_rank0", lambda mesh, work: work()),
        ):
            yield
    finally:
        dist.destroy_process_group()
