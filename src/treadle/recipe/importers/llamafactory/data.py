"""LLaMA-Factory's data sets, templates and media."""

import json
from pathlib import Path
from typing import Any

from treadle.recipe.dataset_info import INFO, described_columns
from treadle.recipe.importers.key_tracker import KeyRule, KeyTracker
from treadle.recipe.importers.shared import templates
from treadle.recipe.importers.value_types import commas, count, flag, limit, number, numbers, one_of, text
from treadle.runtime.errors import first_line

MEDIA = (
    KeyRule("image_max_pixels", "media.max_pixels", count, 768 * 768),
    KeyRule("video_max_pixels", "media.video_max_pixels", count, 256 * 256),
    KeyRule("video_fps", "media.fps", number, 2),
    KeyRule("video_maxlen", "media.max_frames", count, 128),
    KeyRule("use_audio_in_video", "media.video_sound", flag, False),
)
FROZEN = {"freeze_vision_tower": ["vision", "audio"], "freeze_multi_modal_projector": ["projector"]}
MIXING = one_of(concat=False, interleave_under=True, interleave_over=True, interleave_once=True)
# The only templates with which LLaMA-Factory reads `enable_thinking`.
REASONING_TEMPLATES = """aeva deepseekr1 ernie_vl gemma4 gemma4n glm4_5v glm4_7 glm4_moe glm4v glmz1 gpt_oss hy3 keye_vl
    kimi_vl mimo mimo_v2 mimo_vl minimax2 qwen3 qwen3_5 qwen3_6 qwen3_omni qwen3_vl seed_oss youtu"""
# What LLaMA-Factory does not read once `tokenized_path` holds tokens.
BEFORE_TOKENS = """dataset eval_dataset dataset_dir max_samples mix_strategy interleave_probs val_size default_system
    enable_thinking train_on_prompt mask_history buffer_size"""


def translate(ledger: KeyTracker, stage: str) -> None:
    ledger.copy("cutoff_len", "data.max_length", count, 2048)
    ledger.settings["data.overlong"] = "truncate"
    ledger.copy("disable_shuffling", "data.shuffle", lambda value: not flag(value), True)
    plain = ledger.take("add_tokens", "data.add_tokens", commas, [])
    special = ledger.take("add_special_tokens", "data.add_tokens", commas, [])
    if plain or special:
        ledger.settings["data.add_tokens"] = plain + special
    template = _template(ledger, stage)
    streams = ledger.copy("streaming", "data.stream", flag)

    if saved := _saved_tokens(ledger):
        _read_saved_tokens(ledger, saved, stage)
        ledger.settle("dropped", {"tokenized_path holds tokens, so LLaMA-Factory does not read it": BEFORE_TOKENS})
        return
    info, names = _datasets(ledger)
    if streams:
        ledger.copy("buffer_size", "data.buffer", count, 16384)
    if stage != "pt":
        _conversations(ledger, stage)
        _thinking(ledger, template)
        _media(ledger, template, info, names)


def _template(ledger: KeyTracker, stage: str) -> str:
    template: str = ledger.take("template", "data.chat_template", text, "")
    if template and stage == "pt":
        ledger.approximate(
            "template", "a document ends with the tokenizer's own EOS, which a template may replace there"
        )
    elif template:
        templates.choose(ledger, "template", template)
    return template


def _datasets(ledger: KeyTracker) -> tuple[Path, list[str]]:
    """Set the training and held-out paths. Return the `dataset_info.json`, and the names of the training sets in it."""
    folder = ledger.take("dataset_dir", "data.train", text, "data")
    info = ledger.find(f"{folder}/{INFO}") or f"{folder}/{INFO}"
    if folder.startswith("REMOTE:"):
        ledger.refuse("dataset_dir", f"download its {INFO}, and name the folder")
    rows = ledger.take("max_samples", "data.train", limit)

    def file(name: str) -> dict[str, Any]:
        place = {"path": name, "split": "train"} if folder == "ONLINE" else {"path": info, "subset": name}
        return place | ({"rows": rows} if rows else {})

    names = ledger.require("dataset", "data.train", commas, [])
    train = ledger.settings["data.train"] = [file(name) for name in names]
    if held_out := ledger.take("eval_dataset", "data.eval", commas):
        ledger.settings["data.eval"] = [file(name) for name in held_out]
    ledger.copy("val_size", "data.held_out", lambda value: number(value) or None)
    if ledger.take("mix_strategy", "data.train", MIXING) and len(train) > 1:
        weights = ledger.take("interleave_probs", "data.train", numbers, [1] * len(train))
        if len(weights) != len(train):
            ledger.refuse("interleave_probs", "needs one number for each data set")
        for entry, weight in zip(train, weights, strict=False):
            entry["weight"] = weight
        ledger.approximate("mix_strategy", "an epoch has as many rows as all the data sets together")
    return Path(info), names


