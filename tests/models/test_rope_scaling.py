"""RoPE scaling as a user writes it in `model.config`, against stock transformers on a config that has it built in."""

import random

import numpy as np
import pytest
import torch

import plain
import tiny
import treadle
from treadle.data.sample import Sample
from treadle.hub import read_config
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, SamplingParams, complete

ORIGINAL = 16  # the positions that the model was made for
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
LONGER = {"max_position_embeddings": 4 * ORIGINAL}


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def row_of(length):
    ids = random.Random(length).choices(range(3, tiny.VOCABULARY), k=length)
    return {"input_ids": ids, "labels": ids}


ROWS = [row_of(length) for length in (60, 9, 40, 25)]


@pytest.fixture
def short_model(tiny_model):
    return tiny_model("qwen2", max_position_embeddings=ORIGINAL)


@pytest.fixture
def recipe_with(make_recipe, short_model):
    def make(config, rows=ROWS, **sections):
        recipe = make_recipe(short_model, rows, **{"batch": {"rows": len(rows)}, "train": {"steps": 1}} | sections)
        recipe["model"]["config"] = config
        recipe["data"]["max_length"] = 4 * ORIGINAL
        return recipe

    return make


def stock_with(scaling, others):
    """The same weights in a new stock model, whose rotary table has seen no other sample."""
    changes = {"max_position_embeddings": ORIGINAL} | others
    return tiny.build("qwen2", rope_parameters=scaling | {"rope_theta": 10000.0}, **changes)


def each_alone(scaling, others):
    """Return the loss of `ROWS` and its gradient, with each row on a model of its own."""
    targets = sum(len(row["labels"]) - 1 for row in ROWS)
    total = 0.0
    grads = {}
    for row in ROWS:
        model = stock_with(scaling, others)
        loss = model(**plain.padded([row])).loss * (len(row["labels"]) - 1) / targets
        loss.backward()
        total += loss.item()
        grads = {name: weight.grad + grads.get(name, 0) for name, weight in model.named_parameters()}
    return total, grads


@pytest.mark.parametrize(
    ("key", "scaling", "others"),
    [
        ("rope_scaling", YARN, LONGER),
        ("rope_parameters", DYNAMIC, {}),
        extended("rope_parameters", YARN, LONGER),
        extended("rope_scaling", LINEAR, LONGER),
        extended("rope_scaling", LINEAR, {}),
        extended("rope_parameters", LLAMA3, LONGER),
        extended("rope_scaling", LONGROPE, LONGER),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("rope_type", "longer" * bool(value)),
)
def test_training_and_the_export_have_the_scaling(key, scaling, others, recipe_with):
    result = treadle.train(recipe_with({key: scaling} | others))
    found = plain.history(result.folder)
    loss, grads = each_alone(scaling, others)
    assert found.losses == pytest.approx([loss], rel=1e-5)
    plain.assert_close(found.grads[0], grads, 1e-4)
    assert loss != pytest.approx(each_alone({"rope_type": "default"}, others)[0], rel=1e-4)

    exported = plain.load(result.model)
    expected = stock_with(scaling, others)
    expected.load_state_dict(exported.state_dict())
    assert exported.config.max_position_embeddings == expected.config.max_position_embeddings
    inputs = plain.padded(ROWS[:1])
    torch.testing.assert_close(exported(**inputs).logits, expected(**inputs).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("scaling", "others"), [(LONGROPE, LONGER), extended(DYNAMIC, {})], ids=["longrope", "dynamic"]
)
def test_each_side_of_a_pair_has_the_table_for_its_own_length(scaling, others, recipe_with):
    """The two sides run as one padded batch, for which the stock model would make one table."""
    rows = [row_of(9), row_of(40)]
    samples = [Sample.from_labels(np.array(row["input_ids"]), np.ones(len(row["labels"]))) for row in rows]
    with treadle.Trainer(recipe_with({"rope_scaling": scaling} | others, objective={"name": "simpo"})) as trainer:
        found = trainer.policy.scorer.log_probs(samples, reference=False)
    losses = [stock_with(scaling, others)(**plain.padded([row])).loss.item() for row in rows]
    assert found == pytest.approx([-8 * losses[0], -39 * losses[1]], rel=1e-5)


@pytest.mark.parametrize("scaling", [LONGROPE, extended(YARN)], ids=["longrope", "yarn"])
@torch.no_grad()
def test_the_sampler_follows_the_table_across_the_original_length(scaling, tmp_path):
    folder = tiny.save(stock_with(scaling, LONGER), tmp_path)
    loaded = load_model(folder, trust_remote_code=False, device=torch.device("cpu"), precision="fp32")
    engine = build_engine(loaded.model, loaded.attend, torch.float32, 2, 4 * ORIGINAL)
    prompts = [row_of(length)["input_ids"] for length in (12, 20)]
    groups = complete(engine, [Request(prompt, 8, 0, 1, params=SamplingParams(), stop_ids=()) for prompt in prompts])
    stock = plain.load(folder)
    for prompt, (completion,) in zip(prompts, groups, strict=True):
        assert len(completion.tokens) == 8
        for index, (token, log_prob) in enumerate(zip(completion.tokens, completion.log_probs, strict=True)):
            logits = stock(torch.tensor([[*prompt, *completion.tokens[:index]]])).logits[0, -1]
            assert log_prob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-4)


def test_rollouts_may_not_cross_the_length_at_which_the_table_changes(make_rl, short_model):
    recipe = make_rl(short_model, train={"steps": 1})
    recipe["model"]["config"] = {"rope_scaling": LONGROPE | {"original_max_position_embeddings": 18}} | LONGER
    with pytest.raises(treadle.InputError, match=r"longrope.*set data\.max_length: 18"):
        treadle.train(recipe)
    recipe["data"]["max_length"] = 18
    recipe["data"]["train"] = [{"prompt": "Question", "number": number} for number in range(2)]
    assert len(treadle.train(recipe).metrics) == 1


@pytest.mark.parametrize(
    ("scaling", "warning"),
    [
        ({"rope_type": "yarn", "factor": 4.0}, "set original_max_position_embeddings"),
        (DYNAMIC, "dynamic scaling begins only beyond max_position_embeddings"),
        (YARN, None),
    ],
    ids=["yarn", "dynamic", "sound"],
)
def test_a_longer_context_that_moves_the_start_of_scaling_is_pointed_out(scaling, warning, recipe_with, capsys):
    with treadle.Trainer(recipe_with({"rope_scaling": scaling} | LONGER)):
        printed = " ".join("".join(capsys.readouterr()).split())
    assert warning in printed if warning else "max_position_embeddings" not in printed


def test_an_original_length_that_the_config_would_replace_is_refused(tiny_model):
    """Phi-3 keeps that length outside its RoPE parameters too, and that one wins."""
    overrides = {"rope_scaling": LONGROPE}
    with pytest.raises(treadle.InputError, match=r"set model\.config\.original_max_position_embeddings: 16 as well"):
        read_config(tiny_model("phi3"), False, overrides)
    config = read_config(tiny_model("phi3"), False, overrides | {"original_max_position_embeddings": ORIGINAL})
    assert config.rope_parameters["original_max_position_embeddings"] == ORIGINAL
