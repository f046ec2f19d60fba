"""Diffusion's vectors, and its training through `treadle.train` against a dense, untrimmed oracle."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel

import plain
import plain_diffusion
import ranks
import tiny
import treadle
from plain_diffusion import MASK
from treadle.cli import main
from treadle.data.packing import pack as packing
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.head import LogitTransform, ReferenceHead
from treadle.kernels.layout import AttentionLayout
from treadle.objectives.diffusion import Diffusion
from treadle.objectives.noise import Draw, Noise
from treadle.parallel import devices
from treadle.recipe.objectives.diffusion import DiffusionSettings
from treadle.training.inputs.run_data import RunData

pytestmark = pytest.mark.llama_layers(2)

CONFIDENT = {"block_size": 4, "confidence_loss": 2.0}


def noise(**settings):
    return Noise(DiffusionSettings(name="diffusion", **settings), 0, MASK, 2, 64)


def rows(count=15):
    """Few kinds of token, so that some targets are soon predicted right and the confidence loss has work."""
    draw, made = random.Random(0), []
    for row in tiny.token_rows(count):
        start = row["labels"].count(-100)
        response = [draw.choice([2, 2, 7]) for _ in row["labels"][start:]]
        made.append({"input_ids": row["input_ids"][:start] + response, "labels": [-100] * start + response})
    return made


def test_the_vector_of_the_mask():
    blocks = torch.tensor([1, 1, 3, 3, 5, 5, 0, 0, 2, 2, 4, 4])
    (mask,) = AttentionLayout.of([12], blocks=blocks).block_masks(torch.float32)
    lines = ["".join(str(int(value == 0)) for value in row) for row in mask[::2].tolist()]
    assert lines == ["110000000000", "001100110000", "000011111100", "000000110000", "000000111100", "000000111111"]
    pack = Pack.of([[noise(block_size=2).laid_out(Draw(np.arange(6), 3, np.arange(6) > 3, 0.5, 1))]])
    assert pack.positions.tolist() == [0, 1, 2, 3, 2, 3, 4, 5]
    assert (pack.layout.block_masks(torch.float32)[0] == 0).sum() == 32


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("normalisation", "expected"), [("sample", 0.608393), ("token", 0.708787), ("elbo", 0.734262)])
def test_the_vectors_of_the_losses(normalisation, expected, chunked):
    source = noise(block_size=None, normalisation=normalisation, confidence_loss=2)
    draws = [([9, 0, 1, 1, 9, 9], [1, 2, 3], 0.5), ([9, 2, 9, 9], [1], 0.4)]
    samples = [source.laid_out(Draw(np.array(t), 1, np.isin(range(len(t)), at), rate, 1)) for t, at, rate in draws]
    logits = torch.tensor(
        [[2, 0, 0], [0, 1, 3], [0, 4, -1e30 if chunked else -torch.inf], [1, 0, 2]], requires_grad=True
    )
    pack, objective = Pack.of([[sample] for sample in samples]), Diffusion(source.settings)
    head = (
        ChunkedHead(logits, pack.targets, torch.eye(3), None, LogitTransform())
        if chunked
        else ReferenceHead(logits, pack.targets)
    )
    sums = objective.terms(pack, head)
    terms = {name: sums[name] / divisor for name, divisor in objective.divisors(samples).items()}
    assert [term.item() for term in terms.values()] == pytest.approx([expected, 2 * 0.605115], abs=1e-6)
    assert torch.autograd.grad(sum(terms.values()), logits)[0].isfinite().all()


def test_fills_and_noise():
    sample = Sample.from_labels(range(10, 22), [0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0])
    for fill, length in (("block", 16), ("max_length", 64)):
        filled = noise(block_size=4, fill=fill).prepare(sample)
        assert filled.labels == [-100] * 7 + [17, 18, 19, 20, 21] + [2] * (length - 12)
    pairs = [noise(complementary=True).draws(filled, epoch, index) for epoch in (0, 1, None) for index in range(100)]
    assert len({pair[0].masked.tobytes() for pair in pairs}) == 300
    assert all((a.masked ^ b.masked).tolist() == [False] * 7 + [True] * 57 and a.rate + b.rate == 1 for a, b in pairs)
    rates, shares = zip(*((draw.rate, draw.masked.sum() / 57) for draw, _ in pairs), strict=True)
    assert 0.3 <= min(rates) < 0.32 < 0.78 < max(rates) <= 0.8
    assert np.polyfit(rates, shares, 1) == pytest.approx([1, 0], abs=0.08)


@pytest.fixture
def diffuse(make_recipe):
    def make(model, objective, **sections):
        data = {"max_length": 40, **sections.pop("data", {})}
        return make_recipe(model, rows(), objective={"name": "diffusion", **objective}, data=data, **sections)

    return make


def expected_of(model, recipe):
    data = RunData.read(treadle.load_recipe(recipe))
    draws = [data.transform.draws(sample, 0, index) for index, sample in enumerate(data.train.samples)]
    steps = [
        [
            (d.tokens.tolist(), np.flatnonzero(d.masked).tolist(), d.start, d.rate)
            for row in draws[at : at + 5]
            for d in row
        ]
        for at in (0, 5, 10)
    ]
    return plain_diffusion.train(model, steps, **recipe["objective"])


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        ("llama", {**CONFIDENT, "shift": True}),
        ("qwen3", {**CONFIDENT, "normalisation": "elbo", "complementary": True, "confidence_temperature": 0.5}),
        ("qwen2", {"block_size": 8, "normalisation": "token", "fill": "max_length", "noise_low": 0, "noise_high": 0.1}),
        ("qwen2", {"block_size": None}),
        ("gpt2", {"block_size": None, "shift": True}),
        ("gemma2", {"block_size": 1, "shift": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", [256, 8])
def test_training_equals_the_dense_oracle(family, objective, tile, diffuse, tiny_model, monkeypatch):
    monkeypatch.setattr(packing, "TILE", tile)
    folder = tiny_model(family, **({"sliding_window": 64} if family == "gemma2" else {}))
    recipe = diffuse(folder, objective, batch={"micro_tokens": 640 if tile == 256 else 90})
    result = treadle.train(recipe)
    plain.assert_same(
        plain.history(result.folder), expected_of(plain_diffusion.with_mask_row(plain.load(folder)), recipe)
    )
    assert "confidence_loss" not in objective or result.metrics[-1]["loss/confidence"] > 0

    exported = plain.load(result.model)
    plain.assert_close(plain.saved(result.folder, 3, "model/"), dict(exported.named_parameters()), 0)
    stored = json.loads((result.model / "diffusion.json").read_text())
    assert (stored["block_size"], stored["shift"], stored["mask_token_id"]) == (
        objective["block_size"],
        "shift" in objective,
        MASK,
    )


@pytest.mark.parametrize(
    "layout",
    [{}, {"shard": 2}, {"sequence": 2}, {"sequence": 4}, {"expert": 2}, {"tensor": 2}, {"pipeline": 2}],
    ids=str,
)
def test_llada2_on_every_layout(layout, diffuse, llada2):
    recipe = diffuse(llada2, CONFIDENT, parallel=layout)
    seen = ranks.train(max(layout.values(), default=1), recipe, ranks.observed)
    run, expected = recipe["output"]["dir"], expected_of(plain_diffusion.load_llada2(llada2), recipe)
    plain.assert_same(plain.history(run), expected)
    assert plain.metrics(run)[-1]["loss/confidence"] > 0
    if size := layout.get("sequence"):
        lengths = [[shape[1] for shape in rank["Embedding"]] for rank in seen]
        assert lengths == [[-(-row["tokens"] // size) for row in plain.metrics(run)]] * size
    if "expert" in layout:
        pieces = plain.pieces(run, 3)["exp_avg/model.layers.1.mlp.experts.down_proj"]
        assert [(at[0], len(part)) for _, at, part in pieces] == [(0, 6), (6, 6)]


@pytest.mark.parametrize(("family", "layout"), [("llama", {"pipeline": 2}), ("qwen2", {"shard": 2})], ids=str)
def test_under_lora_the_new_rows_are_trained_resumed_and_exported(family, layout, diffuse, tiny_model, tmp_path):
    recipe = diffuse(family, {**CONFIDENT, "shift": True}, lora={"rank": 4})
    result, split = treadle.train(recipe), diffuse(family, recipe["objective"], lora={"rank": 4}, parallel=layout)
    ranks.train(2, split)
    plain.assert_same(plain.history(split["output"]["dir"]), plain.history(result.folder))
    again = shutil.copytree(result.folder, tmp_path / "again", ignore=shutil.ignore_patterns("step-[23]", "model"))
    plain.assert_identical(treadle.train(recipe, [f"output.dir={again}"]).folder, result.folder)

    base = plain_diffusion.with_mask_row(plain.load(tiny_model(family)))
    before, tokens = base.get_input_embeddings().weight.detach().clone(), torch.tensor([[5, MASK, 9, MASK]])
    merged = plain.load(treadle.export(result.folder, tmp_path / "merged", merge=True))
    untrained = [[2]] if family == "llama" else []  # its head is tied, so the stop token has the padding's zero row
    assert (merged.get_input_embeddings().weight != before).any(1).nonzero().tolist() == [*untrained, [MASK]]
    adapted = PeftModel.from_pretrained(base, result.model)
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, rtol=1e-5, atol=1e-5)
    models = result.folder, tmp_path / "merged"
    assert len({treadle.generate(model, "Hi", max_tokens=9, precision="fp32") for model in models}) == 1


def test_a_mask_token_inside_the_embedding_does_not_grow_it(diffuse, tiny_model):
    folder = tiny_model("phi", vocab_size=270)
    result = treadle.train(diffuse(folder, CONFIDENT, optimizer={"lr": 0}, train={"steps": 1}))
    before, after = plain.load(folder).state_dict(), plain.load(result.model).state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        before[name][MASK] = before[name].mean(0)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("experts", ["grouped", "reference"])
def test_idle_experts_get_a_zero_gradient_and_a_step_without_targets_runs(experts, make_recipe, llada2):
    objective = {"name": "diffusion", "block_size": 2, "noise_low": 0.2, "noise_high": 0.2}
    one = [{"input_ids": [5, 6], "labels": [-100, 6]}] * 6
    recipe = make_recipe(
        llada2,
        one,
        objective=objective,
        batch={"rows": 1},
        kernels={"experts": experts},
        train={"steps": 6},
        parallel={"expert": 2},
    )
    ranks.train(2, recipe)
    found = plain.metrics(recipe["output"]["dir"])
    assert {(row["trained_tokens"] > 0, row["grad_norm"] > 0) for row in found} == {(True, True), (False, False)}
    first = next(row["step"] for row in found if row["trained_tokens"])
    moments = plain.saved(recipe["output"]["dir"], first, "exp_avg/")["model.layers.1.mlp.experts.down_proj"]
    assert 2 <= moments.flatten(1).any(1).sum() <= 6


def test_masks_are_built_once_for_all_layers_and_serve_an_unchanged_layout(make_recipe, monkeypatch):
    masks, block_masks = [], AttentionLayout.block_masks
    monkeypatch.setattr(
        AttentionLayout, "block_masks", lambda self, dtype: masks.append(block_masks(self, dtype)) or masks[-1]
    )
    treadle.train(
        make_recipe(
            rows=rows()[:1] * 10 + rows()[:5], objective={"name": "diffusion", "block_size": 4, "noise_low": 0.8}
        )
    )
    # Two equal steps and another. Each has five rows, in two layers; equal rows also have the start that they share.
    assert [sum(found is first for found in masks) for first in (masks[0], masks[-1])] == [2 * 6 * 2, 5 * 2]


def test_a_weight_without_a_gradient_is_named(diffuse, monkeypatch):
    monkeypatch.setattr("treadle.kernels.elementwise.swiglu", lambda gate, up: up)
    with pytest.raises(treadle.TreadleError, match=r"^model\.layers\.0\.mlp\.gate_proj\.weight got no gradient"):
        treadle.train(diffuse("qwen2", CONFIDENT) | {"kernels": {"swiglu": "fused"}})


def test_whether_a_device_is_there_is_a_plain_boolean():
    assert {type(devices._present(kind)) for kind in ("cpu", "cuda", "npu", "mps")} == {bool}


def test_preview_shows_the_noise_that_is_trained_and_only_the_last_answer(make_recipe, tmp_path, capsys):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["a", "bb", "c", "dddddd"], strict=True)
    ]
    recipe = make_recipe(
        rows=[{"messages": turns}], objective={"name": "diffusion", "block_size": 8}, train={"steps": 1}
    )
    (path := tmp_path / "job.yaml").write_text(json.dumps(recipe))
    shown = []
    for options in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["preview", str(path), *options])
        shown.append(capsys.readouterr().out)
    (sample,) = json.loads(shown[1])["samples"]
    assert (
        "bb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n[[dddddd<|im_end|>\n<|im_end|>" in shown[0]
    )
    assert (
        shown[0].count("<|mask|>")
        == sample["noisy_ids"].count(MASK)
        == treadle.train(recipe).metrics[0]["trained_tokens"]
        > 0
    )


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", ["data.max_length=42"], "multiple of objective.block_size"),
        ("llama", ["kernels.attention=varlen"], "cannot express"),
        ("llama", ["objective.normalisation=elbo", "objective.noise_low=0"], "noise_low must be above 0"),
        ("llama", ["objective.noise_low=0.9"], "noise_high must be"),
        ("llama", ["objective.mask_token=<|im_end|>"], "is a stop token"),
        ("llama", ["objective.mask_token='%'"], r"row \d+: it holds %, which is objective\.mask_token"),
        ("mistral", [], "sliding window or chunk, 4"),
        (
            "mistral",
            ["objective.block_size=null", "data.max_length=8", "data.overlong=truncate"],
            "sliding window or chunk, 4",
        ),
        ("falcon", [], "needs a model that can be packed"),
        ("lfm2", [], "recurrent layers cannot"),
    ],
)
def test_what_cannot_work_is_refused(family, overrides, message, diffuse):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(diffuse(family, CONFIDENT), overrides)


def test_only_the_positions_of_one_copy_count_against_a_models_limit(diffuse, tiny_model):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = tiny.save(
        tiny.build("qwen2", max_position_embeddings=40, rope_parameters=rope), tiny_model("qwen2").with_name("dynamic")
    )
    assert treadle.train(diffuse(folder, CONFIDENT, train={"steps": 1})).metrics[0]["grad_norm"] > 0
    run = treadle.train(diffuse(tiny_model("gpt2", max_position_embeddings=60), {"block_size": 8}, optimizer={"lr": 0}))
    assert 0 < len(treadle.generate(run.folder, "Hi", threshold=0)) <= 56


def test_an_export_is_trained_on_only_as_it_was_made(diffuse, tmp_path):
    folder = treadle.train(diffuse("llama", {**CONFIDENT, "shift": True})).model
    with pytest.raises(treadle.InputError, match=r"objective\.shift: .* was trained with true"):
        treadle.train(diffuse(folder, CONFIDENT))
    recipe = diffuse(folder, {**CONFIDENT, "shift": True})
    recipe["data"]["eval"] = str(shutil.copyfile(recipe["data"]["train"], tmp_path / "eval.jsonl"))
    result = treadle.train(recipe)
    plain.assert_same(plain.history(result.folder), expected_of(plain.load(folder), recipe))
    assert 0 < result.metrics[-1]["eval/accuracy"] < 1
