"""An adapter's folder as a model's name: the run starts from what stock PEFT computes with it."""

import importlib
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import plain
import ranks
import tiny
import tiny_media
import treadle
from treadle.models.lora.adapter_files import PEFT
from treadle.models.lora.init_adapter import InitAdapter
from treadle.sampling.loading import load_model
from treadle.training.inputs import hub_adapters

pytestmark = pytest.mark.llama_layers(2)

ROWS = tiny.token_rows(5)
ONE_STEP = {"steps": 1}


def resized(base, rows):
    model = plain.load(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def peft_adapter(base, folder, rows=None, **options):
    """Save an adapter that has moved from its first values, with all that PEFT saves by default."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], **options}
    model = get_peft_model(resized(base, rows), LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def loss_of(model, rows=ROWS):
    return model(**plain.padded(rows)).loss.item()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": r".*layers\.1\..*(q|up)_proj", "use_rslora": True}),
        ("qwen2", {"use_dora": True, "modules_to_save": ["norm", "lm_head"]}),
        ("qwen2", {"init_lora_weights": "pissa"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),  # PEFT trains the tied weights apart
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("phi", {"target_modules": ["lm_head"]}),
        ("llama", {"trainable_token_indices": [9, 5]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("sections", [{}, {"lora": {}}], ids=["merged", "trained further"])
def test_the_run_starts_from_the_adapted_model(family, options, sections, make_recipe, tiny_model, tmp_path):
    base = tiny_model(family)
    adapter = peft_adapter(base, tmp_path / "adapter", **options)
    result = treadle.train(make_recipe(adapter, ROWS, train={"steps": 2}, moe={"balance_loss": 0}, **sections))
    assert result.metrics[0]["loss"] == pytest.approx(loss_of(plain.with_adapter(base, adapter)), rel=1e-5)
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    exported = plain.with_adapter(base, first) if sections else plain.load(first)
    assert loss_of(exported) == pytest.approx(result.metrics[1]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"trainable_token_indices": [7]}),
        ("qwen2", {"trainable_token_indices": [7]}),
    ],
    ids=str,
)
def test_an_adapter_that_peft_saved_after_adding_a_token(family, options, make_recipe, tiny_model, tmp_path):
    base = tiny_model(family)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<cue>"])
    size = len(tokenizer)
    adapter = peft_adapter(base, tmp_path / "adapter", rows=size, **options)
    tokenizer.save_pretrained(adapter)
    rows = [{"input_ids": [5, size - 1, 7, size - 1], "labels": [5, size - 1, 7, size - 1]}] * 5
    expected = loss_of(PeftModel.from_pretrained(resized(base, size), adapter), rows)
    treadle.generate(adapter, "Hi", max_tokens=1)
    for sections in ({}, {"lora": {}}):
        result = treadle.train(make_recipe(adapter, rows, train={"steps": 2}, **sections))
        assert result.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    exported = PeftModel.from_pretrained(resized(base, size), first)
    assert loss_of(exported, rows) == pytest.approx(result.metrics[1]["loss"], rel=1e-5)


@pytest.mark.parametrize("rows", [256, 320], ids=["shrunk", "padded"])
def test_generate_resizes_the_base_as_the_adapters_training_did(rows, tiny_model, tmp_path):
    base = tiny_model("llama")
    adapter = peft_adapter(base, tmp_path / "adapter", rows=rows, modules_to_save=["embed_tokens", "lm_head"])
    head = load_model(adapter, False, torch.device("cpu"), "fp32").model.get_output_embeddings()
    assert torch.equal(head.weight, load_file(adapter / "adapter_model.safetensors")[f"{PEFT}lm_head.weight"])
    treadle.generate(adapter, "Hi", max_tokens=2)


def test_a_run_exports_after_its_merged_adapter_has_moved_but_not_after_a_change(make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    result = treadle.train(make_recipe(adapter, ROWS, train=ONE_STEP))
    moved = adapter.rename(tmp_path / "moved")
    again = treadle.export(result.folder, tmp_path / "again", model=moved)
    assert loss_of(plain.load(again)) == loss_of(plain.load(result.model))
    edit_config(moved, lora_alpha=3)
    with pytest.raises(treadle.InputError, match="no longer the model that this run started from"):
        treadle.export(result.folder, tmp_path / "changed", model=moved)


@pytest.mark.parametrize(("weights", "is_adapter"), [("adapter_model.safetensors", True), ("model.safetensors", False)])
def test_an_adapter_on_the_hub_may_have_a_models_config_too(weights, is_adapter, tmp_path, monkeypatch):
    download = importlib.import_module("treadle.hub.download")
    snapshot = download._Snapshot(tmp_path, ["config.json", "adapter_config.json", weights])
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(download, "_snapshot", lambda name, revision: snapshot)
    monkeypatch.setattr(download, "_download_files", lambda name, snapshot, files: None)
    monkeypatch.setattr(hub_adapters, "_has_adapter_config", lambda name, revision: True)
    assert hub_adapters.download_adapter("some/adapter", None) == (tmp_path if is_adapter else None)


@pytest.mark.parametrize(
    "change",
    [
        {"r": "4"},
        {"lora_alpha": None},
        {"use_rslora": "false"},
        {"rank_pattern": ["q_proj"]},
        {"alpha_pattern": {"(": 2}},
        {"modules_to_save": "lm_head"},
        {"trainable_token_indices": ["<cue>"]},
        {"loftq_config": {"loftq_iter": "2"}},
    ],
    ids=str,
)
def test_a_bad_value_in_its_config_is_named(change, make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    edit_config(adapter, **change)
    message = rf"adapter_config\.json has {min(change)}: "
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe(adapter))
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe("qwen2", lora={"init": str(adapter)}))
    with pytest.raises(treadle.InputError, match=message):
        treadle.generate(adapter, "Hi")


@pytest.mark.parametrize("change", [{"r": 5}, {"target_modules": 5}, {"peft_type": "LORRA"}], ids=str)
def test_generate_explains_what_peft_refuses(change, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    edit_config(adapter, **change)
    with pytest.raises(treadle.InputError, match=r"PEFT cannot follow|size mismatch"):
        treadle.generate(adapter, "Hi")


def test_a_run_that_began_with_the_ends_tied_resumes_so(make_recipe, tiny_model, tmp_path, monkeypatch):
    adapter = peft_adapter(tiny_model("llama"), tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    recipe, unbroken = (make_recipe(adapter, ROWS, lora={}, train={"steps": 2}) for _ in range(2))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(InitAdapter, "unties", lambda self, model: False)
        expected = treadle.train(unbroken).metrics[1]["loss"]
        treadle.train(recipe, callbacks=[lambda row: "stop"])
    assert treadle.train(recipe).metrics[1]["loss"] == expected


def test_a_larger_rank_and_more_targets_are_added_to_it(make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    lora = {"rank": 6, "alpha": 5, "targets": ["up_proj"]}
    result = treadle.train(make_recipe(adapter, ROWS, lora=lora, train=ONE_STEP))
    expected = loss_of(plain.with_adapter(tiny_model("qwen2"), adapter))
    assert result.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)
    trained = {name: weight for name, weight in plain.saved(result.folder, 1, "model/").items() if "lora_B" in name}
    assert {name.split(".")[-3] for name in trained} == {"q_proj", "down_proj", "up_proj"}
    assert all(weight.shape[1] == 6 and weight.any(0).all() for weight in trained.values())


@pytest.mark.parametrize("sections", [{}, {"lora": {}}], ids=["merged", "trained further"])
def test_it_brings_its_tokens_template_config_and_quantisation(sections, make_recipe, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A <cue> B"}]}] * 5
    template = tiny.CHATML.replace("m['role']", "m['role'].upper()").replace("assistant", "ASSISTANT")
    first_stage = make_recipe(
        "llama",
        rows,
        lora={"rank": 2, "quantize": "nf4"},
        data={"add_tokens": ["<cue>"], "chat_template": template},
        train={"steps": 2},
    )
    result = treadle.train(first_stage, ["model.config.rope_theta=50.0"])
    adapter = treadle.export(result.folder, tmp_path / "adapter", step=1)
    recipe = make_recipe(adapter, rows, train=ONE_STEP, **sections)
    (row,) = treadle.train(recipe).metrics
    assert row["tokens"] == result.metrics[1]["tokens"]
    assert row["loss"] == pytest.approx(result.metrics[1]["loss"], rel=1e-5)


def test_the_merge_is_split_over_ranks_and_a_resume_notices_another_adapter(make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter", use_dora=True)
    recipe = make_recipe(adapter, ROWS, train=ONE_STEP, parallel={"tensor": 2})
    ranks.train(2, recipe)
    (row,) = plain.metrics(recipe["output"]["dir"])
    assert row["loss"] == pytest.approx(loss_of(plain.with_adapter(tiny_model("qwen2"), adapter)), rel=1e-5)
    peft_adapter(tiny_model("qwen2"), adapter, use_dora=True)
    with pytest.raises(treadle.InputError, match=r"model\.name"):
        treadle.train(recipe, ["parallel.tensor=1", "train.steps=2"])


def test_a_teacher_may_be_an_adapter(make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("qwen2"), tmp_path / "adapter")
    merged = PeftModel.from_pretrained(plain.load(tiny_model("qwen2")), adapter).merge_and_unload()
    teachers = (adapter, tiny.save(merged, tmp_path / "merged"))
    recipes = [make_recipe("qwen2", objective={"name": "distill", "teacher": str(t)}, train=ONE_STEP) for t in teachers]
    found, expected = (treadle.train(recipe).metrics[0]["loss"] for recipe in recipes)
    assert found == pytest.approx(expected, rel=1e-4)


def test_adapters_on_towers_stay_when_the_next_stage_has_only_text(make_recipe, media):
    sections = {
        "media": {"dir": str(media)},
        "data": {"workers": 0},
        "train": ONE_STEP,
        "optimizer": {"weight_decay": 0},
    }
    first = treadle.train(make_recipe("idefics3", tiny_media.rows("idefics3"), lora={"rank": 2}, **sections))
    second = treadle.train(make_recipe(first.model, [tiny_media.row("Hi", "Yes")], lora={}, **sections))
    before, after = (plain.saved(run.folder, 1, "model/") for run in (first, second))
    towers = [name for name in before if "vision" in name]
    assert towers
    assert all(torch.equal(before[name], after[name]) for name in towers)


@pytest.mark.parametrize(
    ("family", "now", "earlier"),
    [
        ("qwen3_5", "model.language_model.", "model."),  # the decoder's own class
        ("llama4", "language_model.model.", "model."),
        ("gemma3", "model.language_model.", "language_model.model."),  # transformers 4
    ],
)
def test_an_adapter_of_another_class_of_the_model_finds_its_layers(family, now, earlier, make_recipe, tmp_path):
    sections = {"lora": {"rank": 2, "targets": ["up_proj"]}, "optimizer": {"lr": 0.3}, "train": ONE_STEP}
    own = treadle.train(make_recipe(family, [tiny_media.row("Hi", "Yes")], **sections)).model
    other = shutil.copytree(own, tmp_path / "other")
    tensors = load_file(own / "adapter_model.safetensors")
    renamed = {key.replace(PEFT + now, PEFT + earlier): tensor for key, tensor in tensors.items()}
    assert renamed.keys().isdisjoint(tensors)
    save_file(renamed, other / "adapter_model.safetensors")

    recipes = [make_recipe(folder, [tiny_media.row("So", "No")], lora={}, train=ONE_STEP) for folder in (own, other)]
    expected, found = (treadle.train(recipe).metrics[0]["loss"] for recipe in recipes)
    assert found == expected
    base = json.loads((own / "adapter_config.json").read_text())["base_model_name_or_path"]
    answers = [treadle.generate(folder, "Hi", max_tokens=6, temperature=0) for folder in (own, other, base)]
    assert answers[0] == answers[1] != answers[2]

    save_file({key.replace("layers", "blocks"): x for key, x in tensors.items()}, other / "adapter_model.safetensors")
    with pytest.raises(treadle.InputError, match=r"has no place for .*blocks"):
        treadle.generate(other, "Hi")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": [0]},
        {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]},
    ],
    ids=str,
)
def test_an_adapter_on_some_layers_stays_on_those(options, make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("mixtral"), tmp_path / "adapter", **options)
    result = treadle.train(make_recipe(adapter, ROWS, lora={}, train={"steps": 2}, moe={"balance_loss": 0}))
    first = treadle.export(result.folder, tmp_path / "first", step=1)
    assert (
        load_file(first / "adapter_model.safetensors").keys() == load_file(adapter / "adapter_model.safetensors").keys()
    )
    assert loss_of(plain.with_adapter(tiny_model("mixtral"), first)) == pytest.approx(
        result.metrics[1]["loss"], rel=1e-5
    )


def test_export_merges_an_adapters_folder(make_recipe, tmp_path):
    result = treadle.train(make_recipe("llama", lora={"rank": 2}, data={"add_tokens": ["<cue>"]}, train=ONE_STEP))
    with pytest.raises(treadle.InputError, match="is an adapter already; add --merge"):
        treadle.export(result.model, tmp_path / "copy")
    found = treadle.export(result.model, tmp_path / "from the adapter", merge=True)
    expected = treadle.export(result.folder, tmp_path / "from the run", merge=True)
    plain.assert_close(plain.load(found).state_dict(), plain.load(expected).state_dict(), 1e-6)
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        assert (found / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.parametrize(("options", "message"), [({"bias": "all"}, "bias: all"), ({"lora_bias": True}, "lora_bias")])
def test_trained_biases_are_refused_by_name(options, message, make_recipe, tiny_model, tmp_path):
    adapter = peft_adapter(tiny_model("llama"), tmp_path / "adapter", **options)
    with pytest.raises(treadle.InputError, match=rf"^model\.name: .*{message}.*merge it"):
        treadle.train(make_recipe(adapter))


def test_verify_and_plan_take_it(make_recipe, tmp_path):
    first = treadle.train(make_recipe("llama", lora={"rank": 2}, data={"add_tokens": ["<cue>"]}, train=ONE_STEP))
    rows = [{"text": "Some <cue> words"}] * 5
    recipe = make_recipe(first.model, rows, lora={})
    assert treadle.plan(recipe)["peak_memory_mb"] > 0
    assert {check["status"] for check in treadle.verify(recipe)} <= {"pass", "skipped"}


def test_errors_say_what_to_do(make_recipe, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("qwen2"), tmp_path / "base")
    adapter = peft_adapter(base, tmp_path / "adapter")
    with pytest.raises(treadle.InputError, match=r"needs lora\.rank: 4, or more"):
        treadle.train(make_recipe(adapter, lora={"rank": 2}))
    with pytest.raises(treadle.InputError, match=r"^lora\.init: the model has the adapter"):
        treadle.train(make_recipe(adapter, lora={"init": str(base)}))

    with pytest.raises(treadle.InputError, match="needs 'sillu', which transformers does not know"):
        treadle.train(make_recipe(adapter), ["model.config.hidden_act=sillu"])

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(treadle.InputError, match=r"give the base as model\.name, and this folder as model\.adapter"):
        treadle.train(make_recipe(adapter))
    recipe = make_recipe(moved, ROWS, train=ONE_STEP)
    (row,) = treadle.train(recipe, [f"model.adapter={adapter}"]).metrics
    assert row["loss"] == pytest.approx(loss_of(plain.with_adapter(moved, adapter)), rel=1e-5)

    edit_config(adapter, peft_type="IA3")
    with pytest.raises(treadle.InputError, match="is not a LoRA adapter; merge it"):
        treadle.train(make_recipe(moved), [f"model.adapter={adapter}"])
