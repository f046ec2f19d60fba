"""Agents that go wrong. They need no client library, so their processes start at once."""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

threading.Thread(target=threading.Event().wait, name="started at import", daemon=True).start()


def ask(base_url):
    body = json.dumps({"model": "any", "prompt": "Go"}).encode()
    request = urllib.request.Request(f"{base_url}/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


async def faulty(base_url, fault, folder):
    """Fail in the first episode of the row, and only in that."""
    ask(base_url)
    try:
        Path(folder, fault).touch(exist_ok=False)
    except FileExistsError:
        return random.random()
    match fault:
        case "raise":
            raise KeyError("planted")
        case "await":
            await asyncio.Event().wait()
        case "block":
            child = subprocess.Popen(["sleep", "600"])
            Path(folder, "pid").write_text(str(child.pid))
            child.wait()
        case "spin":
            sum(range(10**14))  # it never lets go of the GIL
        case "exit":
            sys.exit(3)
        case "crash":
            os._exit(7)
        case "stdout":
            sys.stdout.close()
        case "stale":
            try:
                ask(base_url.replace("/v1", "0/v1"))
            except urllib.error.HTTPError as error:
                raise LookupError(error.read()) from None
    return {"text": "1", "infinite": float("inf"), "none": None}[fault]


def plain(base_url, folder, **row):
    """Wait until all three episodes of the group are under way. Then try the addresses of those that have ended."""
    folder = Path(folder)
    ended = [path.read_text() for path in folder.glob("*.ended")]
    (folder / f"{row['Number']}-{os.getpid()}.begun").touch()
    while len(list(folder.glob(f"{row['Number']}-*.begun"))) < 3:
        time.sleep(0.01)
    ask(base_url)
    for address in [base_url.replace("/v1", "0/v1"), *filter(None, ended)]:
        try:
            ask(address)
            return -1
        except urllib.error.HTTPError as error:
            assert error.code == 404
    (folder / f"{row['Number']}-{os.getpid()}.ended").write_text(base_url)
    return len(ended)


def one_call(base_url, **row):
    ask(base_url)
    return random.random()


def interrupting(base_url, number, trainer, marker):
    """Press Ctrl-C once, in the second row, and hang."""
    ask(base_url)
    if number == 1:
        with contextlib.suppress(FileExistsError):
            Path(marker).touch(exist_ok=False)
            os.kill(trainer, signal.SIGINT)
            time.sleep(600)
    return random.random()


def flat_after_one_row(base_url, number):
    ask(base_url)
    ask(base_url)
    return 0 if number else random.random()


def no_call(base_url, **row):
    return random.random()


def needs_question(base_url, question, **row):
    return 1


def takes_no_columns(base_url):
    return 1


def generator(base_url, **row):
    yield 1
