"""LLaMA-Factory's recipes."""

from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.recipe.dataset_info import INFO, described_columns
from treadle.recipe.foreign import adapters, sharding, templates, trainer
from treadle.recipe.foreign.kinds import (
    commas,
    count,
    dtype,
    flag,
    limit,
    natural,
    number,
    numbers,
    one_of,
    share,
    text,
)
from treadle.recipe.foreign.ledger import IDLE, LACKING, LOGGING, SPEED, Ledger, Rule

RULES = (
    Rule("model_revision", "model.revision", text),
    Rule("moe_aux_loss_coef", "moe.balance_loss", number),
    Rule(trainer.RATE, "optimizer.lr", number, 5e-5),
    Rule("disable_shuffling", "data.shuffle", lambda value: not flag(value), True),
    Rule("val_size", "data.held_out", lambda value: number(value) or None),
    Rule("default_system", "data.system", text),
    Rule("enable_thinking", "data.template_args.enable_thinking", flag),
    Rule("disable_gradient_checkpointing", "train.recompute", one_of(true="none", false="full"), "full"),
    Rule("tensor_model_parallel_size", "parallel.tensor", count),
    Rule("pipeline_model_parallel_size", "parallel.pipeline", count),
    Rule("expert_model_parallel_size", "parallel.expert", count),
    Rule("context_parallel_size hyper_parallel_cp_size", "parallel.sequence", count),
    Rule("output_dir", "output.dir", text, "trainer_output"),
)
LORA = (
    Rule("use_rslora", "lora.rslora", flag),
    Rule("use_dora", "lora.dora", flag),
    Rule("loraplus_lr_ratio", "lora.lr_ratio", number),
    Rule("additional_target", "lora.modules_to_save", commas),
)
MEDIA = (
    Rule("image_max_pixels", "media.max_pixels", count, 768 * 768),
    Rule("video_max_pixels", "media.video_max_pixels", count, 256 * 256),
    Rule("video_fps", "media.fps", number, 2),
    Rule("video_maxlen", "media.max_frames", count, 128),
    Rule("use_audio_in_video", "media.video_sound", flag, False),
)
BETA = Rule("pref_beta", "objective.beta", number, 0.1)
OBJECTIVES = {
    "asft": (Rule("asft_alpha", "objective.alpha", number, 0.1),),
    "dpo": (BETA, Rule("dpo_label_smoothing", "objective.label_smoothing", number, 0)),
    "ipo": (BETA,),
    "orpo": (BETA,),
    "simpo": (BETA, Rule("simpo_gamma", "objective.gamma", number, 0.5)),
    "kto": (
        BETA,
        Rule("kto_chosen_weight", "objective.desirable_weight", number, 1),
        Rule("kto_rejected_weight", "objective.undesirable_weight", number, 1),
    ),
}
FROZEN = {"freeze_vision_tower": ["vision", "audio"], "freeze_multi_modal_projector": ["projector"]}

FIXED = {
    **dict.fromkeys(["num_beams", "eval_num_beams", "repetition_penalty", "length_penalty"], 1),
    **{"pref_ftx": 0, "pref_bco_weight": 0, "ignore_pad_token_for_loss": True},
}
REFUSED = {
    LACKING: """use_eaft_loss use_galore use_apollo use_badam use_adam_mini use_llama_pro pissa_init mixture_of_depths
        ld_alpha rope_scaling shift_attn split_special_tokens new_special_tokens_config
        freeze_language_model create_new_adapter adapter_folder tool_format preserve_thinking kt_use_lora_experts""",
    "the reference is always the starting model": "ref_model ref_model_*",
    "treadle needs an adapter for this; set finetuning_type: lora": "quantization_bit adapter_name_or_path",
    "set it in media.processor": "image_do_pan_and_scan crop_to_patches",
}
APPROXIMATED = {
    "the model's processor decides it": "image_min_pixels video_min_pixels audio_sampling_rate",
    "the vocabulary grows by itself, and a new token starts at the mean": "resize_vocab init_special_tokens",
    "answers are sampled from all tokens": "top_p top_k",
}
DROPPED = {
    SPEED: """preprocessing_* overwrite_cache cache_dir tokenized_path data_shared_file_system flash_attn use_unsloth*
        enable_liger_kernel use_v1_kernels use_reentrant_gc upcast_* use_fast_tokenizer use_kv_cache use_cache
        offload_folder quantization_device_map gradient_checkpointing use_kt kt_* master_addr master_port use_mca
        apply_rope_fusion bias_activation_fusion moe_grouped_gemm moe_token_dispatcher_type overlap_* recompute_*
        sequence_parallel use_distributed_optimizer""",
    LOGGING: """plot_loss compute_accuracy print_param_status eval_on_each_dataset enable_torch_profiler profile*
        skip_special_tokens""",
    "nothing is overwritten: the same command again resumes the run": "overwrite_output_dir",
    "log in with `hf auth login`": "*_hub_token",
    "not about training": "infer_* vllm_* sglang_* export_*",
    IDLE: """lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora loraplus_lr_ratio additional_target
        pissa_* oft_* module_dropout freeze_trainable_* freeze_extra_modules galore_* apollo_* badam_* ppo_* eaft_alpha
        reward_model* asft_alpha use_dft_loss use_asft_loss pref_beta pref_loss dpo_label_smoothing simpo_gamma
        kto_chosen_weight kto_rejected_weight quantization_method quantization_type double_quantization buffer_size
        interleave_probs packing neat_packing train_on_prompt mask_history template hyper_parallel_args warmup_ratio
        predict_with_generate do_predict do_sample temperature max_new_tokens max_length""",
    "no data set has media": f"{' '.join([*FROZEN, *(rule.theirs for rule in MEDIA)])} media_dir",
}


