"""`moe.routing_replay` through `treadle.train`, from the sampler's routes to the trainer's gradient."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fake_gpu
import plain
import plain_routes
import ranks
import tiny_media
import treadle
from fake_gpu import training
from treadle.rl.build import RlSourceBuilder
from treadle.sampling.builtin import BuiltinSampler

GAP = "sampling/sampling_logp_difference/max"
MEAN_GAP = "sampling/sampling_logp_difference/mean"
MISMATCH = "moe/routing_mismatch"
REPLAY = ["moe.routing_replay=true"]
SHORT = {"train": {"steps": 2}}
AGENTS = Path(plain.__file__).with_name("user_agents.py")


@pytest.fixture
def other_choices(monkeypatch):
    """Give the sampler's DeepSeek routers another bias. It changes which experts they pick, and nothing else."""
    load = BuiltinSampler.load

    def load_with_other_bias(sampler, chunks, version):
        load(sampler, chunks, version)
        generator = torch.Generator().manual_seed(version)
        for router in plain_routes.routers(sampler.engine.decoder.model):  # a new tensor: with LoRA it borrows the old
            router.e_score_correction_bias = 0.2 * torch.randn(router.num_experts, generator=generator)

    monkeypatch.setattr(BuiltinSampler, "load", load_with_other_bias)


@pytest.mark.parametrize("backend", ["builtin", "process"])
def test_with_equal_weights_it_changes_neither_loss_nor_gradient(backend, make_rl):
    sections = {"moe": {"balance_loss": 0.1}, **SHORT}
    without = treadle.train(make_rl("qwen3_moe", **sections))
    replayed = treadle.train(make_rl("qwen3_moe", sampler={"backend": backend}, **sections), REPLAY)
    plain.assert_same(plain.history(replayed.folder), plain.history(without.folder))
    assert [row[MISMATCH] for row in replayed.metrics] == [0, 0]
    assert MISMATCH not in without.metrics[0]


def test_on_two_ranks_each_gets_the_routes(make_rl):
    sections = {"moe": {"routing_replay": True}, "objective": {"max_staleness": 1}, **SHORT}
    alone = make_rl("qwen3_moe", **sections)
    split = make_rl("qwen3_moe", parallel={"shard": 2, "expert": 2}, **sections)
    expected = treadle.train(alone).metrics
    ranks.train(2, split)
    found = plain.metrics(split["output"]["dir"])
    assert [row["grad_norm"] for row in found] == pytest.approx([row["grad_norm"] for row in expected], rel=1e-4)
    assert found[1][MISMATCH] == expected[1][MISMATCH] > 0


def test_the_trainer_agrees_with_a_sampler_that_picks_other_experts(make_rl, other_choices):
    """The weights do not move, so a batch's second step must repeat its first."""
    sections = {"objective": {"num_iterations": 2}, "optimizer": {"lr": 0}, **SHORT}
    without, _ = treadle.train(make_rl("deepseek_v3", **sections)).metrics
    first, second = treadle.train(make_rl("deepseek_v3", **sections), REPLAY).metrics
    assert first[GAP] < 1e-4 < 0.1 < without[GAP]
    assert first[MISMATCH] == second[MISMATCH] > 0.2
    assert second["grad_norm"] == pytest.approx(first["grad_norm"], rel=1e-5)


def test_the_reference_picks_its_own_experts(make_rl, other_choices):
    """With LoRA the reference is the policy's own network, and otherwise one that cannot replay."""
    sections = {"objective": {"beta": 0.1}, "train": {"steps": 1}}
    (full,) = treadle.train(make_rl("deepseek_v3", **sections), REPLAY).metrics
    (lora,) = treadle.train(make_rl("deepseek_v3", lora={"rank": 4}, **sections), REPLAY).metrics
    assert lora["kl"] == pytest.approx(full["kl"], rel=1e-3)
    assert full["kl"] > 1e-3
    assert lora[GAP] < 1e-4


