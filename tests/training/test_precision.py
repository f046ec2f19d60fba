"""fp16 with its loss scale, and fp8."""

import json

import pytest
import torch
import torch.nn.functional as F

import plain
import ranks
import tiny
import treadle
from treadle.kernels import chunked_head, head
from treadle.optim import loss_scale

pytestmark = pytest.mark.llama_layers(2)

FP16 = {"precision": "fp16"}
ROUNDING = 0.01  # of a gradient, in fp16
PAIRS = [{"prompt": f"Say {n}", "chosen": str(n), "rejected": "no" * n} for n in range(1, 6)]


def set_scale(run, step, value):
    path = run / "checkpoints" / f"step-{step}" / "state.json"
    state = json.loads(path.read_text())
    state["loss_scale"]["value"] = value
    path.write_text(json.dumps(state))
    path.with_name("rank-0.json").unlink(missing_ok=True)  # its checksum


@pytest.mark.parametrize("objective", ["sft", "asft", "dpo", "grpo"])
def test_fp16_gives_the_gradient_of_fp32(objective, make_recipe, make_rl):
    def first_step(precision):
        train = {"precision": precision, "steps": 1}
        if objective == "grpo":
            return plain.history(treadle.train(make_rl(train=train)).folder)
        rows = PAIRS if objective == "dpo" else None
        return plain.history(
            treadle.train(make_recipe("qwen2", rows, objective={"name": objective}, train=train)).folder
        )

    low, high = first_step("fp16"), first_step("fp32")
    assert low.norms != high.norms
    plain.assert_close(low.grads[0], high.grads[0], ROUNDING)


@pytest.mark.parametrize("method", ["cross_entropy", "sums"])
def test_the_heads_early_gradients_follow_the_scale(method):
    """A word of probability 1e-8 has a gradient that fp16 cannot hold unscaled."""

    def of_the_rare_word(gain):
        hidden, weight = torch.ones(1, 1).half(), torch.tensor([[0.0], [0.0], [-18.0]], requires_grad=True)
        chunked, one = (
            chunked_head.ChunkedHead(hidden, torch.tensor([0]), weight, None, head.LogitTransform(), gain=gain),
            torch.ones(1),
        )
        sums = chunked.sums(lambda z, targets, _: {"": F.cross_entropy(z, targets, reduction="none")}, one)[""]
        ((sums if method == "sums" else chunked.cross_entropy(one)) * 2**15).backward()
        return weight.grad[2].item() / 2**15

    assert of_the_rare_word(1.0) == 0
    assert of_the_rare_word(2.0**15) == pytest.approx(torch.e**-18 / 2, rel=1e-3)


def test_the_scale_grows_and_resumes(make_recipe, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    unbroken = treadle.train(make_recipe("qwen2", train=FP16))
    first, second, third = (row["loss_scale"] for row in unbroken.metrics)
    assert first == second == third / 2
    treadle.train(recipe := make_recipe("qwen2", train=FP16 | {"steps": 1}))
    plain.assert_identical(treadle.train(recipe, ["train.steps=3"]).folder, unbroken.folder)


def test_ranks_repeat_a_step_that_overflows(make_recipe, tiny_model):
    """With one row a step, only one stage or shard has a gradient that can overflow."""
    rows, layouts = tiny.token_rows(2), [{"shard": 2}, {"pipeline": 2}]
    recipes = [make_recipe("qwen2", rows, batch={"rows": 1}, train=FP16 | {"steps": 1}) for _ in layouts]
    for recipe, layout in zip(recipes, layouts, strict=True):
        set_scale(treadle.train(recipe).folder, 1, 2.0**22)
        recipe["train"]["steps"], recipe["parallel"] = 2, layout
    expected = plain.train(plain.load(tiny_model("qwen2")), [rows[:1], rows[1:]])
    for run in ranks.run(2, ranks.train_each, recipes)[0]:
        last = plain.metrics(run)[1]
        assert last["loss_scale"] < 2**22
        assert "skipped" not in last
        plain.assert_close(plain.history(run).grads[1], expected.grads[1], ROUNDING)


@pytest.mark.parametrize(("family", "recompute", "layers"), [("qwen2", "selective", 14), ("deepseek_v3", "none", 15)])
def test_fp8_is_near_bf16_and_resumes(family, recompute, layers, make_recipe, tiny_model, capsys):
    pytest.importorskip("torchao")
    model, train = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {})), {"precision": "fp8", "recompute": recompute}
    unbroken = treadle.train(make_recipe(model, train=train | {"steps": 2}))
    assert f"fp8 matmuls in {layers} of" in capsys.readouterr().out
    low = plain.history(unbroken.folder)
    high = plain.history(treadle.train(make_recipe(model, train={"precision": "bf16", "steps": 1})).folder)
    assert low.losses[0] == pytest.approx(high.losses[0], rel=0.02)
    ours, theirs = (torch.cat([run.grads[0][name].flatten() for name in high.grads[0]]) for run in (low, high))
    assert 0.95 < F.cosine_similarity(ours, theirs, 0) < 0.999
    treadle.train(recipe := make_recipe(model, train=train | {"steps": 1}))
    plain.assert_identical(treadle.train(recipe, ["train.steps=2"]).folder, unbroken.folder)
