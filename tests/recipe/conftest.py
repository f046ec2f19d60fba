import json
from pathlib import Path

import pytest

import tiny
from treadle.cli import main
from treadle.recipe.load import load
from treadle.recipe.parse import assign

MODEL_KEYS = {"llamafactory": "model_name_or_path", "axolotl": "base_model", "veomni": "model.model_path"}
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


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        out, errors = capsys.readouterr()
        assert end.value.code == 0, errors
        return out, errors

    return run


@pytest.fixture
def shown(command, foreign):
    """The text of each sample, and that of its supervised tokens."""

    def preview(tool, keys, model, *overrides):
        recipe = foreign(tool, {MODEL_KEYS[tool]: str(model)} | keys)
        samples = json.loads(command("preview", recipe, *overrides, "--json")[0])
        decode = tiny.PreTrainedTokenizerFast.from_pretrained(model).decode
        return [(decode(s["input_ids"]), decode([i for i in s["labels"] if i >= 0])) for s in samples["samples"]]

    return preview
