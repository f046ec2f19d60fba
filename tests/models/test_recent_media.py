"""Gemma, Mistral 3, Llama 4, GLM-4V, InternVL, LFM2-VL and Voxtral: their media in every objective and command."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from typer.testing import CliRunner

import families
import own_loop
import plain
import plain_media
import plain_objectives
import ranks
import tiny
import tiny_media
import tiny_recent_media
import treadle
from treadle import hub
from treadle.cli import app
from treadle.models import probe
from treadle.models.weights import source_model
from treadle.verification.checks import run_checks

FAMILIES = [family for family in tiny_recent_media.FAMILIES if family in families.FAMILIES]
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 8,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


@pytest.fixture
def recipe_for(make_recipe, media):
    def make(family, rows=None, folder=None, **sections):
        usual = {"batch": {"rows": 3}, "train": {"steps": 2}, "data": {"workers": 0}, "media": {"dir": str(media)}}
        sections = {name: usual.get(name, {}) | sections.get(name, {}) for name in usual | sections}
        return make_recipe(folder or family, rows or tiny_media.rows(family), **sections)

    return make


def pairs(family, folder):
    """The family's rows as preference pairs, and the samples that they stand for."""
    rows, samples = [], []
    for one in (tiny_media.rows(family)[index] for index in (1, 3, 2, 3)):  # each step uses every tower
        prompt, answer = one["messages"]
        answers = {"chosen": [answer], "rejected": [answer | {"content": "Bad"}]}
        rows.append(
            {name: value for name, value in one.items() if name != "messages"} | {"prompt": [prompt], **answers}
        )
        for turn in answers.values():
            inputs = plain_media.encoded(folder, one | {"messages": [prompt, *turn]})
            lists = {key: inputs.pop(key)[0].tolist() for key in ("input_ids", "labels")}
            samples.append(lists | {"media": lambda length, inputs=inputs: inputs})
    return rows, samples


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_with_a_shared_prompt_equals_a_plain_loop(family, recipe_for, tiny_model):
    rows, samples = pairs(family, tiny_model(family))
    objective = {"name": "dpo", "beta": 0.05}
    expected = plain_objectives.train(plain.load(tiny_model(family)), None, [samples[:4], samples[4:]], objective)
    found = treadle.train(recipe_for(family, rows, objective=objective, batch={"rows": 2}))
    plain.assert_same(plain.history(found.folder), expected)


@pytest.mark.parametrize(
    ("family", "attention"), [*((family, "auto") for family in FAMILIES), ("gemma3", "stock"), ("gemma4", "stock")]
)
def test_the_sampler_agrees_with_the_trainer(family, attention, make_rl, media):
    rows = [one | {"prompt": one["messages"][:-1], "messages": None} for one in tiny_media.rows(family)]
    sections = {"data": {"workers": 0}, "media": {"dir": str(media)}, "kernels": {"attention": attention}}
    metrics = treadle.train(make_rl(family, rows=rows, **sections)).metrics
    assert all(step["grad_norm"] and step["sampling/sampling_logp_difference/max"] < 1e-4 for step in metrics)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_answers_as_the_stock_model_does(family, tiny_model, media):
    folder = tiny_model(family)
    asked = tiny_media.asking(family, "What is", "")
    asked["messages"].pop()
    inputs = plain_media.encoded(folder, asked, prompt=True)
    length = inputs.pop("labels").shape[1]
    tokens = plain.load(folder).generate(**inputs, max_new_tokens=8, do_sample=False)
    expected = AutoProcessor.from_pretrained(folder).tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
    given = {kind: [media / name for name in names] for kind, names in asked.items() if kind != "messages"}
    assert (
        treadle.generate(folder, asked["messages"][0]["content"], **given, max_tokens=8, precision="fp32") == expected
    )


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes(family, shrunk, recipe_for, monkeypatch):
    if shrunk:
        monkeypatch.setattr("treadle.verification.miniature.MOST_WEIGHTS", 0)
    rows = tiny_media.rows(family)
    if family == "glm4v":  # stock transformers cannot run this one, so the check must leave it out
        rows.append(tiny_media.row("<video><image>", "Both", videos=["silent.mkv"], images=["small.png"]))
    checks = {check.name: check for check in run_checks(treadle.load_recipe(recipe_for(family, rows)))}
    assert [check for check in checks.values() if check.status == "fail"] == []
    assert checks["media"].status == "pass"


def test_verify_notices_causal_attention_within_an_image(recipe_for, monkeypatch):
    monkeypatch.setattr("treadle.data.media.processor.ProcessedMedia.visual_runs", ())
    recipe = recipe_for("gemma3", tiny_media.rows("gemma3")[:2])  # other rows, so that none comes from the cache
    assert next(check for check in run_checks(treadle.load_recipe(recipe)) if check.name == "media").status == "fail"


