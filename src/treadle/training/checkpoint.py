"""Checkpoints: a safetensors file and its checksum for each rank, and `state.json`. `docs/runs.md` gives the format."""

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from treadle.data.source import Position
from treadle.errors import InputError, TreadleError, first_line
from treadle.models.storage import Piece, read_header, read_into, write_file
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.training.inputs import Inputs
from treadle.training.scaling import LossScale

FORMAT = 1
MODEL = "model/"
SLOW_DISK = 100e6  # bytes in a second from one rank, until a save has been timed


class Damaged(InputError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class State:
    step: int
    updates: int  # steps that were not skipped
    position: Position
    expert_shares: list[float]
    inputs: Inputs
    roles: dict[str, str]  # with Muon: each weight's optimizer and blocks
    loss_scale: LossScale | None = None  # in fp16


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State
    tensors: dict[str, list[Piece]]

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / "state.json").read_bytes())
            if (version := saved.pop("format")) == FORMAT:
                tensors = defaultdict(list)
                for rank in range(saved.pop("ranks")):
                    entries, metadata = read_header(folder / _file(rank))
                    offsets = json.loads(metadata["offsets"])
                    for entry in entries:
                        tensors[entry.key].append(Piece(entry, tuple(offsets[entry.key])))
                scale = saved.get("loss_scale")
                typed = {"inputs": Inputs(**saved["inputs"]), "loss_scale": scale and LossScale(**scale)}
                return cls(folder, State(**saved | typed), dict(tensors))
        except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{folder} is damaged ({first_line(error).removeprefix(f'{folder}/')})") from None
        raise InputError(f"{folder} has format {version}, and this treadle reads {FORMAT}; upgrade treadle")

    def verify(self, part: int = 0, parts: int = 1) -> Self:
        """Read the files through, or a rank's part of them, and compare their checksums."""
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
        return {name.removeprefix(MODEL): pieces for name, pieces in self.tensors.items() if name.startswith(MODEL)}

    def restore(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name not in self.tensors:
                raise InputError(f"{self.folder} has no tensor {shard.name}")
            read_into(shard.local, shard.offset, self.tensors[shard.name])


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    found = {int(match[1]): path for path in checkpoints.glob("*") if (match := re.fullmatch(r"step-(\d+)", path.name))}
    return dict(sorted(found.items()))


def _file(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def _checksum(path: Path) -> str:
    total, block = 0, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            total = zlib.crc32(block[:size], total)
    return f"{total:08x}"


def flush(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Saver:
    """Writes in a thread while the next step runs. The folder gets its name when every rank's file is whole."""

    def __init__(self, checkpoints: Path, mesh: Mesh, keep: int | None, offload: bool, size: int) -> None:
        """`size` is the bytes that this rank writes."""
        self.checkpoints, self.mesh, self.keep = checkpoints, mesh, keep
        self.step: int | None = None  # the one being written
        self.best: int | None = None
        self.seconds = size / SLOW_DISK  # that the last save took
        self.borrows = offload or mesh.device.type == "cpu"  # it reads the live tensors, which must not change yet
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(self, state: State, shards: Sequence[Shard], best: int | None = None) -> None:
        """The checkpoint of step `best` stays, beside the latest ones."""
        assert self.step is None
        self.best = best
        mine = [shard for shard in shards if shard.owner and shard.local.numel()]
        # From an accelerator this is a copy. On the host it is none, which would double the run's memory.
        tensors = {shard.name: shard.local.detach().cpu() for shard in mine}
        self.step = state.step
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, state, tensors, {shard.name: shard.offset for shard in mine})
        thread.shutdown(wait=False)

    def finish(self) -> int | None:
        """Wait for the checkpoint being written, if any, then delete old ones. All ranks call it. Returns its step."""
        step, writing, self.step, self._writing = self.step, self._writing, None, None
        if step is None or writing is None:
            return None

        def wait() -> None:
            try:
                writing.result()
            except OSError as error:
                raise TreadleError(
                    f"Step {step} could not be saved: {error}. Earlier checkpoints are intact."
                ) from None

        def tidy() -> None:
            self._publish(step)  # on a network disk, the last rank to finish may not have seen the others' files
            if step not in (steps := saved_steps(self.checkpoints)):
                raise TreadleError(f"output.dir: {self.checkpoints.parent} must be on a disk that all machines share")
            for old in set(list(steps)[: -self.keep] if self.keep else ()) - {self.best}:
                shutil.rmtree(steps[old].rename(steps[old].with_suffix(".partial")))

        try:
            self.mesh.together(wait)
        except TreadleError:  # no rank is writing now, and the disk may be full
            shutil.rmtree(self.checkpoints / f"step-{step}.partial", ignore_errors=True)
            raise
        self.mesh.first(tidy)
        return step

    def _write(self, state: State, tensors: dict[str, Tensor], offsets: dict[str, tuple[int, ...]]) -> None:
        for name, tensor in tensors.items():
            if name.startswith(MODEL) and not _finite(tensor):
                raise TreadleError(f"{name.removeprefix(MODEL)} is not finite, so step {state.step} was not saved")
        folder, began = self.checkpoints / f"step-{state.step}.partial", time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        if self.mesh.rank == 0:
            text = json.dumps({"format": FORMAT, "ranks": self.mesh.world, **asdict(state)}, indent=2)
            (folder / "state.json").write_text(text + "\n")
            flush(folder / "state.json")
        file = folder / _file(self.mesh.rank)
        shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        write_file(file.with_suffix(".tmp"), shapes, lambda name: [tensors.pop(name)], {"offsets": json.dumps(offsets)})
        sums = {file.name: _checksum(file.with_suffix(".tmp"))}
        sums |= {"state.json": _checksum(folder / "state.json")} if self.mesh.rank == 0 else {}
        file.with_suffix(".json").write_text(json.dumps({"crc32": sums}) + "\n")
        flush(file.with_suffix(".json"))
        file.with_suffix(".tmp").rename(file)
        self._publish(state.step)
        self.seconds = time.monotonic() - began

    def _publish(self, step: int) -> None:
        folder = self.checkpoints / f"step-{step}.partial"
        with contextlib.suppress(FileNotFoundError):  # another rank was quicker
            if all((folder / _file(rank)).exists() for rank in range(self.mesh.world)):
                flush(folder)
                folder.rename(folder.with_suffix(""))
                flush(self.checkpoints)


def _finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or all(extreme.isfinite() for extreme in tensor.aminmax())
