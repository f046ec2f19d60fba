"""Keeping the servers' whole weights up to date, over NCCL where that can run and through a folder otherwise."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence

import torch

from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.sampling.sampler import SamplerLost
from treadle.sampling.vllm.server import Server, on_each
from treadle.sampling.vllm.transfer.folder import FolderTransfer, WeightsFolder
from treadle.sampling.vllm.transfer.nccl import NcclTransfer
from treadle.sampling.vllm.transfer.nccl_support import NcclUnavailable
from treadle.sampling.vllm.transfer.tensors import Chunks, as_stored


class WholeWeightSync:
    """Replaces the weights of all servers, and labels them with this run and the transfer's number.

    A server that has restarted answers under the same model name, but with the base model. Only its label tells.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        recipe: Recipe,
        source: SourceModel,
        folder: WeightsFolder,
        device: torch.device,
    ) -> None:
        self._recipe = recipe
        self._source = source
        self._run = f"treadle-{secrets.token_hex(4)}"
        self._sends = 0
        self._published = 0  # the number of the last transfer that reached every server
        self._check_distinct(servers)

        settings = recipe.sampler
        chunk_bytes = settings.chunk_mb * 2**20
        self._transfer: FolderTransfer | NcclTransfer = FolderTransfer(servers, folder, chunk_bytes)
        self.description = "weights go through a folder"
        if settings.transfer == "folder":
            return
        try:
            self._transfer = NcclTransfer(servers, device, chunk_bytes, forced=settings.transfer == "nccl")
            self.description = f"weights go over NCCL, in a group for each server; workers: {self._transfer.workers}"
        except NcclUnavailable as reason:
            if settings.transfer == "nccl":
                raise InputError(f"sampler.transfer: nccl cannot run, since {reason}. Or set it to folder") from None
            self.description += f", since {reason}"

    def _check_distinct(self, servers: Sequence[Server]) -> None:
        """Refuse two addresses of one server, by giving each a label of its own and reading them back."""
        labels = {server: f"{self._run}-server{index}-0" for index, server in enumerate(servers)}
        on_each(servers, lambda server: server.set_weights_label(labels[server]))
        owners = {label: server for server, label in labels.items()}
        for server, label in zip(servers, on_each(servers, Server.weights_label), strict=True):
            if label not in owners:
                raise InputError(
                    f"sampler.url: {server.name} does not keep what it is sent. If it is a load balancer, list the "
                    "servers behind it. If another run uses it, start a server for each run"
                )
            if owners[label] is not server:
                raise InputError(f"sampler.url: {server.name} and {owners[label].name} are one server; remove either")

    @contextlib.contextmanager
    def serving(self, server: Server) -> Iterator[str]:
        """Yield the model name for a request. Raises SamplerLost unless the server has the published weights."""
        if not self.is_loaded(server):
            raise SamplerLost("it no longer has this run's weights")
        yield server.model

    def is_loaded(self, server: Server) -> bool:
        """Return whether the server has the published weights, or newer ones."""
        published = self._published  # a transfer may end during the call
        label = server.weights_label()
        return label.startswith(self._run) and int(label.rpartition("-")[2]) >= published

    def send(self, chunks: Chunks, version: int) -> None:
        self._sends += 1
        self._transfer.send(as_stored(chunks, self._source, self._recipe), f"{self._run}-{version}-{self._sends}")
        self._published = self._sends

    def close(self) -> None:
        self._transfer.close()