@pytest.mark.parametrize("family", FAMILIES)
def test_preview_and_plan(family, recipe_for, tiny_model, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe_for(family)))
    shown, planned = (
        json.loads(
            CliRunner().invoke(app, [command, str(tmp_path / "recipe.yaml"), "--json"], catch_exceptions=False).stdout
        )
        for command in ("preview", "plan")
    )
    for sample, one in zip(shown["samples"], tiny_media.rows(family), strict=False):
        expected = plain_media.encoded(tiny_model(family), one)
        length = len(sample["input_ids"])  # what follows the last target is left out
        assert sample["input_ids"] == expected["input_ids"][0, :length].tolist()
        assert sample["labels"] == expected["labels"][0, :length].tolist()
    assert planned["peak_memory_mb"] > 0


def test_each_crop_of_pan_and_scan_attends_to_itself(recipe_for, tiny_model, monkeypatch):
    rows = tiny_media.rows("gemma3")
    recipe = recipe_for("gemma3", media={"processor": PAN_AND_SCAN})
    result = treadle.train(recipe)
    assert hub.read_media(result.model).processor == PAN_AND_SCAN  # for `generate`
    stock_processor = AutoProcessor.from_pretrained(result.model)
    cropping = functools.partial(stock_processor, **PAN_AND_SCAN)
    cropping.tokenizer = stock_processor.tokenizer
    monkeypatch.setattr(plain_media, "_processor", lambda folder: cropping)
    assert len(plain_media.encoded(result.model, rows[0])["pixel_values"]) == 6
    stock = plain.load(tiny_model("gemma3"))
    plain.assert_same(plain.history(result.folder), plain_media.train(stock, result.model, [rows[:3], rows[3:]]))
    next_stage = treadle.train(recipe_for("gemma3", folder=result.model, train={"steps": 1}))
    assert next_stage.metrics[0]["tokens"] == result.metrics[0]["tokens"]


def test_a_small_gemma_4_is_causal_within_an_image(recipe_for, tiny_model):
    folder = tiny_model("gemma4", use_bidirectional_attention=None)
    steps = [tiny_media.rows("gemma4")[:3]]
    found = own_loop.train(recipe_for("gemma4", folder=folder), steps)
    plain.assert_same(found, plain_media.train(plain.load(folder), folder, steps))


def test_an_infinite_limit_of_a_clamp_is_no_divergence(recipe_for, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma4"), tmp_path / "gemma4")
    tensors = load_file(folder / "model.safetensors")
    limits = {name: torch.tensor(torch.inf) for name in tensors if name.endswith("input_max")}
    save_file(tensors | limits, folder / "model.safetensors", {"format": "pt"})
    saved = load_file(
        treadle.train(recipe_for("gemma4", folder=folder, train={"steps": 1})).model / "model.safetensors"
    )
    assert limits and all(saved[name].isinf() for name in limits)


def test_a_llama_4_run_from_before_its_towers_resumes_and_exports(recipe_for, monkeypatch):
    rows = tiny.token_rows(6)
    recipe = recipe_for("llama4", rows, train={"steps": 1})
    with monkeypatch.context() as earlier:
        earlier.setattr("treadle.hub.config.WITH_TOWERS", ())
        earlier.setattr(source_model, "_shared_skeleton", source_model._shared_skeleton.__wrapped__)  # not cached
        earlier.setattr(probe, "_probe", probe._probe.__wrapped__)
        earlier.setattr("treadle.runs.checkpoint.format.Checkpoint.named_for", lambda self, model_type: self)
        old = treadle.train(recipe)
        weights = load_file(old.model / "model.safetensors")
    exported = load_file(treadle.export(old.folder, old.folder.parent / "again") / "model.safetensors")
    plain.assert_close(exported, weights, 0)
    resumed = treadle.train(recipe | {"train": recipe["train"] | {"steps": 2}})
    assert resumed.metrics[1]["loss"] == pytest.approx(treadle.train(recipe_for("llama4", rows)).metrics[1]["loss"])


def test_no_token_is_added_to_gemma_3n(recipe_for):
    with pytest.raises(treadle.InputError, match="cannot add a token to this model"):
        treadle.train(recipe_for("gemma3n", data={"add_tokens": ["<new>"]}))


def test_other_layouts_give_one_process_its_result(recipe_for):
    cases = [
        ("gemma3", {"tensor": 2}, {}),
        ("gemma4", {"shard": 2}, {"optimizer": {"name": "muon"}, "train": {"recompute": "tiled"}}),
        ("voxtral", {"replicate": 2}, {"lora": {"rank": 2}, "towers": {"freeze": ["audio"]}}),
    ]
    runs = ranks.run(2, ranks.train_each, [recipe_for(f, parallel=layout, **more) for f, layout, more in cases])[0]
    for run, (family, _, more) in zip(runs, cases, strict=True):
        plain.assert_same(plain.history(run), plain.history(treadle.train(recipe_for(family, **more)).folder))
