"""Invariant 3 for what leaves a run, and what is accepted as a source model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

import plain
import tiny
import treadle
from treadle.models.weights import placement, storage

TOKENS = torch.arange(3, 40)[None]


def stored(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def layout(folder):
    files = folder.glob("*.safetensors")
    return {key: (path.name, t.shape, t.dtype) for path in files for key, t in load_file(path).items()}


def rewrite(folder, change):
    save_file(change(stored(folder)), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "mixtral"])
def test_the_export_has_the_sources_files_names_shapes_dtypes_and_ties(family, make_recipe, tmp_path):
    source = tiny.save(tiny.build(family).bfloat16(), tmp_path / "source", max_shard_size="100KB")
    result = treadle.train(make_recipe(source))
    assert len(list(source.glob("*.safetensors"))) > 1
    assert layout(result.model) == layout(source)
    assert family == "llama" or any(".experts.3." in key for key in layout(result.model))

    trained, model = plain.saved(result.folder, 3, "model/"), plain.load(result.model)
    assert all(torch.equal(model.state_dict()[name], value.bfloat16().float()) for name, value in trained.items())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")

    exact = plain.load(treadle.export(result.folder, tmp_path / "exact", step=2, dtype="fp32"), dtype="auto")
    for name, value in plain.saved(result.folder, 2, "model/").items():
        torch.testing.assert_close(exact.state_dict()[name], value, rtol=0, atol=0)


def test_tensors_that_the_class_does_not_hold_and_names_without_a_prefix_are_kept(make_recipe, tmp_path):
    extra = {"mtp.0.weight": torch.randn(3, 2).half(), "steps": torch.tensor(7)}
    source = tiny.save(tiny.build("gpt2"), tmp_path / "source")
    rewrite(source, lambda tensors: {key.removeprefix("transformer."): t for key, t in tensors.items()} | extra)
    result = treadle.train(make_recipe(source))
    assert layout(result.model) == layout(source)
    torch.testing.assert_close({key: stored(result.model)[key] for key in extra}, extra, rtol=0, atol=0)
    assert torch.equal(
        stored(result.model)["wte.weight"], plain.saved(result.folder, 3)["model/transformer.wte.weight"]
    )


@pytest.mark.parametrize("offset", [0, 1], ids=["equal copies stay tied", "different matrices are untied"])
def test_a_tied_head_that_is_stored_too(offset, make_recipe, tmp_path, steps):
    source = tiny.save(tiny.build("llama"), tmp_path / "source")
    rewrite(source, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].roll(offset, 0)})
    result = treadle.train(make_recipe(source))
    plain.assert_same(plain.history(result.folder), plain.train(plain.load(source), steps))
    tensors = stored(result.model)
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]) == (offset == 0)
    assert plain.load(result.model).config.tie_word_embeddings == (offset == 0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_the_merged_model_is_the_adapter_model(family, make_recipe, tiny_model, tmp_path):
    result = treadle.train(make_recipe(family, lora={"rank": 8, "alpha": 24}, train={"recompute": "full"}))
    adapted = plain.with_adapter(tiny_model(family), result.model).eval()
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)
    assert layout(merged) == layout(tiny_model(family))
    logits = adapted(TOKENS).logits
    assert (plain.load(merged)(TOKENS).logits - logits).norm() < 1e-5 * logits.norm()
    assert (plain.load(tiny_model(family))(TOKENS).logits - logits).norm() > 1e-2 * logits.norm()


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", None), ("gpt_oss", None), ("gpt2", {}), ("llama", {})])
def test_an_export_reads_a_band_of_rows_at_a_time(family, lora, make_recipe, tmp_path, monkeypatch):
    run = treadle.train(make_recipe(family) | {"lora": lora}).folder
    whole = treadle.export(run, tmp_path / "whole", merge=True)
    sizes, read = [], storage.TensorEntry.read

    def counted(entry, *region):
        tensor = read(entry, *region)
        sizes.extend([tensor.numel()] if tensor.ndim < 3 or len(tensor) > 1 else [])
        return tensor

    monkeypatch.setattr(storage, "BAND", 50)
    monkeypatch.setattr(
        storage.TensorEntry, "read", lambda entry, *region: (read if "lora" in entry.key else counted)(entry, *region)
    )
    torch.testing.assert_close(
        stored(treadle.export(run, tmp_path / "bands", merge=True)),
        stored(whole),
        rtol=0,
        atol=0 if lora is None else 1e-7,
    )
    assert max(sizes) <= max(tensor.shape[-1] for tensor in stored(whole).values())  # one row


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}], ids=["full", "lora"])
def test_a_model_that_transformers_must_rearrange_trains_and_exports_alike(lora, make_recipe, tmp_path, monkeypatch):
    source, place = tiny.save(tiny.build("qwen3_moe"), tmp_path / "source"), placement.place_entries
    rewrite(source, lambda tensors: tensors | {"mtp.0.weight": torch.randn(3, 2)})

    def exported(name):
        run = treadle.train(make_recipe(source, **lora)).folder
        return stored(treadle.export(run, tmp_path / name, merge=True))

    sliced = exported("sliced")
    monkeypatch.setattr(placement, "place_entries", lambda model, entries: (None, place(model, entries)[1]))
    torch.testing.assert_close(exported("whole"), sliced, rtol=0, atol=0)
    assert torch.equal(*(plain.load(tmp_path / name)(TOKENS).logits for name in ("whole", "sliced")))


def test_a_run_is_exported_after_its_source_has_moved_and_keeps_the_routers_bias_wide(make_recipe, tmp_path):
    source = tiny.save(tiny.build("deepseek_v3"), tmp_path / "source")
    run = treadle.train(make_recipe(source)).folder
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(treadle.InputError, match="name it with `treadle export --model`"):
        treadle.export(run, tmp_path / "out")
    tensors = stored(treadle.export(run, tmp_path / "out", dtype="bf16", model=moved))
    assert {key.rpartition(".")[2] for key, t in tensors.items() if t.dtype != torch.bfloat16} == {
        "e_score_correction_bias"
    }


def test_generate_prompts_as_training_did_and_names_a_refusal(make_recipe, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{% if messages[0].role == 'system' or mood != 'calm' %}{{ raise_exception('not like that') }}{% endif %}"
        + tiny.CHATML
    )
    rows = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}]
    data = {"chat_template": str(template), "template_args": {"mood": "calm"}}
    model = treadle.train(make_recipe(rows=rows, data=data, train={"steps": 30})).model
    assert treadle.generate(model, "ping") == "pong"
    with pytest.raises(treadle.InputError, match="not like that"):
        treadle.generate(model, "ping", system="Be brief.")


def test_a_base_model_leaves_with_the_template_and_stop_token_of_its_training(make_recipe, tmp_path):
    source, tokenizer = tiny.save(tiny.build("llama", eos_token_id=0), tmp_path / "base"), tiny.tokenizer()
    (source / "chat_template.jinja").unlink()
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    tokenizer.save_pretrained(source)
    rows = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}]
    result = treadle.train(make_recipe(source, rows, data={"chat_template": "chatml"}, train={"steps": 30}))
    shutil.rmtree(source)
    assert 2 in GenerationConfig.from_pretrained(result.model).eos_token_id
    prompt = AutoTokenizer.from_pretrained(result.model).apply_chat_template(
        rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    output = plain.load(result.model).generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == "pong<|im_end|>"
    assert treadle.generate(result.folder, "ping") == "pong"


def test_each_save_can_be_exported(make_recipe):
    run = treadle.train(make_recipe(output={"export_every_save": True, "save_every": 2, "keep": 1})).folder
    assert sorted(path.name for path in (run / "exports").iterdir()) == ["step-2", "step-3"]
    assert not torch.equal(*(stored(run / "exports" / name)["model.norm.weight"] for name in ("step-2", "step-3")))


def test_an_export_overwrites_nothing_and_names_what_is_wrong(make_recipe, tmp_path):
    source = tiny.save(tiny.build("llama"), tmp_path / "source")
    run = treadle.train(make_recipe(source, lora={})).folder
    for arguments, options, message in [
        ((run, source), {}, "not an empty folder"),
        ((run, tmp_path / "out"), {"step": 9}, "no checkpoint of step 9; it has 1, 2, 3"),
        ((run, tmp_path / "out"), {"dtype": "int4"}, "int4 is not one of"),
        ((tmp_path, tmp_path / "out"), {}, "not a run folder"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.export(*arguments, **options)
    rewrite(source, lambda tensors: {key: tensor + 1 for key, tensor in tensors.items()})
    with pytest.raises(treadle.InputError, match="no longer the model that this run started from"):
        treadle.export(run, tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: rewrite(f, lambda ts: {k: t for k, t in ts.items() if "model.norm" not in k}),
            "no tensor for model.norm",
        ),
        (lambda f: rewrite(f, lambda ts: {k: t for k, t in ts.items() if "experts.3.up" not in k}), "experts"),
        (lambda f: edit_config(f, moe_intermediate_size=16), r"but its config says.*model\.config"),
        (lambda f: edit_config(f, vocab_size=259.0), r"config\.json: .*vocab_size"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "quantised"),
        (
            lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
            "pytorch_model.bin is .*(damaged|not a readable)",
        ),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"), "not a readable safetensors"),
        (lambda f: shutil.rmtree(f), "model.name: there is no folder"),
    ],
)
def test_a_broken_source_is_refused(damage, message, make_recipe, tmp_path):
    damage(source := tiny.save(tiny.build("qwen3_moe"), tmp_path / "source"))
    recipe = make_recipe(source, train={"steps": 1})
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(recipe)
    if "config says" in message:
        assert treadle.train(recipe, ["model.config={moe_intermediate_size: 32}"]).metrics


def test_a_models_own_code_runs_only_when_trusted(make_recipe, tmp_path, monkeypatch, tiny_model, steps):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, witness = tiny.save(tiny.build("llama"), tmp_path / "source"), tmp_path / "ran"
    (source / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_config(
        source, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    recipe = make_recipe(source)
    with pytest.raises(treadle.InputError, match=r"model\.trust_remote_code"):
        treadle.train(recipe)
    assert not witness.exists()
    result = treadle.train(recipe, ["model.trust_remote_code=true"])
    plain.assert_same(plain.history(result.folder), plain.train(plain.load(tiny_model()), steps))
    assert witness.exists()
    assert (result.model / "own.py").exists()
