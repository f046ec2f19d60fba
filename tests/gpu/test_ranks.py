"""What one card can show of several: FSDP forced on over NCCL with one rank, and two ranks on the card over gloo.

Each test has a form for the CPU under `-m extended`, so that the test itself is known to work before it meets a GPU.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import plain
import tiny
from treadle.kernels.layout import AttentionLayout

RANK_PROGRAM = Path(tiny.__file__).with_name("card_rank.py")
TIMEOUT = {"cuda": 200, "cpu": 900}  # seconds

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.extended)]
)


def train(recipe, world, backend="gloo"):
    """Train on new processes, and return the run's folder and, for each rank, the digests of its NF4 matrices."""
    folder = Path(recipe["output"]["dir"])
    path = folder.with_suffix(".yaml")
    path.write_text(json.dumps(recipe))
    logs = [folder.with_suffix(f".log-{rank}") for rank in range(world)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
            env = os.environ | {name: str(value) for name, value in place.items()} | {"TREADLE_STORE": f"{path}.store"}
            with log.open("w") as file:
                command = [sys.executable, "-P", RANK_PROGRAM, path, backend]
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        statuses = _wait(processes, TIMEOUT[recipe["train"]["device"]])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    printed = "\n".join(log.read_text()[-1400:] for log in logs)
    assert statuses == [0] * world, printed
    assert not any("is passed over" in log.read_text() for log in logs), printed
    return folder, [json.loads(Path(f"{path}.nf4-{rank}").read_text()) for rank in range(world)]


def _wait(processes, seconds):
    """Return the ranks' statuses once all have ended or one has failed."""
    deadline = time.monotonic() + seconds
    while True:
        statuses = [process.poll() for process in processes]
        if None not in statuses or any(statuses) or time.monotonic() > deadline:
            return statuses
        time.sleep(0.2)


def backend_for_one_rank_a_device(device):
    return "nccl" if device == "cuda" else "gloo"


def test_fsdp_on_one_rank_equals_the_plain_loop(device, make_recipe, tiny_model, steps):
    recipe = make_recipe(train={"device": device}, batch={"micro_tokens": 40})
    folder, _ = train(recipe, 1, backend_for_one_rank_a_device(device))
    assert "reshard_after_forward" in folder.with_suffix(".log-0").read_text()  # which a run prints only under FSDP
    plain.assert_same(plain.history(folder), plain.train(plain.load(tiny_model()), steps))


# gloo cannot send a GPU's tensors from rank to rank, so there is no pipeline here.
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"shard": 2, "reshard_after_forward": True, "reduce_every": "pack"}),
        ("llama", {"replicate": 2}),
        ("llama", {"tensor": 2}),
        ("llama", {"sequence": 2}),
        ("qwen3_moe", {"expert": 2}),
    ],
    ids=str,
)
def test_two_ranks_on_one_card_equal_the_plain_loop(family, layout, device, make_recipe, tiny_model, steps):
    sections = {"parallel": layout, "batch": {"micro_tokens": 40}, "moe": {"counts": "exact"}}
    folder, _ = train(make_recipe(family, train={"device": device}, **sections), 2)
    expected = plain.train(plain.load(tiny_model(family)), steps, balance=family == "qwen3_moe")
    plain.assert_same(plain.history(folder), expected)


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_two_ranks_in_bf16_are_close_to_the_plain_loop(weights, device, make_recipe, tiny_model):
    rows = tiny.token_rows(40)
    settings = {"device": device, "precision": "bf16", "weights": weights, "steps": 1}
    folder, _ = train(make_recipe(rows=rows, batch={"rows": 40}, train=settings, parallel={"shard": 2}), 2)
    expected = plain.train(plain.load(tiny_model()), [rows])
    (found,) = plain.metrics(folder)
    assert found["loss"] == pytest.approx(expected.losses[0], rel=0.01)
    assert found["grad_norm"] == pytest.approx(expected.norms[0], rel=0.03)


def test_fsdp_gathers_qloras_bytes_unchanged(device, make_recipe, tiny_model):
    """On CUDA, FSDP's copy of floats rewrites every pattern of bits that is a NaN."""
    pytest.importorskip("bitsandbytes")
    model = tiny_model(intermediate_size=128)
    sections = {"lora": {"quantize": "nf4"}, "train": {"device": device, "precision": "bf16", "steps": 1}}
    _, (whole,) = train(make_recipe(model, **sections), 1, backend_for_one_rank_a_device(device))
    _, gathered = train(make_recipe(model, parallel={"shard": 2}, **sections), 2)
    assert len(whole) >= 4 * 7  # layers, and the matrices of each
    assert gathered == [whole, whole]


def test_the_gradient_of_a_shared_prefix_is_summed_in_fp32(device):
    """Summed with bf16 atomics, 256 sharers leave an error of 2%. One rounding of the exact sum leaves 0.17%."""
    torch.manual_seed(0)
    sharers = 256
    layout = AttentionLayout.of((64, *[1] * sharers), (None, *[0] * sharers)).to(torch.device(device))
    keys = torch.zeros(64 + sharers, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    along_paths = layout.along_paths(keys)
    outer = torch.randn_like(along_paths)
    along_paths.backward(outer)
    exact = torch.zeros(keys.shape, dtype=torch.float64).index_add_(0, layout.paths.cpu(), outer.cpu().double())
    assert (keys.grad.cpu() - exact).norm() < 0.0025 * exact.norm()
