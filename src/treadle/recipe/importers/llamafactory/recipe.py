"""LLaMA-Factory's recipes."""

from typing import Any

from treadle.recipe.importers.key_tracker import IDLE, LACKING, LOGGING, SPEED, KeyRule, KeyTracker
from treadle.recipe.importers.llamafactory import data as llamafactory_data
from treadle.recipe.importers.llamafactory.data import FROZEN, MEDIA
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
    LACKING: """use_eaft_loss use_galore use_apollo use_badam use_adam_mini use_llama_pro pissa_init mixture_of_depths
        ld_alpha shift_attn split_special_tokens new_special_tokens_config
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
    "log in with `hf auth login`": "*_hub_token",
    "not about training": "infer_* vllm_* sglang_* export_*",
    IDLE: """lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora loraplus_lr_ratio additional_target
        pissa_* oft_* module_dropout freeze_trainable_* freeze_extra_modules galore_* apollo_* badam_* ppo_* eaft_alpha
        reward_model* asft_alpha use_dft_loss use_asft_loss pref_beta pref_loss dpo_label_smoothing simpo_gamma
        kto_chosen_weight kto_rejected_weight quantization_method quantization_type double_quantization buffer_size
        interleave_probs packing neat_packing train_on_prompt mask_history hyper_parallel_args warmup_ratio
        predict_with_generate do_predict do_sample temperature max_new_tokens max_length ref_model ref_model_adapters
        ref_model_quantization_bit default_system enable_thinking""",
    "no data set has media": f"{' '.join([*FROZEN, *(rule.theirs for rule in MEDIA)])} media_dir",
}


def translate(ledger: KeyTracker) -> None:
    if not ledger.take("do_train", "objective.name", flag):
        raise InputError(
            "do_train: it is not true, so LLaMA-Factory would not train from this file. To export, chat or predict, "
            "see treadle export, treadle generate and treadle eval"
        )
    sharding.deepspeed(ledger)
    ledger.settings["model.name"] = ledger.require("model_name_or_path", "model.name", ledger.path, "")
    if ledger.take("train_from_scratch", "model.init_seed", flag):
        ledger.copy("seed", "model.init_seed", natural, 42)
    stage = ledger.take("stage", "objective.name", one_of("sft", "pt", "dpo", "kto"), "sft")
    _objective(ledger, stage)
    llamafactory_data.translate(ledger, stage)
    ledger.apply(RULES)
    model_config.rope_scaling(ledger, "rope_scaling")
    if ledger.take("finetuning_type", "lora", one_of("lora", "full"), "lora") == "lora":
        _lora(ledger)
    _steps(ledger, stage)
    _precision(ledger)
    sharding.fsdp(ledger)
    if ledger.take("use_hyper_parallel", "parallel", flag):
        _hyper_parallel(ledger)
    training_arguments.saving(ledger)
    if training_arguments.evaluating(ledger, "early_stopping_steps", "no") and stage == "sft":
        _predictions(ledger)
    training_arguments.translate(ledger)
    _reference(ledger)
    if ledger.take("overwrite_output_dir", "", flag):
        ledger.approximate("overwrite_output_dir", "the same command resumes the run; add --overwrite to start again")
    else:
        ledger.drop("overwrite_output_dir", "treadle does the same")
    ledger.fix(FIXED)
    ledger.settle("refused", REFUSED)
    ledger.settle("approximated", APPROXIMATED)
    ledger.settle("dropped", DROPPED)


def _objective(ledger: KeyTracker, stage: str) -> None:
    name = "kto" if stage == "kto" else "sft"
    if stage == "dpo":
        name = ledger.take("pref_loss", "objective.name", one_of("ipo", "orpo", "simpo", sigmoid="dpo"), "dpo")
    for variant in ("asft", "dft") if stage == "sft" else ():  # with both, LLaMA-Factory takes the last
        name = variant if ledger.take(f"use_{variant}_loss", "objective.name", flag) else name
    ledger.settings["objective.name"] = name
    ledger.apply(OBJECTIVES.get(name, ()))


def _reference(ledger: KeyTracker) -> None:
    """Unless `ref_model` names one, LLaMA-Factory's reference is the model without its adapter."""
    ours = "objective.reference"
    if ledger.settings["objective.name"] not in adapters.WITH_REFERENCE:
        return
    adapters.reference_without_adapter(ledger)
    if not (name := ledger.take("ref_model", ours, ledger.path)):
        return
    same_model = name == ledger.settings["model.name"]
    if not same_model:  # LLaMA-Factory loads it with the model's own arguments
        inherited = [key for key in ("revision", "trust_remote_code", "config") if f"model.{key}" in ledger.settings]
        ledger.settings[ours] = {"name": name} | {key: ledger.settings[f"model.{key}"] for key in inherited}
    if folders := ledger.take("ref_model_adapters", ours, commas):
        if same_model and [ledger.path(folder) for folder in folders] == [ledger.settings.get("lora.init")]:
            ledger.settings[ours] = "start"
        else:
            advice = "merge them into a model, and add objective.reference=FOLDER"
            ledger.refuse("ref_model_adapters", f"the reference can have only the adapter that is trained; {advice}")
    if ledger.take("ref_model_quantization_bit", ours, count):
        ledger.approximate("ref_model_quantization_bit", "the reference is not quantised apart from the trained model")


