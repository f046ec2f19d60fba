"""The user's own code, named in a recipe as `file.py:name` or `package.module:name`."""

import functools
import hashlib
import importlib
import inspect
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.runtime.errors import InputError, first_line


def check_exists(path: str, key: str) -> None:
    """Raise InputError if the path names a Python file that does not exist."""
    file = path.rpartition(":")[0]
    if file.endswith(".py") and not Path(file).is_file():
        raise InputError(f"{key}: there is no file {file}")


def import_callable(path: str, key: str) -> Any:
    """Import the function or class that the path names. Errors name the recipe's `key`."""
    check_exists(path, key)
    where, _, name = path.rpartition(":")
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == where]
        at = f", line {lines[-1]}" if lines else ""
        raise InputError(
            f"{key}: {where}{at} cannot be imported: {type(error).__name__}: {first_line(error)}"
        ) from None
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {where} has no {name}; it has {', '.join(own) or 'no function'}") from None
    if not callable(found):
        raise InputError(f"{key}: {name} in {where} is not a function")
    return found


def source_digest(path: str, key: str) -> str:
    """Return a digest of a function's name and of the file that it comes from. Moving the file does not change it."""
    function = import_callable(path, key)
    where, _, name = path.rpartition(":")
    files = {where if where.endswith(".py") else getattr(sys.modules[where], "__file__", None)}
    files.add(getattr(inspect.getmodule(function), "__file__", None))  # `where` may only import it
    sources = {Path(file).read_bytes() for file in files if file and Path(file).is_file()}
    return hashlib.sha256(b"\0".join([name.encode(), *sorted(sources)])).hexdigest()


def _run_file(file: Path) -> ModuleType:
    """Import a Python file, and again only if its text has changed.

    It can import the files beside it, but those hide no installed package.
    """
    text = file.read_bytes()
    name = f"treadle_user_{zlib.crc32(bytes(file) + text):x}"
    if name not in sys.modules:
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(text, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
