"""Real processes for the ranks. They are forked from one server that has done the slow imports."""

import multiprocessing
import os
import runpy
import tempfile
import traceback
from collections import defaultdict
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

import treadle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ranks", "warm", "pytest"])


def run(count, work, *arguments, timeout=120):
    """Call `work(*arguments)` as each of `count` ranks. Returns their results, or the TreadleErrors they raised."""
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):  # the server is not given sys.path
        forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        pipes = [CONTEXT.Pipe(duplex=False) for _ in range(count)]
        processes = [
            CONTEXT.Process(target=_rank, args=(rank, count, folder, pipe, work, arguments))
            for rank, (_, pipe) in enumerate(pipes)
        ]
        try:
            for process, (_, pipe) in zip(processes, pipes, strict=True):
                process.start()
                pipe.close()
            waiting, results = {pipe: rank for rank, (pipe, _) in enumerate(pipes)}, {}
            while waiting:
                ready = wait(list(waiting), timeout=timeout)
                assert ready, f"ranks {list(waiting.values())} hang"
                for pipe in ready:
                    failure, results[waiting.pop(pipe)] = pipe.recv()
                    assert failure is None, failure
            return [results[rank] for rank in range(count)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, count, folder, pipe, work, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({name: str(value) for name, value in place.items()}, TREADLE_STORE=f"{folder}/store")
    torch.set_num_threads(1)
    try:
        pipe.send((None, work(*arguments)))
    except treadle.TreadleError as error:
        pipe.send((None, error))
    except BaseException:
        pipe.send((f"rank {rank}: {traceback.format_exc()}", None))


def observed(recipe):
    """Train, and return the shape of the first input of each call of each class of module that has weights."""
    seen = defaultdict(list)

    def note(module, inputs):
        if inputs and torch.is_tensor(inputs[0]) and next(module.parameters(), None) is not None:
            seen[type(module).__name__.removeprefix("FSDP")].append(tuple(inputs[0].shape))

    from treadle.training import rank

    loop = rank.train_steps

    def watched(run):  # from here on, so that the probe's passes are left out
        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            loop(run)

    rank.train_steps = watched
    treadle.train(recipe)
    return dict(seen)


def train(count, recipe):
    results = run(count, observed, recipe)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def train_each(recipes):
    return [treadle.train(recipe).folder for recipe in recipes]


def call(path, name, *arguments):
    """A function of a test file, which a rank cannot import by name."""
    return runpy.run_path(path)[name](*arguments)
