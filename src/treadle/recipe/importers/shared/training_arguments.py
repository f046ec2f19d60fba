"""The arguments of transformers' Trainer, on which LLaMA-Factory and axolotl are built, and DeepSpeed's for them."""

import math

from treadle.recipe.importers.key_tracker import IDLE, LACKING, LOGGING, SPEED, KeyRule, KeyTracker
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
PLAIN_ADAMW = "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_npu_fused paged_adamw_32bit"
ROUNDED_ADAMW = """adamw_bnb_8bit adamw_8bit paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_8bit
    ao_adamw_4bit ao_adamw_fp8 adamw_anyprecision optimi_adamw flash_adamw"""
OPTIMIZERS = one_of("muon", **dict.fromkeys(PLAIN_ADAMW.split(), "adamw") | dict.fromkeys(ROUNDED_ADAMW.split(), "8"))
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
    LACKING: f"optim_args optim_target_modules lr_scheduler_kwargs auto_find_batch_size data_seed {SCHEDULER}.params",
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
    "nothing is uploaded": "push_to_hub hub_*",
    IDLE: "eval_steps metric_for_best_model greater_is_better load_best_model_at_end",
}


def translate(ledger: KeyTracker) -> None:
    """The keys that both tools spell alike. It comes last."""
    ledger.apply(RULES)
    betas = [ledger.take(f"adam_beta{n}", "optimizer.betas", number, usual) for n, usual in ((1, 0.9), (2, 0.999))]
    if ledger.copy(f"{ADAM}.betas", "optimizer.betas", numbers, betas) != betas and ledger.has("adam_beta1 adam_beta2"):
        ledger.refuse(f"{ADAM}.betas", "contradicts adam_beta1 and adam_beta2")
    ledger.take("deepspeed.optimizer.type", "optimizer.name", one_of("adamw", "adam"))
    if ledger.take("fp8", "train.precision", flag):
        ledger.settings["train.precision"] = "fp8"
        ledger.approximate("fp8", "treadle chooses the layers and the scaling itself")
    compiling(ledger, "torch_compile")
    ledger.settings["output.keep"] = ledger.take("save_total_limit", "output.keep", limit)
    resume(ledger, "resume_from_checkpoint")
    ledger.fix(FIXED)
    ledger.settle("refused", REFUSED)
    ledger.settle("approximated", APPROXIMATED)
    ledger.settle("dropped", DROPPED)


def compiling(ledger: KeyTracker, key: str) -> None:
    """After the adapter's keys: a quantised base cannot be compiled, and then the key is dropped."""
    if "lora.quantize" not in ledger.settings:
        ledger.copy(key, "train.compile", one_of("auto", true=True, false=False))


def duration(ledger: KeyTracker, epochs: str, default: float) -> int | None:
    """Gives the number of steps, if the recipe tells it."""
    if steps := ledger.copy(f"max_steps {SCHEDULER}.params.total_num_steps", "train.steps", limit):
        ledger.drop(epochs, "max_steps overrides it")
        return int(steps)
    ledger.copy(epochs, "train.epochs", number, default)
    return None


def optimizer(ledger: KeyTracker, key: str) -> None:
    name = ledger.take(key, "optimizer.name", OPTIMIZERS, "adamw")
    ledger.settings["optimizer.name"] = "adamw"
    if name == "8":
        ledger.approximate(key, "plain AdamW, whose state takes more memory; optimizer.bits=8 saves it")
    elif name == "muon":
        muon(ledger, key)


def muon(ledger: KeyTracker, key: str) -> None:
    """After the adapter's keys."""
    ledger.settings["optimizer.name"] = "muon"
    if "lora.rank" in ledger.settings:
        ledger.settings["optimizer.muon.include"] = ["lora"]
    ledger.approximate(key, "treadle's Muon, with its own iteration and choice of weights")


def schedule(ledger: KeyTracker, key: str, default: str, warmup: float) -> None:
    """After the learning rate."""
    name = ledger.take(key, "optimizer.schedule", SCHEDULES, default)
    if own := ledger.take(f"{SCHEDULER}.type", "optimizer.schedule", DEEPSPEED_SCHEDULES):
        ledger.drop(key, "the DeepSpeed file's scheduler overrides it")
        ledger.approximate(f"{SCHEDULER}.type", "the warm-up is linear")
        name = own
    if name == "constant":
        ledger.drop(f"{WARMUP_STEPS} warmup_ratio", "constant has no warm-up, unlike constant_with_warmup")
    ledger.settings["optimizer.schedule"] = name.removesuffix("_with_warmup")
    ledger.settings["optimizer.warmup"] = 0 if name == "constant" else warmup
    if name == "cosine":
        ratio = ledger.take("cosine_min_lr_ratio lr_scheduler_kwargs.min_lr_rate", "optimizer.min_lr", number)
        floor = ratio and float(f"{ratio * ledger.settings['optimizer.lr']:.12g}")
        ledger.copy("lr_scheduler_kwargs.min_lr", "optimizer.min_lr", number, floor)


