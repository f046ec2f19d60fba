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


def translate_data(tracker: KeyTracker, stage: str) -> None:
    """Import the keys about data, for LLaMA-Factory's `stage`."""
    tracker.copy("cutoff_len", "data.max_length", count, 2048)
    tracker.settings["data.overlong"] = "truncate"
    tracker.copy("disable_shuffling", "data.shuffle", lambda value: not flag(value), True)
    plain = tracker.take("add_tokens", "data.add_tokens", commas, [])
    special = tracker.take("add_special_tokens", "data.add_tokens", commas, [])
    if plain or special:
        tracker.settings["data.add_tokens"] = plain + special
    template = _template(tracker, stage)
    streams = tracker.copy("streaming", "data.stream", flag)

    if saved := _saved_tokens(tracker):
        _read_saved_tokens(tracker, saved, stage)
        tracker.mark_remaining(
            "dropped", {"tokenized_path holds tokens, so LLaMA-Factory does not read it": BEFORE_TOKENS}
        )
        return
    info, names = _datasets(tracker)
    if streams:
        tracker.copy("buffer_size", "data.buffer", count, 16384)
    if stage != "pt":
        _conversations(tracker, stage)
        _thinking(tracker, template)
        _media(tracker, template, info, names)


def _template(tracker: KeyTracker, stage: str) -> str:
    template: str = tracker.take("template", "data.chat_template", text, "")
    if template and stage == "pt":
        tracker.approximate(
            "template", "a document ends with the tokenizer's own EOS, which a template may replace there"
        )
    elif template:
        templates.choose(tracker, "template", template)
    return template


def _datasets(tracker: KeyTracker) -> tuple[Path, list[str]]:
    """Set the training and held-out paths. Return the `dataset_info.json`, and the names of the training sets in it."""
    folder = tracker.take("dataset_dir", "data.train", text, "data")
    info = tracker.find(f"{folder}/{INFO}") or f"{folder}/{INFO}"
    if folder.startswith("REMOTE:"):
        tracker.refuse("dataset_dir", f"download its {INFO}, and name the folder")
    rows = tracker.take("max_samples", "data.train", limit)

    def file(name: str) -> dict[str, Any]:
        location = {"path": name, "split": "train"} if folder == "ONLINE" else {"path": info, "subset": name}
        return location | ({"rows": rows} if rows else {})

    names = tracker.require("dataset", "data.train", commas, [])
    train = [file(name) for name in names]
    tracker.settings["data.train"] = train
    if held_out := tracker.take("eval_dataset", "data.eval", commas):
        tracker.settings["data.eval"] = [file(name) for name in held_out]
    tracker.copy("val_size", "data.held_out", lambda value: number(value) or None)
    if tracker.take("mix_strategy", "data.train", MIXING) and len(train) > 1:
        weights = tracker.take("interleave_probs", "data.train", numbers, [1] * len(train))
        if len(weights) != len(train):
            tracker.refuse("interleave_probs", "needs one number for each data set")
        for entry, weight in zip(train, weights, strict=False):
            entry["weight"] = weight
        tracker.approximate("mix_strategy", "an epoch has as many rows as all the data sets together")
    return Path(info), names


def _saved_tokens(tracker: KeyTracker) -> Path | None:
    """Return `tokenized_path` if it is a folder with files in it. Otherwise LLaMA-Factory only writes to it."""
    if not (given := tracker.take("tokenized_path", "data.train", text)):
        return None
    found = tracker.find(given)
    if found and any(Path(found).glob("*")):
        return Path(found)
    if not tracker.has("dataset"):
        tracker.refuse("tokenized_path", f"there are no saved tokens in {given}")
    tracker.drop("tokenized_path", "it holds no tokens yet, and treadle has a cache of its own")
    return None


