"""The update of bf16 weights on the fake GPU, at an 8B's widths: its launches, its waits and its memory."""

import pytest
import torch

import fake_gpu
from treadle.optim.memory import update_bytes

EMBEDDING = 128_256 * 4096
WEIGHTS = 3 + 9  # tensors outside the layers, and in the one layer


def second_step(tmp_path, packs=1, **sections):
    model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=1)
    recipe = {"model": {"name": model}, "train": {"weights": "bf16", "compile": False}, "batch": {"micro_tokens": 64}}
    return fake_gpu.train(recipe | sections, [fake_gpu.token_rows([64]), fake_gpu.token_rows([64] * packs)])[1]


@pytest.mark.parametrize(
    "optimizer", [pytest.param({"bits": 32}, marks=pytest.mark.extended), {"bits": 8}, {"name": "muon"}], ids=str
)
def test_each_weight_is_updated_by_one_kernel_without_a_wait(optimizer, tmp_path):
    step = second_step(tmp_path, optimizer=optimizer)
    update = step.optim_step
    assert update.launches["triton adamw_kernel"] + update.launches["triton addcmul_kernel"] == WEIGHTS
    assert not update.read_backs
    if "bits" in optimizer:
        assert update.peak == step.forward_backward.live


def test_the_plain_update_copies_no_whole_embedding(tmp_path):
    step = second_step(tmp_path, optimizer={"bits": 8}, kernels={"optimizer": "reference"})
    temporary = step.optim_step.peak - step.forward_backward.live
    assert 0 < temporary <= update_bytes(EMBEDDING, 2, 8, torch.device("cuda")) < EMBEDDING * 2
    assert not step.optim_step.read_backs


def test_a_long_step_sums_its_gradients_in_place_without_a_wait(tmp_path):
    short, long = (second_step(tmp_path, packs).forward_backward for packs in (2, 18))
    assert long.launches["triton addcmul_kernel"] == 2 * WEIGHTS
    assert long.read_backs == short.read_backs
    assert long.peak == pytest.approx(short.peak, rel=1e-3)
