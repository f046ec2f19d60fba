"""The real command, in real processes: its own launcher, torchrun and Slurm's variables."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import forked
import plain
import ranks
import treadle
from treadle.objectives.sft import Sft
from treadle.parallel import devices
from treadle.parallel.launch import launcher
from treadle.parallel.launch.cluster import Place, find_place, first_host, on_loopback, process_group
from treadle.parallel.launch.places import count_processes
from treadle.parallel.launch.slurm import Offer, places_for
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime.errors import MEMORY_ADVICE

pytestmark = pytest.mark.llama_layers(2)


@pytest.fixture
def spawn(tmp_path):
    started = []

    def spawn(recipe, *command, **options):
        path = tmp_path / f"recipe-{len(started)}.yaml"
        path.write_text(json.dumps(recipe))
        started.append(forked.Command(*(command or ["train"]), path, **options))
        return started[-1]

    yield spawn
    for command in started:
        command.kill()


def once_training(command):
    for line in command.stdout:
        if line.startswith("step 2/"):
            return
    pytest.fail(command.stderr.read())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def endless(make_recipe):
    return make_recipe(parallel={"shard": 2}, train={"steps": 10**6}, output={"save_every": None})


def test_the_command_starts_its_ranks_on_loopback_and_sigterm_saves(make_recipe, tmp_path):
    """Here nothing is forked."""
    (path := tmp_path / "job.yaml").write_text(json.dumps(recipe := endless(make_recipe)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-m", "treadle", "train", path], **pipes) as process:
        try:
            once_training(process)
            children = process.children()
            addresses = {link.laddr.ip for each in (process, *children) for link in each.net_connections()}
            assert (len(children), addresses) == (2, {"127.0.0.1"})
            process.terminate()
            _, errors = process.communicate(timeout=30)
        finally:
            forked.send(signal.SIGKILL, forked.family(process))
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.count("is saved") == 1
    forked.wait_until_gone(children)

    run = recipe["output"]["dir"]
    steps = len(plain.metrics(run))
    assert [path.name for path in Path(run, "checkpoints").iterdir()] == [f"step-{steps}"]
    resumed = treadle.train(recipe, ["parallel.shard=1", f"train.steps={steps + 1}"]).metrics
    expected = treadle.train(make_recipe(train={"steps": steps + 1})).metrics
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in expected], rel=1e-5)


def test_a_killed_rank_ends_the_others_and_is_named(spawn, make_recipe):
    once_training(command := spawn(endless(make_recipe)))
    (children := command.ranks())[1].kill()
    _, errors = command.communicate(timeout=30)
    assert command.returncode == 1
    assert errors.startswith("treadle: Rank 1 was killed by SIGKILL.") and errors.endswith(f"{MEMORY_ADVICE}\n")
    forked.wait_until_gone(children)


def test_ranks_do_not_outlive_a_killed_launcher(spawn, make_recipe):
    once_training(command := spawn(endless(make_recipe)))
    children = command.ranks()
    command.process.kill()
    assert len(children) == 2
    forked.wait_until_gone(children)


def plant(fault, rank, marks, times):
    """It strikes in the second step that this rank takes, in the first `times` starts."""
    terms, calls = Sft.terms, []

    def stuck():
        time.sleep(600)

    def hooked(self, pack, head):
        calls.append(None)
        if len(calls) == 2 and os.environ["RANK"] == str(rank) and (count := len(list(marks.glob("mark-*")))) < times:
            (marks / f"mark-{count}").touch()
            {"kill": lambda: signal.raise_signal(signal.SIGKILL), "raise": lambda: 1 / 0, "hang": stuck}[fault]()
        return terms(self, pack, head)

    Sft.terms = hooked


def test_an_error_on_one_rank_is_printed_once(spawn, make_recipe, tmp_path):
    command = spawn(endless(make_recipe), before=(__file__, "plant", "raise", 1, tmp_path, 1))
    _, errors = command.communicate(timeout=60)
    assert (command.returncode, errors.count("Traceback"), errors.count("ZeroDivisionError")) == (1, 1, 1)
    assert errors.startswith("treadle: Rank 1 failed:")


@pytest.mark.parametrize(
    ("fault", "sections", "message"),
    [
        ("kill", {}, "Rank 0 was killed by SIGKILL"),
        ("hang", {"recovery": {"restarts": 1, "step_timeout": 4}}, "rank 0: stuck (parallel/test_launch.py:"),
        ("hang", {"parallel": {"shard": 2, "timeout": 4}}, "Rank 0 hung"),
    ],
)
def test_a_restart_ends_with_the_unbroken_run(fault, sections, message, spawn, make_recipe, tmp_path):
    recipe = make_recipe(**{"recovery": {"restarts": 1}} | sections)
    command = spawn(recipe, before=(__file__, "plant", fault, 0, tmp_path, 1))
    _, errors = command.communicate(timeout=120)
    assert (command.returncode, message in errors, errors.count("restart 1 of 1")) == (0, True, 1), errors
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.history(treadle.train(make_recipe()).folder))


def test_restarts_are_counted_and_bad_input_gets_none(spawn, make_recipe, tmp_path):
    recipe = make_recipe(recovery={"restarts": 2}, train={"steps": 5})
    command = spawn(recipe, before=(__file__, "plant", "raise", 0, tmp_path, 9))
    _, errors = command.communicate(timeout=120)
    assert (command.returncode, errors.count("Starting again"), len(list(tmp_path.glob("mark-*")))) == (1, 2, 3)
    command = spawn(make_recipe(rows=[{"input_ids": [5, 999]}], recovery={"restarts": 2}))
    assert ("Starting again" in command.communicate(timeout=120)[1], command.returncode) == (False, 2)


def test_a_second_run_is_turned_away_and_the_first_goes_on(spawn, make_recipe):
    once_training(first := spawn(recipe := endless(make_recipe) | {"parallel": {}}))
    second = spawn(recipe)
    assert ("another run is using" in second.communicate(timeout=60)[1], second.returncode) == (True, 2)
    first.process.terminate()
    assert "is saved" in first.communicate(timeout=30)[1]
    steps = [row["step"] for row in plain.metrics(recipe["output"]["dir"])]
    assert steps == list(range(1, len(steps) + 1))


def test_bad_input_that_the_ranks_find_is_one_message_with_status_2(spawn, make_recipe):
    process = spawn(make_recipe(rows=[{"input_ids": [5, 999]}], parallel={"processes": 2}))
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, len(errors.strip().splitlines())) == (2, 1)
    assert "row 1" in errors


def assert_single_process_run(processes, recipe, make_recipe):
    outputs = [process.communicate(timeout=180) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    assert sum(out.count("step 3/3") for out, _ in outputs) == 1
    plain.assert_same(plain.history(recipe["output"]["dir"]), plain.history(treadle.train(make_recipe()).folder))


def test_two_torchrun_agents_give_the_single_process_run(spawn, make_recipe, tmp_path):
    recipe, port = make_recipe(parallel={"replicate": 2, "shard": 2}), free_port()
    (script := tmp_path / "job.py").write_text("import sys, treadle\ntreadle.train(sys.argv[1])\n")
    torchrun = f"--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --start-method fork"
    options = {"module": "torch.distributed.run", "env": on_loopback()}
    agents = [spawn(recipe, *torchrun.split(), "--node-rank", n, "--run-path", script, **options) for n in range(2)]
    assert_single_process_run(agents, recipe, make_recipe)


def test_two_slurm_tasks_give_the_single_process_run(spawn, make_recipe):
    recipe = make_recipe()
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    step |= {"SLURM_LOCALID": "0", "MASTER_PORT": free_port(), **on_loopback()}
    assert_single_process_run(
        [spawn(recipe, env=step | {"SLURM_PROCID": str(n)}) for n in range(2)], recipe, make_recipe
    )


def slurm_task(index, count, nodes=1, **more):
    """The variables of a task. Its job's number is this process's, so that tests do not meet each other."""
    variables = {"STEP_NUM_TASKS": count, "STEP_NUM_NODES": nodes, "STEP_NODELIST": f"127.0.0.[1-{nodes}]"}
    variables |= {"JOB_ID": os.getpid(), "STEP_ID": 0, "PROCID": index, "LOCALID": index % (count // nodes), **more}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def test_slurm_tasks_on_one_node_listen_on_loopback_at_a_free_port(spawn, make_recipe):
    recipe = endless(make_recipe)
    tasks = [spawn(recipe, env=slurm_task(index, 2)) for index in range(2)]
    once_training(tasks[0])
    links = [link for task in tasks for link in task.process.net_connections()]
    assert {link.laddr.ip.removeprefix("::ffff:") for link in links} == {"127.0.0.1"}
    assert 20000 + os.getpid() % 10000 not in {link.laddr.port for link in links}
    forked.send(signal.SIGTERM, [task.process for task in tasks])
    assert [task.wait(timeout=60) for task in tasks] == [128 + signal.SIGTERM] * 2


def test_one_slurm_task_a_node_starts_that_nodes_ranks(spawn, make_recipe):
    recipe = make_recipe(parallel={"processes": 4})
    meeting = {"MASTER_PORT": free_port(), **on_loopback()}
    tasks = [spawn(recipe, env=slurm_task(index, 2, nodes=2) | meeting) for index in range(2)]
    assert_single_process_run(tasks, recipe, make_recipe)
    assert len(list(Path(recipe["output"]["dir"], "checkpoints/step-3").glob("rank-*.safetensors"))) == 4


def test_in_the_shell_of_srun_pty_a_run_waits_for_nobody(spawn, make_recipe):
    shell = slurm_task(0, 8, PTY_PORT=40000, TASK_PID=os.getpid())
    command = spawn(make_recipe(train={"steps": 1}), env=shell)
    assert "step 1/1" in command.communicate(timeout=60)[0]


def test_the_tasks_of_an_srun_in_that_shell_still_meet():
    assert find_place(slurm_task(0, 8, PTY_PORT=40000, TASK_PID=os.getpid())).world == 8
    assert find_place(slurm_task(3, 8, PTY_PORT=40000)).world == 8


@pytest.mark.parametrize(
    ("offers", "sizes", "local_ranks"),
    [
        ([(0, 8, False), (1, 8, False)], {}, [range(8), range(8)]),  # one task a node
        ([(0, 8, False), (1, 4, False)], {}, [range(8), range(4)]),
        ([(0, 2, False), (0, 2, False)], {}, [[0], [1]]),  # one for each GPU
        ([(0, 1, True), (0, 1, True)], {}, [[0], [1]]),
        ([(0, 4, False), (0, 4, False)], {}, [[0, 1], [2, 3]]),
        ([(0, 2, True), (0, 2, True)], {}, [[0, 1], [2, 3]]),  # --gpus-per-task=2
        ([(0, 8, False), (1, 8, False)], {"processes": 2}, [[0], [0]]),
    ],
)
def test_slurm_tasks_use_the_gpus_that_they_were_given(offers, sizes, local_ranks):
    offers = [Offer(*offer) for offer in offers]
    tasks = [places_for(index, offers, ParallelSettings(**sizes), "cuda", "") for index in range(2)]
    assert [[place.local_rank for place in task] for task in tasks] == list(map(list, local_ranks))
    places = [place for task in tasks for place in task]
    assert [(place.rank, place.world) for place in places] == [(rank, len(places)) for rank in range(len(places))]


def test_a_layout_that_slurms_devices_cannot_hold_is_refused():
    settings, offers = ParallelSettings(shard=4), [Offer(node, 1, False) for node in range(4)]
    with pytest.raises(treadle.InputError, match=r"parallel\.processes: .*2 tasks, with 2 devices.*--ntasks=4"):
        places_for(0, offers[:2], settings, "cuda", "")
    assert places_for(0, offers, settings, "cuda", "")[0].world == 4
    assert places_for(0, offers[:2], ParallelSettings(), "cuda", "")[0].world == 2


def save_slowly_beside_a_failure(mark):
    def work(job):
        if os.environ["RANK"] == "0":
            while not list(Path(os.environ["TREADLE_STORE"]).parent.glob("*.saving")):
                time.sleep(0.01)
            raise treadle.InputError("a bad row")
        with launcher.saving():
            time.sleep(1)
            mark.touch()

    forked._run = lambda module, arguments, env: os.environ.update(env) or launcher.serve(work)
    launcher._start, launcher.GRACE = forked.Rank, 0.2
    launcher.launch("", "", [Place(rank, 2, rank, 2) for rank in range(2)])


def test_a_rank_that_is_saving_outlives_anothers_failure(tmp_path):
    (error,) = ranks.run(1, ranks.call, __file__, "save_slowly_beside_a_failure", tmp_path / "saved")
    assert (str(error), (tmp_path / "saved").exists()) == ("a bad row", True)


def train_without_the_file_on_rank_1(recipe):
    return treadle.train(recipe, ["data.train=absent.jsonl"] * int(os.environ["RANK"]))


def test_bad_input_on_one_machine_reaches_the_others(make_recipe):
    errors = ranks.run(2, ranks.call, __file__, "train_without_the_file_on_rank_1", make_recipe())
    assert [(type(error), "absent.jsonl" in str(error)) for error in errors] == [(treadle.InputError, True)] * 2


def test_ctrl_c_saves_even_if_it_also_ends_the_reader_of_the_output(spawn, make_recipe):
    process = spawn(recipe := endless(make_recipe) | {"parallel": {}})
    once_training(process)
    process.stdout.close()
    process.process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 128 + signal.SIGINT
    run = recipe["output"]["dir"]
    assert Path(run, f"checkpoints/step-{len(plain.metrics(run))}").is_dir()


def train_after_slow_preparation(recipe):
    from treadle.training.inputs.run_inputs import RunInputs

    read = RunInputs.read
    RunInputs.read = lambda recipe: time.sleep(5 * int(os.environ["RANK"])) or read(recipe)
    return len(treadle.train(recipe).metrics)


def test_slow_preparation_does_not_count_against_the_time_limit(make_recipe):
    recipe = make_recipe(parallel={"timeout": 4})
    assert ranks.run(2, ranks.call, __file__, "train_after_slow_preparation", recipe) == [3, 3]


@pytest.mark.parametrize(("nodes", "host"), [("a", "a"), ("gpu[03-05,07],b", "gpu03"), ("r[1-2]n[4,6],x[1]", "r1n4")])
def test_the_first_host_of_a_slurm_list(nodes, host):
    assert first_host(nodes) == host


@pytest.mark.parametrize(
    ("kind", "sizes", "processes"),
    [
        ("cpu", {}, 1),
        ("cpu", {"shard": 2, "tensor": 2}, 4),
        ("cpu", {"expert": 4, "sequence": 2}, 4),
        ("cuda", {}, 8),
        ("cuda", {"tensor": 2}, 8),
        ("cuda", {"shard": 2}, 2),
        ("cuda", {"processes": 1}, 1),
    ],
)
def test_how_many_processes_start(kind, sizes, processes, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    assert count_processes(ParallelSettings(**sizes), kind) == processes


@pytest.mark.parametrize(("sizes", "message"), [({"shard": 16}, "needs 16 cuda devices"), ({"tensor": 3}, "is 8, but")])
def test_sizes_that_do_not_suit_the_devices_are_refused(sizes, message, monkeypatch, make_recipe):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe(parallel=sizes, train={"device": "cuda"}))


NPU_TABLE = """
| npu-smi 24.1.0              Version: 24.1.0                                         |
| NPU   Name     | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip           | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
| 2     910B3    | OK            | 91.4        39                0    / 0             |
| 0              | 0000:81:00.0  | 0           0    / 0          3301 / 65536         |
| 5     910B3    | OK            | 94.0        41                0    / 0             |
| 0              | 0000:42:00.0  | 12          0    / 0          20480/ 65536         |
| NPU     Chip   | Process id    | Process name             | Process memory(MB)      |
| No running processes found in NPU 2                                                 |
| 5       0      | 48213         | python                   | 17150                   |
"""


def test_counting_ascend_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    (tool := tmp_path / "npu-smi").write_text("#!/bin/sh\necho no devices")
    tool.chmod(0o755)
    with pytest.raises(treadle.InputError, match="how many NPUs"):
        devices.count("npu")
    assert count_processes(ParallelSettings(processes=4), "npu") == 4
    tool.write_text(f"#!/bin/sh\necho '{NPU_TABLE}'")
    assert devices.count("npu") == 2
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,4,6")
    assert devices.count("npu") == 3


def sums_in_two_process_groups():
    """The meshes are equal, but the second run names its groups differently, as another layout does."""
    sums = []
    for other_groups in (0, 1):
        with process_group(find_place(), "gloo", ParallelSettings(timeout=20)):
            groups = [dist.new_group() for _ in range(other_groups + 1)]
            mesh = DeviceMesh.from_group(groups[-1], "cpu")
            ones = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
            total = ones.sum()
            sums.append((total.device_mesh is mesh, total.full_tensor().item()))
    return sums


def test_a_second_run_in_a_process_gets_none_of_the_firsts_meshes():
    assert ranks.run(2, ranks.call, __file__, "sums_in_two_process_groups") == [[(True, 4.0)] * 2] * 2
