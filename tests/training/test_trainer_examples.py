"""The loops that ship: the manual's, and expert iteration, alone and under torchrun."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import forked
import plain
import tiny_media
import treadle
from treadle.parallel.launch.cluster import on_loopback

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/expert_iteration/train.py"


def test_the_manuals_loop_runs_and_then_resumes(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder wins over a hub name
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/trainer.md").read_text(), re.S)[1]
    exec(program, {})
    exec(program.replace("trainer.step, 3", "trainer.step, 4"), {})
    assert re.findall(r"^(\d) \d\.\d+ ", capsys.readouterr().out, re.M) == ["0", "1", "2", "3"]
    assert Path("tuned/step-4/adapter_model.safetensors").is_file()


def test_expert_iteration_gives_the_same_model_alone_and_under_torchrun(tiny_model, tmp_path, monkeypatch):
    # A model that always says 4, 5 or 6 is sometimes right, once the stock is made of those numbers.
    source = EXAMPLE.read_text()
    for real, small in [
        ("range(2, 100)", "range(4, 7)"),
        ("ROUNDS = 8", "ROUNDS = 2"),
        ("ATTEMPTS = 8", "ATTEMPTS = 2"),
    ]:
        assert real in source
        source = source.replace(real, small)
    (script := tmp_path / "train.py").write_text(source)
    recipe = {"model": {"name": str(tiny_model())}, "optimizer": {"lr": 0.02}, "train": {"precision": "fp32"}}
    with treadle.Trainer(recipe | {"output": {"dir": str(tmp_path / "unused")}}) as trainer:
        for _ in range(25):
            trainer.forward_backward([tiny_media.row("How many are red?", digit) for digit in "456"])
            trainer.optim_step()
        guesser = trainer.export(tmp_path / "guesser")

    overrides = [f"model.name={guesser}", "train.precision=fp32", "data.max_length=256", "optimizer.eps=1e-3"]
    torchrun = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "--start-method", "fork"]
    arguments = [*torchrun, "--run-path", script, *overrides, f"output.dir={tmp_path}/two"]
    command = forked.Command(*arguments, module="torch.distributed.run", env=on_loopback())
    monkeypatch.setattr(sys, "argv", [str(script), *overrides, f"output.dir={tmp_path}/one"])
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        printed, errors = command.communicate(timeout=120)
    assert command.returncode == 0, errors
    assert "shard 2" in printed
    assert printed.count("held out: ") == 2

    one, two = plain.metrics(tmp_path / "one"), plain.metrics(tmp_path / "two")
    assert [row["tokens"] for row in two] == [row["tokens"] for row in one]
    assert [row["loss"] for row in two] == pytest.approx([row["loss"] for row in one], rel=1e-5)
    plain.assert_close(plain.saved(tmp_path / "two", 2, "model/"), plain.saved(tmp_path / "one", 2, "model/"), 1e-4)
