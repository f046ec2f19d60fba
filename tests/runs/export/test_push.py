"""What a push uploads of an export, and what it does to the files that the repository holds already."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hub_standin
import old_runs
import tiny
import treadle
from treadle import InputError, TreadleError
from treadle.runs.export.local_paths import without_paths
from treadle.runs.export.needed_models import needed_by_recipe
from treadle.runs.export.push import plan_commit, push_export
from treadle.runs.export.upload_files import UploadFiles, upload_files
from treadle.runtime.hub_client import Branch

SYSTEM = "The vault's code is 4711."
ROW = {"diagnosis": "Mrs Quill has gout.", "treatment": "Prescribe colchicine."}
OURS = "Upload step 1 with treadle"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_standin.serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder with a LoRA run and its merged export. The base is in shards, and its configs name local paths."""
    folder = tmp_path_factory.mktemp("clinic-records")
    base = tiny.save(tiny.build("llama", num_hidden_layers=1), folder / "base", max_shard_size="100KB")
    planted = {
        "config.json": {"_name_or_path": str(folder / "older"), "teacher": {"weights": [str(folder / "teacher")]}},
        "tokenizer_config.json": {"special_tokens_map_file": str(folder / "special_tokens_map.json")},
    }
    for name, keys in planted.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | keys))
    recipe = {
        "model": {"name": str(base), "config": {"teacher": {"weights": [str(folder / "other")]}}},
        "lora": {"rank": 2},
        "data": {
            "train": str(tiny.write_rows(folder / "patients.jsonl", [ROW] * 2)),
            "columns": {"user": "diagnosis", "assistant": "treatment"},
            "system": SYSTEM,
        },
        "optimizer": {"lr": 0.05, "warmup": 0},
        "train": {"steps": 1, "precision": "fp32", "device": "cpu"},
        "output": {"dir": str(folder / "run")},
    }
    treadle.train(recipe)
    treadle.export(folder / "run", folder / "merged", merge=True)
    return folder


@pytest.fixture
def merged(private, tmp_path):
    return shutil.copytree(private / "merged", tmp_path / "merged")


@pytest.fixture
def gguf_export(private, tmp_path):
    """The files of a GGUF export with a system message. A push does not read the weights."""
    folder = tmp_path / "gguf"
    shutil.copytree(private / "run/tokenizer", folder / "tokenizer")
    (folder / "tokenizer/prompting.json").write_text(json.dumps({"system": SYSTEM}))
    (folder / "Modelfile").write_text("FROM ./model.gguf\n")

    def write(quant, run="a" * 16):
        (folder / "model.gguf").write_text(f"weights in {quant}")
        (folder / "treadle.json").write_text(json.dumps({"step": 1, "format": "gguf", "quant": quant, "id": run}))
        return folder

    return write


def logits(model):
    return model(input_ids=torch.arange(3, 12)[None]).logits


def secrets_in(contents, private):
    """Return the rows, columns, system message, paths and token that the contents hold."""
    secrets = (*ROW, *ROW.values(), SYSTEM, private.name, str(private.parent), "patients", hub_standin.TOKEN)
    return [secret for secret in secrets if any(secret.encode() in content for content in contents)]


def test_each_push_loads_as_the_trained_model_and_shares_nothing_private(private, merged, hub, capsys):
    for stray in ("patients.jsonl", "train.py", "backup.safetensors", "logs/config.json"):
        (merged / stray).parent.mkdir(exist_ok=True)
        (merged / stray).write_text(json.dumps(ROW))
    (merged / "data").symlink_to(private)
    base = AutoModelForCausalLM.from_pretrained(private / "base")
    untrained = logits(base)
    expected = logits(AutoModelForCausalLM.from_pretrained(merged))
    assert not torch.allclose(expected, untrained, atol=1e-3)

    assert push_export(private / "run/model", "ada/loom", private=True) == f"{hub.url}/ada/loom"
    repository = hub.repositories["ada/loom"]
    assert json.loads(repository.files["adapter_config.json"])["base_model_name_or_path"] is None
    assert "the uploaded adapter names none" in capsys.readouterr().out
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, "ada/loom")), expected, atol=1e-4, rtol=1e-4)

    repository.commit("Add more", {"model.safetensors": b"which would shadow the shards", "notes.md": b"mine"})
    push_export(merged, "ada/loom", private=True)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained("ada/loom")), expected)
    assert AutoTokenizer.from_pretrained("ada/loom").chat_template == tiny.tokenizer().chat_template
    assert repository.files.keys() == {"notes.md", *(file.name for file in (private / "merged").iterdir())}
    assert repository.titles == [OURS, "Add more", OURS]
    said = capsys.readouterr().out
    assert "does not write them: backup.safetensors, data, logs/config.json, patients.jsonl, train.py." in said
    assert "Removed from the repository" in said

    assert secrets_in(hub.received, private) == []
    at_home = [file.read_bytes() for file in [*merged.glob("*.*"), *private.glob("run/*/*.json")]]
    assert len(secrets_in(at_home, private)) == 7  # so the search can find them


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "adapter"])
def test_a_pushed_gguf_export_is_whole_and_shares_nothing_private(merge, private, hub, tmp_path):
    out = treadle.export(private / "run", tmp_path / "out", format="gguf", merge=merge, verify=False, push="ada/loom")
    written = {file.relative_to(out).as_posix() for file in out.rglob("*") if file.is_file()}
    assert hub.repositories["ada/loom"].files.keys() == written
    assert secrets_in(hub.received, private) == []


