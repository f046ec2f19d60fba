"""Routing replay on a real GPU."""

import pytest

import treadle

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(is passed over|without CUDA graphs)")]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_graphs_record_the_routes_and_recomputation_follows_them(family, make_rl):
    """A route that a graph failed to store would be another token's, and so differ from the trainer's choice."""
    train = {"device": "cuda", "precision": "bf16", "recompute": "full"}
    for row in treadle.train(make_rl(family, train=train, moe={"routing_replay": True})).metrics:
        assert row["moe/routing_mismatch"] < 0.05
        assert row["sampling/sampling_logp_difference/mean"] < 0.1
