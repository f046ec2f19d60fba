"""The losses' and advantages' vectors, and each loss through `treadle.train` on fixed rollouts."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import plain
import plain_grpo
import ranks
import tiny
import treadle
from standin import Standin
from treadle.data.packing.pack import Pack
from treadle.objectives.grpo import Grpo, losses
from treadle.recipe.objectives.grpo import GrpoSettings
from treadle.rl.advantages import advantages
from treadle.rl.replay import sample_of, score_of

pytestmark = pytest.mark.llama_layers(2)

LP, OLD = [-0.5, -1.0, -2.0, -1.5, -0.3, -0.7], [-0.9, -1.0, -1.7, -1.1, -1.0, -0.6]
REFERENCE = [-0.6, -1.2, -1.5, -1.0, -0.5, -0.9]
ROLLOUTS = [(1.0, [-1.0, None, -3.2]), (-0.5, [-0.3, -0.9]), (-0.5, [-0.7])]
LOSS_TYPES = ["dapo", "bnpo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]
SEQUENCE = {"importance_sampling_level": "sequence"}
VECTORS = [
    ({}, -0.180254, [0, -0.1667, -0.1235, 0, 0.1678, 0.0754]),
    ({"loss_type": "bnpo"}, -0.180254, [0, -0.1667, -0.1235, 0, 0.1678, 0.0754]),
    ({"loss_type": "grpo"}, 0.058528, [0, -0.1111, -0.0823, 0, 0.1678, 0.1508]),
    ({"loss_type": "dr_grpo"}, -0.090127, [0, -0.0833, -0.0617, 0, 0.0839, 0.0377]),
    ({"epsilon_high": 0.28, "delta": 1.5}, -0.236400, [0, -0.1667, -0.1235, 0, 0, 0.0754]),
    ({"loss_type": "grpo", "epsilon": 0.05, **SEQUENCE}, 0.007341, [-0.1149, -0.1149, -0.1149, 0.0968, 0.0968, 0]),
    ({"loss_type": "luspo", "epsilon": 0.05}, -0.488284, [-0.3446, -0.3446, -0.3446, 0.1936, 0.1936, 0]),
    ({"loss_type": "cispo"}, 0.351009, [-0.2486, -0.1667, -0.1235, 0.0559, 0.1678, 0.0754]),
    ({"loss_type": "cispo", "epsilon_high": 1.3}, 0.352867, [-0.2167, -0.1667, -0.1235, 0.0559, 0.1083, 0.0754]),
    ({"loss_type": "sapo"}, -0.022416, [-0.1561, -0.1111, -0.0809, 0.0542, 0.1280, 0.1504]),
    ({"loss_type": "vespo"}, 0.284161, [-0.1485, -0.1485, -0.1485, 0.1018, 0.1018, 0.0747]),
    ({"loss_type": "vespo", "correction": "token_mask"}, -0.022407, [-0.0647, -0.0647, 0, 0.0340, 0.0340, 0.0833]),
    ({"beta": 0.1}, -0.175413, [0.0025, -0.1633, -0.1296, -0.0056, 0.1745, 0.0784]),
    ({"beta": 0.1, "use_bias_correction_kl": False}, -0.174279, [0.0016, -0.1636, -0.1343, -0.0108, 0.1708, 0.0784]),
    ({"correction": "token_truncate"}, -0.492978, [0, -0.1667, -0.3704, 0, 0.1518, 0.0833]),
    ({"correction": "token_mask"}, -0.122569, [0, -0.1667, 0, 0, 0.1518, 0.0833]),
    ({"correction": "sequence_truncate"}, -1.291744, [0, -0.5000, -0.3704, 0, 0.0682, 0.0833]),
    ({"correction": "sequence_mask"}, 0.178666, [0, 0, 0, 0, 0.0682, 0.0833]),
    ({"off_policy_mask_threshold": 0.2}, -0.414733, [0, -0.1667, -0.1235, 0, 0, 0.0754]),
    ({"correction": "token_truncate", "fresh": True}, -0.681177, [-0.2748, -0.1667, -0.5000, 0.0251, 0.1518, 0.0833]),
    ({"old": "sampler"}, -0.264823, [0, -0.1667, 0, 0, 0.1518, 0.0833]),
]


def settings(**given):
    return GrpoSettings(name="grpo", rewards="format", **given)


@pytest.mark.parametrize(("given", "loss", "gradient"), VECTORS, ids=lambda value: str(value)[:60])
def test_the_vectors_of_the_losses(given, loss, gradient):
    given = {"correction": "none", "max_completion_length": 4, **given}
    old = torch.tensor(LP if given.pop("fresh", False) else OLD)
    samples = [
        sample_of({"context": [5, 6], "tokens": [7] * len(s), "trained": [1] * len(s), "log_probs": s, "advantage": a})
        for a, s in ROLLOUTS
    ]
    lp, reference = torch.tensor(LP, requires_grad=True), torch.tensor(REFERENCE) if "beta" in given else None
    terms = losses(settings(**given), Pack.of([samples]), lp, old, reference)
    total = sum(terms[name] / divisor for name, divisor in Grpo(settings(**given)).divisors(samples).items())
    assert total.item() == pytest.approx(loss, abs=1e-6)
    assert torch.autograd.grad(total, lp)[0].tolist() == pytest.approx(gradient, abs=1e-4)


class FixedScorer:
    """Gives each sample's targets the log-probabilities that it is told."""

    def __init__(self, samples, policy):
        sizes = [sample.trained for sample in samples]
        self.policy = dict(zip(samples, policy.split(sizes), strict=True))
        self.reference = dict(zip(samples, torch.tensor(REFERENCE).split(sizes), strict=True))

    def head(self, pack, reference=False):
        log_probs = torch.cat([(self.reference if reference else self.policy)[sample] for sample in pack.samples])
        return SimpleNamespace(scores=lambda temperature: SimpleNamespace(log_probs=log_probs, entropy=log_probs))

    def visit(self, packs, visit, reference):
        for pack in packs:
            visit(pack, self.head(pack, reference))

    @torch.no_grad()
    def per_sample(self, samples, packs, measure, width, reference):
        return torch.cat([measure(pack, self.head(pack, reference)) for pack in packs])


