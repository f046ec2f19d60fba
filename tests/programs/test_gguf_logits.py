"""llama.cpp and Ollama compute from a GGUF export what stock transformers computes, within f16 rounding."""

import math
from dataclasses import replace

import gguf
import pytest
import torch

import gguf_models
import plain
import tiny
from gguf_models import CONTEXT, LENGTHS, MODELS, RUNS, TEXT, TOKENS, UNMERGED_RUNS, distance, log_probs, rounding_limit
from treadle.models.export.gguf import families, quants
from treadle.models.export.gguf.hyperparameters import Hyperparameters
from treadle.verification.exports.programs.connection import ProgramFailed
from treadle.verification.exports.programs.servers import OLLAMA_MODEL, llama_server, ollama_server

LETTERS = {chr(code): tiny.tokenizer().encode(chr(code))[0] for code in range(33, 127)}


def in_llama_cpp(folder, rows=tiny.VOCABULARY, adapter=None):
    """Return llama-server's log-probabilities after each prompt."""
    found = torch.full((len(LENGTHS), rows), math.nan)
    # A token that is half a character would be held back, with its probabilities. The bias does not change those.
    request = {"n_predict": 1, "n_probs": rows, "logit_bias": [[LETTERS["a"], 100]]}
    # On a CPU, flash attention sums in f16.
    with llama_server(folder / "model.gguf", adapter, CONTEXT, ["--flash-attn", "off"]) as server:
        for row, length in zip(found, LENGTHS, strict=True):
            answer = server.call("/completion", request | {"prompt": TOKENS[:length]})
            for entry in answer["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
    assert not found.isnan().any()
    return found


def in_ollama(folder, rows=tiny.VOCABULARY, adapter=None):
    """Return Ollama's log-probabilities after each prompt. It gives 20 tokens, by their text, so the rest are NaN."""
    found = torch.full((len(LENGTHS), rows), math.nan)
    (folder / "Modelfile").write_text("FROM model.gguf\n" + (f"ADAPTER {adapter.name}\n" if adapter else ""))
    request = {"model": OLLAMA_MODEL, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
    with ollama_server(folder / "Modelfile", CONTEXT) as server:
        for row, length in zip(found, LENGTHS, strict=True):
            for seed in range(8):  # until it draws a whole character, since it reports no other
                options = {"num_predict": 1, "num_thread": 1, "seed": seed, "temperature": 100, "top_p": 1}
                answer = server.call("/api/generate", request | {"prompt": TEXT[:length], "options": options})
                if answer.get("logprobs"):
                    assert answer["prompt_eval_count"] == length
                    for entry in answer["logprobs"][0]["top_logprobs"]:
                        if entry["token"] in LETTERS:
                            row[LETTERS[entry["token"]]] = entry["logprob"]
                    break
    assert found.isfinite().any(-1).sum() > len(LENGTHS) / 2
    return found


def check(found, model):
    error = distance(found, log_probs(model))
    limit = rounding_limit(model)
    print(f"error {error:.2g}, limit {limit:.2g}")
    assert error < limit


@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_has_the_stock_models_logits(case, tmp_path):
    model, _ = gguf_models.exported(case, tmp_path)
    check(in_llama_cpp(tmp_path), model)


@pytest.mark.parametrize("case", MODELS)
def test_ollama_has_them_too_unless_the_note_says_otherwise(case, tmp_path):
    model, note = gguf_models.exported(case, tmp_path)
    if "cannot load" in note:
        with pytest.raises(ProgramFailed, match="error loading model"):
            in_ollama(tmp_path)
        return
    if "one token longer" in note:
        model.config.sliding_window += 1
    found = in_ollama(tmp_path)
    if "answer differently" in note:
        assert distance(found, log_probs(model)) > 2 * rounding_limit(model)
    else:
        check(found, model)


def test_llama_cpp_takes_no_text_beyond_a_window_that_it_would_ignore(tmp_path):
    gguf_models.exported("mistral", tmp_path)
    refused = pytest.raises(ProgramFailed, match="exceeds the available context")
    with llama_server(tmp_path / "model.gguf", context=512) as server, refused:
        server.call("/completion", {"prompt": [3] * 129, "n_predict": 1})


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_its_trained_logits_merged_and_as_an_adapter(name, make_recipe, tmp_path):
    run, model = gguf_models.train(name, make_recipe, tmp_path)
    rows = model.config.vocab_size
    gguf_models.write(run, tmp_path)
    check(in_llama_cpp(tmp_path, rows), model)
    if name not in UNMERGED_RUNS:
        return

    gguf_models.write(run, tmp_path, merge=False)
    check(in_llama_cpp(tmp_path, rows, tmp_path / "adapter.gguf"), model)
    assert distance(in_llama_cpp(tmp_path, rows), log_probs(model)) > 10 * rounding_limit(model)


@pytest.mark.parametrize("name", UNMERGED_RUNS)
def test_ollama_applies_the_adapter_unless_the_note_says_otherwise(name, make_recipe, tmp_path):
    run, model = gguf_models.train(name, make_recipe, tmp_path)
    arguments = tmp_path, model.config.vocab_size, tmp_path / "adapter.gguf"
    if "loads no adapter" in gguf_models.write(run, tmp_path, merge=False):
        with pytest.raises(ProgramFailed, match="loras are not yet implemented"):
            in_ollama(*arguments)
    else:
        check(in_ollama(*arguments), model)


def test_gemma3_with_a_tower_has_its_language_models_logits(tiny_model, tmp_path):
    source = tiny_model("gemma3")
    assert "takes no images" in gguf_models.write(source, tmp_path)
    model = plain.load(source)
    check(in_llama_cpp(tmp_path, model.config.text_config.vocab_size), model)


def in_family(model_type, **changes):
    return lambda patch: patch.setitem(families.FAMILIES, model_type, replace(families.FAMILIES[model_type], **changes))


def in_hyperparameters(keys=(), **changes):
    def plant(patch):
        translate = Hyperparameters.of

        def faulty(model):
            right = translate(model)
            return replace(right, keys=right.keys | dict(keys), **changes)

        patch.setattr(Hyperparameters, "of", faulty)

    return plant


FAULTS = {
    "unpermuted q and k": ("llama", in_family("llama", rotates_neighbours=False), in_llama_cpp),
    "no frequency factors": ("llama-llama3", in_hyperparameters(rope_factors={}), in_llama_cpp),
    "norms without the 1": ("gemma2", in_family("gemma2", norm_shift=0), in_llama_cpp),
    "unscaled queries": ("gemma2", in_hyperparameters(query_scale=1), in_llama_cpp),
    "27B's scale missed": ("gemma2-46-layers", in_family("gemma2", layers_of_27b=1), in_llama_cpp),
    "a window one too long": ("gemma3", in_hyperparameters({"attention.sliding_window": 5}), in_llama_cpp),
    "unscaled global layers": ("gemma3", in_hyperparameters({"rope.scaling.factor": 1.0}), in_llama_cpp),
    "no LongRoPE factor": ("phi3-short", in_hyperparameters({"rope.scaling.attn_factor": 1.0}), in_llama_cpp),
    "one expert too many": ("mixtral", in_hyperparameters({"expert_used_count": 3}), in_llama_cpp),
    "YaRN left to Ollama": ("qwen3-yarn", in_family("qwen3", ollama_engine=False), in_ollama),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_far_beyond_the_limit(fault, tmp_path, monkeypatch):
    case, plant, program = FAULTS[fault]
    plant(monkeypatch)
    model, _ = gguf_models.exported(case, tmp_path)
    assert distance(program(tmp_path), log_probs(model)) > 5 * rounding_limit(model)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.03}


@pytest.mark.parametrize("quant", quants.BY_PACKAGE + quants.BY_PROGRAM)
def test_each_quant_loads_and_computes_what_its_decoded_weights_do(quant, tmp_path):
    model, _ = gguf_models.exported("qwen2_moe", tmp_path, quant.upper(), **WIDE)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "model.gguf"}
    label = gguf.LlamaFileType(gguf.GGUFReader(tmp_path / "model.gguf").fields["general.file_type"].contents())
    assert quant.upper() in label.name
    # llama.cpp rounds a quantised matmul's inputs to int8. With a step of 3 sigma / 127, that is 4 times bf16's error.
    limit = 4 * rounding_limit(model, torch.bfloat16)
    assert distance(in_llama_cpp(tmp_path), gguf_models.plain_log_probs(tmp_path)) < limit
