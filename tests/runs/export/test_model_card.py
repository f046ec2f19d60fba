"""The model card's Python, run as a user would paste it."""

import re

import pytest
import torch

import plain
import treadle

ROWS = [{"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "<big>pong"}]}]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def pasted(export, base):
    """Return the model that the card's code loads."""
    (code,) = re.findall(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("PATH", str(export)).replace("BASE_FOLDER", str(base)), names)
    return names["model"]


@pytest.mark.parametrize(
    ("config", "data"),
    [({}, {}), ({"rope_scaling": YARN}, {"add_tokens": ["<big>", "<small>"]})],
    ids=["plain", "scaled, with new tokens"],
)
def test_the_cards_code_loads_the_trained_model(config, data, make_recipe, tiny_model, tmp_path):
    recipe = make_recipe("qwen2", ROWS, lora={}, data=data, train={"steps": 1})
    recipe["model"]["config"] = config
    result = treadle.train(recipe)
    merged = treadle.export(result.folder, tmp_path / "merged", merge=True)

    model = plain.load(merged)
    tokens = torch.arange(model.config.vocab_size)[None, -100:]
    for export in (result.model, merged):
        loaded = pasted(export, tiny_model("qwen2"))
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-5)
