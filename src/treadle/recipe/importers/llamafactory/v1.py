"""LLaMA-Factory's v1 recipes, in which `model` is a name."""

from typing import Any

from treadle.recipe.importers.key_tracker import IDLE, LACKING, LOGGING, SPEED, KeyRule, KeyTracker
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
    LACKING: "optim_config lr_scheduler_config ld_alpha *_dataset.*.weight",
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
    IDLE: "peft_config.freeze_* quant_config.name pref_loss pref_beta simpo_gamma dpo_label_smoothing",
}


def translate(ledger: KeyTracker) -> None:
    ledger.settings |= {"model.name": ledger.require("model", "model.name", ledger.path, ""), "objective.name": "sft"}
    ledger.settings |= {"optimizer.schedule": "constant", "optimizer.weight_decay": 0.01}  # torch's AdamW, as it comes
    ledger.settings["data.overlong"] = "truncate"
    ledger.apply(RULES)
    ledger.require("train_dataset", "data.train", text, "")
    for key, ours in (("train_dataset", "data.train"), ("eval_dataset", "data.eval")):
        if ledger.has(key):
            ledger.settings[ours] = _files(ledger, key, ours)
    if ledger.settings["objective.name"] == "dpo":
        _preferences(ledger)
    if template := ledger.take("template", "data.chat_template", text):
        templates.choose(ledger, "template", template)
    if ledger.take("peft_config.name", "lora", one_of("lora")):
        _lora(ledger)
    adapters.reference_without_adapter(ledger)
    if ledger.take("optim_config.name", "optimizer.name", one_of("muon")):
        training_arguments.muon(ledger, "optim_config.name")

    training_arguments.duration(ledger, "num_train_epochs", 3)
    packed = ledger.take("batching_strategy", "batch.tokens", BATCHING)
    ours = "batch.tokens" if packed else "batch.rows"
    size = ledger.take("global_batch_size", ours, count, ledger.take("micro_batch_size", ours, count, 1))
    ledger.settings[ours] = size * (ledger.settings["data.max_length"] if packed else 1)
    if not ledger.has("global_batch_size"):
        training_arguments.one_device(ledger, "micro_batch_size", ours)

    if ledger.given.get("dist_config.name") == "deepspeed":
        sharding.deepspeed(ledger, "dist_config.config_file")
        ledger.settle("refused", {"give it in the recipe, and auto here": "dist_config.config_file.*"})
    ledger.settings["output.keep"] = ledger.take("save_total_limit", "output.keep", limit)
    training_arguments.resume(ledger, "resume_from_checkpoint")
    ledger.fix({"model_class": "llm", "pref_ftx": 0})
    ledger.settle("dropped", {IDLE: DROPPED[IDLE]})
    ledger.settle("refused", REFUSED)
    ledger.settle("dropped", DROPPED)


def _files(ledger: KeyTracker, key: str, ours: str) -> list[dict[str, Any]]:
    """A data file, or a YAML file of named entries."""
    if not (path := ledger.take(key, ours, ledger.path, "")).endswith((".yaml", ".yml")):
        return [{"path": path}]
    if not ledger.include(key, ours):
        ledger.refuse(key, f"there is no file {path}")
    files = []
    for entry in [
        name.removesuffix(".path") for name in ledger.given if name.startswith(f"{key}.") and name.endswith(".path")
    ]:
        file = {
            "path": ledger.take(f"{entry}.path", ours, ledger.path),
            "split": ledger.take(f"{entry}.split", ours, text),
            "draw": ledger.take(f"{entry}.size", ours, count),
        }
        files.append({name: value for name, value in file.items() if value})
        if file["draw"]:
            ledger.approximate(f"{entry}.size", "no row is drawn twice before all have been drawn")
        if ledger.take(f"{entry}.converter", ours, one_of("alpaca", "sharegpt", "pair")) == "pair":
            ledger.settings["objective.name"] = "dpo"
            ledger.approximate(f"{entry}.converter", "the rows are pairs, so the objective is taken to be dpo")
    return files


def _preferences(ledger: KeyTracker) -> None:
    name = ledger.copy("pref_loss", "objective.name", one_of("orpo", "simpo", sigmoid="dpo"), "dpo")
    ledger.apply(OBJECTIVES[name])


def _lora(ledger: KeyTracker) -> None:
    ledger.apply(LORA)
    adapters.dropout(ledger, "peft_config.lora_dropout", 0.05)
    ledger.settings["lora.targets"] = adapters.targets(ledger, "peft_config.target_modules") or ["all-linear"]
    adapters.go_on_from(ledger, "peft_config.adapter_name_or_path")
    if ledger.take("quant_config.name", "lora.quantize", one_of("auto", "bnb")):
        key = "quant_config.quantization_bit"
        adapters.quantise(ledger, key, ledger.take(key, "lora.quantize", count, 4))
