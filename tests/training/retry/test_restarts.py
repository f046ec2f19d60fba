"""FSDP's savings after a failure, and what a run keeps for its next start. One process with `offload` has FSDP too."""

import re

import pytest
import torch

import tiny
import treadle
from memory_budget import MemoryBudget
from treadle.parallel.fsdp import FsdpUnits
from treadle.runtime.errors import LeanerRestart
from treadle.training import backward
from treadle.training.run.saving import Checkpointer

pytestmark = pytest.mark.llama_layers(2)

ROWS = tiny.token_rows(20)
OFFLOAD = {"offload": True}
CAN_RESET = hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state")


def whole_during_a_step(trainer, budget):
    """Take a step. Return its metrics, and whether the first layer had whole weights and gradients at the last head."""
    network = trainer.policy.model.network
    (group,) = network.model.model.layers[0]._get_fsdp_state()._fsdp_param_groups
    seen = []

    def look(*_):
        weight = group.fsdp_params[0]
        seen.append((not group.is_sharded, weight.unsharded_param.grad is not None))

    with network.model.model.norm.register_forward_hook(look), budget:
        metrics = trainer.forward_backward(ROWS)
    return metrics | trainer.optim_step(), seen[-1]


@pytest.mark.skipif(not CAN_RESET, reason="this torch cannot reset FSDP")
@pytest.mark.parametrize(
    ("given", "fail_at", "changes", "whole"),
    [
        ({}, [150], ["reduce_every pack"], (True, False)),
        ({}, [150, 400], ["reduce_every pack", "reshard_after_forward true"], (False, False)),
        ({"reduce_every": "step", "reshard_after_forward": False}, [150], [], (True, True)),
    ],
)
def test_smaller_packs_do_not_make_fsdp_keep_whole_gradients(given, fail_at, changes, whole, make_recipe, capsys):
    recipe = make_recipe(parallel=OFFLOAD | given)
    with treadle.Trainer(recipe) as trainer:
        expected, _ = whole_during_a_step(trainer, MemoryBudget())
    with treadle.Trainer(recipe) as trainer:
        found, found_whole = whole_during_a_step(trainer, MemoryBudget(fail_at=fail_at))
    assert found_whole == whole
    assert re.findall(r"goes on with packs .* and (.*)", capsys.readouterr().out) == changes
    assert (found["loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-5)


def test_the_step_before_one_that_failed_is_saved_so_no_step_is_lost_twice(make_recipe, monkeypatch):
    def run_passes(policy, batch, number, scale):
        attempts.append(number)
        fails = number == 3 and attempts.count(3) <= 2
        with MemoryBudget(fail_at=[50] if fails else []):
            return own_run_passes(policy, batch, number, scale)

    attempts = []
    own_run_passes = backward._run_passes
    monkeypatch.setattr(backward, "_run_passes", run_passes)
    monkeypatch.setattr(FsdpUnits, "can_reset", False)
    monkeypatch.setattr(Checkpointer, "_save_alone", lambda self: None)  # as over NCCL, where the others never join
    result = treadle.train(make_recipe(parallel=OFFLOAD, output={"save_every": 100}))
    assert attempts == [1, 2, 3, 1, 2, 3, 3]
    assert len(result.metrics) == 3
    assert [path.name for path in (result.folder / "checkpoints").iterdir()] == ["step-3"]


def test_a_script_that_overwrites_has_the_leaner_settings_when_it_is_run_again(make_recipe, monkeypatch):
    monkeypatch.setattr(FsdpUnits, "can_reset", False)
    recipe = make_recipe(parallel=OFFLOAD)

    def script(fails=False, overwrite=True):
        with treadle.Trainer(recipe, overwrite=overwrite) as trainer:
            trainer.save()
            if fails:
                with MemoryBudget(fail_at=[150]):
                    trainer.forward_backward(ROWS)
            return trainer.policy.retry.settings

    planned = script()
    with pytest.raises(LeanerRestart):
        script(fails=True)
    leaner = script()
    assert leaner.micro_tokens < planned.micro_tokens
    assert script(overwrite=False) == leaner
    assert script() == planned
