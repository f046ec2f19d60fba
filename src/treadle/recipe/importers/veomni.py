"""VeOmni's recipes, and those of dFactory, which is built on it. Each key also has its older, flat spelling."""

import math
from typing import Any

from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.shared import adapters, model_config, sharding, templates, training_arguments
from treadle.recipe.importers.value_types import (
    commas,
    count,
    dtype,
    flag,
    limit,
    natural,
    number,
    numbers,
    one_of,
    recompute,
    rounded_down,
    share,
    text,
    texts,
)

FSDP = "train.accelerator.fsdp_config"
LORA = "model.lora_config"
OFFLOAD = """train.accelerator.offload_config.enable_activation train.accelerator.offload.enable_activation
    train.enable_activation_offload"""


def _optimizer(name: str) -> str:
    return f"train.optimizer.{name} train.{name}"


def _checkpoint(name: str) -> str:
    return f"train.checkpoint.{name} train.{name}"


RULES = (
    KeyRule("data.max_seq_len", "data.max_length", count, 2048),
    KeyRule(_optimizer("lr"), "optimizer.lr", number, 5e-5),
    KeyRule(_optimizer("lr_decay_style"), "optimizer.schedule", one_of("constant", "linear", "cosine"), "constant"),
    KeyRule(_optimizer("weight_decay"), "optimizer.weight_decay", number, 0),
    KeyRule(_optimizer("max_grad_norm"), "optimizer.clip", number, 1.0),
    KeyRule("train.seed", "train.seed", natural, 42),
    KeyRule("train.enable_full_determinism", "train.deterministic", flag),
    KeyRule(
        "train.gradient_checkpointing.enable train.enable_gradient_checkpointing", "train.recompute", recompute, "full"
    ),
    KeyRule(f"{FSDP}.reshard_after_forward {FSDP}.full_shard train.enable_full_shard", sharding.RESHARD, flag),
    KeyRule(f"{FSDP}.offload train.enable_fsdp_offload", "parallel.offload", flag),
    KeyRule(OFFLOAD, "parallel.offload_activations", flag),
    KeyRule("train.accelerator.dp_replicate_size train.data_parallel_replicate_size", "parallel.replicate", limit),
    KeyRule("train.accelerator.dp_shard_size train.data_parallel_shard_size", "parallel.shard", limit),
    KeyRule("train.accelerator.tp_size train.tensor_parallel_size", "parallel.tensor", count),
    KeyRule("train.accelerator.ep_size train.expert_parallel_size", "parallel.expert", count),
    KeyRule("train.accelerator.pp_size train.pipeline_parallel_size", "parallel.pipeline", count),
    KeyRule("data.mm_configs.image_max_pixels", "media.max_pixels", count),
    KeyRule("data.mm_configs.video_max_pixels", "media.video_max_pixels", count),
    KeyRule("data.mm_configs.max_frames", "media.max_frames", count),
    KeyRule("data.mm_configs.fps", "media.fps", number),
    KeyRule("data.mm_configs.use_audio_in_video", "media.video_sound", flag),
    KeyRule("data.silent_exception", "data.bad_rows", one_of(true="drop", false="error")),
    KeyRule(_checkpoint("output_dir"), "output.dir", text, "output"),
    KeyRule(_checkpoint("save_steps"), "output.save_every", limit),
)
ADAPTER = (
    KeyRule(f"{LORA}.rank {LORA}.r", "lora.rank", count, 8),
    KeyRule(f"{LORA}.alpha {LORA}.lora_alpha", "lora.alpha", number, 8),
    KeyRule(f"{LORA}.use_rslora", "lora.rslora", flag),
)
DPO = (
    KeyRule("dpo_config.loss_type", "objective.name", one_of("ipo", sigmoid="dpo"), "dpo"),
    KeyRule("dpo_config.beta", "objective.beta", number, 0.1),
    KeyRule("dpo_config.label_smoothing", "objective.label_smoothing", number, 0),
)
DIFFUSION = (
    KeyRule("data.noise_range_low", "objective.noise_low", number, 0.3),
    KeyRule("data.noise_range_high", "objective.noise_high", number, 0.8),
    KeyRule("train.same_token_labels", "objective.shift", lambda value: not flag(value), True),
)
DFACTORY = f"{' '.join(rule.theirs for rule in DIFFUSION)} train.block_diffusion_mode train.block_size"

