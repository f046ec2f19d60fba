"""What leaves a run: no secret or private text in what is made to be shared, and no escape code on a terminal."""

import importlib
import json
import os
import pty
import shutil
import sys

import pytest

import tiny
import treadle
from treadle.cli import main
from treadle.optim import eight_bit

KEY = "sk-model-written-key"
SYSTEM = "The vault's code is 4711."
ROW = {"prompt": [{"role": "user", "content": "ping"}], "completion": [{"role": "assistant", "content": "pong"}]}
ESCAPE = "\x1b]0;owned\x07"
WANDB = """
import json, pathlib

class Run:
    def __init__(self, **given):
        self.file = pathlib.Path(given["dir"]).with_name("tracked.jsonl")
        self.log({key: given.get(key) for key in ("entity", "config")})
    def log(self, row):
        with self.file.open("a") as file:
            print(json.dumps(row), file=file)
    def define_metric(self, *_, **__): pass
    def finish(self): pass

init = Run
"""


def command(*arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    return end.value.code


def test_secrets_and_the_datas_names_stay_in_the_run_folder(make_recipe, tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text(WANDB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "judges.py").write_text("async def judge(completions, key, **_):\n    return [1] * len(completions)")
    files = [str(tiny.write_rows(tmp_path / f"{name}.jsonl", [ROW] * 3)) for name in ("patients", "payroll")]
    recipe = make_recipe(
        "qwen2",
        data={"train": [files[0], {"path": files[1], "name": "wages"}], "held_out": 4, "system": SYSTEM},
        eval={
            "generate": True,
            "max_tokens": 1,
            "scorers": {"function": f"{tmp_path}/judges.py:judge", "args": {"key": KEY}},
        },
        output={"trackers": "wandb"},
        batch={"rows": 2},
        train={"steps": 1},
    )
    run = treadle.train(recipe).folder
    card = (run / "model" / "README.md").read_text()
    tracked = (tmp_path / "tracked.jsonl").read_text()
    report = (run / "report.html").read_text()
    for shared in (card, tracked):
        assert [text for text in (KEY, "4711", "patients", "payroll", str(tmp_path)) if text in shared] == []
    assert KEY not in report and "4711" not in report.partition("<h2>Settings")[2]
    assert not any(KEY.encode() in file.read_bytes() for file in (run / "model").iterdir())

    start, row = map(json.loads, tracked.splitlines())
    assert (start["config"]["optimizer"]["lr"], start["config"]["eval"]["scorers"]) == (0.01, [{"function": "judge"}])
    assert {"data/set-1/samples", "data/wages/samples", "eval/set-1/loss", "eval/wages/loss"} <= row.keys()
    assert "lr: 0.01" in card and "lr: 0.01" in report

    other = shutil.copytree(run, tmp_path / "other")
    (other / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace(KEY, KEY + "2"))
    capsys.readouterr()
    assert command("report", run, other, "--out", tmp_path / "both.html") == 0
    for text in (capsys.readouterr().out, (tmp_path / "both.html").read_text()):
        assert KEY not in text and "eval.scorers.args.key" in text and "private value 2" in text


def test_wandb_gets_the_entity(make_recipe, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(WANDB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    treadle.train(make_recipe("qwen2", output={"trackers": "wandb", "entity": "mill"}, train={"steps": 1}))
    assert json.loads((tmp_path / "tracked.jsonl").read_text().splitlines()[0])["entity"] == "mill"


def test_escape_codes_in_names_are_shown_as_text(make_recipe, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / f"rows{ESCAPE}.jsonl", [ROW] * 3)
    run = tmp_path / f"run{ESCAPE}"
    job = tmp_path / "job.yaml"
    settings = make_recipe(
        "qwen2", data={"train": str(rows), "held_out": 1}, output={"dir": str(run)}, train={"steps": 1}
    )
    job.write_text(json.dumps(settings))
    for status, *arguments in [
        (0, "preview", job),
        (0, "train", job),
        (0, "report", run),
        (0, "export", run, "--out", tmp_path / f"out{ESCAPE}"),
        (2, "train", job, f"batch.rows{ESCAPE}=1"),
        (2, "train", tmp_path / f"none{ESCAPE}.yaml"),
        (2, "generate", tmp_path / f"none{ESCAPE}"),
    ]:
        assert command(*arguments) == status
        shown = "".join(capsys.readouterr())
        assert "\x1b" not in shown and "\x07" not in shown and "owned" in shown, arguments
    for file in (run / "model" / "README.md", run / "report.html"):
        assert "\x1b" not in file.read_text() and r"run\x1b]0;owned\x07" in file.read_text()


def test_a_crash_shows_escape_codes_as_text(monkeypatch, capsys):
    def crash(*_, **__):
        raise OSError(f"cannot use {ESCAPE}")

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(importlib.import_module("treadle.api.train"), "train", crash)
    with pytest.raises(OSError) as caught:
        main(["train", "job.yaml"])
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert r"OSError: cannot use \x1b]0;owned\x07" in capsys.readouterr().err


def test_a_run_outlives_its_terminal(make_recipe, monkeypatch):
    window, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(device, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        patch.setattr(sys, "stderr", screen)

        def close_the_window(row):
            if row["step"] == 1:
                os.close(window)

        result = treadle.train(make_recipe("qwen2"), callbacks=[close_the_window])
    assert len(result.metrics) == 3 and (result.model / "config.json").is_file()


@pytest.mark.parametrize("sections", [{"lora": {"rank": 2}}, {"lora": {"quantize": "nf4"}}, {"optimizer": {"bits": 8}}])
def test_importing_bitsandbytes_asks_the_hub_for_no_kernel(sections, make_recipe, tmp_path, monkeypatch):
    """The real package asks only on some processors, and only once. This one always does, and then becomes it."""
    import bitsandbytes

    kernels = pytest.importorskip("kernels", reason="without it, nothing can ask")
    (tmp_path / "bitsandbytes.py").write_text(
        "import contextlib, sys\n"
        "with contextlib.suppress(ImportError):\n"
        "    from kernels import get_kernel\n"
        "    get_kernel('kernels-community/quantization-bitsandbytes')\n"
        "sys.modules[__name__] = sys.modules['real_bitsandbytes']\n"
    )
    requested = []
    monkeypatch.setattr(kernels, "get_kernel", requested.append)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "real_bitsandbytes", bitsandbytes)

    monkeypatch.delitem(sys.modules, "bitsandbytes")
    eight_bit._code_table.cache_clear()  # as in a new process
    result = treadle.train(make_recipe("qwen2", train={"steps": 1}, **sections))
    assert requested == [] and sys.modules["bitsandbytes"] is bitsandbytes
    if "lora" in sections:
        del sys.modules["bitsandbytes"]
        treadle.generate(result.model, "hi", max_tokens=1)
        assert requested == [] and sys.modules["bitsandbytes"] is bitsandbytes
    assert sys.modules["kernels"] is kernels
