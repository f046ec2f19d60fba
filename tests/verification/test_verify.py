"""`treadle verify` passes on sound code, and catches each fault that is planted in it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import forked
import tiny
import treadle
from treadle.cli import main
from treadle.kernels import attention, max_logits
from treadle.kernels.layout import AttentionLayout
from treadle.models.export.writer import TrainedWeights
from treadle.models.lora.adapters import adapters_off
from treadle.objectives.noise import Noise
from treadle.objectives.preference import Pairs
from treadle.objectives.sft import Sft
from treadle.optim.muon.step import ShardedMuon
from treadle.optim.optimizer import Optimizer
from treadle.parallel.mesh import MeshSizes
from treadle.rl.episodes.turns import Branch
from treadle.runs.checkpoint.format import Checkpoint
from treadle.sampling.builtin import BuiltinSampler
from treadle.sampling.engine.scheduler import Engine
from treadle.training.reference import ForwardScorer
from treadle.verification import miniature

pytestmark = pytest.mark.llama_layers(2)

# A fault in one of these reaches the run. Other entries have a trial, which would catch it first.
UNTRIED = {"attention": "sdpa", "rms_norm": "fused", "swiglu": "fused"}


def statuses(checks):
    return {check["name"]: check["status"] for check in checks}


def failures(checks):
    return {check["name"]: check["detail"] for check in checks if check["status"] == "fail"}


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"lora": {"rank": 4, "dropout": 0.5}}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"moe": {"counts": "exact"}, "lora": {}}),
        ("deepseek_v3", {"moe": {"bias_rate": 0.01}}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_sound_code_passes(family, sections, make_recipe):
    checks = treadle.verify(make_recipe(family, train={"precision": "bf16"}, **sections))
    assert failures(checks) == {}
    skipped = {name for name, status in statuses(checks).items() if status == "skipped"}
    assert skipped == {"parallel", "sampler"} | (set() if "lora" in sections else {"merge"})


def test_a_large_model_is_shrunk_without_its_weights_and_tried_in_its_layout(make_recipe, tmp_path):
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=tiny.VOCABULARY, num_hidden_layers=384, num_experts=16, attention_dropout=0.1
    )
    config.save_pretrained(tmp_path / "30b")
    tiny.tokenizer().save_pretrained(tmp_path / "30b")
    recipe = make_recipe(tmp_path / "30b", parallel={"shard": 64, "expert": 8})
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    command = forked.Command("verify", tmp_path / "recipe.yaml", "--json")  # whose ranks need no imports
    checks = json.loads(command.communicate(timeout=300)[0])["checks"]
    assert failures(checks) == {}
    details = {check["name"]: check["detail"] for check in checks}
    assert re.search(r"shrunk from 3\d(,\d{3}){3} weights", details["parity"])
    assert "cut down from shard 64, expert 8 to shard 2, expert 2" in details["parallel"]
    with pytest.raises(treadle.InputError, match=r"parallel\.tensor: 8 does not fit"):
        treadle.verify(recipe, ["parallel.tensor=8"])


def test_a_cut_down_layout_keeps_every_kind_that_it_can():
    sizes = MeshSizes(replicate=4, shard=8, tensor=4, expert=16, pipeline=3)
    assert miniature._fewer_ranks(sizes) == MeshSizes(shard=2, tensor=2, expert=2, pipeline=2)


def leak(patch):
    def one_segment(query, key, value, layout, rule):
        return attention.sdpa(query, key, value, AttentionLayout.of([len(query)]), rule)

    patch.setitem(attention.BACKENDS, "sdpa", one_segment)


def mean_of_each_pack(patch):
    patch.setattr(Sft, "divisors", lambda self, samples: {"cross_entropy": 1})
    patch.setattr(Sft, "terms", lambda self, pack, head: {"cross_entropy": -head.scores().log_probs.mean()})


def lost_moment(kind):
    def plant(patch):
        restore = Checkpoint.restore
        patch.setattr(
            Checkpoint, "restore", lambda self, shards: restore(self, [s for s in shards if kind not in s.name])
        )

    return plant


def lost_step_count(patch):
    patch.setattr(
        Optimizer, "updates", property(lambda self: vars(self).get("n", 0), _count_only_upwards_by_steps), raising=False
    )


def _count_only_upwards_by_steps(optimizer, value):
    stepping = any(shard.grad is not None for shard in optimizer.shards)
    vars(optimizer)["n"] = value if stepping else 0


def unmerged(patch):
    patch.setattr(TrainedWeights, "_value", lambda self, name, offset, size, original: original())


def rounded_export(patch):
    patch.setattr("treadle.models.export.writer._cast", lambda name, tensor, dtype: tensor.bfloat16().to(dtype))


def wrong_norm_gradient(patch):
    def norm(x, weight, eps):
        return x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + eps) * weight

    patch.setattr("treadle.kernels.elementwise.rms_norm", norm)


@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [
        (leak, {"packing", "parity", "layout"}),
        (mean_of_each_pack, {"layout"}),
        (lost_moment("exp_avg/"), {"resume"}),
        (lost_moment("exp_avg_sq/"), {"resume"}),
        (lost_step_count, {"resume"}),
        (unmerged, {"merge"}),
        (rounded_export, {"export", "parity", "merge"}),
        (wrong_norm_gradient, {"parity"}),
    ],
)
def test_a_planted_fault_is_caught(plant, caught_by, make_recipe, monkeypatch, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(json.dumps(make_recipe(lora={"rank": 4}, kernels=UNTRIED)))
    plant(monkeypatch)
    with pytest.raises(SystemExit) as end:
        main(["verify", str(tmp_path / "recipe.yaml"), "--json"])
    assert end.value.code == 1
    assert set(failures(json.loads(capsys.readouterr().out)["checks"])) == caught_by


def stale_sampler(patch):
    load = BuiltinSampler.load
    patch.setattr(
        BuiltinSampler,
        "load",
        lambda self, chunks, version: None if version == 1 and self.engine.used else load(self, chunks, version),
    )
    patch.setattr(Engine, "used", property(lambda self: "cache" in vars(self)), raising=False)


def siblings_see_each_other(patch):
    of = AttentionLayout.of
    chained = lambda parents: [parent if parent is None else index - 1 for index, parent in enumerate(parents)]  # noqa: E731
    patch.setattr(
        AttentionLayout, "of", lambda lengths, parents=(), *more, **named: of(lengths, chained(parents), *more, **named)
    )


@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [
        (lambda patch: None, set()),
        (stale_sampler, {"sampler", "own resume"}),
        (siblings_see_each_other, {"sampler", "own packs", "packing", "parity", "layout"}),
    ],
)
def test_a_recipe_that_samples_is_checked(plant, caught_by, make_rl, monkeypatch):
    plant(monkeypatch)
    checks = treadle.verify(make_rl(objective={"beta": 0.1, "temperature": 0.8}))
    assert set(failures(checks)) == caught_by
    assert "skipped" not in (statuses(checks)["rewards"], statuses(checks)["parity"])


def a_token_between_turns_is_lost(patch):
    pieces = Branch._pieces
    patch.setattr(
        Branch, "_pieces", lambda self: ((ids if sampled else ids[1:], sampled) for ids, sampled in pieces(self))
    )


@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [(lambda patch: None, set()), (a_token_between_turns_is_lost, {"sampler"})],
    ids=["right", "wrong"],
)
def test_a_recipe_with_an_agent_is_checked(plant, caught_by, make_rl, monkeypatch):
    plant(monkeypatch)
    agent = f"{Path(tiny.__file__).parent}/faulty_agents.py:one_call"
    objective = {"agent": agent, "loss_type": "grpo", "importance_sampling_level": "sequence"}
    checks = treadle.verify(make_rl(rewards=(), rows=[{"number": n} for n in range(4)], objective=objective))
    assert set(failures(checks)) == caught_by
    assert any("an agent that makes 6 calls" in check["detail"] for check in checks)


def pairs_of_each_pack(patch):
    terms = Pairs.terms
    patch.setattr(
        Pairs,
        "terms",
        lambda self, pack, head: {"preference": terms(self, pack, head)["preference"] / len(pack.samples)},
    )


@pytest.mark.parametrize(
    ("name", "plant", "caught_by"),
    [
        ("dpo", lambda patch: None, set()),
        ("dpo", pairs_of_each_pack, {"own packs"}),
        ("distill", lambda patch: None, set()),
    ],
)
def test_the_recipes_own_objective_is_checked(name, plant, caught_by, make_recipe, tiny_model, monkeypatch, tmp_path):
    plant(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rows = [{"prompt": "Wool or flax?", "chosen": " Wool.", "rejected": " Flax, I think."}] if name == "dpo" else None
    objective = {"name": name} | ({} if rows else {"teacher": str(tiny_model())})
    lora = {"rank": 4, "modules_to_save": ["norm"], **({"quantize": "nf4"} if rows else {"dora": True})}
    checks = treadle.verify(make_recipe("qwen2", rows, objective=objective, lora=lora, optimizer={"bits": 8}))
    assert (set(failures(checks)), statuses(checks)["own resume"]) == (caught_by, "pass"), failures(checks)


@pytest.mark.parametrize("forgets", [False, True])
def test_the_reference_after_a_first_stage_is_checked(forgets, make_recipe, monkeypatch):
    if forgets:
        monkeypatch.setattr(ForwardScorer, "_policy_as_reference", lambda self: adapters_off(self.policy.network))
    rows = [{"prompt": "Wool or flax?", "chosen": " Wool.", "rejected": " Flax, I think."}]
    recipe = make_recipe("qwen2", rows, objective={"name": "dpo"}, lora={"rank": 4, "init": "./first-stage"})
    checks = treadle.verify(recipe, ["model.config={rope_theta: 50}"])
    assert (set(failures(checks)) - {"reference"}, statuses(checks)["reference"]) == (
        set(),
        "fail" if forgets else "pass",
    )


def noisy_copy_sees_its_clean_block(patch):
    laid_out = Noise.laid_out
    patch.setattr(Noise, "laid_out", lambda self, draw: replace(s := laid_out(self, draw), blocks=s.blocks // 2 * 2))


@pytest.mark.parametrize(
    ("model", "sections", "plant", "caught_by"),
    [
        ("llada2", {}, lambda patch: None, set()),
        ("llama", {"lora": {"rank": 4}}, lambda patch: None, set()),
        ("llama", {}, noisy_copy_sees_its_clean_block, {"parity"}),
    ],
)
def test_diffusion_is_checked(model, sections, plant, caught_by, make_recipe, llada2, monkeypatch):
    plant(monkeypatch)
    objective = {"name": "diffusion", "block_size": 4, "shift": model == "llama", "confidence_loss": 2}
    checks = treadle.verify(make_recipe(llada2 if model == "llada2" else model, objective=objective, **sections))
    assert set(failures(checks)) == caught_by, failures(checks)


def test_compare_names_the_weights_that_differ_or_have_no_gradient(make_recipe, llada2, tmp_path, capsys, monkeypatch):
    recipe = make_recipe(llada2, objective={"name": "diffusion"}, kernels=UNTRIED)
    (path := tmp_path / "job.yaml").write_text(json.dumps(recipe))

    def compare(*options):
        with pytest.raises(SystemExit) as end:
            main(["compare", str(path), *options])
        return end.value.code, capsys.readouterr().out

    status, out = compare("--device", "cpu")
    assert (status, out.count("pass"), "all 28 weights" in out) == (0, 2, True)
    monkeypatch.setattr(
        "treadle.kernels.elementwise.swiglu", lambda gate, up: torch.nn.functional.silu(gate.detach()) * up
    )
    status, out = compare("--device", "cpu")
    assert (status, out.startswith("pass    loss")) == (1, True)
    assert "model.layers.0.mlp.gate_proj.weight has none on cpu" in out
    assert re.search(r"fail .*model\.layers\.0\.self_attn\.q_proj\.weight: difference", out)
    assert "lm_head" not in out
    assert compare("--device", "npu")[0] == 2


def applied_twice(patch):
    apply = ShardedMuon._apply
    patch.setattr(ShardedMuon, "_apply", lambda self, updates, held: apply(self, [*updates, *updates], held))


def keys_from_the_future(patch):
    def unmasked(query, key, layout, rule):
        return rule.scale * torch.einsum("qhd,khd->hqk", query, attention.repeat_kv(key, query.shape[1])).amax((1, 2))

    patch.setitem(max_logits.BACKENDS, "reference", unmasked)


@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [
        (lambda patch: None, set()),
        (applied_twice, {"muon"}),
        (keys_from_the_future, {"qk_clip", "layout"}),
        (lost_moment("momentum_buffer/"), {"resume"}),
    ],
)
def test_muon_and_qk_clip_are_checked(plant, caught_by, make_recipe, monkeypatch):
    plant(monkeypatch)
    checks = treadle.verify(make_recipe("gpt_oss", optimizer={"name": "muon", "qk_clip": True}))
    assert set(failures(checks)) == caught_by
    assert re.match("[1-7] of 8 heads clipped", {check["name"]: check["detail"] for check in checks}["qk_clip"])