FIXED = {
    **dict.fromkeys(_optimizer("lr_decay_ratio").split(), 1),
    **dict.fromkeys(_optimizer("lr_start").split(), 0),
    **{"train.dyn_bsz_count_mode": "total", "data.train_path.schedule.0.schedule_type": "const"},
    **{f"{LORA}.is_trainable": True, f"{LORA}.bias": "none", "model.ops_implementation.qat_implementation": "none"},
}
REFUSED = {
    UNSUPPORTED: f"""train.optimizer.muon_lr dpo_config.reference_free model.encoders model.decoders
        {LORA}.share_expert_lora {LORA}.exclude_modules {LORA}.*_pattern data.train_path.schedule.*""",
}
APPROXIMATED = {
    "the model's processor decides it": "data.mm_configs",
    "treadle's Muon has its own settings, under optimizer.muon": "train.optimizer.muon_*",
    "the reference has the precision of the trained model": "dpo_config.refer_model_precision",
    "treadle spares biases and norm weights, and nothing else": "train.optimizer.no_decay_* train.no_decay_*",
    "rows are read by their columns, with no converter": "data.source_name data.train_path.names",
    "the weights are shares of rows, and no source runs out": "data.train_path.level data.train_path.stopping_strategy",
}
DROPPED = {
    SPEED: f"""model.ops_implementation model.network model.*_implementation model.basic_modules model.force_use_*
        model.safetensor_idx_path data.dataloader data.dataloader_type data.num_workers data.prefetch_factor
        data.pin_memory data.drop_last *.dyn_bsz_buffer_size train.dyn_bsz_* data.multisource_datasets_type
        data.train_path.upstream_sharded train.init_device train.empty_cache_steps train.gc_steps train.pad_to_length
        train.broadcast_model_weights_from_rank0 train.ep_sharded_stream_load train.sync_each_train_step
        train.torch_compile train.gradient_checkpointing.* train.enable_reentrant {FSDP}.*
        train.enable_batch_invariant_mode train.data_parallel_mode train.enable_forward_prefetch train.ep_outside
        train.activation_gpu_limit train.accelerator.offload* train.use_liger
        train.accelerator.ep_outside train.accelerator.enable_async train.accelerator.extra_parallel_*
        model.encoder_data_balance* train.chunk_mbs_config""",
    LOGGING: f"""train.wandb train.use_wandb train.wandb_* train.profile train.enable_profiling train.profile_*
        train.log_steps train.channel_loss train.moe_load_balance_monitor_interval train.ckpt_manager
        train.checkpoint.manager train.checkpoint.stage_dir train.checkpoint.dcp_* {_checkpoint("hf_save_*")}
        {_checkpoint("save_async")} {_checkpoint("save_hf_weights")}""",
    "checkpoints come at the end, and every output.save_every steps": _checkpoint("save_epochs"),
    "VeOmni's trainers do not read it; to evaluate, set data.eval": "data.eval_path train.eval_steps train.eval_epochs",
    NO_EFFECT: f"""{_optimizer("lr_min")} data.train_size data.train_sample train.bsz_warmup_* data.chat_template
        data.text_keys train.block_size train.vit_lr train.freeze_vit train.freeze_audio_tower dpo_config""",
}


