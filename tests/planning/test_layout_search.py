"""`treadle plan`, as a user meets it."""

import json
import time
from pathlib import Path

import pytest

import treadle
from treadle.api.plan_report import plan_recipe
from treadle.cli import main
from treadle.runtime import stages

CLUSTER = Path(__file__).parents[2] / "examples" / "cluster"
# 60M weights, of which there is only the config.
SHAPE = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"num_attention_heads": 8, "vocab_size": 12800}))
    (tmp_path / "job.yaml").write_text(f"model: {{name: {tmp_path}}}")
    return tmp_path / "job.yaml"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["plan", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return run


def test_an_8b_model_on_8_devices_needs_only_its_config(command):
    model = f"model.name={CLUSTER / 'configs' / 'llama-8b'}"
    status, out, _ = command(CLUSTER / "llama-8b.yaml", model, "parallel.processes=8", "--memory=80", "--json")
    found, weights = json.loads(out), 8_030_261_248  # its published count
    assert (status, found["fits"], found["parallel"]["shard"], found["overrides"]) == (0, True, 8, [])
    assert found["memory_mb"]["weights"] == pytest.approx(4 * weights / 8 / 2**20, abs=0.1)
    assert found["memory_mb"]["optimizer state"] == pytest.approx(8 * weights / 8 / 2**20, abs=0.1)
    assert found["peak_memory_mb"] == pytest.approx(sum(found["memory_mb"].values()), abs=1)
    assert found["peak_memory_mb"] <= found["available_mb"] < 80 * 1024
    assert "8,192 tokens" in found["notes"][0]
    assert "the speeds are an h100's" in found["notes"][1]
    assert found["step_seconds"] == pytest.approx(sum(found["seconds"].values()), abs=0.001)
    assert found["tokens_per_second"] == pytest.approx(128 * 8192 / found["step_seconds"], rel=0.001)
    assert found["hours"] is None  # the rows that would tell an epoch's length are not here


def test_the_time_follows_the_card_and_says_what_it_assumed(command, recipe):
    job = [recipe, "data.max_length=8192", "train.steps=7200"]
    fast, slow = (json.loads(command(*job, f"--gpu={gpu}", "--json")[1]) for gpu in ("H100", "a100"))
    assert fast["hours"] == pytest.approx(2 * fast["step_seconds"], rel=0.001)
    assert 3350 / 2039 < slow["hours"] / fast["hours"] < 989 / 312
    _, out, _ = command(*job, "--gpu=h100", "--pcie=16", "--host-memory=96")
    assert f"about {fast['tokens_per_second']:,.0f} tokens a second" in out
    assert f"{60 * fast['hours']:.1f} minutes for 7,200 steps" in out
    assert "1 rank and 96 GiB in a machine; PCIe 16 GB/s" in out


def test_a_slow_network_is_kept_out_of_fsdp_and_a_fast_one_changes_nothing(command, recipe):
    job = [recipe, "data.max_length=8192", "parallel={processes: 4, tensor: 1, sequence: 1, pipeline: 1}", "--json"]
    cluster = ["--gpu=h100", "--per-machine=2"]
    slow, fast = (json.loads(command(*job, *cluster, f"--network={speed}")[1]) for speed in (0.5, 50))
    assert (slow["overrides"], fast["overrides"]) == (["parallel.replicate=2"], [])
    assert any("the recipe's own layout fits too" in note for note in slow["notes"])


def test_a_sample_too_long_for_one_device_is_split(command, recipe):
    long = ["parallel.processes=2", "data.max_length=131072", "train.recompute=full", "batch.micro_tokens=1"]
    status, out, _ = command(recipe, *long, "--memory=8")
    assert status == 0
    assert "to train so, add: parallel.sequence=2" in out
    assert "activations" in out
    _, out, _ = command(recipe, *long, "parallel.shard=2", "--memory=8")  # what is given stays
    assert "to train so" not in out
    assert "it does not fit: set train.recompute=auto" in out


def test_ranks_without_a_sample_get_other_work(command, recipe):
    long = ["data.max_length=32768"]
    found = json.loads(command(recipe, "parallel.processes=8", "batch.rows=2", *long, "--memory=80", "--json")[1])
    assert (found["parallel"]["shard"], found["overrides"]) == (2, ["parallel.sequence=4"])


def test_a_run_chooses_what_the_plan_said(make_recipe, monkeypatch, capsys):
    rows = [{"input_ids": list(range(3, 253)) * 2}]
    recipe = treadle.load_recipe(make_recipe(rows=rows, batch={"rows": 1}, train={"steps": 1}))
    roomy = plan_recipe(recipe)
    tight = int((roomy["peak_memory_mb"] - roomy["memory_mb"]["allocator"] - 1) * 2**20)
    monkeypatch.setattr("treadle.parallel.devices.memory", lambda *_: tight)
    found = plan_recipe(recipe)
    assert (roomy["recompute"], found["recompute"], found["fits"]) == ("none", "selective", True)
    treadle.train(recipe)
    assert f"packs of up to {found['micro_tokens']} tokens, recompute selective" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory=0"], "--memory: 0 is not the size of a device"),
        (["--memory=24GB"], "--memory: 24GB is not a number; give the size of a device in GiB"),
        (["--gpu=h100", "--link=450GB/s"], "--link: 450GB/s is not a number"),
        (["--gpu=h100", "--per-machine=two"], "--per-machine: two is not a number of devices"),
        (["--gpu=a100", "train.precision=fp8"], "fp8 needs a GPU of compute capability 8.9 or more, unlike a100"),
        (["--device=npu", "--memory=60", "train.precision=fp8"], "fp8 needs a GPU"),
        (["--device=npu", "--memory=60", "train.compile=true"], "train.compile cannot run on npu"),
        (["--gpu=a100", "kernels.attention=flash3"], "kernels.attention: flash3 cannot run on a100"),
        (["--gpu=t4", "kernels.head=triton"], "kernels.head: triton cannot run on t4"),
        (
            ["--gpu=h100", "kernels.attention=varlen", "train.precision=fp32"],
            "varlen cannot run this model, because it needs bf16",
        ),
        (["--memory=nan"], "--memory: nan is not"),
        (["--gpu=h1000"], "--gpu: h1000 is not one of a100,"),
        (["--gpu=h100", "--network=-1"], "--network: -1 is not a speed"),
        (["--gpu=h100", "--host-memory=inf"], "--host-memory: inf is not"),
        (["--gpu=h100", "--per-machine=0"], "--per-machine: 0 is not"),
        (["--device=cpu", "--link=450"], "--link has no effect on a cpu device"),
        (["--device=tpu"], "--device: tpu is not one of"),
        (["--device=npu"], "give the memory of one"),
        (["parallel.tensor=3"], "parallel.tensor: 3 does not fit this model"),
        (["model.name=/no/such/folder"], "model.name: there is no folder"),
    ],
)
def test_bad_input_is_named(command, recipe, arguments, message):
    status, _, error = command(recipe, *arguments)
    assert status == 2
    assert message in error


