"""LLaMA-Factory's v1 recipes, in which `model` is a name."""

from typing import Any

from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.llamafactory.recipe import OBJECTIVES
from treadle.recipe.importers.shared import adapters, sharding, templates, training_arguments
from treadle.recipe.importers.value_types import commas, count, flag, limit, natural, number, one_of, recompute, text

RULES = (
    KeyRule("trust_remote_code", "model.trust_remote_code", flag),
    KeyRule("cutoff_len", "data.max_length", count, 2048),
    KeyRule("learning_rate", "optimizer.lr", number, 1e-4),
    KeyRule("max_grad_norm", "optimizer.clip", number, 1.0),
    KeyRule("seed", "train.seed", natural, 42),
    KeyRule("bf16", "train.precision", one_of(true="bf16", false="fp32"), "bf16"),
    KeyRule("enable_activation_checkpointing", "train.recompute", recompute, "full"),
    KeyRule("full_determinism", "train.deterministic", flag),
    KeyRule("cp_size dist_config.cp_size", "parallel.sequence", count),
    KeyRule("dist_config.ep_size", "parallel.expert", count),
    KeyRule("dist_config.reshard_after_forward", sharding.RESHARD, flag),
    KeyRule("dist_config.offload_params", "parallel.offload", flag),
    KeyRule("output_dir", "output.dir", text),
    KeyRule("save_steps", "output.save_every", limit),
)
LORA = (
    KeyRule("peft_config.r", "lora.rank", count, 8),
    KeyRule("peft_config.lora_alpha", "lora.alpha", number, 16),
    KeyRule("peft_config.use_rslora", "lora.rslora", flag),
    KeyRule("peft_config.use_dora", "lora.dora", flag),
    KeyRule("peft_config.modules_to_save", "lora.modules_to_save", commas),
)
BATCHING = one_of(normal=False, padding_free=False, dynamic_batching=True, dynamic_padding_free=True)
REFUSED = {
    UNSUPPORTED: "optim_config lr_scheduler_config ld_alpha *_dataset.*.weight",
    "treadle cannot read this tool's checkpoints": "dist_config.dcp_path",
    "treadle needs an adapter for this; set peft_config": "quant_config",
    "this file exports; see treadle export": "peft_config.export_*",
}
DROPPED = {
    SPEED: """kernel_config init_config flash_attn batching_workers cp_mode dist_timeout
        dist_config.name dist_config.cp_mode
        dist_config.timeout dist_config.pin_memory dist_config.config_file *_dataset.*.source *_dataset.*.streaming""",
    LOGGING: "logging_steps save_ckpt_as_hf save_epochs",
    "not about training": "sample_backend max_new_tokens peft_config.infer_dtype",
    NO_EFFECT: "peft_config.freeze_* quant_config.name pref_loss pref_beta simpo_gamma dpo_label_smoothing",
}


def translate_llamafactory_v1(tracker: KeyTracker) -> None:
    """Translate a recipe of LLaMA-Factory's v1 trainer."""
    tracker.settings["model.name"] = tracker.require("model", "model.name", tracker.path, "")
    tracker.settings["objective.name"] = "sft"
    tracker.settings |= {"optimizer.schedule": "constant", "optimizer.weight_decay": 0.01}  # torch's defaults
    tracker.settings["data.overlong"] = "truncate"
    tracker.apply(RULES)
    tracker.require("train_dataset", "data.train", text, "")
    for key, ours in (("train_dataset", "data.train"), ("eval_dataset", "data.eval")):
        if tracker.has(key):
            tracker.settings[ours] = _files(tracker, key, ours)
    if tracker.settings["objective.name"] == "dpo":
        _preferences(tracker)
    if template := tracker.take("template", "data.chat_template", text):
        templates.choose(tracker, "template", template)
    if tracker.take("peft_config.name", "lora", one_of("lora")):
        _lora(tracker)
    adapters.reference_without_adapter(tracker)
    if tracker.take("optim_config.name", "optimizer.name", one_of("muon")):
        training_arguments.muon(tracker, "optim_config.name")

    training_arguments.duration(tracker, "num_train_epochs", 3)
    packed = tracker.take("batching_strategy", "batch.tokens", BATCHING)
    ours = "batch.tokens" if packed else "batch.rows"
    size = tracker.take("global_batch_size", ours, count, tracker.take("micro_batch_size", ours, count, 1))
    tracker.settings[ours] = size * (tracker.settings["data.max_length"] if packed else 1)
    if not tracker.has("global_batch_size"):
        training_arguments.note_one_device(tracker, "micro_batch_size", ours)

    if tracker.given.get("dist_config.name") == "deepspeed":
        sharding.deepspeed(tracker, "dist_config.config_file")
        tracker.mark_remaining("refused", {"give it in the recipe, and auto here": "dist_config.config_file.*"})
    tracker.settings["output.keep"] = tracker.take("save_total_limit", "output.keep", limit)
    training_arguments.resume(tracker, "resume_from_checkpoint")
    tracker.allow_only({"model_class": "llm", "pref_ftx": 0})
    tracker.mark_remaining("dropped", {NO_EFFECT: DROPPED[NO_EFFECT]})
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("dropped", DROPPED)


def _files(tracker: KeyTracker, key: str, ours: str) -> list[dict[str, Any]]:
    """Return the data files of a key, which names one data file or a YAML file of named entries."""
    path = tracker.take(key, ours, tracker.path, "")
    if not path.endswith((".yaml", ".yml")):
        return [{"path": path}]
    if not tracker.include(key, ours):
        tracker.refuse(key, f"there is no file {path}")
    files = []
    path_keys = [name for name in tracker.given if name.startswith(f"{key}.") and name.endswith(".path")]
    for path_key in path_keys:
        entry = path_key.removesuffix(".path")
        file = {
            "path": tracker.take(f"{entry}.path", ours, tracker.path),
            "split": tracker.take(f"{entry}.split", ours, text),
            "draw": tracker.take(f"{entry}.size", ours, count),
        }
        files.append({name: value for name, value in file.items() if value})
        if file["draw"]:
            tracker.approximate(f"{entry}.size", "no row is drawn twice before all have been drawn")
        if tracker.take(f"{entry}.converter", ours, one_of("alpaca", "sharegpt", "pair")) == "pair":
            tracker.settings["objective.name"] = "dpo"
            tracker.approximate(f"{entry}.converter", "the rows are pairs, so the objective is taken to be dpo")
    return files


def _preferences(tracker: KeyTracker) -> None:
    name = tracker.copy("pref_loss", "objective.name", one_of("orpo", "simpo", sigmoid="dpo"), "dpo")
    tracker.apply(OBJECTIVES[name])


def _lora(tracker: KeyTracker) -> None:
    tracker.apply(LORA)
    adapters.dropout(tracker, "peft_config.lora_dropout", 0.05)
    tracker.settings["lora.targets"] = adapters.targets(tracker, "peft_config.target_modules") or ["all-linear"]
    adapters.init_from(tracker, "peft_config.adapter_name_or_path")
    if tracker.take("quant_config.name", "lora.quantize", one_of("auto", "bnb")):
        key = "quant_config.quantization_bit"
        adapters.quantise(tracker, key, tracker.take(key, "lora.quantize", count, 4))
