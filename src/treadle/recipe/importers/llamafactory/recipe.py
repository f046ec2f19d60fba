"""LLaMA-Factory's recipes."""

from typing import Any

from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.llamafactory.data import FROZEN, MEDIA, translate_data
from treadle.recipe.importers.shared import adapters, model_config, sharding, training_arguments
from treadle.recipe.importers.value_types import commas, count, dtype, flag, natural, number, one_of, share, text
from treadle.runtime.errors import InputError

RULES = (
    KeyRule("model_revision", "model.revision", text),
    KeyRule("moe_aux_loss_coef", "moe.balance_loss", number),
    KeyRule(training_arguments.RATE, "optimizer.lr", number, 5e-5),
    KeyRule("disable_gradient_checkpointing", "train.recompute", one_of(true="none", false="full"), "full"),
    KeyRule("tensor_model_parallel_size", "parallel.tensor", count),
    KeyRule("pipeline_model_parallel_size", "parallel.pipeline", count),
    KeyRule("expert_model_parallel_size", "parallel.expert", count),
    KeyRule("context_parallel_size hyper_parallel_cp_size", "parallel.sequence", count),
    KeyRule("output_dir", "output.dir", text, "trainer_output"),
)
LORA = (
    KeyRule("use_rslora", "lora.rslora", flag),
    KeyRule("use_dora", "lora.dora", flag),
    KeyRule("loraplus_lr_ratio", "lora.lr_ratio", number),
    KeyRule("additional_target", "lora.modules_to_save", commas),
)
BETA = KeyRule("pref_beta", "objective.beta", number, 0.1)
OBJECTIVES = {
    "asft": (KeyRule("asft_alpha", "objective.alpha", number, 0.1),),
    "dpo": (BETA, KeyRule("dpo_label_smoothing", "objective.label_smoothing", number, 0)),
    "ipo": (BETA,),
    "orpo": (BETA,),
    "simpo": (BETA, KeyRule("simpo_gamma", "objective.gamma", number, 0.5)),
    "kto": (
        BETA,
        KeyRule("kto_chosen_weight", "objective.desirable_weight", number, 1),
        KeyRule("kto_rejected_weight", "objective.undesirable_weight", number, 1),
    ),
}

FIXED = {
    **dict.fromkeys(["num_beams", "eval_num_beams", "repetition_penalty", "length_penalty"], 1),
    **{"pref_ftx": 0, "pref_bco_weight": 0, "ignore_pad_token_for_loss": True},
}
REFUSED = {
    UNSUPPORTED: """use_eaft_loss use_galore use_apollo use_badam use_adam_mini use_llama_pro pissa_init
        mixture_of_depths ld_alpha shift_attn split_special_tokens new_special_tokens_config
        freeze_language_model adapter_folder tool_format preserve_thinking kt_use_lora_experts""",
    "merge the earlier adapter with treadle export --merge, and name the result as the model": "create_new_adapter",
    "treadle needs an adapter for this; set finetuning_type: lora": "quantization_bit adapter_name_or_path",
    "set it in media.processor": "image_do_pan_and_scan crop_to_patches",
}
APPROXIMATED = {
    "the model's processor decides it": "image_min_pixels video_min_pixels audio_sampling_rate",
    "the vocabulary grows by itself, and a new token starts at the mean": "resize_vocab init_special_tokens",
    "answers are sampled from all tokens": "top_p top_k",
}
DROPPED = {
    SPEED: """preprocessing_* overwrite_cache cache_dir data_shared_file_system flash_attn use_unsloth*
        enable_liger_kernel use_v1_kernels use_reentrant_gc upcast_* use_fast_tokenizer use_kv_cache use_cache
        offload_folder quantization_device_map gradient_checkpointing use_kt kt_* master_addr master_port use_mca
        apply_rope_fusion bias_activation_fusion moe_grouped_gemm moe_token_dispatcher_type overlap_* recompute_*
        sequence_parallel use_distributed_optimizer""",
    LOGGING: """plot_loss compute_accuracy print_param_status eval_on_each_dataset enable_torch_profiler profile*
        skip_special_tokens""",
    "not about training": "infer_* vllm_* sglang_* export_*",
    NO_EFFECT: """lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora loraplus_lr_ratio additional_target
        pissa_* oft_* module_dropout freeze_trainable_* freeze_extra_modules galore_* apollo_* badam_* ppo_* eaft_alpha
        reward_model* asft_alpha use_dft_loss use_asft_loss pref_beta pref_loss dpo_label_smoothing simpo_gamma
        kto_chosen_weight kto_rejected_weight quantization_method quantization_type double_quantization buffer_size
        interleave_probs packing neat_packing train_on_prompt mask_history hyper_parallel_args warmup_ratio
        predict_with_generate do_predict do_sample temperature max_new_tokens max_length ref_model ref_model_adapters
        ref_model_quantization_bit default_system enable_thinking""",
    "no data set has media": f"{' '.join([*FROZEN, *(rule.theirs for rule in MEDIA)])} media_dir",
}


