"""`treadle generate`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.arguments import Device, ModelName, Precision, Raw, System, TrustRemoteCode, without_recipe_keys
from treadle.runtime import terminal
from treadle.runtime.errors import InputError

if TYPE_CHECKING:
    from treadle.data.formats.prompting import Question
    from treadle.sampling.chat import Chat, GenerationOptions

MediaPaths = dict[str, list[str] | None]


def _media_option(what: str) -> Any:
    return typer.Option(metavar="PATH", help=f"{what} for the first prompt. It may be given several times.")


def generate(
    model: ModelName,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, in place of a chat.")] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Answer each row of a data file or line of a text, as JSON.")
    ] = None,
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file's column with the prompts, if it is not detected.")
    ] = None,
    image: Annotated[list[str] | None, _media_option("An image")] = None,
    video: Annotated[list[str] | None, _media_option("A video")] = None,
    audio: Annotated[list[str] | None, _media_option("A sound")] = None,
    system: System = None,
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
    raw: Raw = None,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer a prompt, or chat."""
    if file and prompt is not None:
        raise InputError("Give --prompt or --file, and not both")
    if column and not file:
        raise InputError("--column names a column of --file; give both")
    if file and not file.exists():
        raise InputError(f"{file}: No such file or directory")
    from treadle.api.open_model import open_model
    from treadle.sampling.chat import Chat, GenerationOptions

    media = {"images": image, "videos": video, "audios": audio}
    options = GenerationOptions(max_tokens, temperature, top_k, top_p, threshold, steps)
    settings = {"system": system, "device": device, "precision": precision, "raw": raw}
    media_dir = file.absolute().parent if file else None
    with without_recipe_keys(), open_model(model, trust_remote_code, media_dir=media_dir, **settings) as loaded:
        chat = Chat(loaded)
        if file:
            _answer_file(chat, file, column, options, media)
        elif prompt is not None:
            _reply(chat, prompt, options, media)
        else:
            _converse(chat, options, media)


def _answer_file(chat: "Chat", file: Path, column: str | None, options: "GenerationOptions", media: MediaPaths) -> None:
    from treadle.data.formats.questions import read_questions

    questions = read_questions(file, chat.model.prompting, column)
    for question, answer in zip(questions, chat.answer_each(questions, options, media), strict=True):
        line = {
            "prompt": _prompt_for_output(question),
            "answer": answer.text,
            "tokens": answer.tokens,
            "passes": answer.passes,
        }
        terminal.output(json.dumps(line))


def _prompt_for_output(question: "Question") -> str | list[dict[str, str]]:
    """Return a prompt as its text or, if it has several messages, as a list of them."""
    from treadle.data.messages.parts import MEDIA_MARKER

    messages = [
        {"role": one.role, "content": one.content.replace(MEDIA_MARKER, "")} for one in question.conversation.messages
    ]
    return messages[0]["content"] if len(messages) == 1 else messages


def _converse(chat: "Chat", options: "GenerationOptions", media: MediaPaths) -> None:
    interactive = terminal.is_terminal(sys.stdin)
    if interactive:
        terminal.say("Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            _reply(chat, line, options, media)
            media = {}


def _reply(chat: "Chat", prompt: str, options: "GenerationOptions", media: MediaPaths) -> None:
    with _filling() if chat.model.blocks else _streaming() as show:
        answer = chat.answer(prompt, options, show, media)
        show(answer.text, final=True)
    if chat.model.blocks:
        terminal.say(f"{answer.tokens / answer.passes:.2f} tokens for each forward pass", err=True)


@contextmanager
def _streaming() -> Iterator[Callable[..., None]]:
    """Print an answer word by word, as it is generated."""
    shown = 0

    def show(text: str, final: bool = False) -> None:
        nonlocal shown
        # The last word may still change, as may half of a character.
        end = len(text) if final else max(text.rfind(" "), text.rfind("\n"), shown)
        terminal.output_verbatim(text[shown:end], end="\n" if final else "")
        shown = end

    yield show


@contextmanager
def _filling() -> Iterator[Callable[..., None]]:
    """Show a diffusion model's blocks as they fill in, on a terminal."""
    from rich.live import Live
    from rich.text import Text

    def show_final(text: str, final: bool = False) -> None:
        if final:
            terminal.output_verbatim(text)

    def redraw(text: str, final: bool = False) -> None:
        live.update(Text(terminal.printable_lines(text)), refresh=True)

    if not sys.stdout.isatty():
        yield show_final
        return
    with Live(auto_refresh=False) as live:
        yield redraw