def translate(ledger: Ledger) -> None:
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
    _data(ledger, stage)
    ledger.apply(RULES)
    if ledger.take("finetuning_type", "lora", one_of("lora", "full"), "lora") == "lora":
        _lora(ledger)
    _steps(ledger, stage)
    _precision(ledger)
    sharding.fsdp(ledger)
    if ledger.take("use_hyper_parallel", "parallel", flag):
        _hyper_parallel(ledger)
    trainer.saving(ledger)
    if trainer.evaluating(ledger, "early_stopping_steps", "no") and stage == "sft":
        _predictions(ledger)
    trainer.translate(ledger)
    ledger.fix(FIXED)
    ledger.settle("refused", REFUSED)
    ledger.settle("approximated", APPROXIMATED)
    ledger.settle("dropped", DROPPED)


def _objective(ledger: Ledger, stage: str) -> None:
    name = "kto" if stage == "kto" else "sft"
    if stage == "dpo":
        name = ledger.take("pref_loss", "objective.name", one_of("ipo", "orpo", "simpo", sigmoid="dpo"), "dpo")
    for variant in ("asft", "dft") if stage == "sft" else ():  # with both, LLaMA-Factory takes the last
        name = variant if ledger.take(f"use_{variant}_loss", "objective.name", flag) else name
    ledger.settings["objective.name"] = name
    ledger.apply(OBJECTIVES.get(name, ()))
    if ledger.given.get("ref_model") == ledger.given.get("model_name_or_path"):
        ledger.drop("ref_model", "treadle does the same")


def _data(ledger: Ledger, stage: str) -> None:
    folder = ledger.take("dataset_dir", "data.train", text, "data")
    info = ledger.find(f"{folder}/{INFO}") or f"{folder}/{INFO}"
    if folder.startswith("REMOTE:"):
        ledger.refuse("dataset_dir", f"download its {INFO}, and name the folder")
    rows = ledger.take("max_samples", "data.train", limit)

    def files(names: list[str]) -> list[dict[str, Any]]:
        places = [{"path": n, "split": "train"} if folder == "ONLINE" else {"path": info, "subset": n} for n in names]
        return [place | ({"rows": rows} if rows else {}) for place in places]

    names = ledger.require("dataset", "data.train", commas, [])
    train = ledger.settings["data.train"] = files(names)
    if held := ledger.take("eval_dataset", "data.eval", commas):
        ledger.settings["data.eval"] = files(held)
    mixing = one_of(concat=False, interleave_under=True, interleave_over=True, interleave_once=True)
    if ledger.take("mix_strategy", "data.train", mixing) and len(train) > 1:
        if len(weights := ledger.take("interleave_probs", "data.train", numbers, [1] * len(train))) != len(train):
            ledger.refuse("interleave_probs", "needs one number for each data set")
        for file, weight in zip(train, weights, strict=False):
            file["weight"] = weight
        ledger.approximate("mix_strategy", "an epoch has as many rows as all the data sets together")
    if ledger.copy("streaming", "data.stream", flag):
        ledger.copy("buffer_size", "data.buffer", count, 16384)

    ledger.copy("cutoff_len", "data.max_length", count, 2048)
    ledger.settings["data.overlong"] = "truncate"
    added = [ledger.take(key, "data.add_tokens", commas, []) for key in ("add_tokens", "add_special_tokens")]
    if any(added):
        ledger.settings["data.add_tokens"] = [*added[0], *added[1]]
    if stage == "pt":
        return
    ledger.approximate("cutoff_len", "a longer row loses its end, where LLaMA-Factory shortens prompt and answer")
    if template := ledger.take("template", "data.chat_template", text, ""):
        templates.choose(ledger, "template", template)
    for key, supervise in (("mask_history", "last"), ("train_on_prompt", "all")) if stage == "sft" else ():
        if ledger.take(key, "data.supervise", flag):
            if "data.supervise" in ledger.settings:
                ledger.refuse(key, "contradicts mask_history")
            ledger.settings["data.supervise"] = supervise
    columns = described_columns(Path(info), names)
    if templates.MEDIA.search(template) if columns is None else columns & {"images", "videos", "audios"}:
        ledger.apply(MEDIA)
        ledger.copy("media_dir", "media.dir", ledger.path, str(Path(info).parent))
        frozen = [parts for key, parts in FROZEN.items() if ledger.take(key, "towers.freeze", flag, True)]
        ledger.settings["towers.freeze"] = [part for parts in frozen for part in parts]


