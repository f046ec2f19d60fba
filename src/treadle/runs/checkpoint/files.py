"""A run's checkpoints as folders: finding, moving, deleting and pinning them. It imports nothing heavy.

A user may keep files of their own in a checkpoint's folder. Those stay where they are.
"""

import errno
import fcntl
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STATE = "state.json"
OWN_FILE = re.compile(r"state\.json|rank-\d+\.(safetensors|json|tmp)")


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Return each checkpoint's folder by its step, oldest first."""
    found = {}
    for folder in checkpoints.glob("step-*"):
        if (match := re.fullmatch(r"step-(\d+)", folder.name)) and own_files(folder):
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def own_files(folder: Path) -> list[Path]:
    """Return the files of the checkpoint in this folder, with its state last."""
    try:
        return sorted(path for path in folder.iterdir() if OWN_FILE.fullmatch(path.name))
    except (FileNotFoundError, NotADirectoryError):  # a running job may have just deleted it
        return []


def move(folder: Path, target: Path) -> None:
    """Rename a checkpoint. That is atomic unless either folder holds files of the user's."""
    files = own_files(folder)
    if not target.exists() and len(files) == len(list(folder.iterdir())):
        folder.rename(target)
        return
    target.mkdir(exist_ok=True)
    for path in files:
        path.rename(target / path.name)
    with suppress(OSError):
        folder.rmdir()


def erase(folder: Path) -> None:
    """Delete a checkpoint's files, and its folder if that leaves it empty."""
    for path in own_files(folder):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def delete(folder: Path) -> bool:
    """Delete a whole checkpoint, unless an export is reading it or it is a link. Returns whether it was deleted."""
    if folder.is_symlink():
        return False
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((folder / STATE).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # other errors are a damaged checkpoint, or a disk without locks
            if error.errno == errno.EAGAIN:
                return False
        partial = folder.with_suffix(".partial")
        move(folder, partial)
    erase(partial)
    return True


@contextmanager
def pinned(folder: Path) -> Iterator[bool]:
    """Keep a running job from deleting this checkpoint. Yields whether it is still there."""
    with ExitStack() as stack:
        with suppress(OSError):  # it is gone or damaged, or the disk has no locks
            fcntl.flock(stack.enter_context((folder / STATE).open("rb")), fcntl.LOCK_SH)
        yield bool(own_files(folder))
