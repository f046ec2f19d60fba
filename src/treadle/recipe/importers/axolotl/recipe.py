"""axolotl's recipes."""

import math
import re

from treadle.recipe.importers.axolotl.data import translate_data
from treadle.recipe.importers.axolotl.grpo import translate_grpo
from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, OFF, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.shared import adapters, model_config, sharding, training_arguments
from treadle.recipe.importers.value_types import count, flag, natural, number, one_of, rounded_down, share, text, texts

ROUTER_LOSS = "model_config.output_router_logits overrides_of_model_config.output_router_logits"
RULES = (
    KeyRule("revision_of_model model_revision", "model.revision", text),
    KeyRule("gradient_checkpointing", "train.recompute", one_of(true="full", false="none", offload="full"), "none"),
    KeyRule("activation_offloading", "parallel.offload_activations", lambda how: str(how).lower() not in OFF),
    KeyRule("dp_replicate_size", "parallel.replicate", count),
    KeyRule("context_parallel_size context_parallel.size sequence_parallel_degree", "parallel.sequence", count),
    KeyRule("tensor_parallel_size", "parallel.tensor", count),
    KeyRule("expert_parallel_size", "parallel.expert", count),
    KeyRule("freeze_mm_modules", "towers.freeze", lambda value: flag(value) or None),
    KeyRule(ROUTER_LOSS, "moe.balance_loss", one_of(true="auto", false=0)),
    KeyRule("output_dir", "output.dir", text, "model-out"),
)
LORA = (
    KeyRule("peft_use_rslora", "lora.rslora", flag),
    KeyRule("peft_use_dora", "lora.dora", flag),
    KeyRule("loraplus_lr_ratio", "lora.lr_ratio", number),
    KeyRule("lora_modules_to_save", "lora.modules_to_save", texts),
)
CACHE = KeyRule("precompute_ref_log_probs", "objective.cache_reference", flag)
OBJECTIVES = {
    "dpo": (CACHE, KeyRule("dpo_label_smoothing", "objective.label_smoothing", number, 0)),
    "ipo": (CACHE,),
    "orpo": (),
    "simpo": (
        KeyRule("simpo_gamma", "objective.gamma", number, 0.5),
        KeyRule("cpo_alpha", "objective.cpo_alpha", number, 1),
    ),
    "kto": (
        CACHE,
        KeyRule("kto_desirable_weight", "objective.desirable_weight", number, 1),
        KeyRule("kto_undesirable_weight", "objective.undesirable_weight", number, 1),
    ),
}
BETAS = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")  # with any objective, axolotl takes the first that is given
HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab", "lm_eval")