def _lora(ledger: KeyTracker) -> None:
    rank = ledger.copy("lora_rank", "lora.rank", count, 8)
    ledger.copy("lora_alpha", "lora.alpha", number, 2 * rank)
    adapters.dropout(ledger, "lora_dropout")
    ledger.settings["lora.targets"] = adapters.targets(ledger, "lora_target") or ["all-linear"]
    ledger.apply(LORA)
    adapters.go_on_from(ledger, "adapter_name_or_path")
    if "data.add_tokens" in ledger.settings and not ledger.has("additional_target adapter_name_or_path"):
        ledger.approximate(
            "add_tokens add_special_tokens",
            "only the new tokens' rows train; for all, as there, add additional_target=embed_tokens,lm_head",
        )
    if bits := ledger.take("quantization_bit", "lora.quantize", lambda bits: bits != "none" and count(bits)):
        adapters.quantise(ledger, "quantization_bit", bits)
        for key, same in (("quantization_method", ("bnb", "bitsandbytes")), ("quantization_type", ("nf4",))):
            if ledger.take(key, "lora.quantize", text, same[0]) not in same and bits == 4:
                ledger.approximate(key, "treadle quantises to nf4")
        ledger.take("double_quantization", "lora.quantize", flag)


def _steps(ledger: KeyTracker, stage: str) -> None:
    training_arguments.duration(ledger, "num_train_epochs", 3)
    packed = stage in ("sft", "pt") and ledger.take("packing", "batch.tokens", flag, stage == "pt")
    neat = stage == "sft" and ledger.take("neat_packing", "batch.tokens", flag)
    if packed and not neat:
        ledger.approximate("packing", "rows in a pack do not attend to each other")
    training_arguments.batch(ledger, "per_device_train_batch_size", 8, packed or neat)
    training_arguments.optimizer(ledger, "optim")
    if ledger.take("use_muon", "optimizer.name", flag):
        training_arguments.muon(ledger, "use_muon")
    warmup = ledger.take(training_arguments.WARMUP_STEPS, "optimizer.warmup", number)
    warmup = warmup or ledger.take("warmup_ratio", "optimizer.warmup", share, 0)
    training_arguments.schedule(ledger, "lr_scheduler_type", "linear", warmup)


def _precision(ledger: KeyTracker) -> None:
    keys = {training_arguments.FP16: "fp16", training_arguments.BF16: "bf16", "pure_bf16": "bf16"}
    on = {key: name for key, name in keys.items() if ledger.take(key, "train.precision", flag)}
    ledger.settings["train.precision"] = next(iter(on.values()), "fp32")
    if len(set(on.values())) > 1:
        ledger.refuse(training_arguments.FP16, "contradicts bf16")
    if "pure_bf16" in on:
        ledger.approximate("pure_bf16", "trained weights stay in fp32, which takes more memory")


def _hyper_parallel(ledger: KeyTracker) -> None:
    key = "hyper_parallel_args"
    if key in ledger.given and not ledger.include(key, "parallel"):
        ledger.refuse(key, "should be a mapping, or the path of a JSON file that holds one")
    ledger.copy(f"{key}.tp_size", "parallel.tensor", count)
    ledger.copy(f"{key}.device_type", "train.device", one_of("auto", "cpu", "cuda", "npu"))
    ledger.copy(f"{key}.param_dtype", "train.precision", dtype)
    ledger.copy(f"{key}.reshard_after_forward", sharding.RESHARD, _boolean)
    sharding.reduce_dtype(ledger, f"{key}.reduce_dtype")
    ledger.settle("dropped", {"LLaMA-Factory ignores it too": f"{key}.*"})


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"should be true or false, not {value!r:.80}")
    return value


def _predictions(ledger: KeyTracker) -> None:
    if not ledger.copy("predict_with_generate", "eval.generate", flag):
        return
    ledger.take("do_predict", "eval.generate", flag)
    ledger.settings["eval.metrics"] = ["rouge", "bleu"]
    ledger.copy("max_new_tokens", "eval.max_tokens", count, 1024)
    if ledger.take("do_sample", "eval.temperature", flag, True):
        ledger.copy("temperature", "eval.temperature", number, 0.95)
        ledger.approximate("top_p top_k", "answers are sampled from all tokens")
