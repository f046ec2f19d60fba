"""Imports transformers' `TrainingArguments`, which LLaMA-Factory and axolotl share, and their DeepSpeed spellings."""

import math

from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.shared.uploads import translate_uploads
from treadle.recipe.importers.value_types import anything, count, flag, limit, natural, number, numbers, one_of, text

ADAM = "deepspeed.optimizer.params"
SCHEDULER = "deepspeed.scheduler"
RATE = f"learning_rate {ADAM}.lr {SCHEDULER}.params.warmup_max_lr"
WARMUP_STEPS = f"warmup_steps {SCHEDULER}.params.warmup_num_steps"
BF16 = "bf16 deepspeed.bf16.enabled"
FP16 = "fp16 deepspeed.fp16.enabled"

RULES = (
    KeyRule("trust_remote_code", "model.trust_remote_code", flag),
    KeyRule(f"adam_epsilon {ADAM}.eps", "optimizer.eps", number, 1e-8),
    KeyRule(f"weight_decay {ADAM}.weight_decay", "optimizer.weight_decay", number, 0),
    KeyRule("max_grad_norm deepspeed.gradient_clipping", "optimizer.clip", number, 1.0),
    KeyRule("seed", "train.seed", natural, 42),
    KeyRule("full_determinism", "train.deterministic", flag),
)
# The names for AdamW, by how they hold their state.
ADAMW_KINDS = {
    "plain": "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_npu_fused paged_adamw_32bit",
    "8-bit": "adamw_bnb_8bit adamw_8bit paged_adamw_8bit adamw_torch_8bit ao_adamw_8bit",
    "quantised": "adamw_torch_4bit ao_adamw_4bit ao_adamw_fp8 flash_adamw",
    "compensated": "adamw_anyprecision optimi_adamw",
}
OPTIMIZERS = one_of("muon", **{name: kind for kind, names in ADAMW_KINDS.items() for name in names.split()})
FP32_STATE = "AdamW's state is in fp32; optimizer.bits=8 takes less memory"
SCHEDULES = one_of("linear", "cosine", "constant", "constant_with_warmup", cosine_with_min_lr="cosine")
DEEPSPEED_SCHEDULES = one_of(warmuplr="constant_with_warmup", warmupdecaylr="linear", warmupcosinelr="cosine")

FIXED = {
    **dict.fromkeys(["neftune_noise_alpha", "label_smoothing_factor"], 0),
    f"{ADAM}.adam_w_mode": True,
    f"{SCHEDULER}.params.warmup_min_lr": 0,
    f"{SCHEDULER}.params.warmup_type": "linear",
    "lr_scheduler_kwargs.num_cycles": 0.5,
    "accelerator_config.split_batches": False,
    "average_tokens_across_devices": True,
}
REFUSED = {
    UNSUPPORTED: f"""optim_args optim_target_modules lr_scheduler_kwargs auto_find_batch_size data_seed
        {SCHEDULER}.params""",
}
APPROXIMATED = {
    "rows are not grouped by length; steps have no padding to save": "group_by_length",
    "an epoch's last step is kept, though it may be short": "dataloader_drop_last",
    "adapters on embeddings are not supported, so it has no effect": "loraplus_lr_embedding",
}
DROPPED = {
    SPEED: """dataloader_* ddp ddp_* torch_compile* torch_empty_cache_steps gradient_checkpointing_kwargs local_rank
        remove_unused_columns low_cpu_mem_usage accelerator_config use_liger_kernel per_device_eval_batch_size
        eval_accumulation_steps ray_* use_ray resources_per_worker placement_strategy fp8_*""",
    "only rounding on a GPU": "tf32",
    LOGGING: """logging_* log_level report_to run_name swanlab_* use_swanlab trackio_* use_trackio
        wandb_project wandb_entity wandb_name wandb_run_id wandb_mode wandb_watch wandb_log_model
        save_only_model save_safetensors save_on_each_node disable_tqdm include_*tokens* eval_on_start do_eval""",
    "treadle has no such setting for uploads": "hub_*",
    NO_EFFECT: "eval_steps metric_for_best_model greater_is_better load_best_model_at_end",
}


