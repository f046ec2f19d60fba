import functools
import gc
import itertools
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HOME

import plain
import ranks
import shortcuts
import tiny
import tiny_media
from extended import is_extended
from treadle.kernels import attention_choice, backends, linear
from treadle.models import probe

USER_CODE = Path(__file__).with_name("support") / "user_code.py"
# The files in these folders are short. They run last, so that no worker is left to finish a long one alone.
QUICK_FOLDERS = {"data", "hub", "recipe", "runtime"}
# In transformers 5.17, Falcon's eager attention and SDPA differ on ALiBi, and Granite's hybrid gives no router logits.
NO_ORACLE_IN_OLDEST = r"(test_parity|test_engine|test_paging)\.py.*\[falcon\]|test_families\.py.*\[granitemoehybrid"

transformers.logging.disable_progress_bar()
shortcuts.install()


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses among them
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not QUICK_FOLDERS.isdisjoint(item.nodeid.split("/")))
    for item in items:
        if is_extended(item.nodeid):
            item.add_marker(pytest.mark.extended)
        if tiny.OLDEST and re.search(NO_ORACLE_IN_OLDEST, item.nodeid):
            item.add_marker(pytest.mark.skip(reason="this transformers cannot serve as the oracle"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_sessionfinish():
    ranks.kill_idle_ranks()
    gc.unfreeze()  # or Triton's bindings report leaks


@pytest.fixture(autouse=True)
def _seeded():
    """Seed torch, so that a test's random inputs do not depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _frozen_heap():
    """A run ends with a collection, which would take longer than the run if it had to look at all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def monkeypatch(monkeypatch):
    """Forget the results of probes and self-tests, so that a planted fault meets them and leaves nothing behind."""
    caches = [probe._probe, attention_choice.disagreement, backends._test_variant, linear._self_test]
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    @functools.cache
    def folder(family, **changes):
        out = tmp_path_factory.mktemp("tiny") / family  # not numbered: importers would read llama3 as a family
        out.mkdir()
        if family in tiny_media.FAMILIES:
            return tiny_media.save(family, out, **changes)
        return tiny.save(tiny.build(family, **changes), out)

    return folder


@pytest.fixture(scope="module")
def tiny_model(saved_model, request):
    """The folder of a family's tiny model. It is shared, so leave it as it is."""
    depth = request.node.get_closest_marker("llama_layers")

    def folder(family="llama", **changes):
        if depth and family == "llama":
            changes.setdefault("num_hidden_layers", *depth.args)
        return saved_model(family, **changes)

    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Put treadle's cache into the tests' folder, and leave the hub's where it is. Workers share compiled kernels."""
    own = tmp_path_factory.getbasetemp()
    kernels = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels"
    kernels.mkdir(exist_ok=True)
    cache = tmp_path_factory.mktemp("cache")
    (cache / "treadle").mkdir()
    (cache / "treadle" / "kernels").symlink_to(kernels)
    with mock.patch.dict(os.environ, HF_HOME=HF_HOME, XDG_CACHE_HOME=str(cache)):
        yield


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """A folder of pictures, clips and sounds."""
    return tiny_media.write_files(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def llada2(tmp_path_factory):
    """A tiny LLaDA2 folder, with a tensor for each expert."""
    return tiny.save_llada2(tmp_path_factory.mktemp("llada2"))


@pytest.fixture(scope="module")
def baselines():
    """A place for results that several of a file's tests compare with, such as those of one process."""
    return {}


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
def make_rl(make_recipe):
    """Three synchronous steps of two prompts with three completions each. Rewards are named as in `user_code.py`."""

    def make(model="llama", rewards=("checksum",), rows=None, objective=None, **sections):
        rows = rows or [{"prompt": f"Question {number}{'?' * (number % 5)}", "number": number} for number in range(9)]
        named = [f"{USER_CODE}:{reward}" if isinstance(reward, str) else reward for reward in rewards]
        settings = {
            "name": "grpo",
            "rewards": named,
            "num_generations": 3,
            "max_completion_length": 6,
            "max_staleness": 0,
        }
        sections["batch"] = {"rows": 2, **sections.get("batch", {})}
        return make_recipe(model, rows, objective=settings | {"log_groups": 99} | (objective or {}), **sections)

    return make


@pytest.fixture
def steps():
    """The rows of `make_recipe`'s three steps."""
    rows = tiny.token_rows(15)
    return [rows[:5], rows[5:10], rows[10:]]
