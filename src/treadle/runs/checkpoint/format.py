"""Checkpoints: a safetensors file and its checksum for each rank, and `state.json`. `docs/runs.md` gives the format."""

import hashlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from treadle.data.sources.source import Position
from treadle.models.weights.storage import Piece, read_header, read_into
from treadle.optim.loss_scale import LossScale
from treadle.parallel.shard import Shard
from treadle.runs.checkpoint import format1
from treadle.runs.checkpoint.files import STATE
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runtime.errors import InputError, first_line

FORMAT = 2
MODEL = "model/"
ID_LENGTH = 32
LLAMA4_DECODER = "language_model."


class DamagedCheckpoint(InputError):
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
    interim: bool = False  # saved off schedule, as by `output.save_interval`, so the next checkpoint replaces it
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
        """Read a checkpoint's state and its files' headers. Raises `DamagedCheckpoint` if they cannot be read."""
        try:
            saved = json.loads((folder / STATE).read_bytes())
            version = saved.pop("format")
            if version == 1:
                saved = format1.upgraded_state(saved)
            if version in (1, FORMAT):
                tensors = _tensor_index(folder, saved.pop("ranks"))
                saved["inputs"].setdefault("adaptation", {}).setdefault(
                    "nf4_scales", "fp32"
                )  # as before it was recorded
                saved["inputs"] = InputRecord(**saved["inputs"])
                if saved.get("loss_scale"):
                    saved["loss_scale"] = LossScale(**saved["loss_scale"])
                return cls(folder, TrainState(**saved), tensors, version)
        except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{folder} is damaged ({first_line(error).removeprefix(f'{folder}/')})") from None
        raise InputError(f"{folder} has format {version}, and this treadle reads 1 to {FORMAT}; upgrade treadle")

    def verify(self, part: int = 0, parts: int = 1) -> Self:
        """Compare the files with their checksums. Ranks share the work by each checking one `part` of `parts`."""
        try:
            for sums in sorted(self.folder.glob("rank-*.json"))[part::parts]:
                for name, expected in json.loads(sums.read_bytes())["crc32"].items():
                    if checksum(self.folder / Path(name).name) != expected:
                        raise ValueError(f"{name} has changed since it was written")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{self.folder} is damaged ({first_line(error)})") from None
        return self

    @property
    def model_tensors(self) -> dict[str, list[Piece]]:
        """The weights, without the optimizer state, by their names in the model."""
        return {name.removeprefix(MODEL): pieces for name, pieces in self.tensors.items() if name.startswith(MODEL)}

    def named_for(self, model_type: str) -> Self:
        """Return it with the names that this type of model has now. Llama 4 was once built without its towers."""
        if model_type != "llama4" or any(LLAMA4_DECODER in name for name in self.tensors):
            return self
        old_start = re.compile(r"(^|/)(?=(model|lm_head)\.)")
        tensors = {old_start.sub(rf"\1{LLAMA4_DECODER}", name): pieces for name, pieces in self.tensors.items()}
        roles = {old_start.sub(LLAMA4_DECODER, name): role for name, role in self.state.roles.items()}
        return replace(self, tensors=tensors, state=replace(self.state, roles=roles))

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
        entries, metadata = read_header(folder / tensor_file(rank))
        offsets = json.loads(metadata["offsets"])
        for entry in entries:
            tensors[entry.key].append(Piece(entry, tuple(offsets[entry.key])))
    return dict(tensors)


def checkpoint_id(folder: Path) -> str:
    """Return a digest of a checkpoint's recorded checksums, which tells it from any other without reading a tensor."""
    sums = b"".join(file.read_bytes() for file in sorted(folder.glob("rank-*.json")))
    return hashlib.sha256(sums).hexdigest()[:ID_LENGTH]


def tensor_file(rank: int) -> str:
    """Return the name of a rank's file of tensors."""
    return f"rank-{rank}.safetensors"


def checksum(path: Path) -> str:
    """Return a file's CRC-32 in hexadecimal."""
    total = 0
    block = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            total = zlib.crc32(block[:size], total)
    return f"{total:08x}"
