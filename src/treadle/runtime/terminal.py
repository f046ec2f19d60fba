"""All text for the terminal goes through here.

Names of files, runs and keys come from outside and may hold escape codes, so control characters are shown as text.
"""

import os
import re
import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import TextIO


def printable(text: str) -> str:
    """Return the text as one line, with each control character spelt as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def without_userinfo(text: str) -> str:
    """Return the text without the `user:password@` of any URL in it."""
    return re.sub(r'(?<=://)[^/?#"]*@', "", text)


def output(text: str, end: str = "\n") -> None:
    """Print a command's result. Unlike `say`, this raises if the text cannot be written."""
    print(_encodable(text, sys.stdout), end=end, flush=True)


def output_verbatim(text: str, end: str = "\n") -> None:
    """Print a model's answer: escaped for a terminal, and exactly as it is for a pipe or a file."""
    if is_terminal(sys.stdout):
        output(text, end)
    else:
        print(text, end=end, flush=True)


def say(text: str, *, err: bool = False) -> None:
    """Print a message, on standard error if `err`. It never raises: a run must outlive its terminal."""
    stream = sys.stderr if err else sys.stdout
    if stream is not None:  # Python has no stream for a descriptor that was closed at its start
        BestEffortStream(stream).write(_encodable(text, stream) + "\n")


def interject(text: str) -> None:
    """Print a message from a signal handler, which may have interrupted a write to a buffered stream."""
    with suppress(OSError):
        os.write(2, f"\n{printable_lines(text)}\n".encode())


def show_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print an uncaught error, as `sys.excepthook` does."""
    say("".join(traceback.format_exception(kind, error, trace)).rstrip(), err=True)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


class BestEffortStream:
    """A stream that discards its text once the terminal is closed, the pipe is broken or the log's disk is full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self._discard()
        return len(text)

    def flush(self) -> None:
        self.write("")

    def isatty(self) -> bool:
        return self._stream.isatty()

    def _discard(self) -> None:
        """Point the descriptor at /dev/null, so that libraries' writes and Python's last flush succeed too."""
        with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), self._stream.fileno())


def _encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable_lines(text).encode(encoding, "backslashreplace").decode(encoding)
