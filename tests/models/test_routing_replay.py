"""The trainer's side of routing replay: runs with planted routes, against a plain loop."""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import plain
import plain_routes
import ranks
import small_tiles
import tiny
import tiny_media
import treadle
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels import compiler
from treadle.models import router_probe
from treadle.models.probe import probe
from treadle.models.routes import choice
from treadle.models.routes.choice import RouteLayout
from treadle.runtime.errors import InputError

MISMATCH = "moe/routing_mismatch"
CPU = torch.device("cpu")
# Its gate weights are read from scores that are masked outside the groups that it chose.
GROUPED = tiny.FAMILIES["deepseek_v3"] | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {name: (name, {}) for name in plain_routes.FAMILIES} | {
    "deepseek_v2": ("deepseek_v2", GROUPED),
    "gemma4_text": ("gemma4_text", GEMMA_MOE),
    "llama4_top2": ("llama4_text", {"num_experts_per_tok": 2}),
    "qwen3_moe_normalised": ("qwen3_moe", {"norm_topk_prob": True}),
}


def alike_rows():
    """Two steps. The rows begin with the same 12 tokens, but with the same routes for only 8."""
    start = list(range(20, 32))
    return [
        {"input_ids": start + row["input_ids"], "labels": [-100] * 12 + row["labels"]} for row in tiny.token_rows(10)
    ]


@pytest.fixture
def make_planted(make_recipe):
    def make(model, **sections):
        defaults = {"train": {"steps": 2}, "moe": {"balance_loss": 0}, "batch": {"micro_tokens": 64}}
        merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in {*defaults, *sections}}
        return make_recipe(model, alike_rows(), **merged)

    return make


def plain_run(model, balance=False):
    """Return the plain loop's history, and the share of its first step's choices that differed."""
    rows = alike_rows()
    with plain_routes.following(model) as differed:
        model(**plain.padded(rows[:5]), use_cache=False)
        mismatch = np.mean(differed)
        history = plain.train(model, [rows[:5], rows[5:]], balance)
    history.weights = {name: history.weights[name] for name in history.grads[0]}  # text leaves the towers alone
    return history, mismatch


def assert_follows_the_routes(recipe, expected):
    history, mismatch = expected
    run = recipe["output"]["dir"]
    plain.assert_same(plain.history(run), history)
    assert plain.metrics(run)[0][MISMATCH] == pytest.approx(mismatch)
    assert mismatch > 0.5


@pytest.mark.parametrize("name", MODELS)
def test_each_family_follows_planted_routes(name, make_planted, tiny_model, tmp_path):
    family, changes = MODELS[name]
    is_listed = family in tiny_media.FAMILIES or not changes
    folder = tiny_model(family) if is_listed else tiny.save(tiny.build(family, **changes), tmp_path / "model")
    recipe = make_planted(folder)
    plain_routes.train_planted(recipe)
    assert_follows_the_routes(recipe, plain_run(plain.load(folder)))


@pytest.fixture(scope="module")
def balanced(tiny_model):
    """The plain run of `qwen3_moe` with its balance loss."""
    return plain_run(plain.load(tiny_model("qwen3_moe")), balance=True)


BALANCE = {"moe": {"balance_loss": "auto", "counts": "exact"}}


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"recompute": "selective"}},
        {"train": {"recompute": "full"}},
        {"train": {"recompute": "tiled"}},
        {"kernels": {"attention": "stock"}},
    ],
    ids=["selective", "full", "tiled", "stock"],
)
def test_with_recomputation_and_a_balance_loss(sections, make_planted, balanced):
    recipe = make_planted("qwen3_moe", **BALANCE, **sections)
    small_tiles.with_small_tiles(plain_routes.train_planted, recipe)
    assert_follows_the_routes(recipe, balanced)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_in_compiled_layers(recompute, make_planted, balanced):
    recipe = make_planted("qwen3_moe", **BALANCE, train={"compile": True, "recompute": recompute})
    torch.compiler.reset()
    counters.clear()
    with mock.patch.object(compiler, "BACKEND", "aot_eager"):
        plain_routes.train_planted(recipe)
    assert 0 < counters["stats"]["unique_graphs"] <= 10
    assert_follows_the_routes(recipe, balanced)


