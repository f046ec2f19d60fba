"""One of several real ranks runs out of memory, while the others are inside a collective."""

import json
import os
import re
import socket
import sys

import pytest

import forked
import plain
import treadle
from memory_budget import MemoryBudget, around_the_loop
from treadle.parallel.launch.cluster import on_loopback
from treadle.runtime.errors import MEMORY_ADVICE

pytestmark = pytest.mark.llama_layers(2)

# Step 2 has five times the tokens of step 1.
ROWS = [{"input_ids": [3 + (7 * row + i * i) % 250 for i in range(20 if row < 8 else 100)]} for row in range(24)]
LIMIT = 2.3e6  # bytes: enough for step 1 or half of step 2, and not for all of it


def plant(limit):
    around_the_loop(setattr, MemoryBudget(limit), rank=1)


@pytest.fixture
def job(make_recipe):
    return lambda **sections: make_recipe(rows=ROWS, batch={"rows": 8}, **sections)


@pytest.fixture
def unbroken(job, baselines):
    if not baselines:
        baselines["history"] = plain.history(treadle.train(job()).folder)
    return baselines["history"]


def run_command(recipe, tmp_path, limit, *command, **options):
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(recipe))
    process = forked.Command(*(command or ["train"]), path, before=(__file__, "plant", limit), **options)
    printed, errors = process.communicate(timeout=240)
    return process.returncode, printed, errors


@pytest.mark.parametrize(
    ("layout", "limit"),
    [
        ({"shard": 2}, LIMIT),
        pytest.param({"pipeline": 2}, 0.9e6, marks=pytest.mark.extended),
        *(pytest.param({name: 2}, 1.6e6, marks=pytest.mark.extended) for name in ("replicate", "tensor", "sequence")),
    ],
    ids=str,
)
def test_the_launcher_starts_the_ranks_again_with_leaner_settings(layout, limit, job, unbroken, tmp_path):
    recipe = job(parallel=layout)
    status, printed, errors = run_command(recipe, tmp_path, limit)
    assert status == 0, errors
    assert re.match(r"treadle: Step 2 ran out of memory on rank 1 \(CUDA.*packs of up to \d+ tokens", errors)
    assert "Traceback" not in errors
    assert printed.count("step 1/3") == 1
    assert "warning: step 2 ran out of memory on rank 1" in printed
    metrics = plain.metrics(recipe["output"]["dir"])
    assert [row.get("memory/retries") for row in metrics] == [None, len(errors.splitlines()), None]
    plain.assert_same(plain.history(recipe["output"]["dir"]), unbroken)


def test_with_nothing_left_to_try_the_ranks_end_with_the_error(job, tmp_path):
    recipe = job(parallel={"shard": 2}, train={"recompute": "full"}) | {"batch": {"rows": 2}}
    status, _, errors = run_command(recipe, tmp_path, 1e5)
    first, last = errors.splitlines()
    assert (status, "recompute tiled" in first, MEMORY_ADVICE in last) == (1, True, True)


@pytest.mark.extended
def test_torchruns_restart_has_the_leaner_settings(job, unbroken, tmp_path):
    recipe = job(parallel={"shard": 2})
    script = tmp_path / "job.py"
    script.write_text("import sys, treadle\ntreadle.train(sys.argv[1])\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"--nproc-per-node 2 --max-restarts 2 --master-addr 127.0.0.1 --master-port {port} --start-method fork"
    options = {"module": "torch.distributed.run", "env": on_loopback()}
    status, printed, errors = run_command(recipe, tmp_path, LIMIT, *torchrun.split(), "--run-path", script, **options)
    assert status == 0, errors
    assert "warning: step 2 ran out of memory on rank 1" in printed
    plain.assert_same(plain.history(recipe["output"]["dir"]), unbroken)


@pytest.mark.extended
def test_slurms_tasks_end_with_advice_and_the_same_command_goes_on(job, unbroken, tmp_path):
    recipe = job()
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(recipe))

    def submit(step):
        task = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "JOB_ID": os.getpid(), "STEP_ID": step}
        places = [task | {"PROCID": index, "LOCALID": index} for index in range(2)]
        envs = [{f"SLURM_{name}": str(value) for name, value in place.items()} for place in places]
        tasks = [forked.Command("train", path, env=env, before=(__file__, "plant", LIMIT)) for env in envs]
        errors = [task.communicate(timeout=240)[1] for task in tasks]
        return [task.returncode for task in tasks], errors[1]

    statuses, errors = submit(0)
    assert (statuses, "Run the same command again" in errors) == ([1, 1], True)
    assert submit(1) == ([0, 0], "")
    plain.assert_same(plain.history(recipe["output"]["dir"]), unbroken)


def own_loop(recipe):
    """Take step 2, and return its loss, or the errors of it and of the next call."""
    with treadle.Trainer(recipe) as trainer, MemoryBudget(LIMIT if trainer.rank == 1 else float("inf")):
        try:
            return trainer.forward_backward(ROWS[8:16])["loss"]
        except treadle.TreadleError as error:
            first = str(error)
        except RuntimeError:  # gloo's, once the other rank has gone
            os._exit(0)
        with pytest.raises(treadle.TreadleError) as second:
            trainer.forward_backward(ROWS[:8])
    return first, str(second.value)


def test_a_trainer_ends_without_waiting_for_its_peers_and_its_next_start_is_leaner(job, tmp_path):
    recipe = job(parallel={"shard": 2})
    script = tmp_path / "own_loop.py"
    script.write_text(f"import ranks\nprint(ranks.call({__file__!r}, 'own_loop', {recipe!r}), flush=True)\n")

    def start(number):
        place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TREADLE_STORE": str(tmp_path / f"store-{number}")}
        env = [place | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        before = (__file__, "import_from", str(tmp_path))
        processes = [forked.Command(module="own_loop", env=own, before=before) for own in env]
        return [process.communicate(timeout=120)[0].splitlines()[-1] for process in reversed(processes)]

    assert re.search("Step 1 ran out of memory on rank 1.*must start again.*Run your script again", start(1)[0])
    with treadle.Trainer(job()) as trainer:
        expected = trainer.forward_backward(ROWS[8:16])["loss"]
    assert list(map(float, start(2))) == pytest.approx([expected] * 2, rel=1e-5)


def import_from(folder):
    sys.path.insert(0, folder)