def translate_veomni(tracker: KeyTracker) -> None:
    """Translate a recipe of VeOmni or dFactory."""
    tracker.apply(RULES)
    config = _model(tracker)
    diffusion = tracker.has(DFACTORY) or "llada" in tracker.settings["model.name"].lower().rpartition("/")[2]
    if config and diffusion:  # dFactory's config names its own classes, and their settings
        tracker.approximate("model.config_path", "the config that lies beside the weights is used")
    elif config:
        model_config.separate_config(tracker, "model.config_path", config)
    data_types = one_of("conversation", "plaintext", "dpo", "tokenid")
    data_type = tracker.take("data.data_type", "objective.name", data_types, "conversation")
    tracker.settings["objective.name"] = "sft"
    if diffusion:
        _diffusion(tracker)
    elif data_type == "dpo":
        _dpo(tracker)
    _data(tracker, data_type, diffusion)
    if tracker.inside(LORA):
        _lora(tracker)
    adapters.reference_without_adapter(tracker)
    _config_overrides(tracker)
    _towers(tracker)
    _steps(tracker, diffusion)
    _optimizer_settings(tracker, diffusion)

    _precision(tracker)
    splits = (
        "train.accelerator.ulysses_size train.ulysses_parallel_size",
        "train.accelerator.cp_size train.context_parallel_size",
    )
    sequence = math.prod(tracker.take(key, "parallel.sequence", count, 1) for key in splits)
    if sequence > 1:
        tracker.settings["parallel.sequence"] = sequence
    training_arguments.torch_compile(tracker, "train.torch_compile.enable train.enable_compile")
    tracker.settings["output.keep"] = None
    training_arguments.resume(tracker, "train.checkpoint.load_path train.load_checkpoint_path")
    tracker.allow_only(FIXED)
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("approximated", APPROXIMATED)
    tracker.mark_remaining("dropped", DROPPED)


def _precision(tracker: KeyTracker) -> None:
    key = f"{FSDP}.mixed_precision.enable train.enable_mixed_precision"
    if tracker.take(key, "train.precision", flag, True):
        # The default is auto and not bf16, which a CPU may only emulate.
        tracker.copy(f"{FSDP}.mixed_precision.param_dtype", "train.precision", dtype, "auto")
        sharding.reduce_dtype(tracker, f"{FSDP}.mixed_precision.reduce_dtype")
    else:  # VeOmni then loads the model in bf16, and trains it as it is
        tracker.settings["train.precision"] = "bf16"
        training_arguments.bf16_weights(tracker, key)


def _model(tracker: KeyTracker) -> str | None:
    """Set the model. Return the path of its config, if that is kept apart from the weights."""
    weights = tracker.take("model.model_path", "model.name", tracker.path)
    config = tracker.take("model.config_path", "model.name", tracker.path)
    name = weights or (config or "").removesuffix("/config.json")
    tracker.settings["model.name"] = name
    if not name:
        tracker.refuse("model.model_path", "is required", "model.name")
    elif not weights:
        tracker.settings["model.init_seed"] = tracker.settings["train.seed"]
    if tracker.take("model.tokenizer_path", "model.name", tracker.path, name) != name:
        tracker.refuse("model.tokenizer_path", "treadle takes the tokenizer from the model's folder; copy it there")
    return config if weights and config not in (None, weights, f"{weights}/config.json") else None


def _config_overrides(tracker: KeyTracker) -> None:
    """Import the overrides of the model's config. VeOmni builds DPO's reference without them."""
    reference = {"name": tracker.settings["model.name"], "config": tracker.settings.get("model.config", {})}
    overrides = model_config.overrides(tracker, "model.model_config")
    if overrides and tracker.settings["objective.name"] in adapters.WITH_REFERENCE:
        tracker.settings["objective.reference"] = reference


def _diffusion(tracker: KeyTracker) -> None:
    tracker.tool = "dFactory"
    tracker.settings |= {"objective.name": "diffusion", "objective.fill": "max_length", "objective.block_size": None}
    tracker.apply(DIFFUSION)
    if tracker.take("train.block_diffusion_mode", "objective.block_size", flag):
        tracker.copy("train.block_size", "objective.block_size", count, 32)
        if tracker.settings["objective.shift"]:
            tracker.approximate("train.same_token_labels", "a block's first token is read from the clean copy")
    tracker.settings["objective.normalisation"] = "sample"
    if tracker.take("train.micro_batch_size", "objective.normalisation", count, 1) > 1:
        tracker.approximate("train.micro_batch_size", "the loss is a mean over samples, as with a micro-batch of 1")


