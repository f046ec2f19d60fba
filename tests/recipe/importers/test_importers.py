"""Other tools' keys as ours. The expected values are the tools' own meanings and defaults, written out."""

import functools
import json
import random
import re

import pytest
import yaml

from treadle import InputError, load_recipe
from treadle.recipe.importers.key_tracker import KeyTracker, flattened

LF, V1, AXOLOTL, VEOMNI = "llamafactory", "llamafactory v1", "axolotl", "veomni"
ADAPTER = "adapter: lora, lora_r: 4, lora_alpha: 8"
GRPO = "rl: grpo, trl.reward_funcs: [rewards.exact], micro_batch_size: 16"
BLOCKS = "train.dyn_bsz: false, train.block_diffusion_mode: true"


def mapping(text):
    return yaml.safe_load(f"{{{text}}}")


def setting(recipe, key):
    def inside(tree, name):
        return tree[int(name)] if isinstance(tree, list) else tree[name]

    return functools.reduce(inside, key.split("."), recipe.model_dump(mode="json"))


MEANINGS = [
    (
        LF,
        "",
        """lora.rank: 8, lora.alpha: 16, lora.targets: [all-linear], data.max_length: 2048, batch.rows: 8,
        train.epochs: 3, train.seed: 42, train.recompute: full, optimizer.lr: 5.0e-5, optimizer.schedule: linear,
        optimizer.betas: [0.9, 0.999], moe.balance_loss: 0, data.overlong: truncate""",
    ),
    (LF, "lora_rank: 4, lora_target: 'q_proj, mlp.up_proj'", "lora.alpha: 8, lora.targets: [q_proj, mlp.up_proj]"),
    (LF, "finetuning_type: full, lora_rank: 4, learning_rate: 2e-5", "lora: null, optimizer.lr: 2.0e-5"),
    (LF, "quantization_bit: 4, use_rslora: true", "lora.quantize: nf4, lora.rslora: true"),
    (LF, "max_steps: 7, num_train_epochs: 2", "train.steps: 7, train.epochs: null"),
    (LF, "warmup_steps: 5, warmup_ratio: 0.1", "optimizer.warmup: 5"),
    (LF, "lr_scheduler_type: constant, warmup_steps: 5", "optimizer.warmup: 0"),
    (LF, "neat_packing: true, cutoff_len: 100, gradient_accumulation_steps: 2", "batch.tokens: 1600"),
    (LF, "stage: pt, cutoff_len: 100", "batch.tokens: 800, objective.name: sft"),
    (LF, "dataset: 'a, b', max_samples: 5", "data.train.1.subset: b, data.train.0.rows: 5, data.train.1.rows: 5"),
    (LF, "dataset: 'a,b', mix_strategy: interleave_over, interleave_probs: '0.3,0.7'", "data.train.1.weight: 0.7"),
    (LF, "mask_history: true, disable_shuffling: true", "data.supervise: last, data.shuffle: false"),
    (LF, "stage: dpo, pref_beta: 0.3, pref_ftx: 0", "objective.name: dpo, objective.beta: 0.3"),
    (LF, "stage: dpo, pref_loss: simpo", "objective.name: simpo, objective.beta: 0.1, objective.gamma: 0.5"),
    (LF, "stage: dpo, adapter_name_or_path: a/sft", "objective.reference: base, optimizer.lr: 5.0e-5"),
    (LF, "stage: dpo, finetuning_type: full, ref_model_adapters: a/sft", "objective.reference: start"),
    (
        LF,
        "stage: kto, ref_model: a/b, model_revision: v",
        "objective.reference.name: a/b, objective.reference.revision: v",
    ),
    (
        LF,
        "stage: dpo, adapter_name_or_path: a/sft, ref_model: owner/Qwen3-8B, ref_model_adapters: a/sft",
        "objective.reference: start",
    ),
    (LF, "stage: dpo, pref_loss: orpo, ref_model: a/b, overwrite_output_dir: true", "objective.name: orpo"),
    (LF, "template: qwen, enable_thinking: false", "data.reasoning: keep, data.template_args: {}"),
    (LF, "mask_history: true", "data.overlong: keep_end"),
    (V1, "cp_size: 2", "data.overlong: truncate, parallel.sequence: 2"),
    (AXOLOTL, "rl: orpo, rl_beta: 0.3", "objective.beta: 0.3"),
    (AXOLOTL, "rl: orpo, rl_beta: 0.3, orpo_alpha: 0.2", "objective.beta: 0.3"),
    (AXOLOTL, "rl: dpo, rl_beta: 0.3, trl.beta: 0.4", "objective.beta: 0.4"),
    (AXOLOTL, "rl: ipo, orpo_alpha: 0.2", "objective.beta: 0.2"),
    (AXOLOTL, "rl: simpo", "objective.beta: 0.1, objective.cpo_alpha: 1"),
    (AXOLOTL, "chat_template: chatml, default_system_message: Be brief", "data.system: null"),
    (AXOLOTL, "wandb_project: mine, wandb_entity: team", "output.entity: team"),
    (AXOLOTL, "wandb_project: mine, wandb_entity: team, wandb_mode: dryrun", "output.trackers: []"),
    (
        AXOLOTL,
        "model_config: {rope_scaling: {type: linear, factor: 2}, sliding_window: null, output_router_logits: true}",
        "model.config: {rope_scaling: {type: linear, factor: 2}, sliding_window: null}, moe.balance_loss: auto",
    ),
    (
        AXOLOTL,
        "rl: dpo, datasets: [{path: a/b, type: chat_template.argilla_chat, field_chosen: good}]",
        "data.train.0.columns.chosen: good",
    ),
    (
        VEOMNI,
        "data.data_type: dpo, model.lora_config: {lora_modules: [q_proj], lora_adapter: a/sft}",
        "objective.reference: base",
    ),
    (
        VEOMNI,
        "data.data_type: dpo, model.model_config.rope_theta: 5",
        "model.config: {rope_theta: 5}, objective.reference.config: {}",
    ),
    (VEOMNI, "model.model_path: a/Qwen3-Omni, train.freeze_vit: true", "towers.freeze: [vision]"),
    (LF, "stage: kto, kto_rejected_weight: 2", "objective.name: kto, objective.undesirable_weight: 2"),
    (LF, "use_asft_loss: true, asft_alpha: 0.2, use_galore: false", "objective.name: asft, objective.alpha: 0.2"),
    (LF, "report_to: 'tensorboard,mlflow'", "output.trackers: [tensorboard]"),
    (AXOLOTL, "wandb_project: mine", "output.trackers: [wandb], output.project: mine"),
    (AXOLOTL, "wandb_project: mine, wandb_mode: offline", "output.trackers: [], output.project: null"),
    (VEOMNI, "train.wandb: {enable: true, project: mine}", "output.trackers: [wandb], output.project: mine"),
    (VEOMNI, "train.wandb.project: mine", "output.trackers: []"),
    (LF, "finetuning_type: full, bf16: true, fp8: true", "train.precision: fp8"),
    (LF, "torch_compile: true, quantization_bit: 4", "train.compile: true"),
    (
        AXOLOTL,
        "torch_compile: true, activation_offloading: legacy",
        "train.compile: true, parallel.offload_activations: true",
    ),
    (VEOMNI, "train.accelerator.offload_config.enable_activation: true", "parallel.offload_activations: true"),
    (LF, "fp16: true", "train.precision: fp16"),
    (LF, "template: qwen3_nothink", "data.chat_template: null, data.template_args: {enable_thinking: false}"),
    (LF, "template: qwen, model_name_or_path: owner/Llama-3-8B", "data.chat_template: chatml"),
    (LF, "template: qwen3_vl", "towers.freeze: [vision, audio, projector], media.max_pixels: 589824"),
    (
        LF,
        "val_size: 0.1, eval_strategy: steps, eval_steps: 9, predict_with_generate: true, early_stopping_steps: 2",
        "data.held_out: 0.1, train.eval_every: 9, eval.generate: true, eval.temperature: 0.95, eval.patience: 2",
    ),
    (LF, "deepspeed: ds_z2_offload_config.json", "parallel.reshard_after_forward: false, parallel.offload: true"),
    (
        LF,
        "use_hyper_parallel: true, hyper_parallel_args: {param_dtype: bfloat16, reduce_dtype: bf16, other: 1}",
        "train.precision: bf16, parallel.reduce_dtype: bf16",
    ),
    (V1, "peft_config: {name: lora, r: 4}, micro_batch_size: 2, max_steps: 3", "lora.rank: 4, batch.rows: 2"),
    (
        AXOLOTL,
        "",
        """lora: null, data.max_length: 512, data.overlong: drop, batch.rows: 1, train.epochs: 1, train.precision: auto,
        train.recompute: none, optimizer.schedule: cosine, optimizer.warmup: 0.03""",
    ),
    (AXOLOTL, "max_steps: 10000", "optimizer.warmup: 100"),
    (AXOLOTL, "max_steps: 19, warmup_ratio: 0.1", "optimizer.warmup: 2"),
    (AXOLOTL, "max_steps: 39, warmup_steps: 0.1", "optimizer.warmup: 3"),
    (AXOLOTL, "cosine_min_lr_ratio: 0.1, optimizer: adamw_bnb_8bit", "optimizer.min_lr: 1.0e-5, optimizer.bits: 8"),
    (AXOLOTL, "bf16: auto, optimizer: paged_adamw_8bit", "train.weights: bf16, optimizer.bits: 8"),
    (AXOLOTL, "bf16: true, optimizer: paged_adamw_32bit", "train.weights: bf16, optimizer.bits: 32"),
    (AXOLOTL, "bf16: true, fsdp_version: 2, fsdp_config: {offload_params: true}", "train.weights: bf16"),
    (AXOLOTL, "bf16: true, fsdp: [full_shard]", "train.weights: fp32, train.precision: bf16"),
    (AXOLOTL, "bf16: true, deepspeed: zero2.json", "train.weights: fp32, train.precision: bf16"),
    (AXOLOTL, f"bf16: true, {ADAPTER}, optimizer: adamw_torch_4bit", "train.weights: fp32, optimizer.bits: 8"),
    (AXOLOTL, "bf16: auto, fp16: true, optimizer: optimi_adamw", "train.weights: fp32, optimizer.bits: 32"),
    (AXOLOTL, "gradient_checkpointing: true, tiled_mlp: true, tiled_mlp_num_shards: 4", "train.recompute: tiled"),
    (LF, "pure_bf16: true, optim: adamw_8bit", "train.weights: bf16, train.precision: bf16, optimizer.bits: 8"),
    (LF, "finetuning_type: full, bf16: true", "train.weights: fp32, train.precision: bf16"),
    (VEOMNI, "train.enable_mixed_precision: false", "train.weights: bf16, train.precision: bf16"),
    (AXOLOTL, "sample_packing: true, micro_batch_size: 2, gradient_accumulation_steps: 3", "batch.tokens: 3072"),
    (AXOLOTL, "dp_shard_size: 2, dp_replicate_size: 3, tensor_parallel_size: 2", "batch.rows: 6, parallel.tensor: 2"),
    (AXOLOTL, "dp_shard_size: 2, expert_parallel_size: 4", "batch.rows: 8, parallel.shard: 8, parallel.expert: 4"),
    (AXOLOTL, "max_steps: 40, saves_per_epoch: 2, val_set_size: 5, evals_per_epoch: 4", "train.eval_every: 10"),
    (AXOLOTL, "adapter: qlora, lora_r: 4, lora_alpha: 8, lora_target_linear: true", "lora.quantize: nf4"),
    (
        AXOLOTL,
        rf"{ADAPTER}, lora_target_modules: 'model.language_model.layers.[\d]+.self_attn.(q|v)_proj'",
        "lora.targets: [self_attn.q_proj, self_attn.v_proj], towers.freeze: [vision, audio, projector]",
    ),
    (
        AXOLOTL,
        f"{ADAPTER}, lora_target_modules: [q_proj], lora_target_parameters: [mlp.experts.down_proj]",
        "lora.targets: [q_proj, experts]",
    ),
    (AXOLOTL, "unfrozen_parameters: [^model.language_model.*, lm_head]", "towers.freeze: [vision, audio, projector]"),
    (AXOLOTL, "model_config: {output_router_logits: true}", "moe.balance_loss: auto"),
    (AXOLOTL, "bf16: auto, deepspeed: {bf16: {enabled: true}}", "train.precision: bf16"),
    (AXOLOTL, "fsdp_config: {fsdp_offload_params: true, activation_checkpointing: true}", "parallel.offload: true"),
    (AXOLOTL, "rl: orpo, orpo_alpha: 0.2", "objective.name: orpo, objective.beta: 0.2"),
    (AXOLOTL, "eot_tokens: [<e>], tokens: [<n>]", "data.stop_tokens: [<e>], data.add_tokens: [<n>]"),
    (
        AXOLOTL,
        "datasets: [{path: owner/set, name: en, split: 'train[:5%]', type: completion, field: body}]",
        "data.train.0.path: owner/set, data.train.0.subset: en, data.train.0.columns.text: body",
    ),
    (
        AXOLOTL,
        GRPO,
        """batch.rows: 2, objective.rewards.0.function: 'rewards:exact', objective.beta: 0, objective.max_staleness: 0,
        objective.loss_type: dapo, objective.correction_high: 3, objective.use_bias_correction_kl: false""",
    ),
    (
        AXOLOTL,
        f"""{GRPO}, rl_beta: 0.5, trl.beta: 0.01, trl.async_prefetch: true, trl.prefetch_depth: 2, trl.use_vllm: true,
        trl.vllm_sync_interval: 3, trl.vllm_importance_sampling_cap: 2, trl.replay_buffer_size: 9,
        trl.off_policy_mask_threshold: 0.5, trl.reroll_start_fraction: 0.5, trl.streaming_partial_batch: true""",
        """objective.beta: 0.01, objective.max_staleness: 4, objective.sync_interval: 3, objective.correction_low: 0.5,
        objective.replay_buffer_size: 9, objective.off_policy_mask_threshold: 0.5,
        objective.reroll_start_fraction: 0.5""",
    ),
    (
        VEOMNI,
        "",
        """lora: null, batch.tokens: 2048, train.steps: 4883, data.overlong: keep_end, optimizer.lr: 5.0e-5,
        optimizer.betas: [0.9, 0.95], optimizer.schedule: constant, train.precision: auto""",
    ),
    (
        VEOMNI,
        """data.max_seq_len: 1000, data.train_size: 399000, train.global_batch_size: 4, train.bsz_warmup_ratio: 0.2,
        train.num_train_epochs: 2, train.optimizer: {lr_warmup_ratio: 0.01, lr_decay_style: cosine}""",
        """batch.tokens: 4000, train.steps: 220, batch.warmup: 22, batch.warmup_from: 800, optimizer.warmup: 2,
        optimizer.min_lr: 1.0e-7""",
    ),
    (VEOMNI, "train.max_steps: 5, train.num_train_epochs: 3", "train.steps: 15"),
    (VEOMNI, "model: {config_path: owner/small}", "model.name: owner/small, model.init_seed: 42"),
    (VEOMNI, "model.lora_config: {rank: 2, alpha: 4, lora_modules: [q_proj]}", "lora.rank: 2, lora.targets: [q_proj]"),
    (VEOMNI, "train.accelerator: {ulysses_size: 2, ep_size: 4}", "parallel.sequence: 2, parallel.expert: 4"),
    (VEOMNI, "data.data_type: dpo, dpo_config.beta: 0.2", "objective.name: dpo, objective.beta: 0.2"),
    (VEOMNI, "data.chat_template: qwen3vl, data.mm_configs.max_frames: 16", "towers.lr: 1.0e-6, media.max_frames: 16"),
    (
        VEOMNI,
        f"{BLOCKS}, train.same_token_labels: true",
        """objective.name: diffusion, objective.block_size: 32, objective.shift: false, objective.fill: max_length,
        optimizer.betas: [0.9, 0.999]""",
    ),
    (
        VEOMNI,
        "data.noise_range_low: 0.1, train: {optimizer: adamw, lr: 1e-5, rmpad: false, global_batch_size: 8}",
        "objective.block_size: null, objective.shift: true, objective.noise_low: 0.1, batch.rows: 8",
    ),
]


