"""Real processes for the ranks. They are forked from one server that has done the slow imports."""

import contextlib
import gc
import io
import itertools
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
from treadle.parallel.launch import cluster

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ranks", "warm", "pytest"])


class Rank:
    """A process that takes one call after another, each as a rank of a new process group."""

    def __init__(self):
        start_server()
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


_idle_ranks = defaultdict(list)  # by the name of their pool


def start_server():
    """Start the fork server, unless it is running. This does not wait for its imports."""
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):  # the server is not given sys.path
        forkserver.ensure_running()


def kill_idle_ranks():
    for idle in _idle_ranks.values():
        while idle:
            idle.pop().kill()


def run(count, work, *arguments, timeout=120, reuse=False, pool="plain"):
    """Call `work(*arguments)` as each of `count` ranks. Return their results, or the TreadleErrors they raised.

    The processes are used again by later calls, since a process's first run takes several times as long as its next.
    A test file's own function (see `call`) may plant a fault, so it gets new ones, unless `reuse` is set.
    No process is kept after an error. Work that changes its process for good names a `pool` of its own.
    """
    reuse = reuse or work is not call
    idle = _idle_ranks[pool] if reuse else []
    ranks = [idle.pop(0) if idle else Rank() for _ in range(count)]
    reusable = False
    try:
        with tempfile.TemporaryDirectory() as folder:
            for number, rank in enumerate(ranks):
                place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
                env = {name: str(value) for name, value in place.items()} | {"TREADLE_STORE": f"{folder}/store"}
                rank.pipe.send((os.environ | env, Path.cwd(), work, arguments))
            results = _collect(ranks, timeout)
        reusable = reuse and not any(isinstance(result, Exception) for result in results)
        return results
    finally:
        if reusable:
            idle[:0] = ranks
        else:
            for rank in ranks:
                rank.kill()


def _collect(ranks, timeout):
    waiting = {rank.pipe: number for number, rank in enumerate(ranks)}
    results = [None] * len(ranks)
    while waiting:
        ready = wait(list(waiting), timeout=timeout)
        assert ready, f"ranks {list(waiting.values())} hang"
        for pipe in ready:
            failure, result = pipe.recv()
            assert failure is None, failure
            results[waiting.pop(pipe)] = result
    return results


def _serve(pipe):
    torch.set_num_threads(1)
    while True:
        try:
            env, directory, work, arguments = pipe.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(env)
        os.chdir(directory)
        cluster._runs = itertools.count()  # ranks meet under the number of their run, and some have had more runs
        try:
            pipe.send((None, work(*arguments)))
        except treadle.TreadleError as error:
            pipe.send((None, error))
        except BaseException:
            pipe.send((f"rank {env['RANK']}: {traceback.format_exc()}", None))
        gc.collect()
        gc.freeze()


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

    with mock.patch.object(rank, "train_steps", watched):
        treadle.train(recipe)
    return dict(seen)


def train(count, recipe, work=treadle.train):
    """Train on `count` ranks, and return what `work` returns on each. An error on one of them is raised."""
    results = run(count, work, recipe)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def quietly(work, *arguments):
    """Call `work(*arguments)` without its output and its warnings."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return work(*arguments)


def train_each(recipes):
    return [treadle.train(recipe).folder for recipe in recipes]


def call(path, name, *arguments):
    """Call a function of a test file, which a rank cannot import by name."""
    return runpy.run_path(path)[name](*arguments)
