"""Checkpoints: a safetensors file and its checksum for each rank, and `state.json`. `docs/runs.md` gives the format."""

import contextlib
import json
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from treadle.data.sources.source import Position
from treadle.models.weights.storage import Piece, read_header, read_into, write_file
from treadle.optim.loss_scale import LossScale
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.runs.checkpoint import files, format1
from treadle.runs.checkpoint.files import STATE
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runs.ownership import flush
from treadle.runtime.errors import InputError, TreadleError, first_line

FORMAT = 2
MODEL = "model/"
SLOW_DISK = 100e6  # bytes per second from one rank; assumed until a save has been timed


class Damaged(InputError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class TrainState:
    """The contents of `state.json`: all that a resume needs apart from tensors."""

    step: int
    updates: int  # steps that were not skipped
    position: Position
    expert_shares: list[float]
    inputs: InputRecord
    roles: dict[str, str]  # with Muon: each weight's optimizer and blocks
    loss_scale: LossScale | None = None  # in fp16
    first_format: int = FORMAT  # of the run's first checkpoint
    interim: bool = False  # saved only because of `output.save_interval`, so the next checkpoint replaces it
    unlogged: dict[str, Any] | None = None  # the step's `metrics` and `completions`, if it was saved before its log


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, with its state and the index of its tensors. No tensor is read until it is restored."""

    folder: Path
    state: TrainState
    tensors: dict[str, list[Piece]]
    format: int = FORMAT  # in which it was written

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a checkpoint's state and its files' headers. Raises `Damaged` if they cannot be read."""
        try:
            saved = json.loads((folder / STATE).read_bytes())
            version = saved.pop("format")
            if version == 1:
                saved = format1.upgraded_state(saved)
            if version in (1, FORMAT):
                tensors = _tensor_index(folder, saved.pop("ranks"))
                saved["inputs"] = InputRecord(**saved["inputs"])
                if saved.get("loss_scale"):
                    saved["loss_scale"] = LossScale(**saved["loss_scale"])
                return cls(folder, TrainState(**saved), tensors, version)
        except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{folder} is damaged ({first_line(error).removeprefix(f'{folder}/')})") from None
        raise InputError(f"{folder} has format {version}, and this treadle reads 1 to {FORMAT}; upgrade treadle")

    def verify(self, part: int = 0, parts: int = 1) -> Self:
        """Compare the files with their checksums. Ranks share the work by each checking one `part` of `parts`."""
        try:
            for sums in sorted(self.folder.glob("rank-*.json"))[part::parts]:
                for name, expected in json.loads(sums.read_bytes())["crc32"].items():
                    if _checksum(self.folder / Path(name).name) != expected:
                        raise ValueError(f"{name} has changed since it was written")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.folder} is damaged ({first_line(error)})") from None
        return self

    @property
    def model_tensors(self) -> dict[str, list[Piece]]:
        """The weights, without the optimizer state, by their names in the model."""
        return {name.removeprefix(MODEL): pieces for name, pieces in self.tensors.items() if name.startswith(MODEL)}

    def restore(self, shards: Sequence[Shard]) -> None:
        """Read each shard's values into it, from whichever layout saved them."""
        for shard in shards:
            if shard.name not in self.tensors:
                raise InputError(f"{self.folder} has no tensor {shard.name}")
            read_into(shard.local, shard.offset, self.tensors[shard.name])


def _tensor_index(folder: Path, ranks: int) -> dict[str, list[Piece]]:
    """Return the stored pieces of each tensor."""
    tensors = defaultdict(list)
    for rank in range(ranks):
        entries, metadata = read_header(folder / _file(rank))
        offsets = json.loads(metadata["offsets"])
        for entry in entries:
            tensors[entry.key].append(Piece(entry, tuple(offsets[entry.key])))
    return dict(tensors)


def _file(rank: int) -> str:
    """Return the name of a rank's file of tensors."""
    return f"rank-{rank}.safetensors"


def _checksum(path: Path) -> str:
    """Return a file's CRC-32 in hexadecimal."""
    total = 0
    block = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            total = zlib.crc32(block[:size], total)
    return f"{total:08x}"


class CheckpointSaver:
    """Writes checkpoints in a thread while the next step runs.

    A checkpoint is written as `step-N.partial`, and renamed once every rank's file is whole.
    """

    def __init__(self, checkpoints: Path, mesh: Mesh, offload: bool, size: int) -> None:
        """`size` is the bytes that this rank writes."""
        self.checkpoints = checkpoints
        self.mesh = mesh
        self.step: int | None = None  # the one being written
        self.seconds = size / SLOW_DISK  # how long the last save took
        self.borrows = offload or mesh.device.type == "cpu"  # it reads the live tensors, which must not change yet
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(self, state: TrainState, shards: Sequence[Shard]) -> None:
        """Begin to write this rank's part of a checkpoint."""
        assert self.step is None
        owned = [shard for shard in shards if shard.owner and shard.local.numel()]
        # This copies from an accelerator. Host tensors are not copied, since that would double the run's memory.
        tensors = {shard.name: shard.local.detach().cpu() for shard in owned}
        self.step = state.step
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, state, tensors, {shard.name: shard.offset for shard in owned})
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
            if all((partial / _file(rank)).exists() for rank in range(self.mesh.world)):
                flush(partial)
                files.move(partial, partial.with_suffix(""))
                flush(self.checkpoints)
        return (partial.with_suffix("") / STATE).is_file()

    def discard(self, step: int) -> None:
        """Delete what has been written of a checkpoint that cannot be finished."""
        files.erase(self._partial(step))

    def _partial(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.partial"

    def _write(self, state: TrainState, tensors: dict[str, Tensor], offsets: dict[str, tuple[int, ...]]) -> None:
        for name, tensor in tensors.items():
            if name.startswith(MODEL) and not _is_finite(tensor):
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
        file = folder / _file(self.mesh.rank)
        shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        write_file(file.with_suffix(".tmp"), shapes, lambda name: [tensors.pop(name)], {"offsets": json.dumps(offsets)})
        sums = {file.name: _checksum(file.with_suffix(".tmp"))}
        if self.mesh.rank == 0:
            sums[STATE] = _checksum(folder / STATE)
        file.with_suffix(".json").write_text(json.dumps({"crc32": sums}) + "\n")
        flush(file.with_suffix(".json"))
        file.with_suffix(".tmp").rename(file)
        self.publish(state.step)
        self.seconds = time.monotonic() - began


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or all(extreme.isfinite() for extreme in tensor.aminmax())
