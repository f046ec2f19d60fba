"""Models that see and hear, and hybrid ones, with the other features. `test_families.py` has supervised tuning."""

import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import plain
import plain_media
import plain_objectives
import ranks
import tiny
import tiny_media
import treadle
from tiny_media import row
from treadle.verification.checks import run_checks


@pytest.fixture
def recipe_for(make_recipe, media):
    def make(family, rows=None, **sections):
        usual = {"batch": {"rows": 3}, "train": {"steps": 2}, "data": {"workers": 0}, "media": {"dir": str(media)}}
        sections = {name: usual.get(name, {}) | sections.get(name, {}) for name in usual | sections}
        return make_recipe(family, rows or tiny_media.rows(family), **sections)

    return make


def part_of(name):
    kinds = {"projector": r"merger|connector|audio_tower\.proj", "vision": "vis", "audio": "audio"}
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, name)), "language")


def moved(source, result):
    before, after = (load_file(folder / "model.safetensors") for folder in (source, result))
    return {name: after[name] - before[name] for name in before}


@pytest.mark.parametrize(
    ("family", "freeze", "trained"),
    [
        ("qwen3_vl", ["vision"], {"projector", "language"}),
        ("idefics3", True, {"language"}),
        ("qwen2_5_omni", ["audio", "projector"], {"vision", "language"}),
    ],
)
def test_frozen_towers_stay_as_they_were(family, freeze, trained, recipe_for, tiny_model):
    rows = tiny_media.rows(family)[1:4] * 2  # the second step finds the frozen towers' results kept
    result, stock = treadle.train(recipe_for(family, rows, towers={"freeze": freeze})), plain.load(tiny_model(family))
    for name, weight in stock.named_parameters():
        weight.requires_grad_(part_of(name) in trained)
    plain.assert_same(plain.history(result.folder), plain_media.train(stock, tiny_model(family), [rows[:3], rows[3:]]))
    assert {part_of(name) for name, step in moved(tiny_model(family), result.model).items() if step.any()} == trained


def test_towers_have_their_own_rate(recipe_for, tiny_model):
    usual, slow = (
        moved(tiny_model("qwen2_vl"), treadle.train(recipe_for("qwen2_vl", train={"steps": 1}, towers=towers)).model)
        for towers in ({}, {"lr": plain.ADAM["lr"] / 4})
    )
    plain.assert_close(slow, {n: step / (1 if part_of(n) == "language" else 4) for n, step in usual.items()}, 1e-3)


def test_adapters_on_the_towers_alone_learn_also_with_recomputation(recipe_for):
    kept, again = (
        plain.history(
            treadle.train(recipe_for("qwen2_vl", lora={"targets": "towers"}, train={"recompute": how})).folder
        )
        for how in ("none", "full")
    )
    plain.assert_same(again, kept)
    assert all("visual" in name and grad.any() for name, grad in again.grads[1].items())


def test_a_lora_target_that_matches_nothing_is_an_error(recipe_for):
    for targets, more in [(["q_proj", "experts"], {}), (["towers"], {"towers": {"freeze": True}}), (["qkvv"], {})]:
        with pytest.raises(treadle.InputError, match=rf"lora\.targets.*{targets[-1]}"):
            treadle.train(recipe_for("qwen2_vl", lora={"targets": targets}, **more))


def judged(folder, name):
    """Six rows, most with images, and the samples that they stand for."""
    rows, samples = [], []
    for number, images in enumerate([["wide.png"], [], ["tall.png", "small.png"], ["other.png"], ["wide.png"], []]):
        asked = row("<image>" * len(images) + "What?", **({"images": images} if images else {}))
        answers = {"completion": f"A{number}"} if name == "kto" else {"chosen": f"Good {number}", "rejected": "Bad"}
        turns = {key: [{"role": "assistant", "content": text}] for key, text in answers.items()}
        label = {"label": number % 3 > 0} if name == "kto" else {}
        rows.append({"prompt": asked["messages"], "images": images, **turns, **label})
        for turn in turns.values():
            inputs = plain_media.encoded(folder, asked | {"messages": asked["messages"] + turn})
            lists = {key: inputs.pop(key)[0, :-1].tolist() for key in ("input_ids", "labels")}  # not the last line end

            def seen(length, inputs=inputs):
                each = {k: F.pad(v, (0, length - v.shape[1])) for k, v in inputs.items() if k == "mm_token_type_ids"}
                return {key: value for key, value in inputs.items() if key != "attention_mask"} | each

            samples.append(lists | {"media": seen, "good": number % 3 > 0})
    return rows, samples


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        ("qwen3_vl", {"name": "dpo", "beta": 0.05}),
        ("qwen3_5", {"name": "ipo", "cache_reference": True}),
        ("idefics3", {"name": "simpo", "beta": 0.1}),
        ("qwen2_5_vl", {"name": "orpo"}),
        ("qwen2_vl", {"name": "kto", "undesirable_weight": 0.2}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["name"],
)
def test_preferences_on_images_equal_a_plain_loop(family, objective, recipe_for, tiny_model):
    rows, samples = judged(tiny_model(family), objective["name"])
    steps = [samples[: len(samples) // 2], samples[len(samples) // 2 :]]
    expected = plain_objectives.train(plain.load(tiny_model(family)), None, steps, objective)
    layout = {"sequence": 2} if objective["name"] in ("dpo", "ipo") else {"shard": 2}
    runs = ranks.run(2, ranks.train_each, [recipe_for(family, rows, objective=objective, parallel=layout)])[0]
    for run in (treadle.train(recipe_for(family, rows, objective=objective)).folder, *runs):
        plain.assert_same(plain.history(run), expected)


def test_a_pairs_image_is_computed_once_also_under_lora(recipe_for, tiny_model):
    rows, seen = judged(tiny_model("qwen2_vl"), "dpo")[0], []

    def note(module, inputs):
        seen.extend([torch.is_grad_enabled()] * (type(module).__name__ == "PatchEmbed"))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        result = treadle.train(recipe_for("qwen2_vl", rows, objective={"name": "dpo"}, lora={"rank": 2}))
    assert result.metrics[0]["loss"] == pytest.approx(0.693147, rel=1e-5) != result.metrics[1]["loss"]
    assert sum(seen) == sum(len(one["images"]) for one in rows)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "idefics3", "qwen2_5_omni"])
