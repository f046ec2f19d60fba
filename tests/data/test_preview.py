"""The preview command, through the real entry point."""

import json

import pytest
from typer.testing import CliRunner

from treadle.cli import app, main


@pytest.fixture
def recipe(tmp_path, smol, samples):
    path = tmp_path / "recipe.yaml"
    path.write_text(json.dumps({"model": {"name": str(smol)}, "data": {"train": str(samples / "messages.jsonl")}}))
    return str(path)


def preview(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as end:
        main(["preview", *arguments])
    assert end.value.code == status
    return capsys.readouterr()


def test_json_has_every_sample_and_nothing_else_is_on_stdout(capsys, recipe, samples):
    rows = map(json.loads, (samples / "pretokenized.jsonl").read_text().splitlines())
    expected = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]
    assert json.loads(preview(capsys, recipe, "--json").out) == {
        "read": 4,
        "kept": 4,
        "dropped": {},
        "samples": expected,
    }


def test_rows_limits_the_samples_but_not_the_counts(capsys, recipe, samples):
    overrides = [f"data.eval={samples / 'text.jsonl'}", "data.max_length=60", "data.overlong=drop"]
    printed = preview(capsys, recipe, *overrides, "--json", "--rows", "1")
    shown = json.loads(printed.out)
    assert (shown["read"], shown["kept"], shown["dropped"], len(shown["samples"])) == (4, 3, {"too long": 1}, 1)
    assert shown["eval"] == {"read": 3, "kept": 3, "dropped": {}}
    assert "messages.jsonl, row 4: 73 tokens" in printed.err
    assert "data.eval: 3 rows read" in printed.err


def test_supervised_text_is_marked_and_data_stays_text(capsys, recipe, chat, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps(chat("[bold]\x1b[2J[/x]\r", {"content": "茶", "weight": 0.5}) | {"\x1b[1m": 1}))
    out = preview(capsys, recipe, f"data.train={rows}").out
    assert "[bold]\\x1b[2J[/x]\\r<|im_end|>\n<|im_start|>assistant\n[[茶<|im_end|>]](weight 0.5)\n" in out
    assert "data.train: 1 rows read, 1 kept, 0 dropped" in out
    assert all(line.isprintable() for line in out.split("\n"))


def test_a_terminal_gets_colour(recipe):
    out = CliRunner().invoke(app, ["preview", recipe], color=True, env={"NO_COLOR": None}).stdout
    assert "\x1b[32m[[They have 12 legs.<|im_end|>]]\x1b[0m" in out


def test_a_bad_row_is_one_message_and_status_2(capsys, recipe, samples, real_templates, tmp_path):
    printed = preview(capsys, recipe, f"data.train={samples / 'tools_object_args.jsonl'}", "--json", status=2)
    assert printed.out == ""
    assert "tools_object_args.jsonl, row 1: the chat template" in printed.err
    assert "data.chat_template" in printed.err
    (template := tmp_path / "qwen.jinja").write_text(real_templates["qwen2_5"])
    overrides = [f"data.train={samples / 'tools_object_args.jsonl'}", f"data.chat_template={template}"]
    assert json.loads(preview(capsys, recipe, *overrides, "--json").out)["kept"] == 4
