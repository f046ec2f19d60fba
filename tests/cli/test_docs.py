"""The manual's commands and links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import tiny
import tiny_media
import treadle
from treadle.cli import app

pytestmark = pytest.mark.llama_layers(1)

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The other pages need a cluster, a server or real weights.
RUNNABLE = ("README", "evaluation", "exports", "recipe", "reports", "runs", "start")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    return [shlex.split(found, comments=True) for found in re.findall(r"(?:^|&& |-m )treadle ([^>\n]*)", block, re.M)]


@pytest.fixture
def workplace(tmp_path, tiny_model, monkeypatch):
    """The files that the manual speaks of. A folder wins over a hub name, so the model is a tiny one."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), MODEL)
    for name in ("train.jsonl", "eval.jsonl"):
        tiny.write_rows(tmp_path / name, [tiny_media.row("Name a fibre.", fibre) for fibre in ("Flax.", "Wool.")])
    Path("recipe.yaml").write_text(blocks(PAGES[0], "yaml")[0])
    Path("theirs.yaml").write_text(
        f"base_model: {MODEL}\nlearning_rate: 0.0001\ndatasets: [{{path: train.jsonl, type: chat_template}}]"
    )


@pytest.mark.parametrize(
    "block",
    [block for page in PAGES if page.stem in RUNNABLE for block in blocks(page) if commands(block)],
    ids=lambda block: " ".join(commands(block)[0][:2]),
)
def test_the_commands_run(block, workplace):
    for run in re.findall(r"runs/(?!first)\w+", block):
        treadle.train("recipe.yaml", ["lora={}", f"output.dir={run}"])
    if "treadle init" in block:
        Path("recipe.yaml").unlink()
    for words in commands(block):
        done = CliRunner().invoke(app, words, input="Hello\n", catch_exceptions=False)
        assert done.exit_code == 0, done.output


def test_the_other_commands_have_real_options_and_keys(workplace):
    known = typer.main.get_command(app).commands
    found = [words for page in PAGES for block in blocks(page) for words in commands(block)]
    for name, *words in found:
        given = known[name].make_context(name, list(words)).params
        if words and words[0].startswith("examples/"):
            treadle.load_recipe(ROOT / words[0], given["overrides"] or ())
    assert len(found) > 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / path if path else page).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
