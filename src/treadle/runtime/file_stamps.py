"""Telling whether a file has changed, without reading it."""

import os

Stamp = list[int] | None


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """Return a file's size and times, or None if it is not on this machine."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