def _lora(ledger: Ledger) -> None:
    rank = ledger.copy("lora_rank", "lora.rank", count, 8)
    ledger.copy("lora_alpha", "lora.alpha", number, 2 * rank)
    adapters.dropout(ledger, "lora_dropout")
    ledger.settings["lora.targets"] = adapters.targets(ledger, "lora_target") or ["all-linear"]
    ledger.apply(LORA)
    adapters.go_on_from(ledger, "adapter_name_or_path")
    if bits := ledger.take("quantization_bit", "lora.quantize", lambda bits: bits != "none" and count(bits)):
        adapters.quantise(ledger, "quantization_bit", bits)
        for key, same in (("quantization_method", ("bnb", "bitsandbytes")), ("quantization_type", ("nf4",))):
            if ledger.take(key, "lora.quantize", text, same[0]) not in same and bits == 4:
                ledger.approximate(key, "treadle quantises to nf4")
        ledger.take("double_quantization", "lora.quantize", flag)


def _steps(ledger: Ledger, stage: str) -> None:
    trainer.duration(ledger, "num_train_epochs", 3)
    packed = stage in ("sft", "pt") and ledger.take("packing", "batch.tokens", flag, stage == "pt")
    neat = stage == "sft" and ledger.take("neat_packing", "batch.tokens", flag)
    if packed and not neat:
        ledger.approximate("packing", "rows in a pack do not attend to each other")
    trainer.batch(ledger, "per_device_train_batch_size", 8, packed or neat)
    trainer.optimizer(ledger, "optim")
    if ledger.take("use_muon", "optimizer.name", flag):
        trainer.muon(ledger, "use_muon")
    warmup = ledger.take(trainer.WARMUP_STEPS, "optimizer.warmup", number)
    warmup = warmup or ledger.take("warmup_ratio", "optimizer.warmup", share, 0)
    trainer.schedule(ledger, "lr_scheduler_type", "linear", warmup)


def _precision(ledger: Ledger) -> None:
    keys = {trainer.FP16: "fp16", trainer.BF16: "bf16", "pure_bf16": "bf16"}
    on = {key: name for key, name in keys.items() if ledger.take(key, "train.precision", flag)}
    ledger.settings["train.precision"] = next(iter(on.values()), "fp32")
    if len(set(on.values())) > 1:
        ledger.refuse(trainer.FP16, "contradicts bf16")
    if "pure_bf16" in on:
        ledger.approximate("pure_bf16", "trained weights stay in fp32, which takes more memory")


def _hyper_parallel(ledger: Ledger) -> None:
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


def _predictions(ledger: Ledger) -> None:
    if not ledger.copy("predict_with_generate", "eval.generate", flag):
        return
    ledger.take("do_predict", "eval.generate", flag)
    ledger.settings["eval.metrics"] = ["rouge", "bleu"]
    ledger.copy("max_new_tokens", "eval.max_tokens", count, 1024)
    if ledger.take("do_sample", "eval.temperature", flag, True):
        ledger.copy("temperature", "eval.temperature", number, 0.95)
        ledger.approximate("top_p top_k", "answers are sampled from all tokens")