FIXED = {"peft_init_lora_weights": True, "pretrain_multipack_attn": True, "rpo_alpha": 0}
REFUSED = {
    UNSUPPORTED: """qat ebft quantization relora relora_* jagged_restart_* lisa_* diffusion
        diffusion_* reward_model process_reward_model num_labels center_rewards_coefficient use_eaft gptq peft
        peft_layers_to_transform peft_layer_replication peft_trainable_token_indices lora_rank_pattern trainer_cls
        lora_alpha_pattern lr_groups embedding_lr embedding_lr_scale lr_quadratic_warmup cosine_constant_lr_ratio
        dpo_use_weighting dpo_loss_weights dpo_norm_loss
        overrides_of_model_kwargs model_kwargs use_pose scaling_softmax added_tokens_overrides kd_*
        fix_untrained_tokens shrink_embeddings reinit_weights dataset_exact_deduplication dataset_shard_* spectrum_*
        use_onebitllms role_boundaries min_sample_len llmcompressor grokfast_* s2_attention""",
    "axolotl refuses it too; move it under model_config": "rope_scaling",
    "treadle takes the config and the tokenizer from the model's own folder": "base_model_config tokenizer_config",
    "treadle needs an adapter for this; set adapter": "load_in_4bit load_in_8bit quantize_moe_experts lora_model_dir",
}
APPROXIMATED = {
    "the tokenizer is loaded as transformers loads it, with its Jinja template": "tokenizer_use_mistral_* *_legacy",
    "treadle's nf4 has 16-bit scales, which take the place of double quantisation": "bnb_config_kwargs",
    "a base that is stored in 4 bits stays so under an adapter": "model_quantization_config*",
    "images are scaled by the model's processor; see media.max_pixels": "image_size image_resize_algorithm",
    "held-out rows have the same limit as the others": "eval_sequence_len",
    "treadle does not stop a run for a loss that is high but finite": "loss_watchdog_threshold loss_watchdog_patience",
    "the vocabulary grows only by the new tokens, which start at the mean": """resize_token_embeddings_to_32x
        mean_resizing_embeddings""",
}
DROPPED = {
    "transformers chooses the classes": """model_type type_of_model tokenizer_type processor_type cls_model_config
        is_*_model""",
    SPEED: """attn_implementation *_attention flash_attn_* flex_attn_* flash_optimum sdpa_varlen *_attn_impl liger_*
        cut_cross_entropy chunked_cross_entropy* lora_*_kernel fused_attn_kernel use_kernels use_scattermoe use_sonicmoe
        experts_implementation tiled_mlp_* unsloth_* llama4_linearized_experts dataset_prepared_path dataset_processes
        dataset_num_proc dataset_keep_in_memory skip_prepare_dataset pad_to_sequence_len pad_to_multiple_of strict
        eval_sample_packing sample_packing_* multipack_real_batches batch_flattening eval_batch_size gc_steps
        gc_collect_steps *_multipack_buffer_size layer_offloading selective_checkpointing
        heads_k_stride ring_attn_func deepcompile device_map max_memory gpu_memory_limit lora_on_cpu fp32_norm*
        qlora_sharded_model_loading embeddings_skip_upcast experimental_skip_move_to_device tokenizer_use_fast
        dpo_use_liger_kernel dpo_padding_free lora_fan_in_fan_out
        autotune_* expert_parallel_backend context_parallel""",
    LOGGING: """use_tensorboard use_mlflow mlflow_* hf_mlflow_* use_comet comet_* use_otel_metrics otel_* profiler_*
        include_tkps save_first_step eval_table_* eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics debug
        do_bench_eval bench_* generate_samples num_generation_samples generation_* lm_eval_* dynamic_checkpoint
        tokenizer_save_jinja_files gradio_* push_dataset_to_hub hf_use_auth_token""",
    "axolotl does not read it either": "max_prompt_len",
    "axolotl adds it to no row; to train with a system message, set data.system": "default_system_message",
    "the same command again always resumes treadle's own run": "auto_resume_from_checkpoints",
    NO_EFFECT: """lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear lora_target_parameters rl_beta
        lora_modules_to_save peft_use_rslora peft_use_dora loraplus_lr_ratio orpo_alpha simpo_gamma dpo_loss_type
        dpo_label_smoothing kto_desirable_weight kto_undesirable_weight precompute_ref_log_probs cosine_min_lr_ratio
        eaft_* train_on_inputs sample_packing chat_template chat_template_jinja saves_per_epoch evals_per_epoch trl vllm
        warmup_ratio val_set_size use_dft dpo_beta cpo_alpha""",
}


