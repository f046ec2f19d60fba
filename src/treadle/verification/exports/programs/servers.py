"""A private llama-server or Ollama on a free loopback port, which runs an export's files as they are."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.runtime.errors import InputError
from treadle.runtime.machine import cache_folder, cores
from treadle.runtime.signals import deferring_signals, on_signals, stop_now
from treadle.runtime.terminal import printable
from treadle.verification.exports.programs.connection import TIMEOUT, Connection, ProgramFailed, Refused

HOST = "127.0.0.1"
OLLAMA_MODEL = "export"  # the name under which a private Ollama has the Modelfile's model
INSTALL = {  # conda-forge's two packages overwrite each other's libraries, so each needs an environment of its own
    "llama-server": "Install it with `brew install llama.cpp` or `conda create -n llama -c conda-forge llama.cpp`",
    "ollama": "Install it from https://ollama.com/download, or with `conda create -n ollama -c conda-forge ollama`",
}
# The user's own settings of these programs would change what is checked, and a proxy would be sent the prompts.
FOREIGN_VARIABLE = re.compile(r"LLAMA_.*|OLLAMA_.*|.*_proxy", re.IGNORECASE)
# On a CPU their flash attention sums in f16, whose error on a long prompt would be blamed on the export.
NO_FLASH_ATTENTION = {"LLAMA_ARG_FLASH_ATTN": "off", "OLLAMA_FLASH_ATTENTION": "0"}
TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
ERROR_LINE = re.compile(r"error|failed|assert|panic|exception", re.IGNORECASE)


def find_program(name: str) -> str:
    """Return the path of `llama-server` or `ollama`. Raise InputError, with how to install it, if it is missing."""
    path = shutil.which(name)
    if path is None:
        raise InputError(f"{name} is not on the PATH. {INSTALL[name]}")
    return str(Path(path).absolute())


def thread_count() -> int:
    """Return the CPU threads for a program. By itself it counts the machine's cores, which a container may not have."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else cores(1)


@contextmanager
def llama_server(
    model: Path, adapter: Path | None = None, context: int = 2048, arguments: Sequence[str] = ()
) -> Iterator[Connection]:
    """Run llama-server on a GGUF file with its embedded template, until the block ends."""
    port = _free_port()
    command = [find_program("llama-server"), "--model", str(model.absolute()), "--host", HOST, "--port", str(port)]
    command += ["--jinja", "--ctx-size", str(context), "--parallel", "1", "--threads", str(thread_count())]
    if adapter:
        command += ["--lora", adapter.name]  # a comma in its folder's name would split the path
    connection = Connection(f"http://{HOST}:{port}", "llama-server")
    with _serving([*command, *arguments], _environment(), connection, "/health", (adapter or model).parent):
        yield connection


@contextmanager
def ollama_server(modelfile: Path, context: int = 2048) -> Iterator[Connection]:
    """Run an Ollama that has only the Modelfile's model, under the name `OLLAMA_MODEL`, until the block ends."""
    program = find_program("ollama")
    address = f"{HOST}:{_free_port()}"
    connection = Connection(f"http://{address}", "ollama")
    with _ollama_home() as home:
        environment = _environment() | {
            "HOME": home,
            "OLLAMA_MODELS": str(Path(home, "models")),
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(context),
        }
        with _serving([program, "serve"], environment, connection, "/api/version", Path(home)):
            create = [program, "create", OLLAMA_MODEL, "--file", str(modelfile.absolute())]
            with _running(create, environment, modelfile.parent) as (process, log):
                if process.wait():
                    raise ProgramFailed(f"`ollama create` refuses {modelfile}: {_cause_in(log)}")
            yield connection


@contextmanager
def _ollama_home() -> Iterator[str]:
    """Yield a temporary folder in the cache. Ollama copies the weights, for which /tmp may be too small."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with on_signals(stop_now):
        home = tempfile.mkdtemp(prefix="ollama-", dir=cache_folder())
        try:
            yield home
        finally:
            with deferring_signals():  # or a second Ctrl-C would leave that copy
                shutil.rmtree(home, ignore_errors=True)


@contextmanager
def _serving(
    command: list[str], environment: dict[str, str], connection: Connection, health_route: str, folder: Path
) -> Iterator[None]:
    """Start a server, wait until it answers, and stop it when the block ends."""
    with _running(command, environment, folder) as (process, log):
        deadline = time.monotonic() + TIMEOUT
        while not _answers(connection, health_route):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ProgramFailed(f"{connection.name} did not start: {_cause_in(log)}")
            time.sleep(0.05)
        try:
            yield
        except Refused:
            raise
        except ProgramFailed:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
                raise ProgramFailed(f"{connection.name} has crashed: {_cause_in(log)}") from None
            raise


@contextmanager
def _running(
    command: list[str], environment: dict[str, str], folder: Path
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Yield a started process and its log. It is killed with its children when the block ends, also by a signal."""
    process = None
    with on_signals(stop_now), tempfile.NamedTemporaryFile(prefix="treadle-verify-", suffix=".log") as log:
        try:
            with deferring_signals():
                process = subprocess.Popen(
                    command,
                    env=environment,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            yield process, Path(log.name)
        finally:
            if process:
                with deferring_signals(), suppress(ProcessLookupError, PermissionError):  # macOS's, for an ended group
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not FOREIGN_VARIABLE.fullmatch(name)}
    return inherited | NO_FLASH_ATTENTION


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _answers(connection: Connection, route: str) -> bool:
    try:
        connection.call(route, timeout=5)
    except ProgramFailed:
        return False
    return True


def _cause_in(log: Path) -> str:
    """Return a log's first errors, since the later ones only follow from them, or else its last line."""
    text = TERMINAL_CODE.sub("", log.read_text(errors="replace"))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    errors = [line for line in lines if ERROR_LINE.search(line)]
    return printable("; ".join(errors[:2] or lines[-1:])[:600]) or "it printed nothing"
