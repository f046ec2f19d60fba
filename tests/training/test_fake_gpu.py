"""The fake GPU itself: it must see what a real one would refuse, wait for or allocate."""

from unittest import mock

import pytest
import torch

import fake_gpu
from fake_gpu import training
from fake_gpu.record import MixedDevicesError, recording
from treadle.kernels.layout import AttentionLayout
from treadle.training.loss import StepLoss


def test_it_counts_each_kind_of_wait_and_returns_true_integers():
    fake_gpu.call(_each_kind_of_wait)


def _each_kind_of_wait():
    ids = torch.tensor([2, 0, 2, 1]).to("cuda", non_blocking=True)
    waits = [
        (lambda: ids.sum().item(), 5),
        (lambda: ids.sort().values.tolist(), [0, 1, 2, 2]),
        (lambda: bool(ids.any()), True),
        (lambda: len(ids.nonzero()), 3),
        (lambda: len(ids[ids == 2]), 2),
        (lambda: len(ids.bincount()), 3),
        (lambda: len(ids.unique()), 3),
        (lambda: len(torch.repeat_interleave(ids)), 5),
        (lambda: len(ids[[0, 1]]), 2),
        (lambda: len(torch.ones(3).cuda()), 3),
        (torch.cuda.synchronize, None),
    ]
    for wait, expected in waits:
        with recording() as record:
            assert wait() == expected
        assert record.read_backs.total() == 1, record.read_backs

    with recording() as record:
        torch.repeat_interleave(ids, output_size=5)
        torch.empty(4, dtype=ids.dtype, pin_memory=True).copy_(ids, non_blocking=True)
        ids[ids == 2] = 7
        ids * torch.tensor(3)
    assert not record.read_backs


def test_it_counts_memory_and_runs_out_of_it():
    fake_gpu.call(_allocate)


def _allocate():
    start = torch.cuda.memory_allocated()
    with recording() as record:
        kept = torch.ones(2**33, device="cuda")[:1]  # a view keeps all 32 GiB
        torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
        torch.empty(2**30, dtype=torch.bfloat16, device="cuda")
    assert (record.live - start, record.peak - start) == (32 * 2**30, 34 * 2**30)
    assert record.pinned_peak - record.pinned_live == 2**30

    kept.untyped_storage().resize_(0)  # as FSDP frees a weight
    assert torch.cuda.memory_allocated() == start
    fake_gpu.runtime.use_card(fake_gpu.Card(memory=2**30, enforces_memory=True))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**30, device="cuda")


def test_it_catches_faults_that_are_planted_in_a_step(tmp_path):
    model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=2)
    fake_gpu.call(_plant_faults, {"model": {"name": model}, "batch": {"micro_tokens": 1024}})


def _plant_faults(recipe):
    pack_loss = StepLoss._pack_loss

    def logging_each_loss(*arguments):
        loss = pack_loss(*arguments)
        loss.item()
        return loss

    with training.open_trainer(recipe) as trainer:
        with mock.patch.object(StepLoss, "_pack_loss", logging_each_loss):
            step = training.take_step(trainer, fake_gpu.token_rows([1000] * 3))
        assert [count for site, count in step.read_backs.items() if site.endswith("logging_each_loss")] == [3]

        layout_stays_on_host = mock.patch.object(AttentionLayout, "to", lambda layout, device: layout)
        with layout_stays_on_host, pytest.raises(MixedDevicesError, match="attention"):
            training.take_step(trainer, fake_gpu.token_rows([900]))
