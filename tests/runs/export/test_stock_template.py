"""A safetensors export has its prompting in its chat template, and treadle applies that prompting only once."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import tiny
import treadle
from portable_cases import AGAIN, ANSWER, ASK, AWKWARD, FORMAT, SYSTEM, Oracle
from treadle import hub
from treadle.api.open_model import open_model
from treadle.data.chat.template import CHATML

pytestmark = pytest.mark.llama_layers(1)
TEMPLATE = "{{ motto }} {{ strftime_now('%Y') }}\n" + CHATML
CHAT_ROW = {"messages": [SYSTEM, ASK, ANSWER]}
# The settings of each run, its row, a chat, and the prompt that training gives it.
RUNS = {
    "chat": (
        {"chat_template": TEMPLATE, "template_args": {"motto": AWKWARD}, "system_role": "fold"},
        CHAT_ROW,
        [SYSTEM, ASK, ANSWER, AGAIN],
        f"{AWKWARD} 2026\n<|im_start|>user\n{SYSTEM['content']}\n\n{ASK['content']}<|im_end|>\n"
        f"<|im_start|>assistant\n{ANSWER['content']}<|im_end|>\n"
        f"<|im_start|>user\n{AGAIN['content']}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "format": (
        {"train": {"prompt_format": FORMAT}},
        {"instruction": "Add.", "output": "357"},
        [SYSTEM, AGAIN],
        f"[{SYSTEM['content']}]\nQ {{'a'}} {{other}}: {AGAIN['content']}\n\nA:",
    ),
}


def train(model, data, row, folder):
    rows = str(tiny.write_rows(folder / "rows.jsonl", [row]))
    recipe = {
        "model": {"name": str(model)},
        "data": data | {"train": [{"path": rows, **data.get("train", {})}]},
        "train": {"steps": 1, "precision": "fp32", "device": "cpu"},
        "output": {"dir": str(folder / "run")},
    }
    return treadle.train(recipe).folder / "model"


@pytest.fixture(scope="module")
def exports(tiny_model, tmp_path_factory):
    return {name: train(tiny_model(), *RUNS[name][:2], tmp_path_factory.mktemp(name)) for name in RUNS}


def stock_prompt(folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "return_dict": False}
    return tuple(tokenizer.apply_chat_template(messages, tokenize=each, **options) for each in (False, True))


def loaded_prompt(folder, messages):
    """Return the prompt of the model as `generate` and `serve` load it."""
    with open_model(str(folder), False) as model:
        return Oracle(model.encoder, model.prompting).prompt(messages)


def edited(export, folder, old, new):
    file = shutil.copytree(export, folder / "edited") / "chat_template.jinja"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return file.parent


@pytest.mark.parametrize("name", RUNS)
def test_stock_transformers_and_treadle_give_the_prompt_of_training(name, exports, capsys):
    *_, messages, expected = RUNS[name]
    assert stock_prompt(exports[name], messages)[0] == expected
    assert loaded_prompt(exports[name], messages) == stock_prompt(exports[name], messages)
    assert "edited" not in capsys.readouterr().err


@pytest.mark.parametrize("name", RUNS)
def test_exporting_an_export_changes_no_template(name, exports, tmp_path):
    treadle.export(exports[name], tmp_path / "again", dtype="bf16")
    for file in ("chat_template.jinja", hub.ORIGINAL_TEMPLATES, hub.TEMPLATE_ARGS, hub.PROMPTING):
        assert (tmp_path / "again" / file).read_bytes() == (exports[name] / file).read_bytes()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_from_an_export_has_only_its_own_settings(name, exports, tmp_path):
    second = train(exports[name], {}, CHAT_ROW, tmp_path)
    start = " 2026\n" if name == "chat" else ""
    turns = f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n<|im_start|>user\n{ASK['content']}<|im_end|>\n"
    assert loaded_prompt(second, [SYSTEM, ASK])[0] == f"{start}{turns}<|im_start|>assistant\n"
    assert stock_prompt(second, [SYSTEM, ASK]) == loaded_prompt(second, [SYSTEM, ASK])


def test_an_edited_template_is_used(exports, tmp_path, capsys):
    *_, messages, expected = RUNS["chat"]
    folder = edited(exports["chat"], tmp_path, "{{ motto }}", "Edited: {{ motto }}")
    assert loaded_prompt(folder, messages)[0] == f"Edited: {expected}"
    assert "was edited" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "old", "warning"),
    [
        ("chat", "Say", "takes them from template_args.json and prompting.json"),
        ("format", "A:", "remove `prompt_format` and `raw` from prompting.json"),
    ],
    ids=RUNS,
)
def test_an_edit_that_treadle_overrides_gets_a_warning(name, old, warning, exports, tmp_path, capsys):
    folder = edited(exports[name], tmp_path, old, "Changed")
    assert "Changed" not in loaded_prompt(folder, [ASK])[0]
    assert capsys.readouterr().err.count(warning) == 1

    (folder / hub.PROMPTING).write_text(json.dumps({}))
    (folder / hub.TEMPLATE_ARGS).write_text(json.dumps({}))
    assert "Changed" in loaded_prompt(folder, [ASK])[0]