def translate_axolotl(tracker: KeyTracker) -> None:
    """Translate a recipe of axolotl."""
    sharding.deepspeed(tracker)
    tracker.settings["model.name"] = tracker.require("base_model", "model.name", tracker.path, "")
    for key in ("base_model_config", "tokenizer_config"):
        if tracker.given.get(key) == tracker.given.get("base_model"):
            tracker.drop(key, "treadle does the same")
    tracker.settings["optimizer.lr"] = tracker.require(training_arguments.RATE, "optimizer.lr", number, 0)
    name = _objective(tracker)
    tracker.apply(RULES)
    for key in ("model_config", "overrides_of_model_config"):
        model_config.overrides(tracker, key)
    for key in ("model_type", "type_of_model"):
        if str(tracker.given.get(key)).endswith("Classification"):
            tracker.refuse(key, "treadle trains language models; remove it to train this one as such")
    translate_data(tracker)
    if adapter := tracker.take("adapter", "lora", one_of("lora", "qlora")):
        _lora(tracker, adapter)
    _unfrozen(tracker)

    steps = training_arguments.duration(tracker, "num_epochs", 1)
    packed = name in ("sft", "dft") and tracker.take("sample_packing", "batch.tokens", flag)
    if shard := tracker.take("dp_shard_size", "parallel.shard", count):  # there, experts have an axis of their own
        tracker.settings["parallel.shard"] = shard * tracker.settings.get("parallel.expert", 1)
    sizes = [tracker.settings.get(key) for key in ("parallel.shard", "parallel.replicate")]
    ranks = math.prod(filter(None, sizes)) if any(sizes) else None
    size = training_arguments.batch(tracker, "micro_batch_size", 1, packed, ranks, "batch_size")
    if name == "grpo":
        translate_grpo(tracker, size)
    training_arguments.optimizer(tracker, "optimizer")
    training_arguments.schedule(tracker, "lr_scheduler", "cosine", _warmup(tracker, steps))
    _precision(tracker)
    sharding.fsdp(tracker)
    if tracker.take("tiled_mlp", "train.recompute", flag):
        tracker.settings["train.recompute"] = "tiled"
    _intervals(tracker)

    plugins = tracker.take("plugins", "", texts, [])
    unknown = [plugin for plugin in plugins if not any(f".{name}." in plugin for name in HARMLESS_PLUGINS)]
    if unknown:
        tracker.refuse("plugins", f"{unknown[0]} may change the result, and treadle has no such plugin")
    tracker.drop("plugins", SPEED)
    training_arguments.translate(tracker)
    tracker.allow_only(FIXED)
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("approximated", APPROXIMATED)
    tracker.mark_remaining("dropped", DROPPED)


def _objective(tracker: KeyTracker) -> str:
    name = tracker.take("rl", "objective.name", one_of(*OBJECTIVES, "grpo", gdpo="grpo", false="sft"), "sft")
    if name == "dpo":
        loss = one_of("ipo", sigmoid="dpo")
        name = tracker.take("dpo_loss_type", "objective.name", lambda value: loss("+".join(texts(value))), name)
    if name == "sft" and tracker.take("use_dft", "objective.name", flag):
        name = "dft"
    tracker.settings["objective.name"] = name
    tracker.apply(OBJECTIVES.get(name, ()))
    if name not in ("sft", "dft"):
        _beta(tracker, 0 if name == "grpo" else 0.1)
    return str(name)


def _beta(tracker: KeyTracker, default: float) -> None:
    first, *others = [key for key in BETAS if tracker.has(key)] or BETAS[:1]
    tracker.copy(first, "objective.beta", number, default)
    for key in others:
        tracker.drop(key, f"{first} overrides it")


def _lora(tracker: KeyTracker, adapter: str) -> None:
    for key, ours in (("lora_r", "lora.rank"), ("lora_alpha", "lora.alpha")):
        tracker.copy(key, ours, number)
    adapters.dropout(tracker, "lora_dropout")
    if tracker.take("lora_target_linear", "lora.targets", flag):
        named = tracker.take("lora_target_modules", "lora.targets", texts, [])
        modules = ["all-linear", *(name for name in named if name in ("embed_tokens", "lm_head"))]
    else:
        modules = adapters.targets(tracker, "lora_target_modules")
    if targets := modules + adapters.experts(tracker, "lora_target_parameters"):
        tracker.settings["lora.targets"] = targets
    else:
        tracker.settings["lora.targets"] = ["q_proj", "v_proj"]
        tracker.approximate("lora_target_modules", "PEFT's choice for most families, q_proj and v_proj")
    tracker.apply(LORA)
    adapters.init_from(tracker, "lora_model_dir")
    name = tracker.settings["objective.name"]
    if tracker.has("lora_model_dir") and name in ("dpo", "ipo", "kto"):
        tracker.refuse(
            "lora_model_dir",
            f"with {name}, axolotl does not load it, and starts a new adapter; add lora_model_dir=null to do the same, "
            "or lora.init=FOLDER to go on from it",
        )
    for key, ours in (("lora_r", "lora.rank"), ("lora_alpha", "lora.alpha")):
        if ours not in tracker.settings:
            tracker.refuse(key, "is required with an adapter", ours)
    if tracker.take("load_in_8bit", "lora.quantize", flag):
        adapters.quantise(tracker, "load_in_8bit", 8)
    if tracker.take("load_in_4bit", "lora.quantize", flag, adapter == "qlora"):
        adapters.quantise(tracker, "load_in_4bit", 4)
    if tracker.take("quantize_moe_experts", "lora.quantize", flag) and "lora.quantize" not in tracker.settings:
        tracker.approximate("quantize_moe_experts", "the experts are quantised only with lora.quantize=nf4")


