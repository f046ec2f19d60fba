"""`treadle generate`."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.errors import InputError


def _medium(what: str) -> Any:
    return typer.Option(metavar="PATH", help=f"{what} for the first prompt. It may be given several times.")


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, an export or a hub name.")],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, in place of a chat.")] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Answer each of its lines, in batches, as JSON.")
    ] = None,
    image: Annotated[list[str] | None, _medium("An image")] = None,
    video: Annotated[list[str] | None, _medium("A video")] = None,
    audio: Annotated[list[str] | None, _medium("A sound")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="Draw among the K likeliest tokens.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, metavar="P", help="Draw among those that make up P.")] = 1.0,
    threshold: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Diffusion: accept tokens likelier than this (0.95)."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Diffusion: the most passes for a block.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as plain text.")] = False,
    device: Annotated[str, typer.Option(metavar="KIND", help="auto, cpu, cuda, npu or mps.")] = "auto",
    precision: Annotated[str, typer.Option(metavar="TYPE", help="auto, fp32, bf16 or fp16.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Answer a prompt, or chat."""
    if file and prompt is not None:
        raise InputError("Give --prompt or --file, and not both")
    prompts = _lines(file) if file else []
    from treadle.sampling.chat import Chat, Wishes

    chat = Chat(model, trust_remote_code, system=system, device=device, precision=precision, raw=raw)
    media = {"images": image, "videos": video, "audios": audio}
    wishes = Wishes(max_tokens, temperature, top_k, top_p, threshold, steps)

    def reply(text: str) -> None:
        with _filling() if chat.diffusion else _streaming() as show:
            answer = chat.answer(text, wishes, show, media)
            media.clear()
            show(answer.text, True)
        if chat.diffusion:
            print(f"{answer.tokens / answer.passes:.2f} tokens for each forward pass", file=sys.stderr)

    if file:
        for text, answer in zip(prompts, chat.answer_each(prompts, wishes, media), strict=True):
            print(
                json.dumps({"prompt": text, "answer": answer.text, "tokens": answer.tokens, "passes": answer.passes}),
                flush=True,
            )
        return
    if prompt is not None:
        reply(prompt)
        return
    if sys.stdin.isatty():
        print("Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            reply(line)


def _lines(file: Path) -> list[str]:
    from treadle.data.containers import as_text

    try:
        with as_text(io.BytesIO(file.read_bytes()), str(file)) as text:
            return [line.lstrip("\ufeff") for line in text.read().split("\n") if line.strip("\ufeff").strip()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', error)}") from None


def _safe(text: str) -> str:
    """A model's text must not steer the terminal."""
    from treadle.data.rows import printable

    return "\n".join(map(printable, text.split("\n"))) if sys.stdout.isatty() else text


@contextmanager
def _streaming() -> Iterator[Callable[..., None]]:
    shown = 0

    def show(text: str, final: bool = False) -> None:
        nonlocal shown
        # The last word may still change, as may half of a character.
        end = len(text) if final else max(text.rfind(" "), text.rfind("\n"), shown)
        print(_safe(text[shown:end]), end="\n" if final else "", flush=True)
        shown = end

    yield show


@contextmanager
def _filling() -> Iterator[Callable[..., None]]:
    """A terminal shows the blocks as they fill in."""
    from rich.live import Live
    from rich.text import Text

    if not sys.stdout.isatty():
        yield lambda text, final=False: print(text) if final else None
        return
    with Live(auto_refresh=False) as live:
        yield lambda text, final=False: live.update(Text(_safe(text)), refresh=True)
