"""axolotl's GRPO, whose keys are under `trl`."""

import math

from treadle.recipe.importers.key_tracker import LOGGING, NO_EFFECT, SPEED, UNSUPPORTED, KeyRule, KeyTracker
from treadle.recipe.importers.value_types import anything, count, flag, limit, natural, number, one_of, text, texts

RULES = (
    *(
        KeyRule(f"trl.{name} trl.generation_kwargs.{name}", f"objective.{name}", convert, default)
        for name, convert, default in (
            ("temperature", number, 1.0),
            ("top_p", number, None),
            ("top_k", limit, None),
            ("min_p", number, None),
            ("repetition_penalty", number, None),
        )
    ),
    *(
        KeyRule(f"trl.{name}", f"objective.{name}", convert, default)
        for name, convert, default in (
            ("reward_weights", anything, None),
            ("reward_num_workers", count, None),
            ("num_generations", count, 8),
            ("max_completion_length", count, 256),
            ("scale_rewards", one_of("group", "batch", "none", true="group", false="none"), "group"),
            ("mask_truncated_completions", flag, False),
            ("loss_type", text, "dapo"),
            ("importance_sampling_level", text, None),
            ("epsilon", number, 0.2),
            ("epsilon_high", number, None),
            ("num_iterations", count, 1),
            ("use_bias_correction_kl", flag, False),
            ("off_policy_mask_threshold", number, None),
            ("replay_buffer_size", natural, None),
            ("reroll_start_fraction", number, None),
            ("reroll_max_groups", count, None),
        )
    ),
    KeyRule("trl.skip_zero_advantage_batches", "objective.skip_zero_advantage", flag),
)
CORRECTIONS = one_of("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
REFUSED = {
    UNSUPPORTED: "trl.rollout_func trl.sync_ref_model trl.generation_kwargs trl.vllm_guided_decoding_regex",
}
DROPPED = {
    "treadle samples by itself; to use a vLLM server, set sampler.url": """trl.use_vllm trl.vllm_mode trl.vllm_server_*
        trl.vllm_lora_sync trl.vllm_enable_sleep_mode vllm""",
    SPEED: "trl.streaming_partial_batch trl.streaming_min_groups trl.use_liger_loss",
    LOGGING: "trl.log_completions trl.num_completions_to_print",
    NO_EFFECT: """trl.ref_model_mixup_alpha trl.ref_model_sync_steps trl.prefetch_depth trl.vllm_sync_interval
        trl.vllm_importance_sampling_mode trl.vllm_importance_sampling_cap""",
}


def translate_grpo(tracker: KeyTracker, completions: int) -> None:
    """Import the GRPO settings. `completions` is axolotl's batch size, which counts completions."""
    tracker.apply(RULES)
    gdpo = "normalize_then_sum" if str(tracker.given["rl"]).lower() == "gdpo" else None
    tracker.copy("trl.multi_objective_aggregation", "objective.multi_objective_aggregation", text, gdpo)
    rewards = tracker.require("trl.reward_funcs", "objective.rewards", texts, [])
    tracker.settings["objective.rewards"] = [_function(tracker, name) for name in rewards]

    group = tracker.settings["objective.num_generations"]
    tracker.settings["batch.rows"] = math.ceil(completions / group)
    if completions % group:
        tracker.approximate("trl.num_generations", f"a step's {completions} completions are rounded up to whole groups")
    if tracker.take("trl.generation_batch_size", "batch.rows", count, completions) != completions:
        tracker.approximate("trl.generation_batch_size", "each step has a batch of its own, sampled for it")
    # sequence_len limits the prompt there, and data.max_length the whole sample here.
    tracker.settings["data.max_length"] += tracker.settings["objective.max_completion_length"]
    if tracker.settings.get("objective.replay_buffer_size"):
        tracker.approximate("trl.replay_buffer_size", "a kept group expires after objective.replay_max_age batches")
    _staleness(tracker)
    _correction(tracker)
    tracker.allow_only({"trl.replay_recompute_logps": True})
    tracker.mark_remaining("refused", REFUSED)
    tracker.mark_remaining("dropped", DROPPED)


def _function(tracker: KeyTracker, name: str) -> str:
    """Return the import path of a reward function. axolotl imports `module.function` from the working directory."""
    module, _, function = name.rpartition(".")
    if not module or not all(part.isidentifier() for part in name.split(".")):
        tracker.refuse("trl.reward_funcs", f"{name} is not module.function, and reward models are not supported")
    return f"{tracker.find(module.replace('.', '/') + '.py') or module}:{function}"


def _staleness(tracker: KeyTracker) -> None:
    ours = "objective.max_staleness"
    prefetches = tracker.take("trl.async_prefetch", ours, flag)
    has_producer = tracker.take("trl.use_data_producer", ours, flag)
    depth = tracker.take("trl.prefetch_depth", ours, count, 1) if prefetches else 0
    interval = (
        tracker.copy("trl.vllm_sync_interval", "objective.sync_interval", count, 1) if prefetches or has_producer else 1
    )
    tracker.settings[ours] = depth + interval - 1


def _correction(tracker: KeyTracker) -> None:
    key = "trl.vllm_importance_sampling"
    if not tracker.take(f"{key}_correction", "objective.correction", flag, True):
        tracker.settings["objective.correction"] = "none"
        return
    mode = tracker.copy(f"{key}_mode", "objective.correction", CORRECTIONS, "token_truncate")
    cap = tracker.copy(f"{key}_cap", "objective.correction_high", number, 3.0)
    if mode.endswith("mask"):
        tracker.approximate(f"{key}_mode", "a weight above the cap becomes 0, not 1 / cap")
    elif cap:
        tracker.settings["objective.correction_low"] = 1 / cap
