"""Tiny models and runs for each thing that a GGUF's weights must get right, and how near to transformers is near."""

import copy
import functools

import torch
from peft import LoraConfig, get_peft_model

import plain
import plain_gguf
import quantised
import tiny
import treadle
from treadle.models.export.gguf import writer
from treadle.models.export.gguf.sampling import Sampling
from treadle.models.export.gguf.vocabulary import Vocabulary
from treadle.runs.export.exportable import open_exportable

TEXT = "Sphinx of black quartz, judge my vow; pack my box with five dozen liquor jugs."  # a token for each character
TOKENS = tiny.tokenizer().encode(TEXT)
LENGTHS = range(24, len(TOKENS), 3)  # of the prompts that are compared. All are beyond the windows and scaling limits
CONTEXT = 256  # the least that llama.cpp allocates


def rope(kind, theta=100.0, **values):
    """A low base, so that every frequency turns within a short text."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **values}}


def longrope(pairs, original, **values):
    factors = {"short_factor": [1 + 0.2 * i for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    return rope("longrope", original_max_position_embeddings=original, **factors, **values)


def gemma3_rope(factor):
    full = {"rope_type": "linear", "rope_theta": 300.0, "factor": factor}
    sliding = {"rope_type": "default", "rope_theta": 30.0}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
TWO = {"num_hidden_layers": 2}
QWEN_MOE = {**tiny.MOE, **TWO, "num_experts": 4}
GRANITE = {"logits_scaling": 0.5, "attention_multiplier": 0.4, "embedding_multiplier": 2.0, "residual_multiplier": 0.6}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "head_dim": 32, "query_pre_attn_scalar": 50} | gemma3_rope(4.0)
THIN = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.05}
# For each case, the model type and what it changes in `tiny.FAMILIES`' config.
MODELS = {
    "llama": ("llama", TWO),  # tied, with every bias
    "llama-head_dim": ("llama", {**TWO, "head_dim": 32, "tie_word_embeddings": False, "sliding_window": 4}),
    "llama-plain": ("llama", {**TWO, "head_dim": 8, "attention_bias": False, "mlp_bias": False}),
    "llama-linear": ("llama", TWO | rope("linear", factor=4.0)),
    "llama-llama3": ("llama", TWO | LLAMA3),
    "llama-yarn": ("llama", TWO | YARN),
    "llama-dynamic": ("llama", TWO | rope("dynamic", factor=4.0)),
    "llama-longrope": ("llama", TWO | longrope(8, 16, factor=32.0)),
    "mistral": ("mistral", {"sliding_window": 128, "head_dim": 32}),
    "ministral": ("ministral", {"sliding_window": 128, "head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=8.0, original_max_position_embeddings=64, attention_factor=0.8)),
    "qwen2_moe": ("qwen2_moe", {**QWEN_MOE, "shared_expert_intermediate_size": 64, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**TWO, "head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", TWO | YARN),
    "qwen3_moe": ("qwen3_moe", {**QWEN_MOE, "norm_topk_prob": True}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 12, "attn_logit_softcapping": 3.0} | rope("default"),
    ),
    "gemma2-uncapped": ("gemma2", {"final_logit_softcapping": None} | rope("linear", factor=4.0)),
    "gemma2-46-layers": ("gemma2", {**THIN, "num_hidden_layers": 46, "query_pre_attn_scalar": 1}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-untied": ("gemma3_text", {**GEMMA3, "tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
    "gemma3-pattern": ("gemma3_text", {**GEMMA3, **TWO, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma3-all-sliding": ("gemma3_text", GEMMA3 | TWO),
    "gemma3-26-layers": ("gemma3_text", {**GEMMA3, **THIN, "num_hidden_layers": 26, "final_logit_softcapping": 0.5}),
    "gemma3-34-layers": ("gemma3_text", {**GEMMA3, **THIN, "num_hidden_layers": 34}),
    "gemma3-62-layers": ("gemma3_text", {**GEMMA3, **THIN, "num_hidden_layers": 62, **gemma3_rope(8.0)}),
    "phi3": ("phi3", {}),
    "phi3-long": ("phi3", {"original_max_position_embeddings": 16} | longrope(6, 16, partial_rotary_factor=0.75)),
    "phi3-short": ("phi3", {"original_max_position_embeddings": CONTEXT} | longrope(8, CONTEXT)),
    "granite": ("granite", {**GRANITE, "attention_bias": True, "mlp_bias": True}),
    "granite-llama3": ("granite", GRANITE | LLAMA3),
    "granitemoe": ("granitemoe", {**GRANITE, "num_local_experts": 4, "num_experts_per_tok": 2}),
}
NEW_TOKEN = {"data": {"add_tokens": ["<new>"]}}
ENDS = ["all-linear", "embed_tokens", "lm_head"]
# For each run, its model and its recipe's sections.
RUNS = {
    "full": ("qwen3_moe", NEW_TOKEN),
    "overrides": ("llama", {"overrides": LLAMA3, "lora": {}}),
    "rslora-rows-norms": ("llama", {"lora": {"rank": 4, "rslora": True, "modules_to_save": ["norm"]}, **NEW_TOKEN}),
    "untied-by-lora": ("llama", {"lora": {"targets": ENDS}, **NEW_TOKEN}),
    "experts": ("qwen2_moe", {"lora": {"targets": ["all-linear", "experts"]}}),
    "mixtral-experts": ("mixtral", {"lora": {"targets": ["experts"], "alpha": 128}}),
    "scaled-queries": ("gemma2", {"lora": {}}),
    "scaled-embedding": ("gemma3", {"lora": {"targets": ENDS}}),
    "qwen3": ("qwen3-yarn", {"lora": {}}),
    "fused": ("phi3", {"lora": {}}),
    "granite": ("granite", {"lora": {}}),
    "qlora": ("qwen2", {"lora": {"quantize": "nf4"}}),
    "quantised-source": ("qwen2", {"lora": {}}),
    "pissa": ("llama", {"lora": {"rank": 4, "alpha": 8}}),
    "dora": ("llama", {"lora": {"dora": True}}),
}
UNMERGED_RUNS = [name for name in RUNS if name not in ("full", "dora")]


def build(case, **more):
    family, changes = MODELS[case]
    return tiny.build(family, **changes | more)


def exported(case, folder, quant="f16", **changes):
    """Write one of `MODELS` to the folder's model.gguf. Return its stock model and the note."""
    model = build(case, **changes)
    model.set_attn_implementation("eager")  # the only one that caps Gemma 2's scores
    model.save_pretrained(folder / "source")
    return model, write(folder / "source", folder, quant)