def _dpo(tracker: KeyTracker) -> None:
    tracker.apply(DPO)
    ipo = tracker.settings["objective.name"] == "ipo"
    if tracker.take("dpo_config.average_log_prob", "objective.name", flag, False) != ipo:
        tracker.refuse(
            "dpo_config.average_log_prob", "treadle averages over an answer's tokens with ipo, and sums with dpo"
        )


def _data(tracker: KeyTracker, data_type: str, diffusion: bool) -> None:
    key = "data.train_path"
    paths = tracker.require(key, "data.train", commas, [""])
    weights = []
    if paths[0].endswith((".yaml", ".yml")):
        if not tracker.include(key, "data.train"):
            tracker.refuse(key, f"there is no file {paths[0]}")
        paths = tracker.take(f"{key}.sources", "data.train", texts, [])
        weights = tracker.take(f"{key}.schedule.0.weights", "data.train", numbers, [1] * len(paths))
        if len(weights) != len(paths):
            tracker.refuse(f"{key}.schedule.0.weights", "needs one number for each source")
    files: list[dict[str, Any]] = [{"path": tracker.find(path) or path} for path in paths]
    for file, weight in zip(files, weights, strict=False):
        file["weight"] = weight
    tracker.settings["data.train"] = [file for file in files if file.get("weight") != 0]
    tracker.copy("data.datasets_type", "data.stream", one_of(mapping=None, iterable=True))

    if data_type == "plaintext":
        tracker.settings["data.columns"] = {
            "text": tracker.take("data.text_keys", "data.columns", text, "content_split")
        }
    elif data_type == "conversation" and (column := tracker.take("data.text_keys", "data.columns", text)):
        tracker.settings["data.columns"] = {"messages": column}
    tracker.settings["data.overlong"] = (
        "keep_end" if data_type in ("conversation", "dpo") and not diffusion else "truncate"
    )
    if data_type in ("conversation", "dpo") and not diffusion:
        key = "data.chat_template"
        name = tracker.take(key, key, text, "default")
        if name not in ("tokenizer", "gpt_oss"):
            templates.choose(tracker, key, name)
        tracker.approximate(key, "the assistant's header is not supervised")


def _lora(tracker: KeyTracker) -> None:
    tracker.apply(ADAPTER)
    adapters.dropout(tracker, f"{LORA}.dropout {LORA}.lora_dropout")
    modules = adapters.targets(tracker, f"{LORA}.lora_modules {LORA}.target_modules")
    tracker.settings["lora.targets"] = modules + adapters.experts(tracker, f"{LORA}.target_parameters")
    adapters.init_from(tracker, f"{LORA}.lora_adapter")


def _towers(tracker: KeyTracker) -> None:
    frozen = []
    if not tracker.inside(LORA):  # with LoRA, VeOmni lets the targets alone decide
        omni = "omni" in tracker.settings["model.name"].lower().rpartition("/")[2]
        if tracker.take("train.freeze_vit", "towers.freeze", flag):
            frozen += ["vision"] if omni else ["vision", "projector"]  # an Omni model's merger still trains
        if tracker.take("train.freeze_audio_tower", "towers.freeze", flag):
            frozen += ["audio"]
    if frozen:
        tracker.settings["towers.freeze"] = frozen
    if "vision" not in frozen:
        has_vision = templates.MEDIA.search(str(tracker.given.get("data.chat_template"))) or tracker.inside(
            "data.mm_configs"
        )
        tracker.copy("train.vit_lr", "towers.lr", number, 1e-6 if has_vision and not tracker.inside(LORA) else None)


