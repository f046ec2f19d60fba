"""What is tested of each family. `docs/models.md` has its table from here."""

import tiny
import tiny_media
from treadle.kernels import cpu

# Each has a tiny model in `tiny.py` or `tiny_media.py`. The rest is the best attention that it can have on a CPU,
# whether it has stacked experts, and whether its norms, MLPs and rotations are of the usual kinds.
USUAL = {
    "attention": "sdpa" if cpu.missing_requirement() else "native",
    "experts": False,
    "rms_norm": True,
    "swiglu": True,
    "rope": True,
}
MOE = {"experts": True, "swiglu": False}
SPARSE = {  # transformers 5.17 has other code for them, which is not packed
    "deepseek_v32": {"experts": True},
    "glm_moe_dsa": {"experts": True, "rope": False},
    "deepseek_v4": MOE | {"attention": "reference", "rope": False},
}
FAMILIES = {
    name: USUAL | own
    for name, own in {
        "llama": {},
        "qwen2": {},
        "qwen3": {},
        "qwen3_moe": MOE,
        "seed_oss": {},
        "deepseek_v3": {"experts": True, "rope": False},
        "qwen3_5": {},
        "qwen3_5_moe": {"experts": True},
        "qwen2_vl": {},
        "qwen2_5_vl": {},
        "qwen3_vl": {},
        "qwen3_vl_moe": MOE,
        "qwen2_5_omni": {},
        "qwen3_omni_moe": MOE,
        "idefics3": {},
        "gemma2": {"attention": "reference", "swiglu": False},
        "gemma3_text": {"swiglu": False},
        "mistral": {},
        "mixtral": MOE,
        "phi3": {"swiglu": False},
        "granite": {},
        "gpt_oss": MOE | {"attention": "reference", "rope": False},
        "gpt2": {"rms_norm": False, "swiglu": False, "rope": False},
        # Recurrent and convolution mixers
        "nemotron_h": MOE | {"rope": False},
        "falcon_h1": {"swiglu": False},
        "granitemoehybrid": MOE,
        "jamba": {"experts": True, "rope": False},
        "qwen3_next": {"experts": True},
        "kimi_linear": {"experts": True, "rope": False},
        "lfm2": {"swiglu": False},
        "lfm2_moe": MOE,
        # Chunked attention, shared KV layers and heads of several sizes
        "gemma4_text": {"swiglu": False, "rope": False},
        "gemma3n_text": {"swiglu": False, "rope": False},
        "llama4_text": MOE | {"rope": False},
        # Sparse attention
        **({} if tiny.OLDEST else SPARSE),
        # Recent families of the usual design
        "glm4_moe": {"experts": True},
        "glm4_moe_lite": {"experts": True, "rope": False},
        "minimax_m2": MOE,
        "olmo3": {},
        "ministral3": {},
        "mistral4": {"experts": True, "rope": False},
        # Recent families with media
        "mistral3": {},
        "internvl": {},
        "glm4v": {"rope": False},
        "voxtral": {},
        "lfm2_vl": {"swiglu": False},
        "gemma3": {"swiglu": False},
        "gemma3n": {"swiglu": False, "rope": False},
        "gemma4": {"swiglu": False, "rope": False},
        "llama4": MOE | {"rope": False},
    }.items()
}


def takes(family):
    return tiny_media.FAMILIES[family][1] if family in tiny_media.FAMILIES else ()


def rows(family):
    return tiny_media.rows(family) if takes(family) else tiny.token_rows(6)


def layouts(family):
    """Of two ranks."""
    experts = {"expert": 2} if FAMILIES[family]["experts"] else {}
    return [{"shard": 2, **experts}, {"sequence": 2}]


def table():
    lines = ["| `model_type` | Media | Full, LoRA | Adapters also on | Two ranks |", "|---|---|---|---|---|"]
    for family, own in FAMILIES.items():
        parts = ["experts"] * own["experts"] + ["towers"] * bool(takes(family))
        kinds = dict.fromkeys(kind for layout in layouts(family) for kind in layout)
        lines.append(f"| `{family}` | {', '.join(takes(family))} | yes | {', '.join(parts)} | {', '.join(kinds)} |")
    return "\n".join(lines) + "\n"