def _saved_tokens(ledger: KeyTracker) -> Path | None:
    """Return `tokenized_path` if it is a folder with files in it. Otherwise LLaMA-Factory only writes to it."""
    if not (given := ledger.take("tokenized_path", "data.train", text)):
        return None
    if (found := ledger.find(given)) and any(Path(found).glob("*")):
        return Path(found)
    if not ledger.has("dataset"):
        ledger.refuse("tokenized_path", f"there are no saved tokens in {given}")
    ledger.drop("tokenized_path", "it holds no tokens yet, and treadle has a cache of its own")
    return None


def _read_saved_tokens(ledger: KeyTracker, folder: Path, stage: str) -> None:
    """Train on the tokens that LLaMA-Factory saved, which it prefers to every other key about data."""
    key = "tokenized_path"
    advice = "add tokenized_path=null, and treadle tokenises the rows of `dataset`"
    if stage in ("dpo", "kto"):
        ledger.refuse(key, f"treadle cannot read saved tokens with stage: {stage}; {advice}")
    if ledger.take("neat_packing", "batch.tokens", flag):
        ledger.refuse(key, f"treadle cannot read the attention masks that neat_packing saves; {advice}")
    if templates.MEDIA.search(str(ledger.given.get("template"))) and _has_media(folder):
        ledger.refuse(key, f"treadle cannot join saved tokens to their images, videos or sounds; {advice}")

    index = folder / "dataset_dict.json"
    if not index.is_file():
        ledger.settings["data.train"] = [{"path": str(folder)}]
        return
    try:
        splits = [str(split) for split in json.loads(index.read_bytes())["splits"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        ledger.refuse(key, f"cannot read {index} ({first_line(error)}); {advice}")
        splits = []
    ledger.settings["data.train"] = [{"path": str(folder), "split": "train"}]
    if held_out := [split for split in splits if split.partition("_")[0] == "validation"]:
        ledger.settings["data.eval"] = [{"path": str(folder), "split": split, "name": split} for split in held_out]


def _has_media(folder: Path) -> bool:
    """Whether a saved column of media has values: the datasets library gives an empty column the type null."""
    for info in (folder / INFO, folder / "train" / INFO):
        try:
            features = json.loads(info.read_bytes())["features"]
            return any(
                features[name].get("dtype") != "null" for name in features.keys() & {"images", "videos", "audios"}
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            continue
    return True


def _conversations(ledger: KeyTracker, stage: str) -> None:
    ledger.copy("default_system", "data.system", text)
    if ledger.tree.get("default_system") == "":
        ledger.approximate("default_system", "a chat template's own default system text stays; see data.chat_template")
    last_only = stage == "sft" and ledger.take("mask_history", "data.supervise", flag)
    if stage == "sft" and ledger.take("train_on_prompt", "data.supervise", flag):
        ledger.settings["data.supervise"] = "all"
        if last_only:
            ledger.refuse("train_on_prompt", "contradicts mask_history")
    lost = "end"
    if last_only:  # LLaMA-Factory then fills the length from the last turn backwards
        ledger.settings |= {"data.supervise": "last", "data.overlong": "keep_end"}
        lost = "start"
    ledger.approximate("cutoff_len", f"a longer row loses its {lost}, where LLaMA-Factory shortens prompt and answer")


def _thinking(ledger: KeyTracker, template: str) -> None:
    """With a reasoning template, `enable_thinking: false` also removes the reasoning from the rows."""
    key = "enable_thinking"
    if template and template not in REASONING_TEMPLATES.split():
        ledger.drop(key, f"{template} is no reasoning template, so LLaMA-Factory does not read it")
    elif key in ledger.tree and ledger.tree[key] is None:
        ledger.approximate(key, "the empty think block of an answer with no reasoning is supervised")
    elif ledger.copy(key, "data.template_args.enable_thinking", flag) is False:
        ledger.take(key, "data.reasoning", flag)
        ledger.settings["data.reasoning"] = "drop"
        if not template:
            ledger.approximate(key, "reasoning is removed even if the model's template has no think block")


def _media(ledger: KeyTracker, template: str, info: Path, names: list[str]) -> None:
    columns = described_columns(info, names)
    has_media = templates.MEDIA.search(template) if columns is None else columns & {"images", "videos", "audios"}
    if not has_media:
        return
    ledger.apply(MEDIA)
    ledger.copy("media_dir", "media.dir", ledger.path, str(info.parent))
    frozen = [parts for key, parts in FROZEN.items() if ledger.take(key, "towers.freeze", flag, True)]
    ledger.settings["towers.freeze"] = [part for parts in frozen for part in parts]
