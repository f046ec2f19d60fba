"""A GGUF file holds the trained model, by a plain forward pass that reads it as llama.cpp does; or it is refused."""

import json
import os
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import gguf_models
import plain
import plain_gguf
import tiny
import treadle
from gguf_models import MODELS, RUNS, UNMERGED_RUNS, exported, log_probs, plain_log_probs, rope
from memory_budget import MemoryBudget
from treadle.models.export.gguf.writer import check_supported
from treadle.models.export.writer import TrainedWeights
from treadle.models.weights import placement, storage
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.sections.model import ModelSettings
from treadle.runs.export.exportable import open_exportable
from treadle.runtime.errors import InputError, TreadleError

pytestmark = pytest.mark.llama_layers(1)


def assert_equal_in_fp32(found, model):
    torch.testing.assert_close(found, log_probs(model), rtol=0, atol=1e-4)


def types_in(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def edited(source, folder, change):
    """Return a copy of a model's folder, after `change` has edited its tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("case", MODELS)
def test_the_file_computes_the_stock_models_logits(case, tmp_path):
    model, _ = exported(case, tmp_path, "f32")
    assert_equal_in_fp32(plain_log_probs(tmp_path), model)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_computes_its_trained_logits_merged_and_as_an_adapter(name, make_recipe, tmp_path, monkeypatch):
    run, model = gguf_models.train(name, make_recipe, tmp_path)
    monkeypatch.setattr(storage, "BAND", 2500)  # it divides no matrix, and no head
    gguf_models.write(run, tmp_path, "f32")
    assert_equal_in_fp32(plain_log_probs(tmp_path), model)
    if name in UNMERGED_RUNS:
        gguf_models.write(run, tmp_path, "f32", merge=False)
        assert_equal_in_fp32(plain_log_probs(tmp_path, tmp_path / "adapter.gguf"), model)
        assert gguf_models.distance(plain_log_probs(tmp_path), log_probs(model)) > 0.01
    else:
        with pytest.raises(InputError, match=r"(DoRA|no LoRA adapter).*leave out --no-merge"):
            gguf_models.write(run, tmp_path / "refused", merge=False)
        assert not any((tmp_path / "refused").iterdir())


def test_a_model_that_transformers_must_rearrange_gives_the_same_file(make_recipe, tmp_path, monkeypatch):
    source = tiny.save(gguf_models.build("qwen3_moe", num_hidden_layers=1), tmp_path / "source")
    run = treadle.train(make_recipe(source, lora={"targets": ["q_proj", "experts"]}, train={"steps": 1})).folder
    gguf_models.write(run, tmp_path / "sliced")
    place = placement.place_entries
    monkeypatch.setattr(placement, "place_entries", lambda model, entries: (None, place(model, entries)[1]))
    with open_exportable(run, None, None) as opened:
        assert opened.source.pieces is None
    gguf_models.write(run, tmp_path / "whole")
    assert (tmp_path / "whole/model.gguf").read_bytes() == (tmp_path / "sliced/model.gguf").read_bytes()


def test_gemma3_is_written_without_its_tower(tiny_model, tmp_path):
    assert "takes no images" in gguf_models.write(tiny_model("gemma3"), tmp_path, "f32")
    assert_equal_in_fp32(plain_log_probs(tmp_path), plain.load(tiny_model("gemma3")))


def test_the_memory_does_not_grow_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BAND", 8192)
    peaks = []
    for width in (128, 1024):
        folder = tmp_path / str(width)
        gguf_models.build("mixtral", num_hidden_layers=1, intermediate_size=width).bfloat16().save_pretrained(folder)
        source = SourceModel.open(ModelSettings(name=str(folder)))
        with MemoryBudget() as budget:
            gguf_models.write_weights(TrainedWeights(source, {}, None), tmp_path)
        peaks.append(budget.peak)
    assert peaks[1] <= peaks[0]


@pytest.mark.parametrize(("quant", "steps"), [("F16", 2**11), ("bf16", 2**8), ("Q8_0", 127), ("q5_1", 15), ("q4_0", 7)])
def test_a_quant_rounds_matrices_by_at_most_its_step(quant, steps, tiny_model, tmp_path):
    source = tiny_model("qwen2_moe", **gguf_models.QWEN_MOE | {"shared_expert_intermediate_size": 48})
    gguf_models.write(source, tmp_path / "exact", "f32")
    gguf_models.write(source, tmp_path, quant)
    keys, found = plain_gguf.read(tmp_path / "model.gguf")
    assert gguf.LlamaFileType(keys["general.file_type"]).name == f"MOSTLY_{quant.upper()}"
    for name, exact in plain_gguf.read(tmp_path / "exact/model.gguf")[1].items():
        assert (found[name] - exact).abs().max() <= exact.abs().max() / steps, name

    types = types_in(tmp_path)
    is_quantised = quant.upper().startswith("Q")
    assert types["blk.0.ffn_up_exps.weight"] == types["token_embd.weight"] == quant.upper()
    assert types["output.weight"] == ("Q8_0" if is_quantised else quant.upper())
    assert types["blk.0.ffn_down_shexp.weight"] == ("F16" if is_quantised else quant.upper())  # its rows have 48 values
    exact = ("attn_norm.weight", "attn_q.bias", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
    assert {types[f"blk.0.{name}"] for name in exact} == {"F32"}


def test_values_that_cannot_be_stored_are_refused_and_the_advice_works(tiny_model, tmp_path):
    def holding(value):
        return lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][3, 5].fill_(value)

    large = edited(tiny_model(), tmp_path / "large", holding(-1e5))
    for quant in ("f16", "q8_0"):
        with pytest.raises(InputError, match=r"blk\.0\.ffn_up\.weight holds 1e\+05.*--quant bf16"):
            gguf_models.write(large, tmp_path, quant)
    gguf_models.write(large, tmp_path, "bf16")
    with pytest.raises(InputError, match=r"blk\.0\.ffn_up\.weight holds NaN"):
        gguf_models.write(edited(tiny_model(), tmp_path / "broken", holding(torch.nan)), tmp_path, "f32")


def test_the_note_says_what_16_bits_lose_and_the_advice_works(make_recipe, tmp_path):
    source = tiny.save(gguf_models.build("llama", num_hidden_layers=1).bfloat16(), tmp_path / "source")
    run = treadle.train(make_recipe(source, lora={}, optimizer={"lr": 1e-3}, train={"steps": 1})).folder
    note = gguf_models.write(run, tmp_path, "bf16")
    assert note.startswith("Rounding to bf16 has lost about")
    assert all(advice in note for advice in ("--quant f32", "--quant f16", "--no-merge"))
    assert gguf_models.write(run, tmp_path, "f32") == ""
    assert gguf_models.write(run, tmp_path, "bf16", merge=False) == ""


@pytest.mark.parametrize(
    ("case", "note", "context"),
    [
        ("mistral", "limits the context to that window: 128 tokens, not 512", 128),
        ("llama-dynamic", "no dynamic RoPE scaling", 512),
        ("phi3-short", "up to 256 tokens a context of 256", 512),
        ("gemma3-pattern", "Ollama 0.24 ignores this model's layer_types", 512),
        ("granite-llama3", "Ollama 0.24 cannot load granite with this rope_type", 512),
    ],
)
def test_the_note_says_where_a_program_would_differ(case, note, context, tmp_path):
    assert note in exported(case, tmp_path)[1]
    assert plain_gguf.read(tmp_path / "model.gguf")[0]["context_length"] == context


def test_the_file_has_no_path_and_unused_tensors_are_reported(tiny_model, tmp_path):
    source = edited(tiny_model(), tmp_path / "tuned", lambda tensors: tensors.update({"mtp.weight": torch.ones(2)}))
    assert "left out: 1, such as mtp.weight" in gguf_models.write(source, tmp_path)
    keys, _ = plain_gguf.read(tmp_path / "model.gguf")
    assert (keys["general.name"], keys["tokenizer.chat_template"]) == ("tuned", tiny.CHATML)
    assert tmp_path.name.encode() not in (tmp_path / "model.gguf").read_bytes()


def unloaded(folder, model_type, **changes):
    """Return a model that has only its config."""
    config = tiny.COMMON | tiny.FAMILIES.get(model_type, {}) | changes
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    return TrainedWeights(SourceModel.from_config(ModelSettings(name=str(folder))), {}, None)


SLIDING, FULL = "sliding_attention", "full_attention"
NORMED = {"norm_topk_prob": True}


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gpt2", {}, "type is gpt2, and treadle converts only llama, mistral, .*granite"),
        ("llama", {"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("llama", rope("yarn", factor=2.0, beta_fast=16.0), "beta_fast is 16"),
        ("llama", rope("yarn", factor=2.0, truncate=False), "truncate is false"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("qwen2", gguf_models.LLAMA3, "rope_type is llama3"),
        ("qwen2", {"head_dim": 32}, "head_dim is 32"),
        ("qwen2_moe", gguf_models.QWEN_MOE | NORMED, "norm_topk_prob is true"),
        ("qwen3", {"attention_bias": True}, "attention_bias is true"),
        ("qwen3_moe", {}, "norm_topk_prob is false"),
        ("qwen3_moe", {"mlp_only_layers": [1]} | NORMED, r"mlp_only_layers is \[1\]"),
        ("qwen3_moe", {"decoder_sparse_step": 2} | NORMED, "decoder_sparse_step is 2"),
        ("gemma2", {"tie_word_embeddings": False}, "head is not tied"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is null"),
        ("gemma2", {"hidden_activation": "gelu"}, 'hidden_activation is "gelu"'),
        ("gemma3_text", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        (
            "gemma3_text",
            {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2.0}, FULL: {"rope_type": "default"}}},
            "sliding layers have the rope_type linear",
        ),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier is 0"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused_by_name(model_type, changes, message, tmp_path):
    with pytest.raises(InputError, match=rf"cannot be written as GGUF.*{message}"):
        check_supported(unloaded(tmp_path, model_type, **changes), "f16", as_adapter=False)


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ("int4", "int4 is not one of f32, f16, .*q4_k_m"),
        ("IQ2_XS", "IQ2_XS needs an importance matrix"),
        ("Q4_K_M", "needs llama.cpp's llama-quantize.*conda install.*q8_0"),
    ],
)
def test_a_quant_that_cannot_be_written_is_refused(quant, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=message):
        check_supported(unloaded(tmp_path, "llama"), quant, as_adapter=False)


def test_a_failure_of_llama_quantize_is_reported_and_leaves_no_temporary_file(tiny_model, tmp_path, monkeypatch):
    program = tmp_path / "llama-quantize"
    program.write_text('#!/bin/sh\necho "cannot make $3 of $(head -c 4 "$1")" >&2\nexit 3\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(TreadleError, match="llama-quantize failed with status 3:\ncannot make Q4_K_M of GGUF"):
        gguf_models.write(tiny_model(), tmp_path / "out", "q4_k_m")
    assert not any((tmp_path / "out").iterdir())
