"""`treadle serve`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.arguments import Device, ModelName, Precision, Raw, System, TrustRemoteCode, without_recipe_keys
from treadle.serving.options import API_KEY_VARIABLE, ServerOptions


def serve(
    model: ModelName,
    host: Annotated[
        str, typer.Option(metavar="H", help="The address to listen on. Any but loopback needs an API key.")
    ] = ServerOptions.host,
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free one.")] = ServerOptions.port,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"What clients must send. {API_KEY_VARIABLE} keeps it out of ps.")
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The model's name in answers, if not MODEL.")] = None,
    system: System = None,
    raw: Raw = None,
    slots: Annotated[int, typer.Option(metavar="N", help="Answers that are decoded at once.")] = ServerOptions.slots,
    max_requests: Annotated[
        int, typer.Option(metavar="N", help="Requests that run or wait. One more gets a 429.")
    ] = ServerOptions.max_requests,
    max_length: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens of a prompt with its answer, if fewer than the model takes.")
    ] = None,
    cache_mb: Annotated[
        int | None, typer.Option(metavar="MB", help="The KV cache's limit. By default, a share of the memory.")
    ] = None,
    media_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Let requests name images in this folder.")
    ] = None,
    media_host: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Let requests name images on this host. It may be given several times."),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer OpenAI's protocol over HTTP."""
    from treadle.api.serve import serve

    with without_recipe_keys():
        serve(
            model,
            host=host,
            port=port,
            api_key=api_key,
            name=name,
            system=system,
            raw=raw,
            slots=slots,
            max_requests=max_requests,
            max_length=max_length,
            cache_mb=cache_mb,
            media_dir=media_dir,
            media_hosts=media_host or (),
            device=device,
            precision=precision,
            trust_remote_code=trust_remote_code,
        )
