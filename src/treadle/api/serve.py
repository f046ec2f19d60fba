"""`treadle.serve`."""

import os
from collections.abc import Sequence
from pathlib import Path

from treadle.runtime import terminal
from treadle.serving import require_extra
from treadle.serving.options import API_KEY_VARIABLE, ServerOptions


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = ServerOptions.host,
    port: int = ServerOptions.port,
    api_key: str | None = None,
    name: str | None = None,
    system: str | None = None,
    raw: bool | None = None,
    slots: int = ServerOptions.slots,
    max_requests: int = ServerOptions.max_requests,
    max_length: int | None = None,
    cache_mb: int | None = None,
    media_dir: str | os.PathLike[str] | None = None,
    media_hosts: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Answer OpenAI's protocol from a run folder, an export, an adapter or a hub name, until interrupted."""
    options = ServerOptions(
        host=host,
        port=port,
        api_key=api_key or os.environ.get(API_KEY_VARIABLE),
        slots=slots,
        max_requests=max_requests,
        max_length=max_length,
        cache_mb=cache_mb,
        media_dir=Path(media_dir).expanduser() if media_dir else None,
        media_hosts=tuple(one.lower() for one in media_hosts),
    )
    require_extra("treadle serve")
    from treadle.serving.server import listen

    with listen(host, port) as listener:  # before the slow imports, so that a taken port is reported at once
        from treadle.api.open_model import open_model
        from treadle.serving.local import local_server

        path = os.fspath(model)
        with (
            open_model(path, trust_remote_code, system=system, raw=raw, device=device, precision=precision) as loaded,
            local_server(loaded, name or path, listener, options) as server,
        ):
            context = f"a context of {server.model.max_length:,} tokens"
            if setting := server.model.length_setting:
                context += f" (limited by {setting})"
            terminal.say(f"Serving {server.model.name} at {server.url}/v1 with {context}. Ctrl-C stops it.")
            server.decoding.run()
