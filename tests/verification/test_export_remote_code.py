"""`verify` runs a model's own code only when it is asked to, whatever the run's recipe says."""

import json
import subprocess
import sys

import tiny
import verified

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_remote_code_needs_the_option(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = tmp_path / "ran"
    source = tiny.save(tiny.build("llama", num_hidden_layers=1), tmp_path / "source")
    (source / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    verified.change_json(source / "config.json", model_type="own", architectures=["Model"], auto_map=classes)
    recipe = make_recipe(source, train={"steps": 1})
    recipe["model"]["trust_remote_code"] = True
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))

    def treadle(*arguments):  # in a process of its own, since code is imported once
        marker.unlink(missing_ok=True)
        return subprocess.run([sys.executable, "-m", "treadle", *arguments], capture_output=True, text=True)

    assert treadle("train", tmp_path / "recipe.json").returncode == 0
    refused = treadle("verify", recipe["output"]["dir"])
    assert (refused.returncode, marker.exists()) == (2, False)
    assert "give --trust-remote-code" in refused.stderr
    for arguments in ([recipe["output"]["dir"]], [source, "--run", source]):
        allowed = treadle("verify", *arguments, "--trust-remote-code", "--rows", "0")
        assert (allowed.returncode, marker.exists()) == (0, True)
        assert "pass    answers" in allowed.stdout