def translate_llamafactory(tracker: KeyTracker) -> None:
    """Translate a recipe of LLaMA-Factory."""
    if not tracker.take("do_train", "objective.name", flag):
        raise InputError(
            "do_train: it is not true, so LLaMA-Factory would not train from this file. To export, chat or predict, "
            "see treadle export, treadle generate and treadle eval"
        )
    sharding.deepspeed(tracker)
    tracker.settings["model.name"] = tracker.require("model_name_or_path", "model.name", tracker.path, "")
    if tracker.take("train_from_scratch", "model.init_seed", flag):
        tracker.copy("seed", "model.init_seed", natural, 42)
    stage = tracker.take("stage", "objective.name", one_of("sft", "pt", "dpo", "kto"), "sft")
    _objective(tracker, stage)
    translate_data(tracker, stage)
    tracker.apply(RULES)
    model_config.rope_scaling(tracker, "rope_scaling")
    if tracker.take("finetuning_type", "lora", one_of("lora", "full"), "lora") == "lora":
        _lora(tracker)
    _steps(tracker, stage)
    _precision(tracker)
    sharding.fsdp(tracker)
    if tracker.take("use_hyper_parallel", "parallel", flag):
        _hyper_parallel(tracker)
    training_arguments.save_strategy(tracker)
    if training_arguments.eval_strategy(tracker, "early_stopping_steps", "no") and stage == "sft":
        _predictions(tracker)
    training_arguments.translate(tracker)
    _reference(tracker)
    if tracker.take("overwrite_output_dir", "", flag):
        tracker.approximate("overwrite_output_dir", "the same command resumes the run; add --overwrite to start again")
    else:
        tracker.drop("overwrite_output_dir", "treadle does the same")
    tracker.allow_only(FIXED)
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("approximated", APPROXIMATED)
    tracker.mark_remaining("dropped", DROPPED)


def _objective(tracker: KeyTracker, stage: str) -> None:
    name = "kto" if stage == "kto" else "sft"
    if stage == "dpo":
        name = tracker.take("pref_loss", "objective.name", one_of("ipo", "orpo", "simpo", sigmoid="dpo"), "dpo")
    if stage == "sft":
        for variant in ("asft", "dft"):  # with both, LLaMA-Factory takes the last
            if tracker.take(f"use_{variant}_loss", "objective.name", flag):
                name = variant
    tracker.settings["objective.name"] = name
    tracker.apply(OBJECTIVES.get(name, ()))


def _reference(tracker: KeyTracker) -> None:
    """Import the reference model. Unless `ref_model` names one, it is the model without its adapter."""
    ours = "objective.reference"
    if tracker.settings["objective.name"] not in adapters.WITH_REFERENCE:
        return
    adapters.reference_without_adapter(tracker)
    if not (name := tracker.take("ref_model", ours, tracker.path)):
        return
    same_model = name == tracker.settings["model.name"]
    if not same_model:  # LLaMA-Factory loads it with the model's own arguments
        inherited = [key for key in ("revision", "trust_remote_code", "config") if f"model.{key}" in tracker.settings]
        tracker.settings[ours] = {"name": name} | {key: tracker.settings[f"model.{key}"] for key in inherited}
    if folders := tracker.take("ref_model_adapters", ours, commas):
        if same_model and [tracker.path(folder) for folder in folders] == [tracker.settings.get("lora.init")]:
            tracker.settings[ours] = "start"
        else:
            advice = "merge them into a model, and add objective.reference=FOLDER"
            tracker.refuse("ref_model_adapters", f"the reference can have only the adapter that is trained; {advice}")
    if tracker.take("ref_model_quantization_bit", ours, count):
        tracker.approximate("ref_model_quantization_bit", "the reference is not quantised apart from the trained model")