def test_settings_that_follow_from_a_given_speed_are_printed_for_train(command, recipe):
    job = [recipe, "parallel.shard=2", "data.max_length=16384", "batch.rows=8", "--memory=2.6", "--json"]
    usual, fast = (json.loads(command(*job, *pcie)[1]) for pcie in ([], ["--pcie=5000"]))
    assert (usual["overrides"], usual["parallel"]["offload_activations"]) == ([], False)
    assert "parallel.offload_activations=true" in fast["overrides"]
    given = json.loads(command(*job, *fast["overrides"])[1])
    assert (given["recompute"], given["parallel"]) == (fast["recompute"], fast["parallel"])


def test_the_verdict_comes_first_and_only_a_run_that_fits_has_a_time(command, recipe, monkeypatch):
    monkeypatch.setattr("treadle.api.plan_report.remedies", lambda _: ["set this"])
    _, out, _ = command(recipe, "train.steps=2", "--gpu=h100")
    assert out.startswith("verdict   it fits\n")
    assert " seconds for 2 steps" in out
    assert "compile false, since that pays only in a run of over 20 minutes" in out
    assert "989 TFLOPS and 79 GiB" in out
    assert "model's context" not in out
    _, out, _ = command(recipe, "--memory=0.01")
    assert out.startswith("verdict   it does not fit: set this\n")
    assert out.count("does not fit") == 1
    assert "tokens a second" not in out


def test_it_names_fp8_compilation_and_samples_beyond_the_context(command, recipe):
    _, out, _ = command(recipe, "train.precision=fp8", "data.max_length=4096", "--gpu=rtx4090")
    assert "fp8 compute" in out
    assert "compile true" in out
    assert "samples of 4,096 tokens are longer than the model's context of 2,048; to lengthen it" in out


def test_the_host_holds_a_whole_checkpoint_or_else_one_tensor_of_it(command, recipe):
    def planned(host):
        return json.loads(command(recipe, "--gpu=h100", f"--host-memory={host}", "--json")[1])

    roomy = planned(6)
    tight = planned(5)
    saved = roomy["memory_mb"]["weights"] + roomy["memory_mb"]["optimizer state"]
    assert roomy["host_memory_mb"]["checkpoint"] == pytest.approx(saved, abs=0.2)
    assert "training waits" not in str(roomy["notes"])
    assert tight["fits"]
    assert tight["host_memory_mb"]["checkpoint"] == 12800 * 1024 * 4 / 2**20  # the embedding
    assert "training waits" in tight["notes"][-2]
    assert tight["notes"][-2].endswith("a machine with 6 GiB")


def test_only_a_long_wait_says_what_it_is_doing(command, recipe, monkeypatch):
    def refuse_later(*_, progress, **__):
        progress("first")
        time.sleep(0.2)
        progress("second")
        raise treadle.InputError("no")

    monkeypatch.setattr(treadle, "plan", refuse_later, raising=False)
    assert command(recipe)[1:] == ("", "treadle: no\n")
    monkeypatch.setattr(stages, "QUIET_SECONDS", 0.05)
    assert command(recipe)[1:] == ("", "treadle: first ...\ntreadle: second ...\ntreadle: no\n")
