"""No layer outside the objectives' own asks which objective is running."""

import ast
from pathlib import Path

import pytest

import treadle
from treadle.objectives.build import BUILT_IN
from treadle.recipe.objectives.registry import OBJECTIVES
from treadle.recipe.objectives.section import ObjectiveSection

PACKAGE = Path(treadle.__file__).parent
MAY_ASK = (
    "objectives/",
    "recipe/objectives/",
    "recipe/importers/",  # other trainers' recipes name their methods
    "runs/checkpoint/format1.py",  # what old run folders meant
    "verification/objective_table.py",  # oracles share no code with the objectives
)
DEFAULT_OBJECTIVE = ("recipe/settings.py", "SftSettings")
NAMES = OBJECTIVES.keys() - {"custom"}  # which is also a word of other libraries
OWN_CLASSES = {cls.__name__ for cls in (*OBJECTIVES.values(), *BUILT_IN.values())} | {"Noise"}
OWN_KEYS = {key for section in OBJECTIVES.values() for key in section.model_fields} - set(ObjectiveSection.model_fields)


def is_objective(node):
    """Whether an expression is `objective`, `x.objective` or `x["objective"]`."""
    return ast.unparse(node).endswith(("objective", "['objective']"))


def is_its_name(node):
    return ast.unparse(node).endswith(("objective.name", "['objective']['name']"))


def texts(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}


def asks(node):
    """Whether one node of the syntax tree tells objectives apart."""
    match node:
        case ast.Compare(left=left, ops=[operator, *_], comparators=others):
            sides = [left, *others]
            looks_for_reward = isinstance(operator, ast.In | ast.NotIn) and texts(left) == {"reward"}
            named = any(is_its_name(side) or texts(side) & NAMES for side in sides)
            return named or (looks_for_reward and ast.unparse(others[0]).endswith("metrics"))
        case ast.Match(subject=subject):
            return is_objective(subject) or is_its_name(subject)
        case ast.Subscript(slice=key):
            return is_its_name(key)
        case ast.Call(func=ast.Name(id="isinstance" | "getattr" | "hasattr" | "type"), args=[first, *_]):
            return is_objective(first)
        case ast.Attribute(value=owner, attr=key) if is_objective(owner):
            return key in OWN_KEYS - {"reference"}  # which is also a method of `Objective`
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return name in OWN_CLASSES or name == "noise"
    return False


def questions(source):
    return [node for node in ast.walk(ast.parse(source)) if asks(node)]


def test_no_other_layer_asks():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        for node in [] if name.startswith(MAY_ASK) else questions(path.read_text()):
            if (name, ast.unparse(node)) != DEFAULT_OBJECTIVE:
                found.append(f"{name}:{node.lineno}: {ast.unparse(node)[:80]}")
    assert not found, "Declare it on ObjectiveSection, or give Objective a hook:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "recipe.objective.name == chosen",
        "name in ('dpo', 'kto')",
        "TABLE[recipe.objective.name]",
        "saved['objective']['name'] != other",
        "isinstance(recipe.objective, kind)",
        "getattr(recipe.objective, 'cache_reference', False)",
        "recipe.objective.block_size",
        "match recipe.objective:\n case _: pass",
        "from treadle.recipe.objectives.grpo import GrpoSettings",
        "if data.noise: pass",
        "'reward' in step.metrics",
    ],
)
def test_each_way_of_asking_is_found(source):
    assert questions(source)


def test_showing_the_name_and_reading_a_declaration_are_allowed():
    assert not questions("say(f'{recipe.objective.name} has no sampler') if not recipe.objective.sampling else None")
