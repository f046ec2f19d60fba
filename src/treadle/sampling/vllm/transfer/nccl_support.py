"""Whether vLLM's NCCL transfer can run: what it needs of the trainer and of each server."""

import importlib
import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from treadle.runtime.errors import first_line
from treadle.sampling.vllm.server import Server

DEVICE_TYPE = "cuda"


class NcclUnavailable(Exception):
    """Its message says why, in a clause that can follow "since"."""


@dataclass(frozen=True)
class VllmLibrary:
    """The parts of vLLM that the trainer uses.

    Its own trainer engine is not among them. That takes one server, wants every tensor's shape beforehand, has no
    time-out, and changes its interface between releases.
    """

    process_group: Any  # StatelessProcessGroup
    communicator: Any  # PyNcclCommunicator
    packed_broadcast: Any  # packed_nccl_broadcast_producer


def installed_version(device: torch.device) -> str:
    """Return the version of vLLM's package, without importing it. Raises NcclUnavailable without it or CUDA."""
    if device.type != DEVICE_TYPE:
        raise NcclUnavailable("the trainer is not on a CUDA device")
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise NcclUnavailable("the trainer's environment lacks vLLM (`pip install vllm`)") from None


def import_library() -> VllmLibrary:
    """Import vLLM. It is slow and changes settings of torch, so this comes after every other check."""
    try:
        utils = importlib.import_module("vllm.distributed.utils")
        pynccl = importlib.import_module("vllm.distributed.device_communicators.pynccl")
        packed = importlib.import_module("vllm.distributed.weight_transfer.packed_tensor")
        return VllmLibrary(
            utils.StatelessProcessGroup, pynccl.PyNcclCommunicator, packed.packed_nccl_broadcast_producer
        )
    except Exception as error:  # a build for another torch can fail in any way
        raise NcclUnavailable(f"vLLM cannot be imported ({first_line(error)})") from None


def check_server(server: Server, version: str, device: torch.device, forced: bool) -> None:
    """Raise NcclUnavailable unless the server can join a group with the trainer, whose vLLM has this `version`."""
    if server.transfer_backend() != "nccl":
        raise NcclUnavailable(f"""{server.name} was started without --weight-transfer-config '{{"backend":"nccl"}}'""")
    with server.reading():
        served = server.call("/version")["version"]
        if served.partition("+")[0] != version.partition("+")[0]:  # releases pack tensors differently
            raise NcclUnavailable(f"{server.name} runs vLLM {served}, and the trainer has {version}")
        info = server.info()
        parallel = info["vllm_config"]["parallel_config"]
        if parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]:
            raise NcclUnavailable(f"{server.name} is only a part of a data-parallel deployment")
        # NCCL refuses two ranks on one GPU, and a server with several workers may not survive that error. Containers
        # give different GPUs the same number, so a user who asks for NCCL is believed.
        if not forced and _shares_gpu(server, info["system_env"]["env_vars"], device):
            raise NcclUnavailable(f"{server.name} is on the trainer's own GPU, to judge by CUDA_VISIBLE_DEVICES")


def _shares_gpu(server: Server, environment: str, device: torch.device) -> bool:
    """Return whether a server, with these lines of environment variables, has a worker on the trainer's device."""
    if not server.is_on_this_machine():
        return False
    visible = re.search(r"^CUDA_VISIBLE_DEVICES=(.*)$", environment, re.MULTILINE)
    server_gpus = _first_gpus(visible[1] if visible else None, server.workers())
    return _first_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), (device.index or 0) + 1)[-1] in server_gpus


def _first_gpus(visible: str | None, count: int) -> list[str]:
    """Return the machine's names for the first `count` devices of a process with this CUDA_VISIBLE_DEVICES."""
    if visible is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in visible.split(",")[:count]]
