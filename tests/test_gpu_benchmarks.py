"""`benchmarks/gpu.sh`, as far as a CPU can try it. Minutes on a GPU are too few to find its mistakes there."""

import inspect
import json
import os
import pkgutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import forked
import treadle

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from gpu import inputs, one_rank, runner, stock_loops, summary, targets, treadle_runs, workloads  # noqa: E402
from gpu.parts import PARTS, Job, selected  # noqa: E402
from gpu.results import Results  # noqa: E402

H100 = "NVIDIA H100 80GB HBM3"
JOBS = [job for part in PARTS.values() for job in part]


def planted(name, function, seconds=60, fallback=None, **arguments):
    return Job(name, f"planted_jobs:{function}", seconds, arguments, fallback=fallback)


def test_each_job_that_goes_wrong_is_recorded_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MACHINE", planted("machine", "machine"))
    monkeypatch.setattr(runner, "WARM_PROCESSES", 1)
    path = tmp_path / "results.json"
    jobs = [
        planted("fails", "raises", message="no", fallback=planted("instead", "measures", tokens_per_second=5)),
        planted("full", "raises", message="CUDA out of memory."),
        planted("crashes", "crashes"),
        planted("hangs", "hangs", seconds=6),
    ]
    with runner.Runner(Results(path, rehearsal=False), rehearsal=False, preloaded=[]) as first:
        assert first.run_part("one", jobs)
    found = json.loads(path.read_text())["jobs"]
    statuses = {"machine": "ok", "fails": "failed", "instead": "ok", "full": "out of memory", "crashes": "crashed"}
    assert {name: job["status"] for name, job in found.items()} == statuses | {"hangs": "timed out"}
    assert (found["fails"]["begun"], found["fails"]["output"][0]) == (True, "its last words")
    assert (found["hangs"]["loss"], found["hangs"]["device"]) == (None, H100)
    for pid in found["hangs"]["processes"]:
        with suppress(psutil.NoSuchProcess):
            forked.wait_until_gone([psutil.Process(pid)])

    # A later command adds to the file. A job for which its part has no time left keeps its earlier result.
    monkeypatch.setattr(runner, "SHORTEST_JOB", 200)
    with runner.Runner(Results(path, rehearsal=False), False, preloaded=[], part_seconds=100) as second:
        second.run_part("two", [planted(name, "crashes", seconds=200) for name in ("instead", "new")])
    later = json.loads(path.read_text())["jobs"]
    assert (later["instead"], later["new"]["status"]) == (found["instead"], "not run")
    assert Results(tmp_path / "other.json", rehearsal=False, others=[path]).jobs == later
    with pytest.raises(ValueError, match="which a rehearsal would replace"):
        Results(path, rehearsal=True)


def ran(rate, **more):
    return {"status": "ok", "device": H100, "tokens_per_second": rate, "peak_gib": 20} | more


LIGER = {"had": {"liger": "0.8.7"}}
NO_LIGER = {"had": {"liger": False}}
TESTED = {"device": H100, "counts": {}, "failures": {}, "outcomes": {"a": "passed"}, "unfinished": ["b"]}


@pytest.mark.parametrize(
    ("target", "jobs", "verdict"),
    [
        ("bf16 peak", {"dense-1b/treadle": ran(1, mfu=0.45), "dense-1b/treadle-compiled": ran(1, mfu=0.5)}, "met"),
        ("bf16 peak", {"dense-1b/treadle": ran(1, mfu=0.45), "dense-1b-fp8/treadle": ran(1, mfu=0.6)}, "missed"),
        ("bf16 peak", {"dense-1b/treadle": ran(1, mfu=0.6, device="NVIDIA H200")}, "undecided"),
        ("bf16 peak", {"dense-1b/treadle": ran(1, mfu=0.6, status="failed")}, "unmeasured"),
        ("the stock loop", {"dense-1b/treadle": ran(130), "dense-1b/stock": ran(100, **LIGER)}, "met"),
        ("the stock loop", {"dense-1b/treadle": ran(130), "dense-1b/stock": ran(100, **NO_LIGER)}, "undecided"),
        ("the stock loop", {"dense-1b/treadle": ran(129), "dense-1b/stock": ran(100, **NO_LIGER)}, "missed"),
        ("an MoE", {"moe/treadle": ran(200), "moe/stock": ran(90), "moe/stock-liger-experts": ran(101)}, "missed"),
        ("GRPO", {"grpo/treadle": ran(400), "grpo/stock": ran(100, status="timed out")}, "undecided"),
        ("GRPO", {"grpo/treadle": ran(400)}, "unmeasured"),
        ("0.6B", {"qwen3-8k/treadle": ran(52_000), "qwen3-8k/treadle-flex": ran(60_000, peak_gib=32)}, "met"),
        ("LoRA at 16k", {"lora-16k/treadle": ran(20_000, peak_gib=23.4)}, "missed"),
        ("plan", {"a": ran(1, plan={"memory_error": 0.05}), "b": ran(1, plan={"memory_error": -0.11})}, "missed"),
        ("QLoRA", {"qlora-128k/treadle": {"status": "out of memory"}}, "missed"),
        ("in full", {"full-8b/treadle": ran(1, peak_gib=70)}, "met"),
        ("GPU tests", {"tests": TESTED}, "undecided"),
        ("GPU tests", {"tests": TESTED | {"outcomes": {"b": "skipped"}}}, "undecided"),
        ("GPU tests", {"tests": TESTED, "remaining-tests": TESTED | {"outcomes": {"b": "passed"}}}, "met"),
        ("GPU tests", {"tests": TESTED | {"failures": {"a": "why"}}}, "missed"),
    ],
)
def test_a_target_is_met_only_by_what_was_measured_for_it(target, jobs, verdict):
    (found,) = (one for one in targets.judged(jobs) if target in one["target"])
    assert found["verdict"] == verdict