def _lora(tracker: KeyTracker) -> None:
    rank = tracker.copy("lora_rank", "lora.rank", count, 8)
    tracker.copy("lora_alpha", "lora.alpha", number, 2 * rank)
    adapters.dropout(tracker, "lora_dropout")
    tracker.settings["lora.targets"] = adapters.targets(tracker, "lora_target") or ["all-linear"]
    tracker.apply(LORA)
    adapters.init_from(tracker, "adapter_name_or_path")
    if "data.add_tokens" in tracker.settings and not tracker.has("additional_target adapter_name_or_path"):
        tracker.approximate(
            "add_tokens add_special_tokens",
            "only the new tokens' rows train; for all, as there, add additional_target=embed_tokens,lm_head",
        )
    if bits := tracker.take("quantization_bit", "lora.quantize", lambda bits: bits != "none" and count(bits)):
        adapters.quantise(tracker, "quantization_bit", bits)
        for key, supported in (("quantization_method", ("bnb", "bitsandbytes")), ("quantization_type", ("nf4",))):
            if tracker.take(key, "lora.quantize", text, supported[0]) not in supported and bits == 4:
                tracker.approximate(key, "treadle quantises to nf4")
        tracker.take("double_quantization", "lora.quantize", flag)


def _steps(tracker: KeyTracker, stage: str) -> None:
    training_arguments.duration(tracker, "num_train_epochs", 3)
    packed = stage in ("sft", "pt") and tracker.take("packing", "batch.tokens", flag, stage == "pt")
    neat = stage == "sft" and tracker.take("neat_packing", "batch.tokens", flag)
    if packed and not neat:
        tracker.approximate("packing", "rows in a pack do not attend to each other")
    training_arguments.batch(tracker, "per_device_train_batch_size", 8, packed or neat)
    training_arguments.optimizer(tracker, "optim")
    if tracker.take("use_muon", "optimizer.name", flag):
        training_arguments.muon(tracker, "use_muon")
    warmup = tracker.take(training_arguments.WARMUP_STEPS, "optimizer.warmup", number)
    warmup = warmup or tracker.take("warmup_ratio", "optimizer.warmup", share, 0)
    training_arguments.schedule(tracker, "lr_scheduler_type", "linear", warmup)


def _precision(tracker: KeyTracker) -> None:
    keys = {training_arguments.FP16: "fp16", training_arguments.BF16: "bf16", "pure_bf16": "bf16"}
    enabled = {key: name for key, name in keys.items() if tracker.take(key, "train.precision", flag)}
    tracker.settings["train.precision"] = next(iter(enabled.values()), "fp32")
    if len(set(enabled.values())) > 1:
        tracker.refuse(training_arguments.FP16, "contradicts bf16")
    if "pure_bf16" in enabled:
        training_arguments.bf16_weights(tracker, "pure_bf16")


def _hyper_parallel(tracker: KeyTracker) -> None:
    key = "hyper_parallel_args"
    if key in tracker.given and not tracker.include(key, "parallel"):
        tracker.refuse(key, "should be a mapping, or the path of a JSON file that holds one")
    tracker.copy(f"{key}.tp_size", "parallel.tensor", count)
    tracker.copy(f"{key}.device_type", "train.device", one_of("auto", "cpu", "cuda", "npu"))
    tracker.copy(f"{key}.param_dtype", "train.precision", dtype)
    tracker.copy(f"{key}.reshard_after_forward", sharding.RESHARD, _boolean)
    sharding.reduce_dtype(tracker, f"{key}.reduce_dtype")
    tracker.mark_remaining("dropped", {"LLaMA-Factory ignores it too": f"{key}.*"})


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"should be true or false, not {value!r:.80}")
    return value


def _predictions(tracker: KeyTracker) -> None:
    if not tracker.copy("predict_with_generate", "eval.generate", flag):
        return
    tracker.take("do_predict", "eval.generate", flag)
    tracker.settings["eval.metrics"] = ["rouge", "bleu"]
    tracker.copy("max_new_tokens", "eval.max_tokens", count, 1024)
    if tracker.take("do_sample", "eval.temperature", flag, True):
        tracker.copy("temperature", "eval.temperature", number, 0.95)
        tracker.approximate("top_p top_k", "answers are sampled from all tokens")
