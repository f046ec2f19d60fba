"""`treadle generate`."""

import sys
from typing import Annotated

import typer


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, an export or a hub name.")],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, in place of a chat.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")] = 0.0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as plain text.")] = False,
    device: Annotated[str, typer.Option(metavar="KIND", help="auto, cpu, cuda, npu or mps.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Answer a prompt, or chat."""
    from treadle.data.rows import printable
    from treadle.sampling.chat import Chat

    chat = Chat(model, trust_remote_code, system=system, device=device, raw=raw)

    def show(text: str) -> None:  # a model's text must not steer the terminal
        print("\n".join(map(printable, text.split("\n"))) if sys.stdout.isatty() else text, end="", flush=True)

    def reply(text: str) -> None:
        chat.answer(text, max_tokens, temperature, show)
        print()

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
