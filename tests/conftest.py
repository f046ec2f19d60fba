import functools
import itertools

import pytest
import torch
import transformers

import plain
import tiny

transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a family's tiny model. It is shared, so leave it as it is."""

    @functools.cache
    def folder(family="llama", **changes):
        return tiny.save(tiny.build(family, **changes), tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture
def make_recipe(tiny_model, tmp_path):
    """Three fp32 steps of five rows in file order, each saved, in a new run folder. Sections are merged in."""
    numbers = itertools.count()

    def make(model="llama", rows=None, **sections):
        number = next(numbers)
        recipe = {
            "model": {"name": str(tiny_model(model) if isinstance(model, str) else model)},
            "data": {
                "train": str(tiny.write_rows(tmp_path / f"rows-{number}.jsonl", rows or tiny.token_rows(15))),
                "shuffle": False,
            },
            "optimizer": plain.ADAM,
            "batch": {"rows": 5},
            "train": {"steps": 3, "precision": "fp32", "device": "cpu"},
            "output": {"dir": str(tmp_path / f"run-{number}"), "save_every": 1, "keep": None},
        }
        return recipe | {name: recipe.get(name, {}) | values for name, values in sections.items()}

    return make


@pytest.fixture
def steps():
    """The rows of `make_recipe`'s three steps."""
    rows = tiny.token_rows(15)
    return [rows[:5], rows[5:10], rows[10:]]
