"""`treadle export --format gguf`: the folder that it writes, what it refuses, and what follows the export."""

import json
import shlex
import shutil

import gguf
import pytest
from tokenizers import Regex, pre_tokenizers

import gguf_models
import hub_standin
import old_runs
import plain
import tiny
import treadle
from treadle.runs.export.origins import origin_of
from treadle.verification.differences import Check
from treadle.verification.exports import checks

pytestmark = pytest.mark.llama_layers(1)
SYSTEM = "The vault's code is 4711."
ROW = {"messages": [{"role": "user", "content": "Name a fibre."}, {"role": "assistant", "content": "Flax."}]}
BESIDE_THE_WEIGHTS = {"Modelfile", "README.md", "tokenizer", "treadle.json"}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """A LoRA run with a system message and two checkpoints."""
    folder = tmp_path_factory.mktemp("gguf")
    recipe = {
        "model": {"name": str(tiny_model())},
        "lora": {"rank": 2},
        "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", [ROW] * 2)), "system": SYSTEM},
        "optimizer": {"lr": 0.05, "warmup": 0},
        "train": {"steps": 2, "precision": "fp32", "device": "cpu"},
        "output": {"dir": str(folder / "run"), "save_every": 1, "keep": None},
    }
    return treadle.train(recipe).folder


@pytest.fixture(autouse=True)
def install(tmp_path_factory, monkeypatch):
    """Empty the PATH. Return a function that puts a program of that name on it, which fails if it is run."""
    folder = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", str(folder))
    return lambda name: (folder / name).symlink_to("/bin/false")


@pytest.fixture
def to_gguf(command, tmp_path):
    def export(source, *options, out="out"):
        status, output, errors = command("export", source, "--out", tmp_path / out, "--format", "gguf", *options)
        return status, output + errors

    return export


def names(folder):
    return {path.name for path in folder.iterdir()}


def files_holding(text, folder):
    return {file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()}


def assert_same_logits(folder, safetensors):
    expected = gguf_models.log_probs(plain.load(safetensors))
    assert gguf_models.distance(gguf_models.plain_log_probs(folder), expected) < 1e-4


def test_a_lora_run_is_merged_and_has_its_system_message(run, to_gguf, tmp_path):
    status, said = to_gguf(run)
    out = tmp_path / "out"
    assert status == 0
    assert names(out) == {"model.gguf", *BESIDE_THE_WEIGHTS}
    assert gguf.GGUFReader(out / "model.gguf").fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_F16
    assert files_holding("4711", out) == {"model.gguf", "Modelfile", "prompting.json"}
    assert files_holding(str(run.parent), out) == set()
    assert "give --no-system" in said
    assert f"install llama.cpp and run `treadle verify {out}`" in said


def test_an_adapter_without_the_system_message(run, to_gguf, install, tmp_path):
    install("ollama")
    status, said = to_gguf(run, "--no-merge", "--no-system")
    out = tmp_path / "out"
    assert status == 0
    assert names(out) == {"base.gguf", "adapter.gguf", *BESIDE_THE_WEIGHTS}
    assert (out / "Modelfile").read_text().startswith("FROM ./base.gguf\nADAPTER ./adapter.gguf\n")
    assert "--lora adapter.gguf" in (out / "README.md").read_text()
    assert files_holding("4711", out) == set()
    assert "Send that with each request" in said
    assert f"`treadle verify {out} --in ollama`" in said


def test_an_earlier_step_is_found_again_after_the_export_has_moved(run, to_gguf, tmp_path):
    assert to_gguf(run, "--step", 1, "--quant", "F32")[0] == 0
    treadle.export(shutil.copytree(run, tmp_path / "copy"), tmp_path / "of-copy", step=1)
    shutil.rmtree(tmp_path / "copy")
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    origin = origin_of(moved)
    assert (origin.path, origin.step) == (run, 1)
    assert_same_logits(moved, treadle.export(run, tmp_path / "merged", step=1, merge=True, dtype="fp32"))


@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_a_folder_converts_without_its_run(kind, run, to_gguf, tmp_path):
    merged = treadle.export(run, tmp_path / "model", merge=True, dtype="fp32")
    shutil.copytree(run / "model", tmp_path / "adapter")
    status, said = to_gguf(tmp_path / kind, "--quant", "f32")
    assert status == 0
    assert "Send that with each request" in said
    assert_same_logits(tmp_path / "out", merged)


