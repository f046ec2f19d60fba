"""Models whose layers differ: shared keys and values, per-layer embeddings, heads of several sizes, and chunks."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch

import fake_gpu
import own_loop
import plain
import tiny
import treadle
from treadle.kernels import attention
from treadle.models.probe import probe
from treadle.models.tiling import tiler
from treadle.runtime.errors import InputError
from treadle.sampling.loading import load_model
from treadle.verification import miniature

CPU = torch.device("cpu")
# As the larger Gemma 4 models are: no per-layer embeddings, no shared layers, and keys that are the values too.
LARGE = {
    **{"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_bidirectional_attention": "vision"},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_key_value_heads": 4},
}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {
    "gemma4": ("gemma4_text", {}),
    "gemma4-large": ("gemma4_text", LARGE),
    "gemma4-moe": ("gemma4_text", LARGE | EXPERTS),
    "gemma3n": ("gemma3n_text", {}),
    "llama4": ("llama4_text", {"router_aux_loss_coef": 0.1}),  # which the stock loss leaves out
    "llama4-top2": ("llama4_text", {"num_experts_per_tok": 2}),
}
# All begin with the same 9 tokens, which end inside a chunk, so a pack stores those once.
PREFIX = list(range(40, 49))
ROWS = [
    {"input_ids": PREFIX + row["input_ids"], "labels": [-100] * len(PREFIX) + row["labels"]}
    for row in tiny.token_rows(8)
]
STEPS = [ROWS[:4], ROWS[4:]]


@pytest.fixture(scope="module")
def folder_of(tiny_model):
    return lambda name: tiny_model(MODELS[name][0], **MODELS[name][1])


@pytest.fixture(scope="module")
def expected(folder_of):
    return functools.cache(lambda name: plain.train(plain.load(folder_of(name)), STEPS))


@pytest.mark.parametrize("recompute", ["selective", "full", "tiled"])
@pytest.mark.parametrize("name", MODELS)
def test_recomputation_gives_the_stock_gradients(name, recompute, make_recipe, folder_of, expected, monkeypatch):
    monkeypatch.setattr(tiler, "TILE_TOKENS", 16)
    recipe = make_recipe(folder_of(name), train={"recompute": recompute})
    plain.assert_same(own_loop.train(recipe, STEPS), expected(name))


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_shared_keys_do_not_outlive_a_pass_that_fails(recompute, make_recipe, folder_of, monkeypatch):
    """A checkpoint that held its own layer's keys would make a cycle through the graph, which Python cannot collect."""
    seen = []

    def failing_in_the_last_layer(query, key, value, layout, rule):
        seen.append(weakref.ref(key._base))
        if rule.kv_layer == 1:
            raise ZeroDivisionError
        return attention.sdpa(query, key, value, layout, rule)

    monkeypatch.setitem(attention.BACKENDS, "sdpa", failing_in_the_last_layer)
    recipe = make_recipe(folder_of("gemma4"), train={"recompute": recompute}, kernels={"attention": "sdpa"})
    with treadle.Trainer(recipe) as trainer:
        seen.clear()
        with contextlib.suppress(ZeroDivisionError):
            trainer.forward_backward(STEPS[0])
        gc.collect()
        assert [key() is None for key in seen] == [True] * 4


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma4", {"tensor": 2}),
        ("gemma4", {"shard": 2, "reshard_after_forward": True}),
        ("gemma4-large", {"pipeline": 2}),
        ("gemma4-large", {"sequence": 2}),
        ("gemma4-moe", {"tensor": 2}),
        ("gemma4-moe", {"shard": 2, "expert": 2}),
        ("gemma3n", {"tensor": 2}),
        ("llama4", {"tensor": 2}),
        ("llama4-top2", {"shard": 2, "expert": 2}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_two_ranks_give_the_stock_gradients(name, layout, make_recipe, folder_of, expected):
    recipe = make_recipe(folder_of(name), parallel=layout, train={"recompute": "full"})
    plain.assert_same(own_loop.train(recipe, STEPS, processes=2), expected(name))


@pytest.mark.parametrize(
    ("changes", "layout", "message"),
    [
        ({"hidden_size_per_layer_input": 0}, {"pipeline": 2}, "parallel.pipeline: 2 .* reuse the keys and values"),
        ({"num_kv_shared_layers": 0}, {"pipeline": 2}, "parallel.pipeline: 2 .* not just an embedding, layers"),
        (LARGE | {"num_global_key_value_heads": 1}, {"tensor": 2}, r"parallel.tensor: 2 .* key-value heads \(1\)"),
    ],
)
def test_layouts_that_cannot_work_are_refused(changes, layout, message, make_recipe, tiny_model):
    with pytest.raises(InputError, match=message):
        treadle.plan(make_recipe(tiny_model("gemma4_text", **changes), parallel=layout | {"processes": 2}))


def test_the_probe_sees_each_layers_rule():
    def calls(family):
        return probe(tiny.build(family).config, False, 30, CPU).calls

    assert [
        (call.key_size, call.rule.window, call.rule.two_way, call.rule.kv_layer) for call in calls("gemma4_text")
    ] == [
        (8, 4, True, None),
        (16, None, False, None),
        (8, 4, True, 0),
        (16, None, False, 1),
    ]
    assert [(call.rule.window, call.rule.chunk) for call in calls("llama4_text")] == [
        (None, 6),
        (None, None),
        (None, 6),
    ]


def test_a_model_that_attends_both_ways_everywhere_is_not_packed():
    config = tiny.build("gemma4_text", use_bidirectional_attention="all").config
    assert probe(config, False, 30, CPU).unpackable == "all its tokens attend both ways"


@pytest.mark.parametrize("name", ["gemma4-moe", "llama4"])
def test_a_balance_loss_that_is_asked_for_is_taken_on_the_routers_softmax(name, make_recipe, folder_of, expected):
    model = plain.load(folder_of(name))
    outputs = []
    for path, module in model.named_modules():
        if path.endswith(".router"):
            module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    for row in STEPS[0]:
        model(torch.tensor([row["input_ids"]]))
    if name == "gemma4-moe":
        probabilities, picks = torch.cat([output[0] for output in outputs]), 2
    else:
        probabilities, picks = torch.cat([output[1] for output in outputs]).softmax(-1), 1
    shares = probabilities.topk(picks).indices.flatten().bincount(minlength=4) / len(probabilities)
    balance = 4 * (shares * probabilities.mean(0)).sum().item()

    recipe = make_recipe(folder_of(name), moe={"balance_loss": 2.0, "counts": "exact"})
    assert own_loop.train(recipe, STEPS[:1]).losses == pytest.approx([expected(name).losses[0] + 2 * balance], rel=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gemma4", "gemma3n", "llama4"])
def test_verify_passes_on_a_shrunk_model(name, make_recipe, tmp_path, monkeypatch):
    """Shrinking drops layers, so it has to cut what the config says about each layer, and the count of shared ones."""
    monkeypatch.setattr(miniature, "MOST_WEIGHTS", 0)
    types = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 4}
    deeper = {"gemma4": types, "gemma3n": types | {"activation_sparsity_pattern": [0.5] * 6}}
    deeper["llama4"] = {"no_rope_layers": [1, 0] * 3, "moe_layers": None, "attention_chunk_size": 400}
    model = tiny.build(MODELS[name][0], num_hidden_layers=6, **deeper[name])
    checks = treadle.verify(make_recipe(tiny.save(model, tmp_path / "deep")))
    assert {check["status"] for check in checks} <= {"pass", "skipped"}


def test_an_adapter_on_llama_4s_experts_generates_as_in_stock_peft(make_recipe, folder_of):
    base = folder_of("llama4")
    lora = {"rank": 3, "alpha": 300, "targets": ["experts"]}
    adapter = treadle.train(make_recipe(base, lora=lora, train={"steps": 1})).model
    tokens = torch.tensor([ROWS[0]["input_ids"]])
    found = load_model(adapter, False, CPU, "fp32").model(tokens).logits
    torch.testing.assert_close(found, plain.with_adapter(base, adapter)(tokens).logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(found, plain.load(base)(tokens).logits, atol=1e-3)


def step_on_a_gpu(recipe):
    with fake_gpu.training.open_trainer(recipe) as trainer:
        return list(fake_gpu.training.take_step(trainer, fake_gpu.token_rows([300, 50, 700])).read_backs)


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma4_text", {"head_dim": 256, "global_head_dim": 512}), ("llama4_text", {})]
)
def test_attention_does_not_wait_for_a_gpu(family, changes, tmp_path):
    config = tiny.build(family, **changes).config.to_dict() | {"max_position_embeddings": 1024}
    recipe = {"model": {"name": fake_gpu.model_folder(tmp_path, config)}, "train": {"recompute": "selective"}}
    read_backs = fake_gpu.call(step_on_a_gpu, recipe | {"data": {"max_length": 1024}})
    assert not [site for site in read_backs if "attention" in site or "layout" in site or "llama4" in site]
