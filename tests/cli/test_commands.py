"""The commands as a user meets them, and the docs' agreement with the code."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import forked
import plain
import treadle
from treadle.cli import main

pytestmark = pytest.mark.llama_layers(2)

ROOT = Path(__file__).parents[2]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [("ping", "pong"), ("<script>alert(1)</script>", "<b>&")]
]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def recipe_file(make_recipe, tmp_path):
    def write(**sections):
        (path := tmp_path / "job.yaml").write_text(json.dumps(recipe := make_recipe(**sections)))
        return path, Path(recipe["output"]["dir"])

    return write


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 16}}], ids=["full", "lora"])
def test_train_export_and_generate(lora, command, recipe_file, tmp_path, monkeypatch):
    path, run = recipe_file(model="qwen2", rows=CHATS, **lora)
    status, out, _ = command("train", path, "train.steps=40", "output.save_every=20")
    assert status == 0
    assert len(re.findall(r"^step \d+/40  loss [\d.]+  [\d,]+ tokens/s  \d:\d\d:\d\d left$", out, re.MULTILINE)) == 40
    assert "\x1b" not in out
    keys = ["step", "loss", "grad_norm", "lr", "tokens", "trained_tokens", "seconds", "peak_memory_mb", "flops"]
    assert [list(row) for row in plain.metrics(run)] == [[*keys, "time/flops_per_second"]] * 40

    assert command("export", run, "--out", tmp_path / "out", "--merge", "--dtype", "bf16", "--step", 40)[0] == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    for model in (run, run / "model", tmp_path / "out"):
        assert command("generate", model, "--prompt", "ping")[:2] == (0, "pong\n")
    monkeypatch.setattr(sys, "stdin", io.StringIO("ping\n\nping\n"))
    status, out, _ = command("generate", run, "--max-tokens", 2)
    assert (status, out[:3], out.count("\n") >= 2) == (0, "po\n", True)


def test_what_preview_shows_is_what_is_trained(command, recipe_file, tiny_model):
    path, run = recipe_file(rows=CHATS, train={"steps": 1})
    shown = json.loads(command("preview", path, "--json")[1])["samples"]
    command("train", path)
    expected = plain.load(tiny_model())(**plain.padded(shown)).loss.item()
    assert plain.metrics(run)[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_bad_input_is_one_line_and_status_2(command, recipe_file, tmp_path):
    path, run = recipe_file(rows=[*CHATS, {"messages": [{"role": "wizard", "content": "hi"}]}])
    for arguments, message in [
        (["train", path], r"rows-0\.jsonl, row 3.*wizard"),
        (["train", path, "batch.rws=2"], r"batch\.rws.*batch\.rows"),
        (["train", tmp_path / "none.yaml"], "none.yaml: No such file"),
        (["train", path, "train.device=npu"], r"train\.device"),
        (["generate", tmp_path, "--prompt", "hi"], "has no config.json"),
        (["generate", tmp_path, "--device", "tpu"], "tpu"),
        (["generate", tmp_path, "--precision", "fp8"], "precision fp8"),
        (["export", tmp_path, "--out", tmp_path / "out"], "not a run folder"),
    ]:
        status, _, errors = command(*arguments)
        assert (status, errors.count("\n")) == (2, 1)
        assert re.search(message, errors)
    assert not run.exists()


def test_a_terminal_gets_one_live_line(recipe_file):
    status, shown, _ = forked.in_terminal("train", recipe_file()[0])
    assert status == 0
    assert re.search(rb"\r\x1b\[2K[^\n]*step 3/3  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left", shown)


def test_a_log_gets_no_progress_bars(tiny_model):
    command = [sys.executable, "-m", "treadle", "generate", tiny_model(), "--prompt", "hi"]
    clean = {key: value for key, value in os.environ.items() if key != "TQDM_DISABLE"}
    done = subprocess.run([*command, "--max-tokens", "2"], env=clean, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_docs_list_every_key_and_every_public_name():
    assert runpy.run_path(ROOT / "scripts/recipe_docs.py")["table"]() in (ROOT / "docs/recipe.md").read_text()
    page = (ROOT / "docs/commands.md").read_text()
    assert all(f"treadle.{name}" in page and getattr(treadle, name) for name in treadle.__all__)
