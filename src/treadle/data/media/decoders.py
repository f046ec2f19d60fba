"""Finds the files of a row's images, video and audio, and decodes them to arrays."""

import base64
import hashlib
import io
import itertools
import math
import os
import tempfile
import urllib.parse
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from treadle.data.media.downloads import download, is_address
from treadle.data.rows import BadRow, brief
from treadle.recipe.sections.media import MediaSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.terminal import printable, without_userinfo

MAX_PIXELS = 1 << 27  # a small file can claim an image that no machine could hold
IMAGE_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "GIF",
    "BMP",
    "TIFF",
    "AVIF",
    "PPM",
)  # not formats for which Pillow runs a program
# This leaves out playlists and the like, through which a file could make FFmpeg open others.
CONTAINERS = "mov,mp4,m4a,matroska,webm,avi,flv,mpeg,mpegts,asf,gif,ogg,wav,w64,flac,mp3,aac,aiff,amr,au,caf"


@dataclass(frozen=True)
class Clip:
    """The sampled frames of a video."""

    frames: NDArray[np.uint8]  # [count, height, width, 3]
    times: list[float]  # of those frames, in seconds
    duration: float


@dataclass(frozen=True)
class MediaStore:
    """Finds media files. Bytes, data URIs and downloads are written to the cache, so that none stays in memory."""

    settings: MediaSettings
    cache: Path

    def locate(self, value: Any, folder: str, looked: list[str]) -> str:
        """Return the path of an image's or a clip's file. `folder` is that of the data file.

        Each path that is tried, and each URL that fails, is added to `looked`, for the token cache to check later.
        """
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, str) and value[:5].lower() == "data:":
            value = decode_data_uri(value)
        elif isinstance(value, str) and is_address(value):
            value = self._download(value, looked)
        if isinstance(value, bytes):
            looked.append(self._write_to_cache(value))
            return looked[-1]
        if not isinstance(value, str) or not value or "\0" in value:
            raise BadRow(f"media should be a path, an address, a data URI or bytes, not {brief(value)}")
        bases = filter(None, [self.settings.dir, folder, Path.cwd()])
        paths = list(dict.fromkeys(os.path.join(base, value.removeprefix("file://")) for base in bases))  # noqa: PTH118
        for path in paths:
            looked.append(path)
            if os.path.isfile(path):  # noqa: PTH113 (never raises)
                self._check_size(os.path.getsize(path), path)  # noqa: PTH202
                return path
        raise BadRow(f"there is no file {printable(paths[0][:300])}")

    def _check_size(self, size: int, name: str) -> None:
        if size > self.settings.max_mb * 2**20:
            raise BadRow(f"{printable(name[:300])} is larger than media.max_mb, {self.settings.max_mb:g}")

    def _download(self, url: str, looked: list[str]) -> bytes:
        try:
            content = download(url, int(self.settings.max_mb * 2**20))
        except BadRow:
            looked.append(url)
            raise
        self._check_size(len(content), without_userinfo(url))
        return content

    def _write_to_cache(self, content: bytes) -> str:
        """Write bytes to the cache under their hash, and return the path."""
        self._check_size(len(content), "one of its media")
        path = self.cache / "media" / hashlib.sha256(content).hexdigest()
        try:
            if not path.is_file():
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(content)
                Path(file.name).replace(path)
        except OSError as error:
            raise InputError(f"data.cache: cannot write to {path.parent}: {error.strerror}") from None
        return str(path)


def decode_data_uri(uri: str) -> bytes:
    kind, _, payload = uri.partition(",")
    try:
        return base64.b64decode(payload) if kind.endswith(";base64") else urllib.parse.unquote_to_bytes(payload)
    except ValueError:
        raise BadRow(f"{brief(uri)} is not valid base64") from None


def digest_of(files: Sequence[str]) -> str:
    """Return a digest of the files' contents."""
    total = hashlib.sha256()
    for path in files:
        with _reading(path, "file"), Path(path).open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


@contextmanager
def _reading(path: str, what: str) -> Iterator[None]:
    """Turn any error in reading a file into a BadRow that names it."""
    try:
        yield
    except BadRow as problem:
        raise BadRow(f"{printable(path)}: {problem}") from None
    except Exception as error:  # a decoder may fail in any way
        raise BadRow(f"{printable(path)} is not a readable {what} ({printable(first_line(error)[:200])})") from None


def _fit_size(width: int, height: int, max_pixels: int | None) -> tuple[int, int]:
    """Return the size scaled down to at most `max_pixels`. Raise BadRow if it is too large even to decode."""
    if width * height > MAX_PIXELS:
        raise BadRow(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}")
    scale = min(1, math.sqrt(max_pixels / (width * height))) if max_pixels else 1
    return max(1, int(width * scale)), max(1, int(height * scale))


