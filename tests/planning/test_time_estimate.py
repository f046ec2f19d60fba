"""The estimate of time: its FLOPs against torch's own count, and its links against sums that can be checked by hand."""

import dataclasses
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from planned import H100, estimator_of
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning import time_estimate
from treadle.planning.options import Option
from treadle.planning.time_estimate import TimeEstimator

LENGTH = 32
ROWS = [{"input_ids": list(range(3 + row, 3 + row + LENGTH))} for row in range(2)]
KEPT = FsdpPolicy(False, False)


@pytest.fixture(autouse=True)
def _ideal_hardware(monkeypatch):
    for name in ("MATMUL_EFFICIENCY", "ATTENTION_EFFICIENCY", "BANDWIDTH_EFFICIENCY"):
        monkeypatch.setattr(time_estimate, name, 1)
    monkeypatch.setattr(time_estimate, "LAUNCH_SECONDS", 0)


@pytest.fixture
def estimator_for(make_recipe):
    return lambda rows: estimator_of(make_recipe(rows=ROWS, batch={"rows": rows}, train={"precision": "bf16"}), H100)


def parts(estimator, option, sizes=None, ranks_per_machine=8, network=1, **card):
    """Return the parts of a step on a card that does a FLOP a second, and whose memory and links take no time."""
    workload = estimator.workload
    speeds = {"teraflops": 1e-12, "bandwidth": math.inf, "link": math.inf} | card
    card = dataclasses.replace(workload.cluster.card, **speeds)
    cluster = dataclasses.replace(workload.cluster, card=card, ranks_per_machine=ranks_per_machine, network=network)
    timer = TimeEstimator(dataclasses.replace(workload, cluster=cluster), estimator.shape, sizes or MeshSizes())
    return timer.step_time(option).parts


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_matmuls_are_those_of_the_stock_model(recompute, estimator_for, tiny_model, monkeypatch):
    monkeypatch.setattr(time_estimate, "ATTENTION_EFFICIENCY", math.inf)
    model = AutoModelForCausalLM.from_pretrained(tiny_model()).train()
    if recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(LENGTH)[None], use_cache=False).logits.sum().backward()
    estimator = estimator_for(rows=1)
    estimated = sum(parts(estimator, Option(LENGTH, recompute, KEPT)).values())
    counts = counter.get_flop_counts()["Global"]
    # The estimate takes biases and norms for weights of a matmul, which shows only at this width.
    assert estimated == pytest.approx(counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm], rel=0.02)


def test_attention_is_causal_and_its_backward_pass_has_five_matmuls(estimator_for, monkeypatch):
    monkeypatch.setattr(time_estimate, "MATMUL_EFFICIENCY", math.inf)
    estimator = estimator_for(rows=1)
    config = estimator.workload.model.config
    one_matmul = 2 * (LENGTH**2 / 2) * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    assert parts(estimator, Option(LENGTH, "none", KEPT)) == {"compute": pytest.approx(7 * one_matmul)}


def test_fsdp_goes_at_the_speed_of_the_slowest_link(estimator_for):
    estimator = estimator_for(rows=8)
    weights = estimator.workload.model.architecture.num_parameters()

    def seconds(ranks_per_machine, **sizes):
        option = Option(LENGTH, "none", KEPT)
        found = parts(estimator, option, MeshSizes(**sizes), ranks_per_machine, network=1, link=100, teraflops=math.inf)
        return found["communication"] * 1e9

    # Each weight is gathered in bf16 and reduced in fp32, once a step.
    assert seconds(8, shard=8) == pytest.approx(6 * weights * 7 / 8 / 100)
    assert seconds(4, shard=8) == pytest.approx(6 * weights * 7 / 8 / 4)  # through a machine's four ports
    assert seconds(4, shard=4, replicate=2) == pytest.approx(6 * weights * 3 / 4 / 100 + 4 * weights / 4)


def test_a_pipeline_idles_for_a_pack_at_each_further_stage(estimator_for):
    estimator = estimator_for(rows=8)
    whole = parts(estimator, Option(LENGTH, "none", KEPT))
    staged = parts(estimator, Option(LENGTH, "none", KEPT), MeshSizes(pipeline=2))
    assert sum(staged.values()) == pytest.approx(whole["compute"] / 2 * 9 / 8)
