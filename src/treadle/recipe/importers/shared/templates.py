"""Imports a chat template that is given by name, judging only from its name and the model's."""

import re

from treadle.recipe.importers.key_tracker import KeyTracker

# Each finds a family in a template's name and in a model's.
FAMILIES = (
    *("qwen|qwq|qvq", "llama.?2", "llama.?3|mllama", "llama.?4", "gemma", "(mis|mix|minis|pix|magis|devs|vox)tral"),
    *("deepseek", "llava", r"\bphi(?![a-z])", "glm", "smol", r"cohere|command|\baya", "intern(lm|.?vl|2|.s1)"),
    *("gpt.?oss", "granite", "falcon", "cpm", "lfm", "hunyuan", "nemotron", "exaone", "olmo", "kimi|moonlight"),
)
MEDIA = re.compile(
    r"vl|vision|llava|omni|audio|ocr|mllama|pixtral|paligemma|gemma[34]|llama4|cpm_[vo]|glm.*v|qwen3_[56]"
)


def _jinja(start: str, turn: str, prompt: str) -> str:
    loop = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}{{ " + prompt + " }}{% endif %}"


_LLAMA3 = _jinja(
    "{{ bos_token }}",
    r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>'",
    r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
)
_GEMMA = _jinja(
    "{{ bos_token }}",
    r"'<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' + m.content | trim + '<end_of_turn>\n'",
    r"'<start_of_turn>model\n'",
)
# By template name: for a model of that family which has no template.
FALLBACKS = {"qwen.*|smollm.*": "chatml", "llama3": _LLAMA3, "gemma[23]?": _GEMMA}
# What two tools call `default`.
DEFAULTS = {
    "VeOmni": _jinja("", r"m.role | title + ': ' + m.content | trim + eos_token + '\n'", "'Assistant:'"),
    "LLaMA-Factory": _jinja(
        "",
        r"{'system': 'System: ', 'user': 'Human: ', 'assistant': 'Assistant:'}[m.role] + m.content + eos_token + '\n'",
        "'Assistant:'",
    ),
}


def choose(tracker: KeyTracker, key: str, name: str, only_as_fallback: bool = False) -> None:
    """Use the model's own template if the name is its family's. Otherwise supply the layout, or refuse."""
    model = str(tracker.settings["model.name"]).lower().rstrip("/").rpartition("/")[2]
    template_family = _family(name)
    model_family = _family(model)
    fallback = next((layout for pattern, layout in FALLBACKS.items() if re.fullmatch(pattern, name)), None)
    layout = {"chatml": "chatml", "default": DEFAULTS.get(tracker.tool)}.get(name)
    stem = re.split(r"[^a-z]", name)[0]
    is_models_own = model_family in (template_family, None) if template_family else bool(stem) and stem in model
    if only_as_fallback:
        if layout or fallback:
            tracker.settings["data.fallback_template"] = layout or fallback
        else:
            tracker.approximate(key, f"treadle lacks the layout {name}, so the model must have its own template")
    elif layout:
        tracker.settings["data.chat_template"] = layout
    elif is_models_own:
        assumption = "" if model_family or not template_family else f", taking it to be a {name} model"
        tracker.approximate(key, f"the model's own template is used{assumption}; tokens may differ slightly")
        if fallback:
            tracker.settings["data.fallback_template"] = fallback
    elif fallback == "chatml" and not MEDIA.search(name):
        tracker.settings["data.chat_template"] = fallback
        tracker.approximate(key, "the model is of another family, so it gets plain ChatML, with no default system text")
    else:
        problem = f"{name} does not seem to be this model's own layout, and treadle cannot supply it"
        tracker.refuse(key, f"{problem}; add data.chat_template=FILE.jinja, or =null for the model's own")
    if name.endswith("_nothink"):
        tracker.settings["data.template_args.enable_thinking"] = False


def _family(name: str) -> str | None:
    """Return the first family in a name. DeepSeek-R1-Distill-Qwen has DeepSeek's template."""
    matches = {family: re.search(family, name) for family in FAMILIES}
    found = [(match.start(), family) for family, match in matches.items() if match]
    return min(found)[1] if found else None
