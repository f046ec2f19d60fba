import json
from pathlib import Path

import pytest

from treadle.recipe.load import load
from treadle.recipe.parse import assign

# The least that each tool trains from.
LEAST = {
    "llamafactory": {"model_name_or_path": "owner/Qwen3-8B", "do_train": True, "dataset": "sample_alpaca"},
    "llamafactory v1": {"model": "owner/Qwen3-8B", "train_dataset": "messages.jsonl"},
    "axolotl": {
        "base_model": "owner/Qwen3-8B",
        "learning_rate": 1e-4,
        "datasets": [{"path": "messages.jsonl", "type": "chat_template"}],
    },
    "veomni": {"model": {"model_path": "owner/Qwen3-8B"}, "data": {"train_path": "messages.jsonl"}},
}


@pytest.fixture
def rows(monkeypatch):
    """The folder of sample rows, as the working directory."""
    monkeypatch.chdir(folder := Path(__file__).parents[1] / "data/samples")
    return folder


@pytest.fixture
def foreign(rows, tmp_path):
    """Writes a tool's least recipe with more keys, which may be dotted."""

    def write(tool, keys):
        tree = dict(LEAST[tool])
        for key, value in keys.items():
            assign(tree, key, value)
        (path := tmp_path / "foreign.yaml").write_text(json.dumps(tree))
        return path

    return write


@pytest.fixture
def imported(foreign):
    return lambda tool, keys, *overrides: load(foreign(tool, keys), overrides)