def train(name, make_recipe, folder):
    """Train one of `RUNS`. Return the run's folder, and the stock model of its fp32 safetensors export."""
    case, sections = copy.deepcopy(RUNS[name])
    source = tiny.save(build(case), folder / "source")
    if name == "quantised-source":
        source, _ = quantised.save("ct-w4a16", source, folder)
    if name == "pissa":
        config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights="pissa")
        get_peft_model(plain.load(source), config).save_pretrained(folder / "pissa")
        sections["lora"]["init"] = str(folder / "pissa")
    rows = tiny.token_rows(5)
    if "data" in sections:
        rows[0]["input_ids"][-2] = rows[0]["labels"][-2] = tiny.VOCABULARY
    overrides = sections.pop("overrides", {})
    recipe = make_recipe(source, rows, train={"steps": 2}, optimizer={"lr": 0.03}, **sections)
    recipe["model"]["config"] = overrides
    run = treadle.train(recipe).folder
    return run, plain.load(treadle.export(run, folder / "merged", merge=True, dtype="fp32"))


def write(origin, out, quant="f16", merge=True):
    """Write a run or a model's folder to `out`, as model.gguf and perhaps adapter.gguf. Return the note."""
    with open_exportable(origin, None, None) as opened:
        return write_weights(opened.weights, out, quant, merge, str(origin))


def write_weights(trained, out, quant="f16", merge=True, name="tiny"):
    out.mkdir(exist_ok=True)
    words = vocabulary(trained.source.config.get_text_config().vocab_size)
    arguments = trained, writer.Metadata(name, words, tiny.CHATML, Sampling()), quant
    if merge:
        return writer.write_model(out / "model.gguf", *arguments) or ""
    return writer.write_adapter(out / "model.gguf", out / "adapter.gguf", *arguments) or ""


@functools.cache
def vocabulary(rows):
    return Vocabulary.of(tiny.tokenizer(), rows, [2], adds_bos=False)


@torch.no_grad()
def log_probs(model):
    """Return the stock model's log-probabilities after each prompt, as [prompts, vocabulary]."""
    logits = model.eval()(torch.tensor([TOKENS])).logits[0]
    return logits[[length - 1 for length in LENGTHS]].float().log_softmax(-1)


def plain_log_probs(folder, adapter=None):
    """Return the same from the plain forward pass over the folder's model.gguf."""
    logits = plain_gguf.Model(folder / "model.gguf", CONTEXT, adapter).logits(TOKENS)
    return logits[[length - 1 for length in LENGTHS]].log_softmax(-1)


def distance(found, expected):
    """Return the median, over prompts, of the RMS difference. Entries that were not found are NaN.

    It is the median because rounding may flip a near tie between two experts at some token.
    """
    return (found - expected).square().nanmean(-1).sqrt().nanmedian().item()


def rounding_limit(model, dtype=torch.float16):
    """Return how far rounding may move the log-probabilities: twice as far as it moves transformers' own in `dtype`."""
    narrow = copy.deepcopy(model)
    for weight in narrow.parameters():  # RoPE's frequencies are buffers, and stay in fp32
        weight.data = weight.data.to(dtype)
    return 2 * distance(log_probs(narrow), log_probs(model))
