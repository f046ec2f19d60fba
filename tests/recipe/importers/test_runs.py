"""Other tools' recipes through the commands."""

from pathlib import Path

import pytest
import yaml

import plain
import tiny
from treadle import load_recipe

SAMPLES = Path(__file__).with_name("samples")
MODEL_KEYS = {"llamafactory": "model_name_or_path", "axolotl": "base_model", "veomni": "model.model_path"}
PAIRS = {"path": "preference_axolotl.jsonl", "type": "chat_template.default"}


def test_the_three_recipes_train_and_the_twins_train_alike(command, rows, tiny_model, tmp_path):
    losses = {}
    for tool, key in MODEL_KEYS.items():
        _, notes = command("train", SAMPLES / f"{tool}.yaml", f"{key}={tiny_model()}", f"output.dir={tmp_path / tool}")
        assert notes.count("Imported from") == 1
        losses[tool] = [row["loss"] for row in plain.metrics(tmp_path / tool)]
        assert (tmp_path / tool / "model/adapter_config.json").exists() == (tool != "veomni")
    assert [len(run) for run in losses.values()] == [4, 4, 4]
    assert losses["llamafactory"] == pytest.approx(losses["axolotl"], rel=1e-5)
    assert losses["axolotl"][3] < losses["axolotl"][1]  # the same rows, an epoch later


@pytest.mark.parametrize("tool", MODEL_KEYS)
def test_the_printed_recipe_is_the_same_recipe_anywhere(command, rows, tool, tmp_path):
    (saved := tmp_path / "ours.yaml").write_text(command("import", SAMPLES / f"{tool}.yaml")[0])
    assert load_recipe(saved) == load_recipe(SAMPLES / f"{tool}.yaml")
    assert yaml.safe_load(saved.read_text())["train"]["seed"] == 42  # their default, written out


@pytest.mark.parametrize(
    ("tool", "keys", "metric"),
    [
        ("llamafactory", {"stage": "dpo", "dataset": "sample_preference_alpaca", "dataset_dir": "."}, "margin"),
        ("llamafactory", {"stage": "kto", "dataset": "sample_kto_sharegpt", "dataset_dir": "."}, "kl"),
        ("llamafactory", {"stage": "pt", "dataset": "sample_text", "dataset_dir": ".", "val_size": 1}, "eval/loss"),
        ("axolotl", {"rl": "dpo", "datasets": [PAIRS]}, "margin"),
        (
            "axolotl",
            {"rl": "grpo", "datasets": [{"path": "rl_prompts.jsonl"}], "micro_batch_size": 4}
            | {"trl": {"reward_funcs": ["mine.length"], "num_generations": 2, "max_completion_length": 4}}
            | {"trl.async_prefetch": True},
            "reward",
        ),
        ("veomni", {"train.dyn_bsz": False, "train.block_diffusion_mode": True, "data.max_seq_len": 256}, "loss"),
    ],
    ids=["dpo", "kto", "plain text", "axolotl dpo", "async grpo", "dFactory"],
)
def test_each_kind_of_training_runs(command, foreign, tiny_model, tmp_path, tool, keys, metric):
    (tmp_path / "mine.py").write_text("def length(completions, **_):\n    return [len(str(c)) for c in completions]\n")
    recipe = foreign(tool, {MODEL_KEYS[tool]: str(tiny_model("qwen2"))} | keys)
    command("train", recipe, "train.steps=2", "train.precision=fp32", f"output.dir={tmp_path / 'run'}")
    assert any(metric in name for name in plain.metrics(tmp_path / "run")[1])


def test_axolotls_alpaca_layout_has_no_chat_template(shown, tiny_model, tmp_path):
    rows = [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"instruction": "Hi.", "input": "", "output": "Yo"}]
    keys = {"datasets": [{"path": str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), "type": "alpaca"}]}
    wish = "Write a response that appropriately completes the request.\n\n### Instruction:\n"
    assert shown("axolotl", keys, tiny_model()) == [
        (
            "Below is an instruction that describes a task, paired with an input that provides further context. "
            f"{wish}Add.\n\n### Input:\n1 2\n\n### Response:\n3<|im_end|>",
            "3<|im_end|>",
        ),
        (f"Below is an instruction that describes a task. {wish}Hi.\n\n### Response:\nYo<|im_end|>", "Yo<|im_end|>"),
    ]


@pytest.mark.parametrize(
    ("tool", "name", "text", "end"),
    [
        ("veomni", "default", "User: Hi<|im_end|>\nAssistant: Yo", "<|im_end|>"),
        ("axolotl", "chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo", "<|im_end|>"),
        ("axolotl", "gemma3", "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nYo", "<end_of_turn>"),
        (
            "axolotl",
            "llama3",
            "<s><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nYo",
            "<|eot_id|>",
        ),
    ],
)
def test_a_base_model_gets_the_layout_that_is_named(shown, tiny_model, tmp_path, tool, name, text, end):
    tokenizer = tiny.tokenizer(chat_template=None, bos_token="<s>")
    tokenizer.add_tokens([end], special_tokens=True)
    tokenizer.save_pretrained(model := tmp_path / "base")
    tiny.AutoConfig.from_pretrained(tiny_model(), vocab_size=len(tokenizer)).save_pretrained(model)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}
    path = str(tiny.write_rows(tmp_path / "rows.jsonl", [chat]))
    keys = {
        "veomni": {"data": {"train_path": path, "chat_template": name}},
        "axolotl": {"datasets": [{"path": path, "type": "chat_template"}], "chat_template": name},
    }
    [(whole, supervised)] = shown(tool, keys[tool], model)
    assert (whole.rstrip("\n"), supervised.strip()) == (text + end, "Yo" + end)
