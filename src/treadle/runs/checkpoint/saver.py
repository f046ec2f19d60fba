"""Writing checkpoints in the background, so that none appears under its name until it is whole."""

import contextlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import psutil
import torch
from torch import Tensor

from treadle.models.weights.storage import write_file
from treadle.parallel import devices
from treadle.parallel.launch.cluster import find_place
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.runs.checkpoint import files
from treadle.runs.checkpoint.files import STATE
from treadle.runs.checkpoint.format import FORMAT, MODEL, TrainState, checksum, tensor_file
from treadle.runs.ownership import flush
from treadle.runtime.errors import TreadleError

SLOW_DISK = 100e6  # bytes per second from one rank; assumed until a save has been timed


class CheckpointSaver:
    """Writes checkpoints in a thread while the next step runs.

    A checkpoint is written as `step-N.partial`, and renamed once every rank's file is whole. An accelerator's tensors
    are first copied to the host. If the host has no room for that, the run waits while they are written one at a time.
    """

    def __init__(self, checkpoints: Path, mesh: Mesh, offload: bool, size: int) -> None:
        """`size` is the bytes that this rank writes."""
        self.checkpoints = checkpoints
        self.mesh = mesh
        self.step: int | None = None  # the one being written
        self.seconds = size / SLOW_DISK  # how long the last save took
        self.reads_live_tensors = offload or mesh.device.type == "cpu"  # so an update must wait for the save
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(self, state: TrainState, shards: Sequence[Shard]) -> None:
        """Begin to write this rank's part of a checkpoint."""
        assert self.step is None
        owned = [shard for shard in shards if shard.owner and shard.local.numel()]
        tensors = {shard.name: shard.local.detach() for shard in owned}
        offsets = {shard.name: shard.offset for shard in owned}
        if not self.reads_live_tensors and not _host_has_room(sum(tensor.nbytes for tensor in tensors.values())):
            self.step = state.step
            self._writing = self._write_now(state, tensors, offsets)
            return
        # This copies from an accelerator. Host tensors are not copied, since that would double the run's memory.
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        self.step = state.step
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, state, tensors, offsets)
        thread.shutdown(wait=False)

    def finish(self) -> int | None:
        """Wait for the checkpoint being written, if any, and return its step. All ranks call it."""
        step = self.step
        if step is None:
            return None
        try:
            self.mesh.on_all_ranks(self.finish_alone)
        except TreadleError:  # no rank is writing now, and the disk may be full
            self.discard(step)
            raise
        # On a network disk, the last rank to finish may not have seen the others' files.
        if not self.mesh.on_rank0(lambda: self.publish(step)):
            raise TreadleError(f"output.dir: {self.checkpoints.parent} must be on a disk that all machines share")
        return step

    def finish_alone(self) -> None:
        """Wait for this rank's part, without communicating with the other ranks."""
        step = self.step
        writing = self._writing
        self.step = None
        self._writing = None
        if writing is None:
            return
        try:
            writing.result()
        except OSError as error:
            raise TreadleError(f"Step {step} could not be saved: {error}. Earlier checkpoints are intact.") from None

    def publish(self, step: int) -> bool:
        """Rename the checkpoint if every rank's part is whole. Returns whether it now has its final name."""
        partial = self._partial(step)
        with contextlib.suppress(FileNotFoundError):  # another rank was quicker
            if all((partial / tensor_file(rank)).exists() for rank in range(self.mesh.world)):
                flush(partial)
                files.move(partial, partial.with_suffix(""))
                flush(self.checkpoints)
        return (partial.with_suffix("") / STATE).is_file()

    def discard(self, step: int) -> None:
        """Delete what has been written of a checkpoint that cannot be finished."""
        files.erase(self._partial(step))

    def _partial(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.partial"

    def _write_now(
        self, state: TrainState, tensors: dict[str, Tensor], offsets: dict[str, tuple[int, ...]]
    ) -> Future[None]:
        """Write in this thread. A failure is kept for `finish`, where all ranks learn of it together."""
        outcome = Future[None]()
        try:
            self._write(state, tensors, offsets)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return outcome

    def _write(self, state: TrainState, tensors: dict[str, Tensor], offsets: dict[str, tuple[int, ...]]) -> None:
        for name, tensor in tensors.items():
            is_open_bound = tensor.ndim == 0 and tensor.isinf()  # such as the limits of Gemma 4's clamps
            if name.startswith(MODEL) and not _is_finite(tensor) and not is_open_bound:
                raise TreadleError(
                    f"{name.removeprefix(MODEL)} is not finite, so step {state.step} was not saved. Earlier "
                    "checkpoints are intact. To train again, try a lower optimizer.lr or optimizer.weight_decay, with "
                    "--overwrite or in a new output.dir."
                )
        folder = self._partial(state.step)
        began = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        if self.mesh.rank == 0:
            text = json.dumps({"format": FORMAT, "ranks": self.mesh.world, **asdict(state)}, indent=2)
            (folder / STATE).write_text(text + "\n")
            flush(folder / STATE)
        file = folder / tensor_file(self.mesh.rank)
        shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        write_file(file.with_suffix(".tmp"), shapes, lambda name: [tensors.pop(name)], {"offsets": json.dumps(offsets)})
        sums = {file.name: checksum(file.with_suffix(".tmp"))}
        if self.mesh.rank == 0:
            sums[STATE] = checksum(folder / STATE)
        file.with_suffix(".json").write_text(json.dumps({"crc32": sums}) + "\n")
        flush(file.with_suffix(".json"))
        file.with_suffix(".tmp").rename(file)
        self.publish(state.step)
        self.seconds = time.monotonic() - began


def _host_has_room(size: int) -> bool:
    """Return whether this rank's share of the host's memory holds `size` bytes beside what the rank uses now."""
    share = devices.memory(torch.device("cpu"), find_place().local_world)
    return bool(psutil.Process().memory_info().rss + size <= share)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or all(extreme.isfinite() for extreme in tensor.aminmax())