def _read_saved_tokens(tracker: KeyTracker, folder: Path, stage: str) -> None:
    """Train on the tokens that LLaMA-Factory saved, which it prefers to every other key about data."""
    key = "tokenized_path"
    advice = "add tokenized_path=null, and treadle tokenises the rows of `dataset`"
    if stage in ("dpo", "kto"):
        tracker.refuse(key, f"treadle cannot read saved tokens with stage: {stage}; {advice}")
    if tracker.take("neat_packing", "batch.tokens", flag):
        tracker.refuse(key, f"treadle cannot read the attention masks that neat_packing saves; {advice}")
    if templates.MEDIA.search(str(tracker.given.get("template"))) and _has_media(folder):
        tracker.refuse(key, f"treadle cannot join saved tokens to their images, videos or sounds; {advice}")

    index = folder / "dataset_dict.json"
    if not index.is_file():
        tracker.settings["data.train"] = [{"path": str(folder)}]
        return
    try:
        splits = [str(split) for split in json.loads(index.read_bytes())["splits"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        tracker.refuse(key, f"cannot read {index} ({first_line(error)}); {advice}")
        splits = []
    tracker.settings["data.train"] = [{"path": str(folder), "split": "train"}]
    if held_out := [split for split in splits if split.partition("_")[0] == "validation"]:
        tracker.settings["data.eval"] = [{"path": str(folder), "split": split, "name": split} for split in held_out]


def _has_media(folder: Path) -> bool:
    """Return whether a saved column of media has values. `datasets` gives an empty column the type null."""
    for info in (folder / INFO, folder / "train" / INFO):
        try:
            features = json.loads(info.read_bytes())["features"]
            return any(
                features[name].get("dtype") != "null" for name in features.keys() & {"images", "videos", "audios"}
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            continue
    return True


def _conversations(tracker: KeyTracker, stage: str) -> None:
    tracker.copy("default_system", "data.system", text)
    if tracker.tree.get("default_system") == "":
        tracker.approximate("default_system", "a chat template's own default system text stays; see data.chat_template")
    last_only = stage == "sft" and tracker.take("mask_history", "data.supervise", flag)
    if stage == "sft" and tracker.take("train_on_prompt", "data.supervise", flag):
        tracker.settings["data.supervise"] = "all"
        if last_only:
            tracker.refuse("train_on_prompt", "contradicts mask_history")
    lost = "end"
    if last_only:  # LLaMA-Factory then fills the length from the last turn backwards
        tracker.settings |= {"data.supervise": "last", "data.overlong": "keep_end"}
        lost = "start"
    tracker.approximate("cutoff_len", f"a longer row loses its {lost}, where LLaMA-Factory shortens prompt and answer")


def _thinking(tracker: KeyTracker, template: str) -> None:
    """Import `enable_thinking`. With a reasoning template, false also removes the reasoning from the rows."""
    key = "enable_thinking"
    if template and template not in REASONING_TEMPLATES.split():
        tracker.drop(key, f"{template} is no reasoning template, so LLaMA-Factory does not read it")
    elif key in tracker.tree and tracker.tree[key] is None:
        tracker.approximate(key, "the empty think block of an answer with no reasoning is supervised")
    elif tracker.copy(key, "data.template_args.enable_thinking", flag) is False:
        tracker.take(key, "data.reasoning", flag)
        tracker.settings["data.reasoning"] = "drop"
        if not template:
            tracker.approximate(key, "reasoning is removed even if the model's template has no think block")


def _media(tracker: KeyTracker, template: str, info: Path, names: list[str]) -> None:
    columns = described_columns(info, names)
    has_media = templates.MEDIA.search(template) if columns is None else columns & {"images", "videos", "audios"}
    if not has_media:
        return
    tracker.apply(MEDIA)
    tracker.copy("media_dir", "media.dir", tracker.path, str(info.parent))
    frozen = [parts for key, parts in FROZEN.items() if tracker.take(key, "towers.freeze", flag, True)]
    tracker.settings["towers.freeze"] = [part for parts in frozen for part in parts]
