"""A request's images and sounds. Only data URLs are read, unless the server's owner allows a folder or a host."""

import io
import urllib.parse
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.data.media import decoders
from treadle.data.media.downloads import download, is_address
from treadle.data.messages.conversation import Conversation
from treadle.data.messages.parts import MediaReference
from treadle.data.rows import BadRow
from treadle.serving import limits
from treadle.serving.errors import invalid


@dataclass(frozen=True)
class MediaSources:
    """Where a request's media may come from, besides its own body."""

    folder: Path | None = None  # files in it and below it
    hosts: tuple[str, ...] = ()  # each as an address has it: a name, with the port if that is not the usual one

    def read(self, conversation: Conversation, most_bytes: int) -> Conversation:
        """Return the conversation with each image and sound as bytes, of which there may be `most_bytes` in all."""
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
                media.append(MediaReference(given.kind, content))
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