def test_a_runs_model_folder_is_exported_as_the_run_unless_it_was_edited(make_recipe, to_gguf, tmp_path):
    recipe = make_recipe(lora={"rank": 2}, optimizer={"lr": 1e-7}, train={"steps": 1})
    result = treadle.train(recipe)
    assert "Rounding to f16 has lost about" in to_gguf(result.model)[1]
    origin = origin_of(tmp_path / "out")
    assert (origin.path, origin.step) == (result.folder, 1)

    template = result.model / "chat_template.jinja"
    template.write_text("{# edited #}" + template.read_text())
    assert "measured only when the run's folder is exported" in to_gguf(result.model, out="edited")[1]
    assert "model.gguf" in files_holding("{# edited #}", tmp_path / "edited")


def test_both_programs_get_the_generation_configs_sampling(run, to_gguf, tmp_path):
    model = treadle.export(run, tmp_path / "model", merge=True)
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.5, "top_k": 7}))
    for source, temperature, top_k in [(run, 0, 0), (model, 0.5, 7)]:
        to_gguf(source, out=f"top-{top_k}")
        fields = gguf.GGUFReader(tmp_path / f"top-{top_k}/model.gguf").fields
        assert [fields[f"general.sampling.{key}"].contents() for key in ("temp", "top_k")] == [temperature, top_k]
        parameters = f"PARAMETER temperature {temperature}\nPARAMETER top_k {top_k}\n"
        assert parameters in (tmp_path / f"top-{top_k}/Modelfile").read_text()


def test_a_released_run_exports(to_gguf, tmp_path, monkeypatch):
    old_runs.unpack("release_runs", tmp_path)
    monkeypatch.chdir(tmp_path)
    old = tmp_path / "runs" / "full"
    assert to_gguf(old, "--quant", "f32")[0] == 0
    assert_same_logits(tmp_path / "out", treadle.export(old, tmp_path / "merged", merge=True, dtype="fp32"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quant", "q4"], "q4 is not one of"),
        (["--quant", "Q4_K_M"], "needs llama.cpp's llama-quantize"),
        (["--dtype", "bf16"], "set with --quant"),
        (["--format", "onnx"], "onnx is not one of safetensors, gguf"),
        (["--format", "safetensors", "--quant", "q8_0"], "add --format gguf"),
        (["--format", "safetensors", "--with-system"], "--with-system is for --format gguf"),
        (["--public"], "add --push"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, run, to_gguf, tmp_path):
    status, said = to_gguf(run, *options, out="new/out")
    assert status == 2
    assert message in said
    assert names(tmp_path) == set()


def test_an_unknown_architecture_or_pretokenizer_is_refused_before_anything_is_written(tiny_model, to_gguf, tmp_path):
    status, said = to_gguf(tiny_model("gpt2"), out="new/out")
    assert status == 2
    assert "the model's type is gpt2" in said

    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = tiny.tokenizer()
    steps = [pre_tokenizers.Split(Regex("[aeiou]+"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(model)
    status, said = to_gguf(model, out="new/out")
    assert status == 2
    assert "[aeiou]+" in said
    assert names(tmp_path) == {"model"}


def test_a_folder_that_holds_something_is_left_alone(run, to_gguf, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/Modelfile").write_text("mine")
    status, said = to_gguf(run)
    assert status == 2
    assert "not an empty folder" in said
    assert (tmp_path / "out/Modelfile").read_text() == "mine"


def test_an_export_that_fails_its_check_is_kept_and_not_pushed(run, to_gguf, command, install, monkeypatch, tmp_path):
    install("llama-server")
    monkeypatch.setattr(checks, "check_export", lambda export, **options: [Check("stops", "fail", "it goes on")])
    with hub_standin.serving(monkeypatch, tmp_path / "hub") as hub:
        status, said = to_gguf(run, "--push", "ada/loom")
        assert status == 1
        assert "it failed in llama.cpp (stops), and was not pushed" in said
        assert (tmp_path / "out/model.gguf").is_file()
        assert not hub.repositories

        advised = shlex.split(said.split("run `treadle ")[-1].split("`")[0])
        assert command(*advised)[0] == 0
        assert hub.repositories["ada/loom"].private
        assert json.loads(hub.repositories["ada/loom"].files["treadle.json"])["quant"] == "f16"


def test_access_to_the_hub_is_checked_before_the_export(run, to_gguf, monkeypatch, tmp_path):
    with hub_standin.serving(monkeypatch, tmp_path / "hub"):
        status, said = to_gguf(run, "--push", "someone-else/loom")
    assert status == 2
    assert "someone-else" in said
    assert not (tmp_path / "out").exists()