@pytest.mark.parametrize(("given", "loss", "gradient"), VECTORS, ids=lambda value: str(value)[:60])
def test_the_vectors_hold_with_each_token_in_a_branch_and_a_pack_of_its_own(given, loss, gradient):
    given = {"correction": "none", "max_completion_length": 4, **given}
    earlier_steps = [] if given.pop("fresh", False) else [torch.tensor(OLD)]
    one_token = {"context": [5, 6], "tokens": [7], "trained": [1]}
    samples = [
        sample_of(one_token | {"log_probs": [value], "advantage": a, "branch": index, "episode_tokens": len(s)})
        for a, s in ROLLOUTS
        for index, value in enumerate(s)
    ]
    packs = [Pack.of([[sample]]) for sample in samples]
    objective = Grpo(settings(**given))
    lp = torch.tensor(LP, requires_grad=True)
    for log_probs in (*earlier_steps, lp):
        scorer = FixedScorer(samples, log_probs)
        objective.prepare(samples, packs, scorer)
        terms = [objective.terms(pack, scorer.head(pack)) for pack in packs]
    total = sum(one[name] / divisor for one in terms for name, divisor in objective.divisors(samples).items())
    assert total.item() == pytest.approx(loss, abs=1e-6)
    assert torch.autograd.grad(total, lp)[0].tolist() == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize(
    ("rewards", "given", "expected"),
    [
        ([[1, 0, 0, 0]], {}, [1.4997, -0.4999, -0.4999, -0.4999]),
        ([[1, 0, 0, 0]], {"scale_rewards": "none"}, [0.75, -0.25, -0.25, -0.25]),
        ([[1, None, 0, 0]], {}, [1.1545, 0, -0.5773, -0.5773]),
        ([[1, 0, None, 1]], {"scale_rewards": "none"}, [1 / 3, -2 / 3, 0, 1 / 3]),
        ([[1, 0, 0, 0], [1, 1, 1, 0]], {"scale_rewards": "batch"}, [1.4029, *[-0.4676] * 3, *[0.4676] * 3, -1.4029]),
        ([[[1, 0], [0, 10], [0, 0], [0, 10]]], {}, [-0.6654, 0.8555, -1.0456, 0.8555]),
        (
            [[[1, 0], [0, 10], [0, 0], [0, 10]]],
            {"multi_objective_aggregation": "normalize_then_sum"},
            [1.3007, -0.0816, -1.1376, -0.0816],
        ),
    ],
)
def test_the_vectors_of_the_advantages(rewards, given, expected):
    values = np.atleast_3d(np.array(rewards, dtype=float))
    found = advantages(values, np.array([1, 0.5])[: values.shape[2]], settings(**given))
    assert found.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_group_without_signal_has_advantages_of_exactly_zero(aggregation):
    values = np.array([[0.1, 0.1, 0.1], [math.nan] * 3, [1, math.nan, math.nan], [0, 1, 2]])[..., None]
    found = advantages(values, np.ones(1), settings(multi_objective_aggregation=aggregation))
    assert (found[:3].any(), found[3].any()) == (False, True)


