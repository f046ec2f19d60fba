"""Fetching a model by its name, from a stand-in for a mirror of the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from treadle import InputError, hub
from treadle.recipe.model import ModelSettings

NAME, COMMIT = "mill/loom", "a" * 40
FILES = ["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin", "onnx/config.json"]


class Mirror(BaseHTTPRequestHandler):
    """It lists a branch, but no commit. Each file holds its own name."""

    def do_GET(self):
        path, body = self.path.partition("?")[0], None
        if path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/main"):
            body = json.dumps({"id": NAME, "sha": COMMIT})
        elif path == f"/api/models/{NAME}/tree/main":
            body = json.dumps([{"type": "file", "path": name, "size": len(name), "oid": COMMIT} for name in FILES])
        elif path.startswith(f"/{NAME}/resolve/"):
            body = path.split("/", 5)[5]
        content = (body or "").encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def _mirror(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


@pytest.mark.usefixtures("_mirror")
def test_a_half_filled_cache_is_completed_and_then_serves_without_a_network(monkeypatch):
    def fetched(weights):
        hub._listing.cache_clear()
        return {path.name for path in hub.fetch(ModelSettings(name=NAME), weights=weights).iterdir()}

    hf_hub_download(NAME, "config.json")
    assert fetched(False) == set(FILES[:2])
    assert fetched(True) == set(FILES[:3])
    with pytest.raises(InputError, match="mill/absent is not a folder, and the hub did not give it"):
        hub.fetch(ModelSettings(name="mill/absent"), weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(True) == set(FILES[:3])
