"""Expandable segments: each process that claims a device gets them, unless the user has decided otherwise."""

import os
from unittest import mock

import pytest
import torch

import fake_gpu
from treadle.parallel import allocator, devices

EXPANDABLE = "expandable_segments:True"


def _settings_after_claim(variables):
    """Return what torch's allocator is told, and the variables that a child process would then inherit."""
    tell = mock.patch.object(
        torch._C, "_accelerator_setAllocatorSettings", wraps=torch._C._accelerator_setAllocatorSettings
    )
    others = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    with mock.patch.dict(os.environ, others | variables, clear=True), tell as told:
        devices.claim("cuda", 0)
        inherited = {name: value for name, value in os.environ.items() if name not in others}
    return [call.args[0] for call in told.call_args_list], inherited


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        ({}, [EXPANDABLE]),
        ({"PYTORCH_ALLOC_CONF": ""}, [EXPANDABLE]),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:128"}, [f"max_split_size_mb:128,{EXPANDABLE}"]),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False", "PYTORCH_ALLOC_CONF": "max_split_size_mb:128"}, []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, []),
    ],
    ids=str,
)
def test_cuda_gets_them_beside_the_users_settings_and_children_do_not(variables, told):
    assert fake_gpu.call(_settings_after_claim, variables) == (told, variables)


@pytest.mark.parametrize("own", [None, "max_split_size_mb:128"])
def test_ascend_gets_them_unless_the_user_has_settings(own):
    with mock.patch.dict(os.environ, {"PYTORCH_NPU_ALLOC_CONF": own} if own else {}, clear=True):
        allocator.use_expandable_segments("npu")
        assert os.environ["PYTORCH_NPU_ALLOC_CONF"] == (own or EXPANDABLE)