def translate(tracker: KeyTracker) -> None:
    """Import the keys that both tools spell alike. Call it after the tool's own keys."""
    tracker.apply(RULES)
    betas = [
        tracker.take("adam_beta1", "optimizer.betas", number, 0.9),
        tracker.take("adam_beta2", "optimizer.betas", number, 0.999),
    ]
    if tracker.copy(f"{ADAM}.betas", "optimizer.betas", numbers, betas) != betas and tracker.has(
        "adam_beta1 adam_beta2"
    ):
        tracker.refuse(f"{ADAM}.betas", "contradicts adam_beta1 and adam_beta2")
    tracker.take("deepspeed.optimizer.type", "optimizer.name", one_of("adamw", "adam"))
    if tracker.take("fp8", "train.precision", flag):
        tracker.settings["train.precision"] = "fp8"
        tracker.approximate("fp8", "treadle chooses the layers and the scaling itself")
    torch_compile(tracker, "torch_compile")
    tracker.settings["output.keep"] = tracker.take("save_total_limit", "output.keep", limit)
    resume(tracker, "resume_from_checkpoint")
    translate_uploads(tracker)
    tracker.allow_only(FIXED)
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("approximated", APPROXIMATED)
    tracker.mark_remaining("dropped", DROPPED)


def torch_compile(tracker: KeyTracker, key: str) -> None:
    """Import `torch.compile`'s switch."""
    tracker.copy(key, "train.compile", one_of("auto", true=True, false=False))


def duration(tracker: KeyTracker, epochs: str, default: float) -> int | None:
    """Import the run's length, and return its number of steps if the recipe gives that."""
    if steps := tracker.copy(f"max_steps {SCHEDULER}.params.total_num_steps", "train.steps", limit):
        tracker.drop(epochs, "max_steps overrides it")
        return int(steps)
    tracker.copy(epochs, "train.epochs", number, default)
    return None


def optimizer(tracker: KeyTracker, key: str) -> None:
    """Import the optimizer's name, which also says how its state is held."""
    kind = tracker.take(key, "optimizer.name", OPTIMIZERS, "plain")
    tracker.settings["optimizer.name"] = "adamw"
    if kind in ("8-bit", "quantised"):
        tracker.take(key, "optimizer.bits", OPTIMIZERS)
        tracker.settings["optimizer.bits"] = 8
    if kind == "quantised":
        tracker.approximate(key, "the state is in bitsandbytes' 8-bit blocks")
    elif kind == "compensated":
        tracker.approximate(key, FP32_STATE)
    elif kind == "muon":
        muon(tracker, key)


def bf16_weights(tracker: KeyTracker, key: str) -> None:
    """Keep the trained weights in bf16, as this key makes the other tool do. Call it after the optimizer's keys."""
    tracker.take(key, "train.weights", anything)
    tracker.settings["train.weights"] = "bf16"
    tracker.approximate(key, "with train.weights: bf16, updates are rounded stochastically, so small ones count")
    if "optimizer.bits" not in tracker.settings:
        tracker.approximate(key, FP32_STATE)


def muon(tracker: KeyTracker, key: str) -> None:
    """Choose Muon. Call it after the adapter's keys."""
    tracker.settings["optimizer.name"] = "muon"
    if "lora.rank" in tracker.settings:
        tracker.settings["optimizer.muon.include"] = ["lora"]
    tracker.approximate(key, "treadle's Muon, with its own iteration and choice of weights")


def schedule(tracker: KeyTracker, key: str, default: str, warmup: float) -> None:
    """Import the learning-rate schedule. Call it after the learning rate."""
    name = tracker.take(key, "optimizer.schedule", SCHEDULES, default)
    if deepspeed_name := tracker.take(f"{SCHEDULER}.type", "optimizer.schedule", DEEPSPEED_SCHEDULES):
        tracker.drop(key, "the DeepSpeed file's scheduler overrides it")
        tracker.approximate(f"{SCHEDULER}.type", "the warm-up is linear")
        name = deepspeed_name
    if name == "constant":
        tracker.drop(f"{WARMUP_STEPS} warmup_ratio", "constant has no warm-up, unlike constant_with_warmup")
    tracker.settings["optimizer.schedule"] = name.removesuffix("_with_warmup")
    tracker.settings["optimizer.warmup"] = 0 if name == "constant" else warmup
    if name == "cosine":
        ratio = tracker.take("cosine_min_lr_ratio lr_scheduler_kwargs.min_lr_rate", "optimizer.min_lr", number)
        floor = float(f"{ratio * tracker.settings['optimizer.lr']:.12g}") if ratio else ratio
        tracker.copy("lr_scheduler_kwargs.min_lr", "optimizer.min_lr", number, floor)


