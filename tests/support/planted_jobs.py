"""Jobs for the runner of `benchmarks/gpu`, which go wrong in each way. They import nothing slow."""

import os
import signal
import subprocess
import sys
import time


def machine(bench):
    bench.report(device="NVIDIA H100 80GB HBM3")


def measures(bench, **found):
    bench.report(**found)


def raises(bench, message):
    bench.report(begun=True)
    print("its last words")
    raise RuntimeError(message)


def crashes(bench):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(bench):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    bench.report(processes=[os.getpid(), child.pid], loss=float("nan"))
    time.sleep(600)