@pytest.mark.parametrize(("tool", "theirs", "ours"), MEANINGS, ids=[f"{t} {keys[:40]}" for t, keys, _ in MEANINGS])
def test_a_key_means_what_it_means_there(imported, tool, theirs, ours):
    loaded = imported(tool, mapping(theirs))
    assert {key: setting(loaded.recipe, key) for key in mapping(ours)} == mapping(ours)
    comments = re.split(r"[\s,:]+", loaded.report.comments())
    assert all(key in comments for key, _ in flattened(mapping(theirs)))


@pytest.mark.parametrize(
    ("tool", "theirs", "overrides", "ours"),
    [
        (LF, "lora_rank: 4", ["lora_rank=2"], "lora.rank: 2, lora.alpha: 4"),
        (LF, "lora_rank: 4", ["lora.rank=2", "train.steps=3"], "lora.alpha: 8, train.steps: 3, train.epochs: null"),
        (LF, "use_galore: true", ["use_galore=null"], "optimizer.name: adamw"),
        (LF, "template: llama3", ["data.chat_template=null"], "data.chat_template: null"),
        (AXOLOTL, "optimizer: lion_8bit", ["optimizer=adamw_torch", "optimizer.lr=1"], "optimizer.lr: 1"),
        (AXOLOTL, "bf16: auto", ["train.precision=fp32"], "train.weights: fp32, train.precision: fp32"),
        (AXOLOTL, "bf16: auto", ["train.weights=fp32"], "train.weights: fp32, train.precision: auto"),
        (LF, "pure_bf16: true", ["train.precision=bf16"], "train.weights: bf16"),
        (AXOLOTL, "adapter: lora", ["lora=null"], "lora: null"),
        (AXOLOTL, "datasets: [{path: a.json, type: mine.rows}]", ["data.train=a/b"], "data.train.0.path: a/b"),
        (VEOMNI, "", ["train.max_steps=5", "batch.rows=2"], "train.steps: 5, batch.tokens: null"),
    ],
)
def test_an_override_names_either_tools_key(imported, tool, theirs, overrides, ours):
    recipe = imported(tool, mapping(theirs), *overrides).recipe
    assert {key: setting(recipe, key) for key in mapping(ours)} == mapping(ours)


