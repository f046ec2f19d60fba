"""Whether vLLM's NCCL transfer can run: what it needs of the trainer and of each server."""

import importlib
import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from treadle.runtime.errors import first_line
from treadle.runtime.terminal import printable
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


def check_device(device: torch.device) -> None:
    if device.type != DEVICE_TYPE:
        raise NcclUnavailable("the trainer is not on a CUDA device")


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


def check_server(server: Server, device: torch.device, forced: bool) -> None:
    """Raise NcclUnavailable unless the server can join a group with the trainer."""
    if server.transfer_backend() != "nccl":
        raise NcclUnavailable(f"""{server.name} was started without --weight-transfer-config '{{"backend":"nccl"}}'""")
    with server.reading():
        _check_release(server)
        info = server.info()
        parallel = info["vllm_config"]["parallel_config"]
        if parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]:
            raise NcclUnavailable(f"{server.name} is only a part of a data-parallel deployment")
        # NCCL refuses two ranks on one GPU, and a server with several workers may not survive that error. Containers
        # give different GPUs the same number, so a user who asks for NCCL is believed.
        if not forced and server.is_on_this_machine() and _trainer_gpu(device) in _server_gpus(server, info):
            raise NcclUnavailable(f"{server.name} is on the trainer's own GPU, to judge by its number")


def _check_release(server: Server) -> None:
    """Raise NcclUnavailable unless the trainer has the server's release of vLLM. Releases pack tensors differently."""
    served = printable(server.call("/version")["version"].partition("+")[0])
    advice = f"`pip install vllm=={served}`"
    try:
        installed = importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise NcclUnavailable(f"the trainer's environment lacks vLLM ({advice})") from None
    if installed != served:
        raise NcclUnavailable(f"{server.name} runs vLLM {served}, and the trainer has {installed} ({advice})")


def _trainer_gpu(device: torch.device) -> str:
    return _first_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), (device.index or 0) + 1)[-1]


def _server_gpus(server: Server, info: Any) -> list[str]:
    """Return the machine's names for the GPUs of a server's workers."""
    if chosen := info["vllm_config"]["parallel_config"]["assigned_physical_gpu_ids"]:  # by --device-ids
        return [str(number) for number in chosen[: server.workers()]]
    visible = re.search(r"^CUDA_VISIBLE_DEVICES=(.*)$", info["system_env"]["env_vars"], re.MULTILINE)
    return _first_gpus(visible[1] if visible else None, server.workers())


def _first_gpus(visible: str | None, count: int) -> list[str]:
    """Return the machine's names for the first `count` devices of a process with this CUDA_VISIBLE_DEVICES."""
    if visible is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in visible.split(",")[:count]]
