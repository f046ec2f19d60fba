"""Other tools' keys that treadle cannot honour."""

import re

import pytest
import yaml

from treadle import InputError

LF, AXOLOTL, VEOMNI = "llamafactory", "axolotl", "veomni"
ADAPTER = "adapter: lora, lora_r: 4, lora_alpha: 8"
GRPO = "rl: grpo, trl.reward_funcs: [rewards.exact], micro_batch_size: 16"


def dataset(keys):
    return f"datasets: [{{path: a.json, {keys}}}]"


SPLIT_ONE = "datasets: [{path: a/b, type: chat_template, split_thinking: true}, {path: a/c, type: chat_template}]"
BEST = "val_size: 5, eval_strategy: steps, eval_steps: 2, load_best_model_at_end: true"
EARLIER = f"rl: dpo, {ADAPTER}, lora_model_dir: a/sft"
WITHOUT_OPTIONS = "datasets=[{path: a.json, type: chat_template}]"
# Each refusal, and the overrides that follow its advice.
REFUSALS = [
    (LF, "lora_rnak: 4", "lora_rnak: unknown key; did you mean lora_rank?", ["lora_rnak=null", "lora_rank=4"]),
    (
        LF,
        "use_galore: true, pissa_init: true",
        "use_galore, pissa_init: it changes the result",
        ["use_galore=null", "pissa_init=null"],
    ),
    (LF, "data_seed: 0", "data_seed: it changes the result", ["data_seed=null"]),
    (LF, "stage: dpo, pref_ftx: 0.1", "pref_ftx: treadle can import only 0", ["pref_ftx=0"]),
    (LF, "stage: ppo", "stage: ppo is not supported", ["stage=dpo"]),
    (LF, "do_train: false", "do_train: it is not true", ["do_train=true"]),
    (LF, "cutoff_len: long", "cutoff_len: should be a number", ["cutoff_len=9"]),
    (LF, "template: llama3", "template: llama3 does not seem to be this model's own", ["data.chat_template=a.jinja"]),
    (
        LF,
        "resume_from_checkpoint: out/checkpoint-5",
        "resume_from_checkpoint: treadle cannot read",
        ["resume_from_checkpoint=null", "model_name_or_path=out/checkpoint-5"],
    ),
    (LF, "deepspeed: mine.json", "deepspeed: there is no such file", ["deepspeed=ds_z3.json"]),
    (
        LF,
        "max_grad_norm: 1, deepspeed: {gradient_clipping: 2}",
        "gradient_clipping: contradicts max_grad_norm",
        ["max_grad_norm=2"],
    ),
    (
        LF,
        "use_hyper_parallel: true, hyper_parallel_args: 3",
        "hyper_parallel_args: should be a mapping",
        ["hyper_parallel_args={tp_size: 1}"],
    ),
    (LF, "use_dora: true, quantization_bit: 4", "(from LLaMA-Factory's use_dora, quantization_bit)", ["use_dora=null"]),
    (
        LF,
        "stage: dpo, ref_model: a/b, ref_model_adapters: a/c",
        "ref_model_adapters: the reference can have only",
        ["objective.reference=./merged"],
    ),
    (LF, f"{BEST}, greater_is_better: true", "greater_is_better: treadle keeps the step", ["greater_is_better=null"]),
    (
        LF,
        "accelerator_config: {split_batches: true}",
        "split_batches: treadle can import only false",
        ["accelerator_config.split_batches=false"],
    ),
    (AXOLOTL, "learning_rate: null", "learning_rate: is required", ["learning_rate=1e-5"]),
    (AXOLOTL, "adapter: lora, lora_r: 4", "lora_alpha: is required with an adapter", ["lora_alpha=8"]),
    (AXOLOTL, "optimizer: lion_8bit", "optimizer: lion_8bit is not supported", ["optimizer=adamw_8bit"]),
    (AXOLOTL, "plugins: [mine.Plugin]", "plugins: mine.Plugin may change the result", ["plugins=null"]),
    (
        AXOLOTL,
        "rope_scaling: {type: linear, factor: 2}",
        "move it under model_config",
        ["rope_scaling=null", "model_config.rope_scaling={type: linear, factor: 2}"],
    ),
    (AXOLOTL, "wandb_project: a, wandb_base_url: mine", "wandb_base_url: unknown key", ["wandb_base_url=null"]),
    (AXOLOTL, "model_type: AutoModelForSequenceClassification", "model_type: treadle trains", ["model_type=null"]),
    (AXOLOTL, EARLIER, "add lora_model_dir=null to do the same", ["lora_model_dir=null"]),
    (AXOLOTL, EARLIER, "or lora.init=FOLDER to go on from it", ["lora.init=sft"]),
    (AXOLOTL, SPLIT_ONE, "split_thinking: treadle needs it for all data sets", ["data.reasoning=split"]),
    (
        AXOLOTL,
        "unfrozen_parameters: [model.layers.4]",
        "unfrozen_parameters: treadle can train the whole",
        ["unfrozen_parameters=null"],
    ),
    (
        AXOLOTL,
        rf"{ADAPTER}, lora_target_modules: '.*\.3\..*q_proj'",
        "the same modules in every layer",
        ["lora.targets=[q_proj]"],
    ),
    (AXOLOTL, dataset("type: mine.rows"), "datasets.0.type: treadle has no reader called", ["data.transform=a.py:f"]),
    (AXOLOTL, dataset("type: chat_template, train_on_eos: all"), "datasets.0.train_on_eos", [WITHOUT_OPTIONS]),
    (AXOLOTL, dataset("type: chat_template, roles_to_train: [user]"), "0.roles_to_train", [WITHOUT_OPTIONS]),
    (AXOLOTL, f"{GRPO}, trl.rollout_func: a.b", "trl.rollout_func: it changes the result", ["trl.rollout_func=null"]),
    (VEOMNI, "data.data_type: diffusion", "data.data_type: diffusion is not supported", ["data.data_type=plaintext"]),
    (
        VEOMNI,
        "train.optimizer.lr_decay_ratio: 0.5",
        "lr_decay_ratio: treadle can import only 1",
        ["train.optimizer.lr_decay_ratio=1"],
    ),
    (VEOMNI, "train.optimizer.lrr: 1", "did you mean train.optimizer.lr?", ["train.optimizer={lr: 1}"]),
]


@pytest.mark.parametrize(("tool", "theirs", "message", "advice"), REFUSALS, ids=[row[2][:40] for row in REFUSALS])
def test_what_cannot_be_honoured_is_refused_by_name_with_advice_that_works(imported, tool, theirs, message, advice):
    keys = yaml.safe_load(f"{{{theirs}}}")
    with pytest.raises(InputError, match=re.escape(message)):
        imported(tool, keys)
    assert imported(tool, keys, *advice).report
