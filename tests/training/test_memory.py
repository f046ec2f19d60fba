"""The `auto` settings, on an 8B model that exists only as a config."""

import pytest
import torch
from transformers import LlamaConfig

from treadle import load_recipe
from treadle.kernels.slots import Kernels
from treadle.models.stock import skeleton
from treadle.parallel.mesh import Sizes
from treadle.training.memory import Estimate, plan

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture(scope="module")
def planned():
    model = skeleton(LlamaConfig(**SHAPE), False)
    kernels = Kernels("varlen", "fused", "fused", "reference", "chunked", "reference")

    def planned(gib, shard, longest, *overrides):
        estimate = Estimate(model, kernels, Sizes(shard=shard), torch.device("cuda"), torch.bfloat16, offload=False)
        recipe = load_recipe({"model": {"name": "m"}, "data": {"train": "d"}}, overrides)
        return plan(recipe, estimate, longest, gib * 2**30)

    return planned


def test_with_room_nothing_is_spared(planned):
    chosen = planned(400, 8, 2048)
    assert (chosen.micro_tokens, chosen.recompute, *vars(chosen.thrift).values()) == (16384, "none", False, False)


def test_less_room_gives_smaller_packs_then_more_communication_then_recomputation(planned):
    plans = [planned(gib, 8, 4096) for gib in (110, 70, 36)]
    assert all(chosen.needed <= chosen.available for chosen in plans)
    assert [chosen.recompute for chosen in plans] == ["none", "none", "full"]
    assert [chosen.thrift.reduce_each_pack for chosen in plans] == [False, True, True]
    assert plans[0].micro_tokens < 16384


def test_a_long_sample_brings_recomputation(planned):
    assert planned(70, 8, 32768).recompute == "full"


def test_given_settings_are_kept_and_what_cannot_fit_is_said(planned):
    chosen = planned(70, 1, 2048, "train.recompute=none", "batch.micro_tokens=100")
    assert (chosen.micro_tokens, chosen.recompute) == (100, "none")
    assert chosen.needed > 16 * 8e9
    assert "may run out" in chosen.describe(sharded=False)