def test_the_vectors_of_replay():
    for rewards, score in (([1, 0, 0, 0], 1.4997), ([1, 1, 0, 0], 1.9997)):
        values = np.array(rewards, dtype=float)[None, :, None]
        assert score_of(advantages(values, np.ones(1), settings())[0], values[0]) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_in_fp64_each_loss_and_its_gradient_are_the_oracles(loss_type):
    """So whatever separates a run in fp32 from the oracle is rounding, and not the formula."""
    sampled = [(1.0, [-1.0, None, -3.25]), (-0.5, [-0.25, -0.875]), (-0.5, [-0.75])]  # exact in fp32
    samples = [
        sample_of({"context": [5, 6], "tokens": [7] * len(s), "trained": [1] * len(s), "log_probs": s, "advantage": a})
        for a, s in sampled
    ]
    lp = torch.tensor(LP, dtype=torch.float64, requires_grad=True)
    old = torch.tensor(OLD, dtype=torch.float64)
    given = settings(loss_type=loss_type, max_completion_length=6)
    if loss_type == "sapo":  # its default temperature is a tensor in fp32
        given = given.model_copy(update={"sapo_temperature_neg": torch.tensor(1.05, dtype=torch.float64)})
    ours = losses(given, Pack.of([samples]), lp, old, None)["policy"] / Grpo(given).divisors(samples)["policy"]

    rollouts = [(None, None, log_probs, advantage) for advantage, log_probs in sampled]
    theirs = plain_grpo.loss(rollouts, lp.split([3, 2, 1]), old.split([3, 2, 1]), [None] * 3, loss_type)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-12)
    torch.testing.assert_close(torch.autograd.grad(ours, lp), torch.autograd.grad(theirs, lp), rtol=0, atol=1e-12)


# The standard deviation of an fp32 log-probability around its fp64 value, for the tiny models: 4e-7 to 1.2e-6 over
# kernels, splits and instruction sets, and 4e-7 in stock transformers. (At -6, fp32 numbers are 4.8e-7 apart.)
# A loss may be off by five standard deviations of what that gives it. That is about 1e-6 for dapo. It is 4e-5 at
# vespo's second step, whose weights are powers of a product over each completion's tokens.
LOG_PROB_ROUNDING = 1.2e-6


