"""Sending weights through a folder that the trainer and the servers see at the same path."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors import SafetensorError

from treadle.runtime.errors import TreadleError
from treadle.sampling.vllm.server import Server, on_each
from treadle.sampling.vllm.transfer.tensors import StoredTensors, write_weights


class WeightsFolder:
    """A new folder in `parent`. Nobody else has written in it, so all of it may be deleted."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._path: Path | None = None  # made for the first transfer

    def write(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Make a folder inside it, call `fill` on that, and return its path."""
        try:
            folder = self._made() / name
            folder.mkdir()
            fill(folder)
        except (OSError, SafetensorError) as error:
            raise TreadleError(f"sampler.weights_dir: cannot write to {self._parent}: {error}") from None
        return folder

    def delete(self, name: str = "") -> None:
        """Delete a folder inside it, or without a name all of it."""
        if self._path:
            shutil.rmtree(self._path / name, ignore_errors=True)

    def _made(self) -> Path:
        if self._path is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._path = Path(tempfile.mkdtemp(prefix=".treadle-weights-", dir=self._parent))
            with contextlib.suppress(OSError):  # the server may run as another user, who can read the parent
                self._path.chmod(self._parent.stat().st_mode & 0o2755 | 0o700)
        return self._path


class FolderTransfer:
    """Writes whole weights once, and has every server reload them. A server is paused only while it reads."""

    def __init__(self, servers: Sequence[Server], folder: WeightsFolder, chunk_bytes: float) -> None:
        self._servers = servers
        self._folder = folder
        self._chunk_bytes = chunk_bytes

    def send(self, tensors: StoredTensors, label: str) -> None:
        path = self._folder.write(label, lambda folder: write_weights(folder, tensors, self._chunk_bytes))
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}

        def load(server: Server) -> None:
            was_paused = server.pause()
            if was_paused and server.transfer_backend():
                server.end_broken_update()
            elif was_paused:
                server.call("/collective_rpc", reload)  # this one only resets the layers that were half loaded
            server.call("/collective_rpc", reload)
            server.set_weights_label(label)
            server.resume()

        try:
            on_each(self._servers, load)
        finally:
            self._folder.delete(label)

    def close(self) -> None:
        self._folder.delete()