def test_each_job_fits_its_function_and_its_recipe_loads(tmp_path):
    assert len({job.name for job in JOBS}) == len(JOBS)
    for job in JOBS:
        workload = {"workload": job.workload} if job.workload else {}
        inspect.signature(pkgutil.resolve_name(job.function)).bind(None, **job.arguments, **workload)
        if overrides := job.arguments.get("overrides"):
            recipe = treadle_runs.recipe_of(runner.Bench(True, tmp_path, {}, None), job.workload.toy(), steps=1)
            treadle.load_recipe(recipe, list(overrides))
    assert list(selected(["large", "moe/stock"])) == ["large", "single jobs"]


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    """Return a function that runs a job's function on a toy workload in this process, and returns its results."""
    folder = tmp_path_factory.mktemp("bench")

    def run(function, workload, **arguments):
        found = {"status": "ok", "device": "cpu"}
        bench = runner.Bench(True, folder, {}, lambda **more: found.update(more))
        if not inputs.model_folder(bench, workload.model).exists():
            inputs.write_model(bench, workload.model)
        function(bench, workload.toy(), **arguments)
        assert "tokens/s" in summary.job_line("job", json.loads(json.dumps(found)))
        return found

    return run


def test_treadle_and_the_stock_loop_train_the_same_thing(rehearse):
    ours = rehearse(treadle_runs.train, workloads.SHORT_ROWS, card_gib=8, profile=True)
    theirs = rehearse(stock_loops.supervised, workloads.SHORT_ROWS, micro_batches=[2])
    for mine, stock in zip(ours["steps"], theirs["trials"][0]["steps"], strict=True):
        assert mine["tokens"] == stock["tokens"]
        assert mine["grad_norm"] == pytest.approx(stock["grad_norm"], rel=0.02)  # the stock loop computes in bf16
    assert ours["plan"]["memory_error"] is not None
    assert ours["profile"]["kernels"][0]["ms"] > 0
    assert theirs["had"]["attention_operators"]


def test_a_stock_loop_that_runs_out_of_memory_turns_to_checkpointing(rehearse, monkeypatch):
    def limited(stock, steps, micro_batch):
        if micro_batch > 1 or not stock.model.is_gradient_checkpointing:
            raise stock_loops.torch.OutOfMemoryError
        return take_steps(stock, steps, micro_batch)

    take_steps = stock_loops._supervised_steps
    monkeypatch.setattr(stock_loops, "_supervised_steps", limited)
    found = rehearse(stock_loops.supervised, workloads.LORA_16K, micro_batches=[1, 2, 4], bf16_weights=True)
    assert (found["micro_batch"], found["checkpointing"], len(found["trials"])) == (1, True, 3)
    assert found["trials"][1]["steps"][0]["grad_norm"] > 0


def test_one_rank_of_eight_trains_its_own_rows(rehearse):
    workload = workloads.FULL_8B.toy()
    found = rehearse(one_rank.train, workloads.FULL_8B, world=8)
    assert [step["tokens"] for step in found["steps"]] == [workload.rows * workload.length] * 2


@pytest.mark.extended
def test_the_whole_command_in_rehearsal(tmp_path):
    command = [BENCHMARKS / "gpu.sh", "--rehearse"]
    env = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "gpu-results.json").read_text())
    assert {results["jobs"][job.name]["status"] for job in JOBS} == {"ok", "unavailable"}
    assert results["jobs"]["tests"]["counts"] == {"passed": 1, "skipped": 1}
    grpo = results["jobs"]["grpo/treadle"], results["jobs"]["grpo/stock"]["trials"][0]
    assert grpo[0]["steps"][0]["tokens"] == grpo[1]["steps"][0]["tokens"]
    assert [target["target"] for target in results["targets"] if target["measured"] is None] == [
        "dense 1B at 4,096 tokens: share of the bf16 peak"  # a CPU's is not known
    ]
