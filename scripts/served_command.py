"""Runs `treadle serve` in a process of its own, for the trials beside this file."""

import contextlib
import os
import re
import subprocess
import sys


@contextlib.contextmanager
def treadle_serve(model, *options):
    """Yield the process and the address of a server in fp32 on a free loopback port, and check that it ends cleanly."""
    command = [sys.executable, "-m", "treadle", "serve", str(model), "--port", "0", "--precision", "fp32", *options]
    environment = {name: value for name, value in os.environ.items() if name != "TREADLE_API_KEY"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            found = re.search(r"(http://\S+)/v1", process.stdout.readline())
            if not found:
                sys.exit("The server did not start.")
            yield process, found[1]
        finally:
            process.terminate()
    if process.returncode != 143:
        sys.exit(f"The server ended with the status {process.returncode}, and not with that of SIGTERM.")