def batch(
    tracker: KeyTracker, micro: str, default: int, packed: bool, ranks: int | None = None, total: str = ""
) -> int:
    """Import the batch size, and return it in rows or, with packing, in full-length packs.

    `micro` is the key of the micro-batch size, and `total` a key for that size times gradient accumulation.
    """
    ours = "batch.tokens" if packed else "batch.rows"
    micro = f"{micro} deepspeed.train_micro_batch_size_per_gpu"
    size = tracker.take(micro, ours, count, default)
    size *= tracker.take("gradient_accumulation_steps deepspeed.gradient_accumulation_steps", ours, count, 1)
    size = tracker.take(total, ours, count, size) * (ranks or 1)
    if not ranks and not tracker.has("deepspeed.train_batch_size"):
        note_one_device(tracker, total if tracker.has(total) else micro, ours)
    size = tracker.take("deepspeed.train_batch_size", ours, count, size)
    tracker.settings[ours] = size * (tracker.settings["data.max_length"] if packed else 1)
    return int(size)


def note_one_device(tracker: KeyTracker, key: str, ours: str) -> None:
    """Note that the imported batch size is that of one device."""
    tracker.approximate(
        key, f"{ours} is one device's batch; to match a run on N data-parallel devices, multiply it by N"
    )


def interval(tracker: KeyTracker, key: str, ours: str, default: float | None = None) -> None:
    """Import an interval that is a number of steps or, below 1, a share of the run. Call it after `duration`."""
    set_interval(tracker, key, ours, tracker.take(key, ours, number, default))


def set_interval(tracker: KeyTracker, key: str, ours: str, every: float | None) -> None:
    """Set `ours` to an interval in steps, from a number of steps or a share of the run."""
    if not every:
        return
    steps = tracker.settings.get("train.steps")
    if every >= 1:
        tracker.settings[ours] = int(every)
    elif steps:
        tracker.settings[ours] = math.ceil(every * steps)
    else:
        drop_interval(tracker, key, ours)


def drop_interval(tracker: KeyTracker, key: str, ours: str) -> None:
    """Drop an interval that cannot be given in steps."""
    tracker.drop(key, f"the number of steps is not known without the data; set {ours} in steps")


def save_strategy(tracker: KeyTracker) -> None:
    """Import when checkpoints are saved."""
    strategy = one_of("steps", "epoch", "best", "no", false="no")
    saves = tracker.take("save_strategy", "output.save_every", strategy, "steps")
    if saves == "steps":
        interval(tracker, "save_steps", "output.save_every", 500)
    elif saves == "no":
        tracker.settings["output.save_every"] = None
    else:
        drop_interval(tracker, "save_strategy", "output.save_every")
    tracker.mark_remaining("dropped", {NO_EFFECT: "save_steps"})


def eval_strategy(tracker: KeyTracker, patience: str, default: str) -> bool:
    """Import when to evaluate and stop early, and return whether there are held-out rows. Call it after the data.

    `patience` is the key for early stopping, and `default` the tool's default strategy.
    """
    key = "eval_strategy evaluation_strategy"
    if not tracker.settings.keys() & {"data.eval", "data.held_out"}:
        tracker.mark_remaining(
            "dropped", {"there are no held-out rows": f"{key} {patience} eval_steps evals_per_epoch"}
        )
        return False
    strategy = tracker.take(key, "train.eval_every", one_of("steps", "epoch", "no", false="no"), default)
    if strategy == "steps":
        interval(tracker, "eval_steps" if tracker.has("eval_steps") else "logging_steps", "train.eval_every")
    elif strategy == "epoch":
        drop_interval(tracker, key, "train.eval_every")
    stops_early = tracker.copy(patience, "eval.patience", limit)
    if tracker.take("load_best_model_at_end", "eval.best", flag) or stops_early:
        metric = tracker.copy(
            "metric_for_best_model", "eval.best", lambda name: text(name).removeprefix("eval_"), "loss"
        )
        higher = not metric.endswith("loss")
        if tracker.take("greater_is_better", "eval.best", flag, higher) != higher:
            best = "highest" if higher else "lowest"
            tracker.refuse("greater_is_better", f"treadle keeps the step with the {best} {metric}; remove it to do so")
        if "train.eval_every" not in tracker.settings:
            tracker.approximate(f"{patience} load_best_model_at_end", "it has no effect until train.eval_every is set")
    return True


def resume(tracker: KeyTracker, key: str) -> None:
    """Drop a request to resume the run itself, and refuse one that names the other tool's checkpoint."""
    if str(tracker.take(key, "", anything, False)).lower() in ("true", "false", "auto"):
        tracker.drop(key, "the same command again always resumes treadle's own run")
    else:
        tracker.refuse(
            key, "treadle cannot read this tool's checkpoints; remove it, and name the checkpoint as the model"
        )