def test_a_deepspeed_file_defers_to_the_recipe_or_decides(imported, tmp_path):
    settings = {
        "train_batch_size": 64,
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "eps": 1e-06}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "overlap_comm": True},
    }
    (tmp_path / "ds_z1.json").write_text(json.dumps(settings, indent="\t"), encoding="utf-8-sig")
    recipe = imported(LF, {"deepspeed": "ds_z1.json", "max_grad_norm": 0.5}).recipe
    assert (recipe.batch.rows, recipe.parallel.reshard_after_forward, recipe.parallel.offload) == (64, True, True)
    assert (recipe.optimizer.betas, recipe.optimizer.eps, recipe.optimizer.clip) == ((0.8, 0.9), 1e-6, 0.5)


def test_files_that_a_recipe_names_are_sought_here_and_then_beside_it(imported, rows, tmp_path):
    (tmp_path / "messages.jsonl").touch()
    (tmp_path / "own.jsonl").touch()
    (tmp_path / "mix.yaml").write_text("{sources: [messages.jsonl, own.jsonl], schedule: [{weights: [0.25, 0.75]}]}")
    files = [(file.path, file.weight) for file in imported(VEOMNI, {"data.train_path": "mix.yaml"}).recipe.data.train]
    assert files == [(str(rows / "messages.jsonl"), 0.25), (str(tmp_path / "own.jsonl"), 0.75)]