@pytest.mark.parametrize(
    "parallel",
    [{"pipeline": 2}, {"sequence": 2}, {"shard": 2, "expert": 2}, {"tensor": 2}],
    ids=lambda keys: [*keys][-1],
)
def test_on_two_ranks(parallel, make_planted, balanced):
    """A pipeline's first stage recomputes a pack after it has started the next."""
    recipe = make_planted("qwen3_moe", **BALANCE, parallel=parallel, train={"recompute": "full"})
    ranks.train(2, recipe, plain_routes.train_planted)
    assert_follows_the_routes(recipe, balanced)


def test_with_adapters(make_planted, tiny_model):
    lora = {"rank": 4, "targets": ["all-linear", "experts"]}
    first = make_planted("qwen3_moe", lora=lora, train={"steps": 1})
    adapter = plain_routes.train_planted(first) / "model"
    recipe = make_planted("qwen3_moe", lora=lora | {"init": str(adapter)})
    run = plain_routes.train_planted(recipe)
    expected, _ = plain_run(plain.with_adapter(tiny_model("qwen3_moe"), adapter))
    assert plain.history(run).losses == pytest.approx(expected.losses, rel=1e-5)
    assert plain.history(run).norms == pytest.approx(expected.norms, rel=1e-4)


def test_a_prefix_is_shared_only_as_far_as_its_routes_are_equal():
    sample = Sample.from_labels(np.arange(10), np.ones(10))
    routes = np.zeros((9, 2, 1), np.uint8)
    other = routes.copy()
    other[6, 1] = 3

    def pack(*all_routes):
        return Pack.of([[dataclasses.replace(sample, routes=one)] for one in all_routes], share=True)

    assert pack(routes, routes).copies.tolist() == [2] * 9 + [1] * 2
    assert pack(routes, other).copies.tolist() == [2] * 6 + [1] * 8
    assert pack(routes, other).routes[:, 1, 0].tolist() == [0] * 10 + [3, 0, 0, 0]
    assert pack(routes[:4], routes).has_route.tolist() == [True] * 4 + [False] * 6 + [True] * 5 + [False]
    assert pack(None, routes).copies.tolist() == [1] * 20


@pytest.mark.parametrize(("experts", "size"), [(256, 1), (257, 2)])
def test_an_expert_takes_a_byte_if_it_can(experts, size):
    layout = RouteLayout(layers=3, picks=2, experts=experts, top_k_calls=1)
    assert layout.token_bytes == 6 * size
    assert torch.tensor(experts - 1).to(layout.dtype) == experts - 1


@pytest.fixture
def self_tested():
    def run(family, **changes):
        config = tiny.build(family, **changes).config
        return router_probe.with_routes(probe(config, False, 16, CPU), config, False, CPU)

    router_probe._self_test.cache_clear()
    yield run
    router_probe._self_test.cache_clear()


def test_a_router_that_does_not_choose_by_topk_is_refused(self_tested):
    with pytest.raises(InputError, match=r"moe\.routing_replay cannot be used, since the model's Phimoe.* by topk"):
        self_tested("phimoe", num_local_experts=4)


def test_the_self_test_finds_gate_weights_that_a_mask_has_zeroed(self_tested):
    with mock.patch.object(choice, "MASKED_FILL", ()), pytest.raises(InputError, match="cannot be made to pick"):
        self_tested("deepseek_v2", **GROUPED)


def test_the_self_test_finds_a_router_that_weighs_its_picks_by_their_order(self_tested):
    router = type(plain_routes.routers(tiny.build("mixtral"))[0])

    @functools.wraps(stock := router.forward)
    def by_rank(*args):
        logits, weights, picked = stock(*args)
        return logits, weights * torch.tensor([2, 1]), picked

    with mock.patch.object(router, "forward", by_rank), pytest.raises(InputError, match="other gate weights"):
        self_tested("mixtral")


@pytest.mark.parametrize(
    ("family", "sections", "reason"),
    [
        ("llama", {}, "the model is dense"),
        ("qwen3_moe", {"sampler": {"url": "http://127.0.0.1:1"}}, "sampler.url"),
    ],
    ids=["dense", "vllm"],
)
@pytest.mark.parametrize("command", [treadle.train, treadle.plan], ids=["train", "plan"])
def test_it_is_refused_where_it_cannot_work(command, family, sections, reason, make_rl):
    with pytest.raises(InputError, match=rf"moe\.routing_replay cannot be used.*{reason}"):
        command(make_rl(family, moe={"routing_replay": True}, **sections))


def test_it_is_refused_without_rollouts(make_recipe):
    with pytest.raises(InputError, match=r"moe\.routing_replay has no effect with sft"):
        treadle.train(make_recipe("qwen3_moe", moe={"routing_replay": True}))
