"""`treadle verify RUN` raises no alarm on any kind of rows, objective, adapter or model."""

import pytest

import treadle
import verified
from verified import checks_of, having

ALL_BUT_TOOLS = ["prompts", "stops", "weights", "answers", "cost"]
PAIRS = [{"prompt": "Name one.", "chosen": "Wool.", "rejected": "Tin."}] * 5
PLAIN = [{"prompt": "Name one.", "completion": "Wool."}] * 5
CHATS = [verified.chat("Name one.", "Wool.")] * 5
# For each kind of run: its family, its rows and its recipe's sections.
KINDS = {
    "text": ("llama", [{"text": "Wool and flax are fibres."}] * 5, {}),
    "tokens": ("qwen3_moe", None, {}),
    "completions": ("gemma2", PLAIN, {}),
    "prompt-format": ("llama", [{"instruction": "Name one.", "input": "A fibre.", "output": "Wool."}] * 5, {}),
    "system-folded": ("llama", CHATS, {"data": {"system": "Be brief.", "system_role": "fold"}}),
    "dpo": ("llama", PAIRS, {"objective": {"name": "dpo"}}),
    "qlora": ("qwen2", CHATS, {"lora": {"quantize": "nf4"}}),
    "dora": ("llama", CHATS, {"lora": {"dora": True}}),
    "experts": ("qwen2_moe", CHATS, {"lora": {"targets": ["all-linear", "experts"]}}),
    "tower": ("gemma3", CHATS, {"lora": {}}),
    "hybrid": ("qwen3_next", CHATS, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_run_raise_no_alarm(kind, make_recipe):
    family, rows, sections = KINDS[kind]
    checks = checks_of(treadle.train(make_recipe(family, rows, **sections)).folder, rows=1)
    assert having("pass", checks) == ALL_BUT_TOOLS
    assert "on 1 training prompt and" in checks["prompts"]


def test_other_kinds_of_run_include_rl(make_rl):
    checks = checks_of(treadle.train(make_rl()).folder, rows=2)
    assert having("pass", checks) == ALL_BUT_TOOLS
    assert "on 2 training prompts" in checks["prompts"]
