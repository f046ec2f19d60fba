"""The options of `treadle serve`, which are checked before anything is loaded."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from treadle.runtime.errors import InputError
from treadle.runtime.terminal import printable
from treadle.serving.access import is_loopback
from treadle.serving.limits import Limits

API_KEY_VARIABLE = "TREADLE_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    """Where a server listens, whom it lets in, and how much it takes on."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    slots: int = 64  # completions that are decoded at once
    max_requests: int = Limits.requests
    max_length: int | None = None  # of a prompt with its answer. By default the model's own
    cache_mb: int | None = None
    media_dir: Path | None = None
    media_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.api_key and not is_loopback(self.host):
            raise InputError(
                f"--host {printable(self.host)} lets other machines in, so it needs an API key; "
                f"set {API_KEY_VARIABLE}, or give --api-key"
            )
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("The API key goes in an HTTP header, so it must be ASCII without spaces")
        if not 0 <= self.port < 2**16:
            raise InputError("--port must be from 0 to 65535")
        for name in ("slots", "max_requests", "max_length", "cache_mb"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be at least 1")
        if self.media_dir and not self.media_dir.is_dir():
            raise InputError(f"--media-dir: {self.media_dir} is not a folder")
        for host in self.media_hosts:
            if not re.fullmatch(r"[a-z0-9._:\[\]-]+", host):
                raise InputError(f"--media-host: give a name such as example.com or localhost:9000, not {host!r}")