def _steps(tracker: KeyTracker, diffusion: bool) -> None:
    """Set the batch size and the run's length.

    With packing or a stream, an epoch is a number of steps that the recipe gives, and not a pass over the rows.
    """
    rmpad = [tracker.take(key, "batch.tokens", flag) for key in ("train.rmpad", "train.rmpad_with_pos_ids")]
    flat_layout = any(on is not None for on in rmpad) or (tracker.has("train.lr") and not tracker.has("train.dyn_bsz"))
    packed = tracker.take("train.dyn_bsz", "batch.tokens", flag, True) and (any(rmpad) or not flat_layout)
    if packed and diffusion:
        tracker.refuse("train.dyn_bsz", "dFactory's rows all have one length; set it to false")
    ours = "batch.tokens" if packed else "batch.rows"
    length = tracker.settings["data.max_length"]
    micro = tracker.take("train.micro_batch_size", ours, count, 1)
    size = tracker.take("train.global_batch_size", ours, count, micro)
    if not tracker.has("train.global_batch_size"):
        training_arguments.note_one_device(tracker, "train.micro_batch_size", ours)
    tracker.settings[ours] = size * (length if packed else 1)

    max_steps = tracker.take("train.max_steps", "train.steps", limit)
    if packed:
        ratio = tracker.take("train.bsz_warmup_ratio", "batch.warmup", number, 0)
        tokens = tracker.take("data.train_size", "train.steps", count, 10_000_000)
        epoch = min(math.ceil(tokens * (1 + ratio / 2) / (size * length)), max_steps or math.inf)
        if warmup := rounded_down(ratio, int(epoch)):
            first = tracker.take("train.bsz_warmup_init_mbtoken", "batch.warmup_from", count, 200) * size // micro
            tracker.settings |= {"batch.warmup": warmup, "batch.warmup_from": min(first, size * length)}
    elif tracker.settings.get("data.stream"):
        epoch = min(
            math.ceil(tracker.take("data.train_sample", "train.steps", count, 10_000) / size), max_steps or math.inf
        )
    elif max_steps:
        epoch = max_steps
        tracker.approximate(
            "train.max_steps", "each epoch is taken to have this many steps, even if the rows make fewer"
        )
    else:
        tracker.copy("train.num_train_epochs", "train.epochs", count, 1)
        tracker.approximate("train.num_train_epochs", "an epoch's last step is kept, though it may be short")
        return
    tracker.settings["train.steps"] = epoch * tracker.take("train.num_train_epochs", "train.steps", count, 1)


def _optimizer_settings(tracker: KeyTracker, diffusion: bool) -> None:
    key = "train.optimizer.type train.optimizer"
    if tracker.copy(key, "optimizer.name", one_of("adamw", "muon", anyprecision_adamw="adamw"), "adamw") == "muon":
        training_arguments.muon(tracker, key)
        tracker.copy("train.optimizer.muon_momentum", "optimizer.muon.momentum", share)
        tracker.copy("train.optimizer.muon_nesterov", "optimizer.muon.nesterov", flag)
    elif "anyprecision_adamw" in map(tracker.given.get, key.split()):
        tracker.approximate(key, training_arguments.FP32_STATE)
    defaults = {"train.beta1": 0.9, "train.beta2": 0.999 if diffusion else 0.95}
    betas = [tracker.take(key, "optimizer.betas", number, default) for key, default in defaults.items()]
    tracker.copy("train.optimizer.betas", "optimizer.betas", numbers, betas)
    if tracker.settings["optimizer.weight_decay"]:
        tracker.approximate(_optimizer("weight_decay"), "treadle spares biases and norm weights, and nothing else")
    if tracker.settings["optimizer.schedule"] == "cosine":
        tracker.copy(_optimizer("lr_min"), "optimizer.min_lr", number, min(1e-7, tracker.settings["optimizer.lr"]))
    ratio = tracker.copy(_optimizer("lr_warmup_ratio"), "optimizer.warmup", share, 0)
    if steps := tracker.settings.get("train.steps"):
        tracker.settings["optimizer.warmup"] = rounded_down(ratio, steps)
    elif ratio:
        tracker.approximate(_optimizer("lr_warmup_ratio"), "its steps are rounded up, not down")