def test_v1_reads_its_preference_keys_with_pairs(imported, tmp_path):
    (tmp_path / "pairs.yaml").write_text("pairs: {path: a.jsonl, converter: pair}")
    keys = {"train_dataset": "pairs.yaml", "peft_config": {"name": "lora"}, "pref_beta": 0.3}
    objective = imported(V1, keys).recipe.objective
    assert (objective.name, objective.beta, objective.reference) == ("dpo", 0.3, "base")


def test_an_earlier_adapter_describes_itself(imported, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 3, "target_modules": ["k_proj"]}')
    lora = imported(LF, {"adapter_name_or_path": str(tmp_path), "lora_rank": 64}).recipe.lora
    assert (lora.init, lora.rank, lora.alpha, lora.targets) == (str(tmp_path), 2, 3, ("k_proj",))


@pytest.mark.parametrize("tool", [LF, V1, AXOLOTL, VEOMNI])
def test_any_value_of_any_key_gives_a_recipe_or_a_clear_error(foreign, tool, monkeypatch):
    spellings, refuse = set(), KeyTracker.refuse_remaining
    monkeypatch.setattr(
        KeyTracker, "refuse_remaining", lambda self, ours: (spellings.update(self.known), refuse(self, ours))
    )
    starts = [mapping(theirs) for name, theirs, _ in MEANINGS if name == tool]
    for start in starts:
        load_recipe(foreign(tool, start))
    odd = [0, -1, 1, 0.5, 10**30, "nan", "x", "(", "*", "\0", ",", True, False, [0], [[]], ["x"], {"x": 1}, [{"x": []}]]
    draw, keys, outcomes = random.Random(0), sorted(spellings), set()
    for _ in range(150):
        start = draw.choice(starts)
        changes = {draw.choice(keys + [*start] * 20): draw.choice(odd) for _ in range(draw.choice([1, 2]))}
        try:
            outcomes.add(type(load_recipe(foreign(tool, start | changes))).__name__)
        except InputError as error:
            outcomes.add("error")
            assert str(error).strip()
    assert outcomes == {"Recipe", "error"}