def _unfrozen(tracker: KeyTracker) -> None:
    """Import `unfrozen_parameters`, whose usual use is to train only the language model of a vision model."""
    key = "unfrozen_parameters"
    patterns = tracker.take(key, "towers.freeze", texts, [])
    parts = {re.sub(r"^\^?(model\.)?|\.?\.\*$", "", pattern) for pattern in patterns}
    if parts:
        tracker.settings["towers.freeze"] = True
        if parts - {"embed_tokens"} != {"language_model", "lm_head"}:
            tracker.refuse(key, "treadle can train the whole language model, or adapters; it cannot pick single layers")


def _warmup(tracker: KeyTracker, steps: int | None) -> float:
    """Return the warm-up as axolotl counts it: rounded down, and never one step.

    If the number of steps is not known, it stays a share of the run.
    """
    given = tracker.take(training_arguments.WARMUP_STEPS, "optimizer.warmup", number)
    key = "warmup_ratio" if given is None else training_arguments.WARMUP_STEPS
    warmup = tracker.take(key, "optimizer.warmup", share, 0.03) if given is None else given
    if 0 < warmup < 1 and not steps:
        cap = "" if tracker.has(key) else "; nor is 100 the most"
        tracker.approximate(key, f"its steps are rounded up, not down, and 1 does not become 2{cap}")
        return float(warmup)
    if 0 < warmup < 1 and steps:
        warmup = rounded_down(warmup, steps) if tracker.has(key) else min(100, rounded_down(warmup, steps))
    return 2 if warmup == 1 else warmup


def _precision(tracker: KeyTracker) -> None:
    switch = one_of(auto=None, true=True, false=False)
    bf16 = tracker.take(f"{training_arguments.BF16} bfloat16", "train.precision", switch)
    fp16 = tracker.take(f"{training_arguments.FP16} float16", "train.precision", switch)
    fp32 = tracker.take("float32", "train.precision", switch)
    if bf16 and fp16:
        tracker.refuse(training_arguments.FP16, "contradicts bf16")
    if fp32:
        precision = "fp32"
    elif bf16:
        precision = "bf16"
    elif fp16:
        precision = "fp16"
    else:
        precision = "fp32" if bf16 is False else "auto"
    tracker.settings["train.precision"] = precision
    if precision in ("bf16", "auto") and tracker.has("bf16 bfloat16") and not _has_fp32_master_weights(tracker):
        training_arguments.bf16_weights(tracker, "bf16 bfloat16")


def _has_fp32_master_weights(tracker: KeyTracker) -> bool:
    """Return whether the trained weights end up in fp32, although axolotl loads the model in bf16.

    PEFT widens its adapters, DeepSpeed keeps a copy, and accelerate widens FSDP1's shards. FSDP2's stay as loaded.
    """
    if "lora.rank" in tracker.settings or tracker.has("deepspeed") or tracker.inside("deepspeed"):
        return True
    uses_fsdp = tracker.given.get("fsdp") or tracker.inside("fsdp_config")
    versions = (tracker.given.get(key) for key in ("fsdp_version", "fsdp_config.fsdp_version", "fsdp_config.version"))
    return bool(uses_fsdp) and "2" not in map(str, versions)


def _intervals(tracker: KeyTracker) -> None:
    def per_epoch(key: str, ours: str) -> None:
        """Import a number of times in each epoch, which axolotl turns into a share of the run."""
        epochs = tracker.take("num_epochs", "train.epochs", number, 1) or 1
        if times := tracker.take(key, ours, natural):
            training_arguments.set_interval(tracker, key, ours, min(1 / (times * epochs), 1 - 1e-12))

    if tracker.settings.keys() & {"data.eval", "data.held_out"}:
        per_epoch("evals_per_epoch", "train.eval_every")
    training_arguments.eval_strategy(tracker, "early_stopping_patience", "steps" if tracker.has("eval_steps") else "no")
    training_arguments.save_strategy(tracker)
    per_epoch("saves_per_epoch", "output.save_every")