def test_the_sampler_agrees_with_the_trainer(family, make_rl, media):
    rows = [one | {"prompt": one["messages"][:-1], "messages": None} for one in tiny_media.rows(family)]
    sections = {"data": {"workers": 0}, "media": {"dir": str(media)}}
    metrics = treadle.train(make_rl(family, rows=rows, **sections)).metrics
    assert all(step["grad_norm"] and step["sampling/sampling_logp_difference/max"] < 1e-4 for step in metrics)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe", "idefics3"])
def test_generate_and_eval_answer_as_the_stock_model_does(family, recipe_for, media, tmp_path):
    held_out = row("And <image>?", "So", images=[str(media / "tall.png")])
    data = {"eval": str(tiny.write_rows(tmp_path / "eval.jsonl", [held_out]))}
    result = treadle.train(recipe_for(family, data=data, eval={"generate": True, "max_tokens": 8}))
    inputs = plain_media.encoded(result.model, row("And <image>?", images=["tall.png"]), prompt=True)
    tokens = plain.load(result.model).generate(**inputs | {"labels": None}, max_new_tokens=8, do_sample=False)
    expected = tiny_media.processor(family).decode(tokens[0, inputs["labels"].shape[1] :], skip_special_tokens=True)
    assert (
        treadle.generate(result.folder, "And <image>?", images=[media / "tall.png"], max_tokens=8, precision="fp32")
        == expected
    )
    assert json.loads((result.folder / "generated_predictions.jsonl").read_text())["predict"] == expected


def test_other_layouts_and_muon_give_one_process_its_result(recipe_for):
    muon = {"name": "muon", "qk_clip": 0.5}
    # The gradient of the decay's projection is small, and rounds by 1e-5. Muon would scale that up to the weight's
    # size, and a LoRA B that starts at zero is nothing but its gradients. So it gets neither.
    hybrid = muon | {"muon": {"exclude": ["in_proj_a"]}}
    targets = ["qkv", "linear_fc1", "in_proj_qkv", "out_proj", "q_proj", "down_proj"]
    cases = [
        ("qwen2_vl" if tiny.OLDEST else "qwen3_vl", {"tensor": 2}, {}),
        ("qwen3_5", {"replicate": 2}, {"lora": {"rank": 2, "targets": targets}}),
        ("qwen2_5_vl", {"shard": 2}, {"optimizer": muon}),
        ("qwen3_5_moe", {"sequence": 2, "expert": 2}, {"optimizer": hybrid}),
    ]
    runs = ranks.run(2, ranks.train_each, [recipe_for(f, parallel=layout, **more) for f, layout, more in cases])[0]
    for run, (family, _, more) in zip(runs, cases, strict=True):
        plain.assert_same(plain.history(run), plain.history(treadle.train(recipe_for(family, **more)).folder))


@pytest.mark.parametrize("fault", [False, True])
def test_verify_checks_the_rows_media(recipe_for, monkeypatch, fault):
    if fault:  # images keep the positions of text
        monkeypatch.setattr("treadle.models.towers.Towers._axes", lambda self, spots, window: torch.zeros(3, 1))
    checks = run_checks(treadle.load_recipe(recipe_for("qwen3_vl")))
    if fault:
        assert next(check for check in checks if check.name == "media").status == "fail"
    else:
        assert {check.name for check in checks if check.status != "pass"} == {"parallel", "sampler", "merge"}


@pytest.mark.skipif(tiny.OLDEST, reason="its image processors need it")
def test_images_need_no_torchvision(recipe_for):
    code = (
        "import json, sys; sys.modules['torchvision'] = None; import treadle\n"
        "for recipe in json.loads(sys.argv[1]): print('found', treadle.train(recipe).metrics[0]['loss'])"
    )
    rows = [row("<image>What?", "Noise", images=["wide.png"])]
    recipes = [recipe_for(family, rows, train={"steps": 1}) for family in ("qwen2_vl", "idefics3")]
    done = subprocess.run([sys.executable, "-c", code, json.dumps(recipes)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    here = [treadle.train(recipe_for(f, rows, train={"steps": 1})).metrics[0]["loss"] for f in ("qwen2_vl", "idefics3")]
    assert list(map(float, re.findall("^found (.*)", done.stdout, re.M))) == pytest.approx(here, rel=0.01)