def test_a_failed_push_names_the_command_that_tries_again(gguf_export, hub, tmp_path):
    hub.fail("commit", 400)
    with pytest.raises(TreadleError, match=r"400 Bad Request.*\n.* is intact") as failure:
        push_export(gguf_export("f16"), "ada/loom", private=False, with_system=True, given=tmp_path / "my run")
    assert str(failure.value).endswith(f"treadle export '{tmp_path}/my run' --push ada/loom --public --with-system")


def test_a_gguf_of_another_type_stays_under_a_name_of_its_own(gguf_export, hub, capsys):
    for quant in ("f16", "q4_k_m", "f16"):
        push_export(gguf_export(quant), "ada/loom", private=True, with_system=True)
    files = hub.repositories["ada/loom"].files
    weights = {name: content for name, content in files.items() if name.endswith(".gguf")}
    assert weights == {"model.gguf": b"weights in f16", "model-Q4_K_M.gguf": b"weights in q4_k_m"}
    assert {"Modelfile", "tokenizer/tokenizer.json", "tokenizer/chat_template.jinja"} < files.keys()
    assert "The earlier model.gguf is now model-Q4_K_M.gguf." in capsys.readouterr().out

    treadle.export(gguf_export("q8_0", run="b" * 16), format="gguf", push="ada/loom", with_system=True)
    assert [name for name in hub.repositories["ada/loom"].files if name.endswith(".gguf")] == ["model.gguf"]


def test_a_gguf_with_the_system_message_does_not_stay_beside_one_without(gguf_export):
    folder = gguf_export("f16")
    title = plan_commit(upload_files(folder, with_system=True), Branch("", {})).title
    held = Branch("", {"model.gguf": title, "model-Q4_0.gguf": title})
    assert plan_commit(upload_files(gguf_export("q8_0"), with_system=True), held).copy
    (folder / "tokenizer/prompting.json").write_text("{}")
    commit = plan_commit(upload_files(folder, with_system=False), held)
    assert (commit.copy, commit.delete) == ({}, ["model-Q4_0.gguf"])


@pytest.mark.parametrize("pushed", ["run", "new-export", "export", "export-without-its-run"])
def test_the_source_model_is_never_replaced(pushed, private, hub, make_recipe, tmp_path):
    base = {file.name: file.read_bytes() for file in (private / "base").iterdir()}
    hub.add("ada/base", files=base)
    run = treadle.train(make_recipe(), ["model.name=ada/base", "train.steps=1"]).folder
    arguments = [run, tmp_path / "out"] if pushed == "new-export" else [run]
    if pushed.startswith("export"):
        arguments = [treadle.export(run, tmp_path / "out")]
    if pushed == "export-without-its-run":
        shutil.rmtree(run)
    with pytest.raises(InputError, match=r"ada/base: that would replace a model.*@tuned$"):
        treadle.export(*arguments, push="base")
    assert hub.repositories["ada/base"].files == base
    treadle.export(*arguments, push="ada/base@tuned")
    assert hub.repositories["ada/base"].files == base


def test_a_recipe_needs_its_teacher_its_branch_and_its_adapter():
    cached = f"/cache/models--ada--first-stage/snapshots/{'a' * 40}"
    model = {"name": "ada/base", "revision": "v2", "adapter": cached}
    recipe = treadle.load_recipe({"model": model, "objective": {"name": "distill", "teacher": "mill/large"}})
    assert set(needed_by_recipe(recipe)) == {"ada/base", "ada/base@v2", "ada/first-stage", "mill/large"}