@contextmanager
def _open_image(file: str | BinaryIO) -> Iterator[Any]:
    """Open an image, of which only the header is read."""
    from PIL import Image

    Image.init()
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(file, formats=[name for name in IMAGE_FORMATS if name in Image.OPEN]) as opened,
    ):
        yield opened


def check_image(file: BinaryIO, most_pixels: int) -> None:
    """Raise BadRow unless the header is that of an image with at most this many pixels."""
    try:
        with _open_image(file) as image:
            width, height = image.size
    except ImportError:
        raise BadRow("images need pillow; install it with `pip install pillow`") from None
    except Exception:  # a decoder may fail in any way
        raise BadRow(f"it is not a readable image of at most {most_pixels:,} pixels") from None
    if width * height > most_pixels:
        raise BadRow(f"it has {width:,} x {height:,} pixels, and the limit is {most_pixels:,}")


def decode_image(path: str, max_pixels: int | None) -> Any:
    """Return a PIL image, upright and in RGB, with white behind any transparency."""
    from PIL import Image, ImageOps

    with _reading(path, "image"):
        with _open_image(path) as opened:
            _fit_size(opened.width, opened.height, max_pixels)  # this refuses a huge image before it is decoded
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # a direct conversion would clip 16-bit values to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB").resize(_fit_size(image.width, image.height, max_pixels), Image.Resampling.BICUBIC)


def _sample_frames(times: list[float], duration: float, settings: MediaSettings) -> list[int]:
    """Return the indices of frames at even steps of time. Their number is even, because models take them in pairs."""
    count = max(2, min(round(duration * settings.fps), settings.max_frames, len(times)) // 2 * 2)
    return [int(np.searchsorted(times, duration * step / count + 1e-6, "right")) - 1 for step in range(count)]


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise BadRow(f"it lasts over {max_seconds:g} seconds, the limit from media.max_seconds or the model")


def video_from_frames(files: Sequence[str], settings: MediaSettings) -> Clip:
    """Build a video from image files, which are taken to be `media.fps` frames a second."""
    times = [index / settings.fps for index in range(len(files))]
    duration = len(files) / settings.fps
    _check_length(duration, settings.max_seconds)
    picks = _sample_frames(times, duration, settings)
    frames = [np.asarray(decode_image(files[index], settings.video_max_pixels)) for index in picks]
    if len({frame.shape for frame in frames}) > 1:
        raise BadRow(f"the frames that begin with {printable(files[0])} differ in size")
    return Clip(np.stack(frames), [times[index] for index in picks], duration)


@contextmanager
def _open_container(path: str, what: str) -> Iterator[Any]:
    import av

    options = {"format_whitelist": CONTAINERS}
    with _reading(path, what), io.FileIO(path) as file, av.open(file, "r", container_options=options) as container:
        yield container


def decode_video(path: str, settings: MediaSettings) -> Clip:
    """Sample a video file's frames. It uses their own timestamps, so a variable frame rate does no harm."""
    with _open_container(path, "video") as container:
        if not container.streams.video:
            raise BadRow("it has no picture")
        stream = container.streams.video[0]
        size = _fit_size(stream.width, stream.height, settings.video_max_pixels)
        unit = float(stream.time_base)
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        stamps = sorted(packet.dts if packet.pts is None else packet.pts for packet in packets)
        times = [(stamp - stamps[0]) * unit for stamp in stamps]
        duration = times[-1] + (times[-1] - times[-2] if len(times) > 1 else 1 / settings.fps)
        _check_length(duration, settings.max_seconds)
    picks = _sample_frames(times, duration, settings)
    frames = {}
    with _open_container(path, "video") as container:
        for index, frame in zip(range(picks[-1] + 1), container.decode(video=0), strict=False):
            if index in picks:
                pixels = frame.to_ndarray(format="rgb24", width=size[0], height=size[1])
                frames[index] = np.rot90(pixels, round(frame.rotation / 90))  # phones store frames sideways
        if picks[-1] not in frames:
            raise BadRow("some of its frames cannot be decoded")
        return Clip(np.stack([frames[index] for index in picks]), [times[index] for index in picks], duration)


def decode_audio(path: str, rate: int, max_seconds: float) -> NDArray[np.float32] | None:
    """Return a file's audio as mono samples at `rate`, or None if it has no audio."""
    import av

    with _open_container(path, "sound") as container:
        if not container.streams.audio:
            return None
        resampler = av.AudioResampler("fltp", rate=rate)
        parts = []
        length = 0
        for frame in itertools.chain(container.decode(audio=0), [None]):  # None flushes it
            for part in resampler.resample(frame):
                parts.append(part.to_ndarray().mean(0))
                length += part.samples
                _check_length(length / rate, max_seconds)
        samples = np.concatenate(parts) if parts else np.empty(0, np.float32)
        if length < rate // 10 or not np.isfinite(samples).all():
            raise BadRow("its sound is shorter than a tenth of a second, or not finite")
        return samples
