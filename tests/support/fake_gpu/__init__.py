"""A fake GPU: a `cuda` device in a CPU build of torch, on which treadle takes its CUDA path with models of real size.

Its tensors are plain ones, so autograd, autocast, FSDP, streams and pinned memory work as they do on a GPU. Nothing is
computed in floating point. It refuses mixed devices, and records read-backs, launches and memory.

    model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=2)
    first, second = fake_gpu.train({"model": {"name": model}}, [fake_gpu.token_rows([4096] * 4)] * 2)
    second.peak, second.read_backs, second.launches

The device cannot be removed from a process, so it lives in one of its own. For anything but plain steps, `call` runs a
function there, which may use `fake_gpu.training` and `fake_gpu.record`.

Code that branches on floats, such as a probe or some towers, cannot run on it.
It does not know the memory that a kernel allocates inside itself, the caching allocator's spare blocks, or NCCL's.
"""

import functools
import inspect
import json
import random
from pathlib import Path

import pytest

import ranks
import tiny
from fake_gpu import driver, runtime, training
from fake_gpu.runtime import H100, Card

__all__ = ["H100", "Card", "call", "model_folder", "token_rows", "train"]

CONFIGS = Path(__file__).parents[3] / "examples" / "cluster" / "configs"


def train(recipe, steps, card=H100, rank=0, world=1, traces=True):
    """Take a step on each list of rows, as one rank of `world`, and return a `training.StepRecord` for each.

    Without `traces` the planner estimates by formula, which saves most of the time if the plan does not matter.
    """
    return call(training.take_steps, recipe, steps, card, rank, world, traces)


def call(function, *arguments):
    """Call a module-level function in the process that has the fake GPU, and return its result.

    Later calls use the same process, so the function must undo what it patches.
    """
    if reason := driver.unsupported_reason():
        pytest.skip(reason)
    if function.__module__.startswith("fake_gpu"):
        work = (function, *arguments)
    else:
        work = (ranks.call, inspect.getfile(function), function.__name__, *arguments)
    (result,) = ranks.run(1, _on_fake_gpu, *work, timeout=600, pool="fake GPU")
    if isinstance(result, Exception):
        raise result
    return result


def _on_fake_gpu(function, *arguments):
    _install_once()
    runtime.use_card(H100)
    return function(*arguments)


_install_once = functools.cache(runtime.install)


def model_folder(parent, config, **changes):
    """Write a model's config and a tokenizer into a new folder of `parent`, and return that folder's name.

    `config` is a dictionary, or the name of a folder in examples/cluster/configs.
    """
    if isinstance(config, str):
        config = json.loads((CONFIGS / config / "config.json").read_text())
    folder = Path(parent) / f"model-{len(list(Path(parent).iterdir()))}"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    tiny.tokenizer(mask_token="<|mask|>").save_pretrained(folder)
    return str(folder)


def token_rows(lengths, prompt=1):
    """Return a tokenised row of each length. All but its first `prompt` tokens are trained."""
    draw = random.Random(0)
    rows = [draw.choices(range(3, tiny.VOCABULARY), k=length) for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids in rows]
