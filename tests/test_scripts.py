"""The names of treadle's that benchmarks, scripts, examples and GPU tests use. The suite runs little of that code."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

from treadle.kernels import backends

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "scripts", "examples", "tests/gpu")
PROGRAMS = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))


def imported_names(tree):
    """Return the dotted name behind each local name that an import of treadle binds."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and any(alias.name == "treadle" for alias in node.names):
            names["treadle"] = "treadle"
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "treadle":
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def used_names(source):
    """Yield the dotted names of imports, their attributes and patch targets, also in programs held in strings."""
    tree = ast.parse(source)
    imported = imported_names(tree)
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)) if re.search(r"^(import|from) treadle\b", text, re.M):
                yield from used_names(text)
                continue
            case ast.Call(function, [owner, ast.Constant(str(attribute)), *_]):
                if not re.search(r"(setattr|patch\.object|watch)$", ast.unparse(function)):
                    continue
            case ast.Attribute(owner, attribute):
                pass
            case _:
                continue
        first, *rest = ast.unparse(owner).split(".")
        if first in imported and all(part.isidentifier() for part in rest):
            yield ".".join([imported[first], *rest, attribute])


def missing_names(source):
    missing = set()
    for name in used_names(source):
        try:
            pkgutil.resolve_name(name)
        except AttributeError:
            missing.add(name)
    return missing


def test_every_name_exists():
    missing = {str(path.relative_to(ROOT)): missing_names(path.read_text()) for path in PROGRAMS}
    assert len(missing) > 30
    assert {path: names for path, names in missing.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("def main():\n    from treadle.training.gone import Run", "treadle.training.gone.Run"),
        ("import treadle\ntreadle.Trainer.gone()", "treadle.Trainer.gone"),
        ("from treadle.training import rank\nmock.patch.object(rank, 'gone')", "treadle.training.rank.gone"),
        ("PROGRAM = '''\nimport treadle\nwatch(treadle.Trainer, 'gone')'''", "treadle.Trainer.gone"),
    ],
)
def test_a_missing_name_is_found(source, name):
    assert missing_names(source) == {name}


@pytest.mark.parametrize("slot", backends.BACKENDS)
def test_every_kernel_back_end_is_where_the_table_says(slot):
    """The files are only parsed, since some import a library that needs an accelerator."""
    for target in backends.BACKENDS[slot].values():
        module, _, name = target.partition(":")
        path = Path(backends.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
        defined = {getattr(node, "name", None) for node in ast.parse(path.read_text()).body}
        assert (name or slot) in defined, target


def test_every_path_in_a_shell_script_exists():
    scripts = [ROOT / ".ci/run", *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.sh"))]
    pattern = r"\b(?:tests|benchmarks|scripts|docs)/[\w/.-]*\w|\bexamples/[\w/-]+\.(?:py|yaml)"
    paths = {path for script in scripts for path in re.findall(pattern, script.read_text())}
    assert "docs/vllm.md" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