@pytest.fixture
def against_oracle(make_rl, tiny_model):
    """Two batches of two steps each, so that the ratio leaves 1."""

    def check(objective, *layouts, family="llama", **sections):
        expected = None
        for processes, layout in layouts:
            with Standin(script=plain_grpo.script) as server:
                merged = {"train": {"steps": 4}, "sampler": {"url": server.url}, **sections, **layout}
                recipe = make_rl(
                    family, objective={**objective, "num_iterations": 2, **merged.pop("objective", {})}, **merged
                )
                recipe["output"]["save_every"], recipe["optimizer"] = 2, {**plain.ADAM, "lr": 2e-3}
                treadle.train(recipe) if processes == 1 else ranks.train(processes, recipe)
            run = recipe["output"]["dir"]
            if expected is None:
                prompts = [tiny.tokenizer().encode(f"Question {n}{'?' * n}") for n in range(4)]
                model = plain.load(tiny_model(family))
                expected = plain_grpo.train(model, plain_grpo.batches(server, prompts, 2), **objective)
            rows = plain.metrics(run)
            for row, loss, sensitivity in zip(rows, expected.losses, expected.sensitivities, strict=True):
                assert row["loss"] == pytest.approx(loss, rel=0, abs=5 * LOG_PROB_ROUNDING * sensitivity)
            assert [row["grad_norm"] for row in rows] == pytest.approx(expected.norms, rel=1e-4)
            plain.assert_close(plain.saved(run, 4, "exp_avg/"), expected.moments, 1e-4)
            plain.assert_close(plain.saved(run, 4, "model/"), expected.weights, 1e-5)
        return rows

    return check


ALONE = (1, {"objective": {"shared_prompt": False}, "batch": {"micro_tokens": 1}})


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_is_the_plain_loops_on_any_split(loss_type, against_oracle):
    rows = against_oracle({"loss_type": loss_type}, (1, {}), ALONE, (2, {"batch": {"micro_tokens": 24}}))
    assert rows[0]["pipeline/nan_logprobs"] > 0
    assert rows[0]["sampling/frac_modified_importance_sampling_ratio"] > 0
    if loss_type == "dapo":
        assert rows[0]["clip_ratio/region_mean"] == 0 < rows[1]["clip_ratio/region_mean"]


@pytest.mark.parametrize("axis", ["shard", "sequence", "tensor", "pipeline"])
def test_a_sequence_level_loss_with_a_reference_on_every_layout(axis, against_oracle, baselines):
    objective = {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, **SEQUENCE}
    if "sequence level" not in baselines:
        baselines["sequence level"] = against_oracle(objective, (1, {}))
    alone = baselines["sequence level"]
    split = against_oracle(objective, (2, {"parallel": {axis: 2}}))
    for name in ("kl", "entropy", "clip_ratio/low_mean", "sampling/sampling_logp_difference/max"):
        assert [row[name] for row in split] == pytest.approx([row[name] for row in alone], rel=1e-3, abs=1e-7)
    assert alone[0]["kl"] == 0 < alone[-1]["kl"]


@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "deepseek_v3", "lfm2"])
def test_shared_prompts_with_windows_sinks_experts_and_convolutions(family, against_oracle):
    against_oracle({"loss_type": "dapo"}, (1, {}), family=family)


def test_sharing_computes_less_and_routers_count_a_shared_token_for_each_sample(make_rl):
    runs = {}
    for shared in (True, False):
        sections = {"moe": {"balance_loss": 0.1}, "optimizer": {"qk_clip": 2.0}, "train": {"steps": 2}}
        recipe = make_rl("qwen3_moe", objective={"shared_prompt": shared}, **sections)
        (seen,) = ranks.train(1, recipe, ranks.observed)
        runs[shared] = recipe["output"]["dir"], [shape[1] for shape in seen["Embedding"] if shape[1] > 21]
    plain.assert_same(*(plain.history(run) for run, _ in runs.values()))
    (ours, computed), (theirs, unshared) = ((plain.metrics(run)[0], shapes[0]) for run, shapes in runs.values())
    # Two prompts of 10 and 11 tokens, three times each. Their first 9 are the same.
    assert unshared == ours["tokens"] == computed + 2 * (10 + 11) + 9
    for name in ("moe/max_load", "moe/min_load", "loss/balance", "qk/mean_max_logit"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-5)
