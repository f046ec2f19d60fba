"""Fetching a model by its name, from a stand-in for a mirror of the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

import ranks
import tiny
import treadle
from treadle import InputError, hub
from treadle.recipe.sections.model import ModelSettings

COMMIT = "a" * 40
TOKEN = "hf_model_written"


class Mirror(BaseHTTPRequestHandler):
    """It lists a branch, but no commit, and answers 403 for a model that it lacks."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models").strip("/")
        name, _, route = path.partition("/loom")
        self.server.routes.append(route)
        if name != self.server.owner:
            self.answer(403)
        elif route in ("", "/revision/main"):
            self.answer(200, json.dumps({"id": f"{name}/loom", "sha": COMMIT}).encode())
        elif route == "/tree/main":
            listing = [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in self.server.files]
            self.answer(200, json.dumps(listing).encode())
        elif not route.startswith("/resolve/"):
            self.answer(404, code="RevisionNotFound")
        elif self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, code="GatedRepo")
        elif (file := route.split("/", 3)[3]) in self.server.files:
            self.answer(200, self.server.files[file])
        else:
            self.answer(404, code="EntryNotFound")

    def answer(self, status, content=b"", code=""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", code)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass

    do_HEAD = do_GET


def use_mirror(monkeypatch, port, folder):
    address = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@pytest.fixture
def mirror(monkeypatch, tmp_path, tiny_model):
    """A server with one tiny model, named `mirror.name`. Each test has its own name, as a process remembers them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.owner = tmp_path.name.replace("_", "")
        server.name = f"{server.owner}/loom"
        server.files = {path.name: path.read_bytes() for path in tiny_model("qwen2").iterdir()}
        server.gated = False
        server.routes = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_mirror(monkeypatch, server.server_port, tmp_path)
        yield server
        server.shutdown()


def fetched(name, weights, **settings):
    folder = hub.fetch(ModelSettings(name=name, **settings), weights=weights)
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_half_filled_cache_is_completed_and_then_serves_without_a_network(mirror, monkeypatch):
    mirror.files["LICENSE"] = b"Use it."
    wanted = set(mirror.files)
    mirror.files |= {"pytorch_model.bin": b"pickle", "onnx/config.json": b"{}"}
    hf_hub_download(mirror.name, "config.json")
    assert fetched(mirror.name, weights=False) == wanted - {"model.safetensors", "LICENSE"}
    assert fetched(mirror.name, weights=True) == wanted
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(mirror.name, weights=True, revision="main") == wanted


@pytest.mark.parametrize("sharded", [False, True])
def test_an_offline_start_says_that_the_weights_are_not_downloaded(sharded, mirror, monkeypatch, tmp_path):
    if sharded:
        folder = tiny.save(tiny.build("qwen2"), tmp_path / "shards", max_shard_size="200KB")
        mirror.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        hf_hub_download(mirror.name, min(name for name in mirror.files if name.startswith("model-")))
    fetched(mirror.name, weights=False, revision="main")  # as `preview` does
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"weights of .* have not been downloaded.*HF_HUB_OFFLINE\. Unset it"):
        treadle.generate(mirror.name, "hi", max_tokens=1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    treadle.generate(mirror.name, "hi", max_tokens=1)


def test_an_adapter_on_the_hub_is_a_model_too(mirror, make_recipe, monkeypatch):
    first = treadle.train(make_recipe("qwen2", lora={"rank": 2}, train={"steps": 1}))
    mirror.files = {path.name: path.read_bytes() for path in first.model.iterdir()}
    expected = treadle.train(make_recipe(first.model, lora={}, train={"steps": 1})).metrics[0]["loss"]
    assert expected != first.metrics[0]["loss"]
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        recipe = make_recipe(lora={}, train={"steps": 1}) | {"model": {"name": mirror.name}}
        assert treadle.train(recipe).metrics[0]["loss"] == expected


def downloaded(mirror):
    return {route.rpartition("/")[2] for route in mirror.routes if route.startswith("/resolve/")}


def test_pickled_shards_are_downloaded_only_if_there_are_no_safetensors(mirror):
    index = {"weight_map": {"a": "pytorch_model-1.bin", "b": "pytorch_model-2.bin"}}
    del mirror.files["model.safetensors"]
    mirror.files |= dict.fromkeys([*index["weight_map"].values(), "training_args.bin", "tf_model.h5"], b"weights")
    mirror.files["pytorch_model.bin.index.json"] = json.dumps(index).encode()
    assert fetched(mirror.name, weights=True) == set(mirror.files) - {"training_args.bin", "tf_model.h5"}


def packed(**weights):
    group = {"weights": {"num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        (packed(num_bits=3), "3-bit integers"),
        (packed() | {"format": "marlin-24"}, "marlin-24"),
        (packed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (packed() | {"transform_config": ROTATION}, "hadamard transform"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_before_its_weights_come(settings, name, mirror, make_recipe):
    config = json.loads(mirror.files["config.json"]) | {"quantization_config": settings}
    mirror.files["config.json"] = json.dumps(config).encode()
    recipe = make_recipe() | {"model": {"name": mirror.name}}
    for command in (treadle.train, treadle.plan, treadle.verify, lambda _: treadle.generate(mirror.name, "hi")):
        with pytest.raises(InputError, match=f"quantised as .*{name}.*Name the unquantised model"):
            command(recipe)
    assert "model.safetensors" not in downloaded(mirror)


@pytest.mark.parametrize("with_config", [False, True])
def test_a_repository_of_gguf_files_is_refused_by_name(with_config, mirror):
    mirror.files["model-Q4_K_M.gguf"] = mirror.files.pop("model.safetensors")
    if not with_config:
        mirror.files = {name: content for name, content in mirror.files.items() if not name.endswith(".json")}
    with pytest.raises(InputError, match="only in GGUF"):
        fetched(mirror.name, weights=True)
    assert "model-Q4_K_M.gguf" not in downloaded(mirror)


def start_from_mirror(entry, recipe, port, folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_mirror(monkeypatch, port, folder)
        if entry == "train":
            treadle.train(recipe)
        else:
            treadle.Trainer(recipe).close()


@pytest.mark.parametrize("entry", ["train", "Trainer"])
def test_only_rank_0_lists_a_model(entry, mirror, make_recipe, tmp_path):
    recipe = make_recipe(train={"steps": 1}, parallel={"shard": 2}) | {"model": {"name": mirror.name}}
    found = ranks.run(
        2, ranks.call, __file__, "start_from_mirror", entry, recipe, mirror.server_port, tmp_path, reuse=True
    )
    assert found == [None, None]
    assert mirror.routes.count("/tree/main") == 1


def test_a_gated_model_names_its_terms_and_the_token(mirror, monkeypatch):
    mirror.gated = True
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(InputError, match=rf"is gated\. Accept its terms at .*/{mirror.name}, .* set HF_TOKEN"):
        fetched(mirror.name, weights=True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "model.safetensors" in fetched(mirror.name, weights=True)


def test_a_wrong_revision_is_named(mirror):
    with pytest.raises(InputError, match=r"model\.revision: .* has no branch, tag or commit v9; correct or remove it"):
        fetched(mirror.name, weights=False, revision="v9")
    assert "config.json" in fetched(mirror.name, weights=False)


@pytest.mark.usefixtures("mirror")
@pytest.mark.parametrize("parent", ["runs", "runs/today"])
def test_a_missing_folder_is_not_blamed_on_the_hub(parent, tiny_model, tmp_path, monkeypatch):
    (tmp_path / parent).mkdir(parents=True)
    (tmp_path / parent / "demo").symlink_to(tiny_model("qwen2"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        InputError, match=rf"there is no folder {parent}/dmeo \(did you mean {parent}/demo\?\)"
    ) as found:
        treadle.generate(f"{parent}/dmeo", "hi", max_tokens=1)
    assert "403" not in str(found.value)
    treadle.generate(f"{parent}/demo", "hi", max_tokens=1)


@pytest.mark.parametrize("stored", ["in a sub-folder", "in tokenizer_config.json"])
def test_named_templates_reach_the_export(stored, mirror, make_recipe):
    from transformers import AutoTokenizer

    templates = {"default": tiny.CHATML, "tool_use": "Tools: " + tiny.CHATML}
    if stored == "in a sub-folder":
        mirror.files["additional_chat_templates/tool_use.jinja"] = templates["tool_use"].encode()
    else:
        del mirror.files["chat_template.jinja"]
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        settings = json.loads(mirror.files["tokenizer_config.json"]) | {"chat_template": listed}
        mirror.files["tokenizer_config.json"] = json.dumps(settings).encode()
    result = treadle.train(make_recipe(train={"steps": 1}) | {"model": {"name": mirror.name}})
    assert AutoTokenizer.from_pretrained(result.model).chat_template == templates