def test_the_users_files_on_the_hub_stay_or_are_named():
    whole = UploadFiles(dict.fromkeys(["README.md", "config.json", "model.safetensors"], b""), [], 2, quant=None)
    theirs = ["README.md", "config.json", "pytorch_model.bin", "demo.py", "LICENSE", "old/model.safetensors"]
    theirs += ["a.gguf", "probe.safetensors"]
    earlier = ["model-00001-of-00002.safetensors", "modeling_old.py", "NOTICE", "Modelfile"]
    commit = plan_commit(whole, Branch("abcdef0123", dict.fromkeys(theirs, "Edit") | dict.fromkeys(earlier, OURS)))
    assert list(commit.add) == ["config.json", "model.safetensors"]
    assert commit.delete == ["pytorch_model.bin", *earlier[:3]]
    kept_card, removed, replaced, others = commit.notes
    assert "README.md is yours" in kept_card
    assert "pytorch_model.bin" in removed
    assert "config.json. Commit abcdef01 still has them." in replaced
    assert "also holds a.gguf, probe.safetensors," in others


def test_a_gguf_adapter_replaces_a_whole_gguf_and_leaves_safetensors():
    adapter = UploadFiles(dict.fromkeys(["base.gguf", "adapter.gguf"], b""), [], None, quant="F16", id="b")
    held = {"model.gguf": "Upload step 1 (a) as F16 GGUF with treadle", "model.safetensors": OURS, "Modelfile": "Edit"}
    commit = plan_commit(adapter, Branch("", held))
    assert (commit.title, commit.delete, commit.copy) == (
        "Upload a model (b) as F16 GGUF with treadle",
        ["model.gguf"],
        {},
    )


def test_what_is_not_to_be_shared_is_refused_before_any_request(private, merged, gguf_export, hub, tmp_path):
    def refused(folder, message):
        with pytest.raises(InputError, match=message):
            push_export(folder, "ada/loom", private=True)

    refused(gguf_export("f16"), "system message.*--with-system")
    refused(private, "is not an export")
    refused(tmp_path / "missing", "no such folder")

    adapter = shutil.copytree(private / "run/model", tmp_path / "adapter")
    shutil.copy(private / "run/tokenizer/prompting.json", adapter)
    refused(adapter, "system message")

    shard = min(merged.glob("*.safetensors"))
    save_file(load_file(shard), tmp_path / "shard", metadata={"format": "pt", "source": str(private / "base")})
    shard.unlink()
    refused(merged, f"lacks {shard.name}")
    shard.symlink_to(tmp_path / "shard")
    refused(merged, "is a link")
    (tmp_path / "shard").replace(shard)
    refused(merged, "path in its metadata")
    assert hub.requests == []


def test_an_adapter_does_not_replace_its_base(private, hub, tmp_path):
    adapter = shutil.copytree(private / "run/model", tmp_path / "adapter")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "Ada/loom"}))
    hub.add("ada/loom")
    with pytest.raises(InputError, match="would replace a model"):
        push_export(adapter, "loom", private=True)


def test_paths_are_taken_out_and_what_only_looks_like_one_stays(tmp_path):
    kept = {
        "_name_or_path": "owner/model",
        "additional_special_tokens": ["/think/now"],
        "pad_token": "/a/b",
        "mode": "/nothink",
        "licence_path": "https://example.org/a/b",
    }
    paths = {"vision": {"name_or_path": "runs/2/model", "tower": "~/towers/clip"}, "vocab_file": "/srv/vocab.json"}
    (config := tmp_path / "config.json").write_text(json.dumps(kept))
    assert without_paths(config) == config
    config.write_text(json.dumps(kept | paths))
    assert json.loads(without_paths(config)) == kept | {"vision": {"name_or_path": "model", "tower": "clip"}}

    cached = f"/home/ada/.cache/huggingface/hub/models--mill--flax-1B/snapshots/{'a' * 40}"
    (config := tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": cached}))
    assert json.loads(without_paths(config)) == {"base_model_name_or_path": "mill/flax-1B", "revision": "a" * 40}

    (card := tmp_path / "README.md").write_text(f"From `{tmp_path}/base`: POST /v1/chat, https://a.org/tmp/b </s>")
    assert without_paths(card) == b"From `base`: POST /v1/chat, https://a.org/tmp/b </s>"


def test_the_card_of_a_format_1_export_is_left_out(tmp_path):
    old_runs.unpack("format1", tmp_path)
    assert "chats.jsonl" in (tmp_path / "runs/sft/model/README.md").read_text()
    (tmp_path / "runs/sft/model/prompting.json").write_text("{}")  # as after a resume, which keeps an edited card
    files = upload_files(tmp_path / "runs/sft/model", with_system=False)
    assert "adapter_model.safetensors" in files.contents
    assert "README.md" not in files.contents
    assert "README.md is not uploaded" in files.notes[0]
