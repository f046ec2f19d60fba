"""Tensor parallelism splits the embedding and the head by the vocabulary, and changes no result."""

import os

import pytest
import torch
import torch.distributed as dist

import own_loop
import plain
import ranks
import tiny
import treadle
from treadle.kernels import chunked_head
from treadle.kernels.head import LogitTransform, ReferenceHead
from treadle.parallel.collectives import all_reduce_gradient
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import part_of
from treadle.parallel.vocabulary import VocabularyParallelHead

pytestmark = pytest.mark.llama_layers(2)

SIZE = 11  # three ranks get 4, 4 and 3 rows


def uses_of(head, weights):
    """Yield a value and a loss for each way in which an objective may use a head."""
    scores = head.scores(temperature=0.7)
    yield torch.stack(list(vars(scores).values())), (weights * (scores.log_probs - 0.3 * scores.entropy)).sum()
    recorded = torch.zeros_like(weights)
    yield recorded, head.recording(recorded).cross_entropy(weights)
    frozen = head.detached(None)
    terms = head.sums(lambda logits, _, other: {"a": (logits * other.flip(1)).logsumexp(1)}, weights, frozen)
    yield terms["a"], terms["a"]
    logits = head.logits(slice(None))
    yield logits, logits.softmax(1)[:, 5].sum()


def compare_heads(store):
    dist.init_process_group("gloo", f"file://{store}", rank=int(os.environ["RANK"]), world_size=3)
    axis = Axis((0, 1, 2), dist.get_rank(), dist.group.WORLD)
    own = part_of(SIZE, axis.index, 3)
    chunked_head.chunk_logits = lambda device: 1  # chunks of 128 rows
    torch.manual_seed(0)
    for count, transform in [(0, LogitTransform()), (300, LogitTransform()), (9, LogitTransform(2.0, 3.0))]:
        hidden = torch.randn(count, 6, requires_grad=True)
        weight = torch.randn(SIZE, 6)
        bias = torch.randn(SIZE)
        weight[9] = weight[1]  # a tie between ranks goes to the lower token
        bias[9] = bias[1]
        weight.requires_grad_()
        bias.requires_grad_()
        inputs = hidden, weight, bias
        targets = torch.arange(count) % SIZE
        weights = torch.rand(count)

        whole = ReferenceHead(transform(hidden @ weight.T + bias), targets)
        part = weight[own.start : own.stop], bias[own.start : own.stop]
        split = VocabularyParallelHead(
            all_reduce_gradient(hidden, axis), targets, *part, transform, axis=axis, whole_size=SIZE
        )
        for found, expected in zip(uses_of(split, weights), uses_of(whole, weights), strict=True):
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
            grads = torch.autograd.grad(found[1], inputs, retain_graph=True)
            for grad in grads[1:]:
                dist.all_reduce(grad)
            expected_grads = torch.autograd.grad(expected[1], inputs, retain_graph=True)
            torch.testing.assert_close(grads, expected_grads, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()
    return len(own)


def test_a_split_head_gives_the_whole_heads_values_and_gradients(tmp_path):
    assert ranks.run(3, ranks.call, __file__, "compare_heads", tmp_path / "store") == [4, 4, 3]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"pad_token_id": 200}),  # tied, scaled and capped, with a padding row on the second rank
        ("phi", {"pad_token_id": 70}),  # untied, with a bias
    ],
    ids=["gemma2", "phi"],
)
def test_each_rank_has_its_rows_and_the_run_is_the_stock_models(family, changes, make_recipe, tiny_model):
    model = tiny_model(family, **changes)
    rows = [*tiny.token_rows(4), {"input_ids": [0, 70, 129, 130, 200, 258], "labels": [0, 70, 129, 130, 200, 258]}]
    recipe = make_recipe(model, rows, parallel={"tensor": 2}, train={"steps": 1})
    ranks.train(2, recipe)
    run = recipe["output"]["dir"]
    plain.assert_same(plain.history(run), plain.train(plain.load(model), [rows]))
    ends = {name: parts for name, parts in plain.pieces(run, 1).items() if "embed_tokens" in name or "lm_head" in name}
    assert len(ends) == 3 * (1 if family == "gemma2" else 3)  # each with AdamW's two moments
    for parts in ends.values():
        assert sorted(len(part) for _, _, part in parts) == [129, 130]


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"tensor": 2, "pipeline": 2}], ids=str)
def test_lora_trains_added_tokens_that_only_one_rank_has(layout, make_recipe):
    rows = [{"messages": [{"role": "user", "content": "ping <big>"}, {"role": "assistant", "content": "<big>pong"}]}]
    sections = {"lora": {"rank": 2}, "data": {"add_tokens": ["<big>"]}}
    alone = own_loop.train(make_recipe(**sections), [rows] * 2)
    (name,) = (name for name in alone.grads[0] if "token_adapter" in name)
    assert alone.grads[0][name].any()
    split = own_loop.train(make_recipe(parallel=layout, **sections), [rows] * 2, 2 * layout.get("pipeline", 1))
    plain.assert_same(split, alone)


def test_the_plan_counts_a_ranks_rows_alone(make_recipe, tiny_model):
    model = tiny_model(vocab_size=50_000)  # nearly all of its weights are the embedding
    whole = treadle.plan(make_recipe(model))
    half = treadle.plan(make_recipe(model, parallel={"tensor": 2}))
    assert half["memory_mb"]["weights"] == pytest.approx(whole["memory_mb"]["weights"] / 2, rel=0.02)
