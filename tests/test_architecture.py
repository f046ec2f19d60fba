"""The tour of the code names only what exists, and the source keeps the rules that no linter knows."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/treadle"
QUOTED = re.findall(r"`([^`\n]+)`", (ROOT / "docs/architecture.md").read_text())


def test_its_paths_exist():
    paths = [words.split()[0] for words in QUOTED if "/" in words]
    assert len(paths) > 50
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_its_names_are_in_the_source():
    source = set(re.findall(r"\w+", " ".join(file.read_text() for file in PACKAGE.rglob("*.py"))))
    names = {name for words in QUOTED if re.fullmatch(r"[\w.()]+", words) for name in re.findall(r"\w+", words)}
    assert len(names) > 30
    assert names - source == set()


def test_it_lists_every_package():
    assert {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")} <= set(QUOTED)


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as in Debian 12, Python matches `(?:...)*+` wrongly. `(?>(?:...)*)` means the same."""
    assert [file.name for file in PACKAGE.rglob("*.py") if re.search(r"(?<!\\)\)[*+?]\+", file.read_text())] == []