def batch(ledger: KeyTracker, micro: str, default: int, packed: bool, ranks: int | None = None, both: str = "") -> int:
    """With packing, the sizes count full-length packs. `both` is a key for micro batch times accumulation."""
    ours = "batch.tokens" if packed else "batch.rows"
    micro = f"{micro} deepspeed.train_micro_batch_size_per_gpu"
    size = ledger.take(micro, ours, count, default)
    size *= ledger.take("gradient_accumulation_steps deepspeed.gradient_accumulation_steps", ours, count, 1)
    size = ledger.take(both, ours, count, size) * (ranks or 1)
    if not ranks and not ledger.has("deepspeed.train_batch_size"):
        one_device(ledger, both if ledger.has(both) else micro, ours)
    size = ledger.take("deepspeed.train_batch_size", ours, count, size)
    ledger.settings[ours] = size * (ledger.settings["data.max_length"] if packed else 1)
    return int(size)


def one_device(ledger: KeyTracker, key: str, ours: str) -> None:
    ledger.approximate(
        key, f"{ours} is one device's batch; to match a run on N data-parallel devices, multiply it by N"
    )


def interval(ledger: KeyTracker, key: str, ours: str, default: float | None = None) -> None:
    """A number of steps or, below 1, a share of the run. After the duration."""
    every_so_often(ledger, key, ours, ledger.take(key, ours, number, default))


def every_so_often(ledger: KeyTracker, key: str, ours: str, every: float | None) -> None:
    if every and every >= 1:
        ledger.settings[ours] = int(every)
    elif every and (steps := ledger.settings.get("train.steps")):
        ledger.settings[ours] = math.ceil(every * steps)
    elif every:
        by_epoch(ledger, key, ours)


def by_epoch(ledger: KeyTracker, key: str, ours: str) -> None:
    ledger.drop(key, f"the number of steps is not known without the data; set {ours} in steps")


def saving(ledger: KeyTracker) -> None:
    strategy = one_of("steps", "epoch", "best", "no", false="no")
    if (saves := ledger.take("save_strategy", "output.save_every", strategy, "steps")) == "steps":
        interval(ledger, "save_steps", "output.save_every", 500)
    elif saves == "no":
        ledger.settings["output.save_every"] = None
    else:
        by_epoch(ledger, "save_strategy", "output.save_every")
    ledger.settle("dropped", {IDLE: "save_steps"})


def evaluating(ledger: KeyTracker, patience: str, usual: str) -> bool:
    """After the data. Says whether there are held-out rows. `usual` is the tool's strategy."""
    key = "eval_strategy evaluation_strategy"
    if not ledger.settings.keys() & {"data.eval", "data.held_out"}:
        ledger.settle("dropped", {"there are no held-out rows": f"{key} {patience} eval_steps evals_per_epoch"})
        return False
    strategy = ledger.take(key, "train.eval_every", one_of("steps", "epoch", "no", false="no"), usual)
    if strategy == "steps":
        interval(ledger, "eval_steps" if ledger.has("eval_steps") else "logging_steps", "train.eval_every")
    elif strategy == "epoch":
        by_epoch(ledger, key, "train.eval_every")
    stops = ledger.copy(patience, "eval.patience", limit)
    if ledger.take("load_best_model_at_end", "eval.best", flag) or stops:
        metric = ledger.copy(
            "metric_for_best_model", "eval.best", lambda name: text(name).removeprefix("eval_"), "loss"
        )
        higher = not metric.endswith("loss")
        if ledger.take("greater_is_better", "eval.best", flag, higher) != higher:
            best = "highest" if higher else "lowest"
            ledger.refuse("greater_is_better", f"treadle keeps the step with the {best} {metric}; remove it to do so")
        if "train.eval_every" not in ledger.settings:
            ledger.approximate(f"{patience} load_best_model_at_end", "it has no effect until train.eval_every is set")
    return True


def resume(ledger: KeyTracker, key: str) -> None:
    if str(ledger.take(key, "", anything, False)).lower() in ("true", "false", "auto"):
        ledger.drop(key, "the same command again always resumes treadle's own run")
    else:
        ledger.refuse(
            key, "treadle cannot read this tool's checkpoints; remove it, and name the checkpoint as the model"
        )
