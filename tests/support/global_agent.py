"""An agent whose import computes with torch, and leaves a file and a connection open."""

import json
import select
import socket
import urllib.request
from pathlib import Path

import torch

SOURCE = Path(__file__).open("rb", buffering=0)  # noqa: SIM115
SOURCE.read(3)
LISTENER = socket.create_server(("127.0.0.1", 0))
CONNECTION = socket.create_connection(LISTENER.getsockname())
LISTENER.accept()[0].sendall(b"meant for one process")
PAIR = socket.socketpair()
torch.ones(1 << 20).exp()
played = []


def play(base_url, **row):
    if not played:
        assert SOURCE.read(8) == b"An agent"
        assert CONNECTION.recv(1) == b""
        assert not select.select(PAIR, [], [], 0)[0]
    played.append(base_url)
    assert torch.get_num_threads() == 1
    body = json.dumps({"model": "any", "prompt": "Go"}).encode()
    request = urllib.request.Request(f"{base_url}/completions", body, {"Content-Type": "application/json"})
    urllib.request.urlopen(request).close()
    return torch.rand(1)
