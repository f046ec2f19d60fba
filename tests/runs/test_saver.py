"""How much of an accelerator's checkpoint is on the host at once."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from treadle.parallel import devices
from treadle.runs.checkpoint.format import TrainState
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.runtime.errors import TreadleError

MESH = SimpleNamespace(device=torch.device("cuda"), rank=0, world=1)
STATE = TrainState(step=1, updates=1, position={}, expert_shares=[], inputs=None, roles={})


def begin_save(folder, tensors, host_memory, monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda *_: host_memory)
    saver = CheckpointSaver(folder, MESH, offload=False, size=0)
    saver.start(STATE, [SimpleNamespace(name=name, local=x, owner=True, offset=(0,)) for name, x in tensors.items()])
    return saver


@pytest.mark.parametrize(("host_memory", "at_once"), [(2**50, 5), (2**20, 1)], ids=["roomy", "full"])
def test_a_host_without_room_gets_one_tensor_at_a_time(host_memory, at_once, tmp_path, monkeypatch):
    copies = weakref.WeakSet()
    counts = []

    def to_host(tensor):
        if tensor.untyped_storage() not in copies:
            tensor = tensor.clone()
            copies.add(tensor.untyped_storage())
        counts.append(len(copies))
        return tensor

    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    tensors = {f"model/{number}": torch.full([8], float(number)) for number in range(5)}
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    saver = begin_save(tmp_path, tensors, host_memory, monkeypatch)
    for tensor in tensors.values():
        tensor.add_(1)  # the next update
    saver.finish_alone()
    assert max(counts) == at_once
    torch.testing.assert_close(load_file(tmp_path / "step-1/rank-0.safetensors"), expected, rtol=0, atol=0)


def test_a_failure_without_a_copy_is_raised_where_all_ranks_meet(tmp_path, monkeypatch):
    saver = begin_save(tmp_path, {"model/weight": torch.tensor([torch.nan])}, 2**20, monkeypatch)
    with pytest.raises(TreadleError, match="weight is not finite"):
        saver.finish_alone()
