"""The settings that may leave the run folder: in the model card, the report and the trackers.

Only the keys that are named here do, so a new key is private until it is added. Never name one that can hold a
secret or the user's text, such as a reward's `args`, `data.system` or `sampler.url`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from treadle.recipe.settings import Recipe

# A function that returns what may be shown of a value (None for nothing), or a filter for each key inside it.
Filter = Callable[[Any], Any] | Mapping[str, Any]
SET_METRIC = re.compile(r"(data|eval)/(.+)/(loss|samples|tokens)")  # of one path among several


def without_folder(name: Any) -> Any:
    """Return a hub name whole, and of a path only its last part."""
    return PurePath(name).name if isinstance(name, str) and PurePath(name).is_absolute() else name


def _function_name(path: Any) -> str:
    return str(path).rpartition(":")[2]


def _as_is(names: str) -> dict[str, Filter]:
    return dict.fromkeys(names.split(), lambda value: value)


def _without_text(variables: Any) -> Any:
    if not isinstance(variables, Mapping):
        return None
    return {name: value for name, value in variables.items() if isinstance(value, bool | int | float)}


def _builtin_name(value: Any) -> Any:
    return value if value in ("chatml", "alpaca") else None


def _overall_metric(name: Any) -> Any:
    return None if SET_METRIC.fullmatch(f"eval/{name}") else name


def _reference(value: Any) -> Any:
    return without_folder(value) if isinstance(value, str) else _pick(MODEL, value)


MODEL = {"name": without_folder, **_as_is("revision trust_remote_code init_seed config")}
REWARD = {"function": _function_name}
DATA_FILE = {"prompt_format": _builtin_name, **_as_is("name weight rows draw supervise")}
DATA = {
    **_as_is("held_out supervise system_role max_length overlong control_tokens bad_rows shuffle stream buffer"),
    "train": DATA_FILE,
    "eval": DATA_FILE,
    "chat_template": _builtin_name,
    "fallback_template": _builtin_name,
    "template_args": _without_text,
}
OBJECTIVE = {
    **_as_is("""
        name z_loss alpha beta temperature on_policy cache_reference label_smoothing gamma desirable_weight
        undesirable_weight rows
        block_size shift mask_token fill noise_low noise_high complementary normalisation confidence_loss
        confidence_temperature
        top_p top_k min_p repetition_penalty reward_weights reward_num_workers reward_timeout scale_rewards
        multi_objective_aggregation num_generations num_generations_eval max_completion_length
        mask_truncated_completions loss_type importance_sampling_level epsilon epsilon_high delta sapo_temperature_pos
        sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg use_bias_correction_kl
        num_iterations old correction correction_low correction_high off_policy_mask_threshold max_staleness
        sync_interval shared_prompt skip_zero_advantage replay_buffer_size replay_max_age reroll_start_fraction
        reroll_max_groups max_tool_calling_iterations tool_timeout agent_max_calls agent_timeout agent_num_workers
        log_groups
    """),
    "teacher": MODEL,
    "reference": _reference,
    "rewards": REWARD,
    "tools": lambda paths: [_function_name(path) for path in paths],
    "environment_factory": _function_name,
    "agent": _function_name,
    "path": _function_name,
}
SHARED: dict[str, Filter] = {
    **_as_is("version"),
    "model": MODEL,
    "lora": {
        **_as_is("rank alpha dropout targets rslora dora lr_ratio modules_to_save quantize"),
        "init": without_folder,
    },
    "towers": _as_is("freeze lr"),
    "data": DATA,
    "media": _as_is("max_pixels video_max_pixels fps max_frames max_seconds max_mb video_sound processor"),
    "objective": OBJECTIVE,
    "sampler": _as_is("backend device rows adapters transfer chunk_mb timeout"),
    "moe": _as_is("balance_loss counts bias_rate routing_replay"),
    "optimizer": _as_is("name lr schedule warmup decay min_lr betas eps weight_decay clip qk_clip bits muon"),
    "batch": _as_is("rows tokens warmup warmup_from micro_tokens"),
    "train": _as_is("epochs steps seed eval_every precision weights device recompute compile deterministic"),
    "eval": {
        **_as_is("generate metrics rows max_tokens temperature threshold show patience"),
        "best": _overall_metric,
        "scorers": REWARD,
    },
    "parallel": _as_is("""
        processes replicate shard tensor sequence expert pipeline reduce_dtype reshard_after_forward reduce_every
        offload offload_activations timeout
    """),
    "kernels": _as_is("attention linear rms_norm swiglu rope head experts symmetric optimizer max_logits"),
    "output": _as_is("save_every save_interval keep dtype export_every_save trackers profile"),
    "recovery": _as_is("restarts out_of_memory step_timeout time_limit"),
}
# The report shows samples of the data, so it also says where they are from.
REPORTED_FILE = DATA_FILE | _as_is("path subset split revision files columns")
REPORTED = SHARED | {"data": DATA | _as_is("columns") | {"train": REPORTED_FILE, "eval": REPORTED_FILE}}


def shared_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a recipe's JSON that the card and the trackers get."""
    return dict(_pick(SHARED, settings) or {})


def reported_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a recipe's JSON that the report shows."""
    return dict(_pick(REPORTED, settings) or {})


def _pick(allowed: Filter, value: Any) -> Any:
    """Return the part of a setting that the filter lets through, or None."""
    if value is None:
        return None
    if callable(allowed):
        return allowed(value)
    if isinstance(value, list):
        items = [_pick(allowed, item) or {} for item in value]
        return items if any(items) else None
    if not isinstance(value, Mapping):
        return None
    picked = {key: _pick(allowed[key], item) for key, item in value.items() if key in allowed}
    return {key: item for key, item in picked.items() if item not in (None, {}, [])}


class MetricNames:
    """The metrics' names as they are shared. A path's metrics are named after its file, unless it has a `name`."""

    def __init__(self, recipe: Recipe, train_sets: Iterable[str] = (), eval_sets: Iterable[str] = ()) -> None:
        self._explicit_names = {file.name for file in (*recipe.data.train, *(recipe.data.eval or ()))}
        self._sets = {"data": list(train_sets), "eval": list(eval_sets)}

    def shared(self, name: str) -> str | None:
        """Return the name with the path's number in place of its file, or None if that number is not known."""
        match = SET_METRIC.fullmatch(name)
        if not match or match[2] in self._explicit_names:
            return name
        group, data_set, metric = match.groups()
        if data_set not in self._sets[group]:
            return None
        return f"{group}/set-{self._sets[group].index(data_set) + 1}/{metric}"