@pytest.mark.parametrize("loss_type", ["dapo", "luspo"])
def test_each_branch_of_an_agent_has_the_routes_of_all_its_turns(loss_type, make_rl, other_choices):
    objective = {"agent": f"{AGENTS}:branching", "loss_type": loss_type}
    recipe = make_rl("deepseek_v3", (), [{"number": 1}], objective, batch={"rows": 1}, **SHORT)
    for row in treadle.train(recipe, REPLAY).metrics:
        assert row[GAP] < 1e-4
        assert row[MISMATCH] > 0.2


def test_the_tokens_of_an_image_have_routes(make_rl, media):
    rows = [{"prompt": row["messages"][:1]} for row in tiny_media.rows("qwen3_vl_moe")]
    recipe = make_rl("qwen3_vl_moe", rows=rows, media={"dir": str(media)}, **SHORT)
    assert all(row[GAP] < 1e-4 and row[MISMATCH] == 0 for row in treadle.train(recipe, REPLAY).metrics)


def test_the_replay_buffer_keeps_its_routes_through_a_resume(make_rl, other_choices, tmp_path):
    recipe = make_rl("deepseek_v3", ["some_flat"], objective={"replay_buffer_size": 2}, optimizer={"lr": 0})
    result = treadle.train(recipe, REPLAY)
    assert result.metrics[2]["pipeline/replayed"] == 2  # all of its batch
    assert result.metrics[2][GAP] < 1e-4
    again = shutil.copytree(result.folder, tmp_path / "again", ignore=shutil.ignore_patterns("step-3", "model"))
    treadle.train(recipe, [*REPLAY, f"output.dir={again}"])
    plain.assert_identical(result.folder, again)


@pytest.mark.parametrize("cause", ["bf16", "stale"])
def test_it_narrows_the_gap_to_the_sampler(cause, make_rl, tiny_model, monkeypatch):
    """The trainer is in fp32. The sampler is in bf16, or a step behind."""
    if cause == "bf16":
        config_of = RlSourceBuilder._sampler_config
        monkeypatch.setattr(
            RlSourceBuilder, "_sampler_config", lambda self: replace(config_of(self), dtype=torch.bfloat16)
        )
    model = tiny_model("qwen3_moe", num_experts=32, norm_topk_prob=True)
    objective = {"max_completion_length": 64, "max_staleness": int(cause == "stale")}
    sections = {"objective": objective, "optimizer": {"lr": 1e-4}, **SHORT}
    without = treadle.train(make_rl(model, **sections)).metrics[-1]
    replayed = treadle.train(make_rl(model, **sections), REPLAY).metrics[-1]
    assert replayed[MISMATCH] > 0
    assert replayed[MEAN_GAP] < 0.8 * without[MEAN_GAP]


def test_verify_checks_a_recipe_with_it(make_rl):
    checks = {check["name"]: check["status"] for check in treadle.verify(make_rl("mixtral"), REPLAY)}
    assert "fail" not in checks.values()
    assert checks["sampler"] == "pass"


def test_the_plan_counts_the_routes(make_rl, tiny_model):
    model = tiny_model("qwen3_moe", num_hidden_layers=12, max_position_embeddings=2048)
    recipe = make_rl(model, objective={"max_completion_length": 1000}, batch={"rows": 1000})
    step_mb = 3000 * 1000 * 12 * 2 / 2**20  # completions, tokens, layers and picks
    assert 2 * step_mb < treadle.plan(recipe, REPLAY)["memory_mb"]["routes"] < 3.5 * step_mb


def test_on_a_gpu_only_a_finished_completion_and_the_step_wait_for_them(make_rl):
    sections = {"train": {"steps": 1, "precision": "bf16", "recompute": "full"}}
    without = fake_gpu.call(training.run_recipe, make_rl("qwen3_moe", **sections))
    replayed = fake_gpu.call(training.run_recipe, make_rl("qwen3_moe", moe={"routing_replay": True}, **sections))
    assert replayed.launches["CUDA graph"] == without.launches["CUDA graph"] > 0
    added = {place.split()[-1]: count for place, count in (replayed.read_backs - without.read_backs).items()}
    assert added == {"keep_routes": 6, "replay_metrics": 1}
