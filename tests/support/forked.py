"""The command as a real process, with its ranks, but forked from the server of `ranks`, which has done the imports."""

import atexit
import gc
import os
import pty
import runpy
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

import ranks
from treadle.parallel.launch import launcher
from treadle.runtime import api_functions

atexit.register(gc.unfreeze)  # in a server that imports this; or Triton's bindings report leaks


class Command:
    """Like `subprocess.Popen` with pipes for text. `before` is called in the process, to plant a fault."""

    def __init__(self, *arguments, module="treadle", env=(), before=()):
        ranks.start_server()
        pipes = [ranks.CONTEXT.Pipe(duplex=False) for _ in range(2)]
        given = module, list(map(str, arguments)), {**os.environ, **dict(env)}, [end for _, end in pipes], before
        self._process = ranks.CONTEXT.Process(target=_command, args=given)
        self._process.start()
        self.pid, self.process = self._process.pid, psutil.Process(self._process.pid)
        self.stdout, self.stderr = (os.fdopen(os.dup(ours.fileno())) for ours, _ in pipes)
        for end in (end for pipe in pipes for end in pipe):
            end.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.returncode is not None, "the command hangs"
        return self.returncode

    def communicate(self, timeout):
        with ThreadPoolExecutor(2) as threads:
            texts = [threads.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return [text.result() for text in texts]

    def ranks(self):
        return sorted(self.process.children(), key=lambda child: (child.create_time(), child.pid))

    def kill(self):
        """With all that it has started."""
        if self.returncode is None:
            send(signal.SIGKILL, family(self.process))


def in_terminal(*arguments):
    """Run the command with a terminal as its standard output. Return its status, what was shown, and its errors."""
    ours, theirs = pty.openpty()
    before = (__file__, "_write_to", os.ttyname(theirs))
    command = Command(*arguments, env={"TERM": "xterm"}, before=before)
    with ThreadPoolExecutor(1) as thread:
        shown = thread.submit(_read_terminal, ours)
        try:
            _, errors = command.communicate(timeout=120)
        finally:
            os.close(theirs)
        return command.returncode, shown.result(), errors


def _write_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 1)


def _read_terminal(descriptor):
    shown = b""
    with os.fdopen(descriptor, "rb", buffering=0) as terminal, suppress(OSError):  # a terminal's end is an I/O error
        while chunk := terminal.read(4096):
            shown += chunk
    return shown


def family(process):
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def send(number, processes):
    for process in processes:
        try:
            process.send_signal(number)
        except psutil.NoSuchProcess:
            continue


def wait_until_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _command(module, arguments, env, pipes, before):
    for number, pipe in enumerate(pipes, 1):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    launcher._start = Rank
    if before:
        ranks.call(*before)
    _run(module, arguments, env)


def _run(module, arguments, env):
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    warnings.filterwarnings("ignore", ".*found in sys.modules")
    runpy.run_module(module, run_name="__main__")


class Rank:
    """In place of the launcher's `Popen`."""

    lifelines = []  # noqa: RUF012

    def __init__(self, module, env):
        theirs, self.ours = os.pipe()
        self.lifelines.append(self.ours)
        sys.stdout.flush()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            try:
                os.setsid()
                os.dup2(theirs, 0)
                for lifeline in self.lifelines:
                    os.close(lifeline)
                api_functions._registered.clear()  # as in a new process
                _run(module, [], env)
            finally:
                os._exit(70)
        os.close(theirs)

    def poll(self, how=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, how))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self):
        self.poll(0)
        self.lifelines.remove(self.ours)
        os.close(self.ours)
