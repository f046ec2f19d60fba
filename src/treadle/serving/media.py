"""A request's images and sounds. Only data URLs are read, unless the server's owner allows a folder or a host."""

import hashlib
import io
import os
import tempfile
import urllib.parse
import weakref
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.data.media import decoders
from treadle.data.media.downloads import download, is_address
from treadle.data.messages.conversation import Conversation
from treadle.data.messages.parts import MediaReference
from treadle.data.rows import BadRow
from treadle.serving import limits
from treadle.serving.errors import invalid

KEPT_FILES = 64  # of ended requests. The next turn of a chat sends the same images, and finds their KV cache by them


class SpooledFile(os.PathLike[str]):
    """A temporary file, which is deleted with the last reference to this object."""

    def __init__(self, content: bytes, folder: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            self._path = file.name
            weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
            file.write(content)

    def __fspath__(self) -> str:
        return self._path


class Spool:
    """Keeps media in files only while a call holds them, so that a server's disk does not fill up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: weakref.WeakValueDictionary[bytes, SpooledFile] = weakref.WeakValueDictionary()
        self._recent: deque[SpooledFile] = deque(maxlen=KEPT_FILES)

    def add(self, content: bytes) -> SpooledFile:
        digest = hashlib.sha256(content).digest()
        file = self._files.get(digest) or SpooledFile(content, self._folder)
        self._files[digest] = file
        self._recent.append(file)
        return file


def without_paths(error: str, prompt: Conversation | str) -> str:
    """Return an error with each spooled file named by its number among the prompt's media, as its client knows it."""
    for number, given in enumerate(prompt.media if isinstance(prompt, Conversation) else (), 1):
        if isinstance(given.value, SpooledFile):
            error = error.replace(os.fspath(given.value), f"media item {number}")
    return error


@dataclass(frozen=True)
class MediaSources:
    """Where a request's media may come from, besides its own body."""

    folder: Path | None = None  # files in it and below it
    hosts: tuple[str, ...] = ()  # each as an address has it: a name, with the port if that is not the usual one
    spool: Spool | None = None  # without one, media go to the encoder's cache, where they stay for training

    def read(self, conversation: Conversation, most_bytes: int) -> Conversation:
        """Return the conversation with its images and sounds read and checked. They may have `most_bytes` in all."""
        if len(conversation.media) > limits.MAX_MEDIA:
            raise invalid("messages", f"a request may have at most {limits.MAX_MEDIA} images and sounds")
        room = most_bytes
        messages = []
        for index, message in enumerate(conversation.messages):
            media = []
            for given in message.media:
                try:
                    content = self._content(given.value, room)
                    if len(content) > room:
                        raise BadRow(f"a request's media may have {most_bytes:,} bytes in all")
                    if given.kind == "image":
                        decoders.check_image(io.BytesIO(content), limits.MAX_PIXELS)
                except BadRow as problem:
                    raise invalid(f"messages.{index}.content", f"its {given.kind} is refused: {problem}") from None
                room -= len(content)
                media.append(MediaReference(given.kind, self.spool.add(content) if self.spool else content))
            messages.append(replace(message, media=tuple(media)) if media else message)
        return replace(conversation, messages=tuple(messages))

    def _content(self, url: str, most: int) -> bytes:
        """Return what a URL holds, or its first `most` + 1 bytes."""
        if url[:5].lower() == "data:":
            return decoders.decode_data_uri(url)
        if not is_address(url):
            return self._file(url, most)
        if not self.hosts:
            raise BadRow("this server fetches no address; send a data URL, or start it with --media-host")
        return download(url, most, self.hosts)

    def _file(self, url: str, most: int) -> bytes:
        if not self.folder:
            raise BadRow("this server opens no file; send a data URL, or start it with --media-dir")
        name = urllib.parse.unquote(url.removeprefix("file://")) if url.startswith("file://") else url
        try:
            folder = self.folder.resolve()
            path = (folder / name).resolve()  # with links followed, since one may lead out of the folder
            if path.is_relative_to(folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(most + 1)
        except (OSError, ValueError, RuntimeError):
            pass
        # One answer for every failure, so that a client learns nothing about other files.
        raise BadRow("there is no such file in the folder of --media-dir")
