"""`benchmarks/serve.py` on a tiny model, with `treadle serve` in the place of its rivals."""

import re
import sys
from pathlib import Path

import psutil
import pytest

pytest.importorskip("openai")
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import serve
import servers


def test_a_race_counts_tokens_skips_a_broken_setting_and_leaves_no_server(tiny_model, monkeypatch, capsys):
    def rival_settings(args, length):
        broken = servers.Setting("broken", [sys.executable, "-c", "raise SystemExit('no such setting')"])
        return [broken, *servers.treadle_settings(args)]

    monkeypatch.setattr(serve, "transformers_settings", rival_settings)
    monkeypatch.setattr(serve, "STORY", "{number} {hero}")
    monkeypatch.setattr(serve, "LONG_PROMPT", 100)
    options = "--only transformers cache --sweep --stream --requests 3 --tokens 5 --rounds 2"
    monkeypatch.setattr(sys, "argv", ["serve.py", "--model", str(tiny_model()), *options.split()])
    before = set(psutil.Process().children(recursive=True))
    serve.main()

    output = capsys.readouterr().out
    assert "no such setting" in output
    assert "6 of 6 answers are treadle's" in output
    ours, theirs = map(int, re.findall(r"(\d+) tokens after", output))
    assert 6 <= ours == theirs <= 30
    assert "8 completions of a" in output
    assert set(psutil.Process().children(recursive=True)) <= before


def test_no_two_prompts_start_alike():
    prompts = [prompt for number in range(4) for prompt in serve.prompts_of(number, 32)]
    assert len({prompt[:3] for prompt in prompts}) == len(prompts)
