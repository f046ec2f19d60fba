"""The context that a GGUF export's Modelfile and card ask for."""

import re

import pytest

import gguf_models
import tiny
import treadle

ORIGINAL = 32
POSITIONS = {"max_position_embeddings": 20_000}
LONGROPE = POSITIONS | {"original_max_position_embeddings": ORIGINAL} | gguf_models.longrope(8, ORIGINAL)


def context_of(source, out):
    treadle.export(source, out, format="gguf", verify=False)
    (in_modelfile,) = re.findall(r"^PARAMETER num_ctx (\d+)$", (out / "Modelfile").read_text(), re.MULTILINE)
    assert f"llama-server --model model.gguf --ctx-size {in_modelfile}\n" in (out / "README.md").read_text()
    return int(in_modelfile)


@pytest.mark.parametrize(
    ("config", "length", "expected"),
    [
        pytest.param(LONGROPE, 8, ORIGINAL, id="longrope"),
        pytest.param(LONGROPE, ORIGINAL + 1, 8192, id="longrope-beyond"),
        pytest.param(LONGROPE, ORIGINAL, ORIGINAL, id="longrope-within"),
        pytest.param(POSITIONS, 8, 8192, id="usual"),
        pytest.param(POSITIONS, 10_000, 10_000, id="long-rows"),
        pytest.param({"max_position_embeddings": 512}, 8, 512, id="few-positions"),
    ],
)
def test_the_context_fits_the_run(config, length, expected, make_recipe, tmp_path):
    model = tiny.save(tiny.build("phi3", num_hidden_layers=1, **config), tmp_path / "phi3")
    rows = [{"input_ids": [5] * length}]
    data = {"max_length": config["max_position_embeddings"]}
    run = treadle.train(make_recipe(model, rows, data=data, batch={"rows": 1}, train={"steps": 1})).folder
    assert context_of(run, tmp_path / "of-run") == expected
    (run / "model/notes.txt").write_text("With a file of the user's, the folder itself is converted.")
    assert context_of(run / "model", tmp_path / "of-model") == expected
