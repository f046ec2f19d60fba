"""`treadle verify EXPORT` in stock transformers and at an address. `tests/programs/` has llama.cpp and Ollama."""

import json
import re
import shutil
import socket
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import plain
import served
import tiny
import treadle
import verified
from treadle.runtime import stages
from treadle.verification.exports import checks as export_checks
from treadle.verification.exports import reference
from treadle.verification.exports.programs.connection import Connection, Refused
from verified import CHECKS, change_json, change_text, checks_of, having

ALL_BUT_TOOLS = ["prompts", "stops", "weights", "answers", "cost"]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return verified.train(tmp_path_factory.mktemp("full"), config=ONE_LAYER, data={"add_tokens": ["Count"]})


@pytest.fixture(scope="module")
def sound(run):
    return treadle.export(run, run.parent / "export")


@pytest.fixture
def export(sound, tmp_path):
    return verified.copied(sound, tmp_path)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    data = {"system": "Be brief.", "add_tokens": ["Count"]}
    return treadle.export(verified.train(folder, config=ONE_LAYER, steps=4, lora={}, data=data), folder / "export")


def test_a_sound_export_passes_with_json_on_standard_output(sound, command):
    status, out, errors = command("verify", sound, "--json")
    checks = json.loads(out)["checks"]
    assert status == 0
    assert tuple(check["name"] for check in checks) == CHECKS
    assert [check["name"] for check in checks if check["status"] == "pass"] == ALL_BUT_TOOLS
    assert all(check["detail"] in errors for check in checks)
    assert "on 3 held-out prompts and 6 probes" in checks[0]["detail"]
    assert "9 of 9 greedy answers in transformers are treadle's" in checks[4]["detail"]


def test_a_failed_check_gives_status_1(export, command):
    wrong_template(export)
    status, out, _ = command("verify", export)
    assert status == 1
    assert out.startswith("fail    prompts")


def wrong_template(export):
    change_text(export / "chat_template.jinja", "assistant\n", "model\n")


def doubled_bos(export):
    change_text(export / "chat_template.jinja", "{{ bos_token }}", "{{ bos_token }}{{ bos_token }}")


def missing_bos(export):
    change_text(export / "chat_template.jinja", "{{ bos_token }}", "")


def lost_token(export):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (export / name).write_text((export / name).read_text().replace('"Count"', '"Other"'))


def stopping_on(*texts):
    def plant(export):
        vocabulary = tiny.PreTrainedTokenizerFast.from_pretrained(export).get_vocab()
        change_json(export / "generation_config.json", eos_token_id=[vocabulary[text] for text in texts])

    return plant


def change_tensor(file, part, change):
    tensors = load_file(file)
    name = next(name for name in tensors if part in name)
    save_file(tensors | {name: change(tensors[name])}, file, {"format": "pt"})


def other_weights(export):
    change_tensor(export / "model.safetensors", "down_proj.weight", lambda weight: weight.flip(0))


def wrong_rope(export):
    change_json(export / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})


def cut_short(export):
    (export / "model.safetensors").write_bytes((export / "model.safetensors").read_bytes()[:-100])


# For each fault: how it is planted, the checks that fail, and what the first of them says.
FAULTS = {
    "template": (wrong_template, ["prompts"], r"the chat template differs: .* has 'model\\n', and treadle 'assi"),
    "doubled-bos": (doubled_bos, ["prompts"], "BOS is doubled"),
    "missing-bos": (missing_bos, ["prompts"], "BOS is missing"),
    "lost-token": (lost_token, ["prompts"], "the tokenizer differs: .* and treadle 'Count'"),
    "missing-stop": (stopping_on("<|end_of_text|>"), ["stops"], r"writes '<\|done\|>' .* and goes on"),
    "extra-stop": (stopping_on(verified.END, "Count"), ["stops"], "stops on 'Count', which the model writes inside"),
    "weights": (other_weights, ["weights", "answers"], r"1 of \d+ tensors differ. model.layers.0.mlp.down_proj.weight"),
    "rope": (wrong_rope, ["answers"], "a wrong setting of the architecture"),
    "cut-short": (cut_short, ["program"], "transformers does not load"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_own_check(fault, export):
    plant, failing, message = FAULTS[fault]
    plant(export)
    checks = checks_of(export)
    assert having("fail", checks) == failing
    assert re.search(message, checks[failing[0]])


def test_an_adapter_passes_until_its_scale_is_changed(adapter, tmp_path):
    assert having("pass", checks_of(adapter, rows=1)) == ALL_BUT_TOOLS
    changed = verified.copied(adapter, tmp_path)
    alpha = json.loads((changed / "adapter_config.json").read_text())["lora_alpha"]
    change_json(changed / "adapter_config.json", lora_alpha=2 * alpha)
    assert having("fail", checks_of(changed, rows=1)) == ["weights", "answers"]


def test_an_adapter_that_has_lost_a_matrix_fails(adapter, tmp_path):
    changed = verified.copied(adapter, tmp_path)
    change_tensor(changed / "adapter_model.safetensors", "v_proj.lora_B", torch.zeros_like)
    assert re.match(r"fail: 1 of \d+ tensors differ. .*v_proj", checks_of(changed, rows=1)["weights"])


def test_an_adapter_passes_merged_in_bf16(adapter, tmp_path):
    checks = checks_of(treadle.export(adapter.parent / "run", tmp_path / "out", merge=True, dtype="bf16"), rows=1)
    assert having("pass", checks) == ALL_BUT_TOOLS
    assert "BF16 against fp32" in checks["cost"]


def test_the_cost_is_the_kl_between_the_stock_models(run, sound, tmp_path):
    rounded = treadle.export(run, tmp_path / "bf16", dtype="bf16")
    models = [plain.load(folder).float() for folder in (sound, rounded)]
    tokenizer = tiny.PreTrainedTokenizerFast.from_pretrained(sound)
    divergences = []
    for question in verified.ANSWERS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = models[1].generate(prompt, max_new_tokens=32, do_sample=False)
        p, q = (model(ids).logits[0, prompt.shape[1] - 1 : -1].double().log_softmax(-1) for model in models)
        divergences += (p.exp() * (p - q)).sum(-1).tolist()
    tokens, kl = re.search(r"on (\d+) tokens .* KL (\S+) nats", checks_of(rounded)["cost"]).groups()
    assert int(tokens) == len(divergences)
    whole = sum(divergences) / len(divergences)
    assert whole / 2 < float(kl) < 1.05 * whole  # all but 20 tokens count as one, which can only lower it


def test_a_run_stands_for_its_result(run):
    assert having("pass", checks_of(run, rows=1)) == ALL_BUT_TOOLS


def test_a_run_that_has_moved_is_named_with_an_option(tmp_path):
    run = verified.train(tmp_path, config=ONE_LAYER, steps=1)
    export = treadle.export(run, tmp_path / "export")
    moved = run.rename(tmp_path / "moved")
    checks = checks_of(export)
    assert having("skipped", checks) == ["prompts", "tools", "weights", "answers", "cost"]
    assert "name it with --run" in checks["answers"]
    assert having("pass", checks_of(export, run=moved, rows=1)) == ALL_BUT_TOOLS


def test_another_run_fails(sound, tmp_path):
    other = verified.train(tmp_path, config=ONE_LAYER, data={"add_tokens": ["Count"]}, optimizer={"lr": 0.004})
    assert "from another step or model" in checks_of(sound, run=other, rows=1)["weights"]


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_lost_checkpoint_skips_what_needs_it(loss, tmp_path):
    run = verified.train(tmp_path, config=ONE_LAYER, steps=2)
    export = treadle.export(run, tmp_path / "export")
    if loss == "deleted":
        shutil.rmtree(run / "checkpoints")
    else:
        for file in (run / "checkpoints").rglob("*.safetensors"):
            file.write_bytes(b"")
    checks = checks_of(export)
    assert having("skipped", checks) == ["prompts", "tools", "weights", "answers", "cost"]
    assert re.search("step.2", checks["weights"])
    assert "--step" not in checks["weights"]


def test_rows_that_are_gone_leave_the_probes(adapter):
    rows = adapter.parent / "eval.jsonl"
    hidden = rows.rename(rows.with_suffix(".hidden"))
    try:
        checks = checks_of(adapter)
    finally:
        hidden.rename(rows)
    assert having("pass", checks) == ALL_BUT_TOOLS
    assert "give some with --data" in checks["prompts"]


def test_a_model_too_large_for_memory_still_has_its_prompts_and_stops_checked(sound, monkeypatch):
    monkeypatch.setattr(reference, "HEADROOM", 1e12)
    checks = checks_of(sound)
    assert having("pass", checks) == ["prompts", "stops"]
    assert "GiB of memory in fp32" in checks["weights"]


def test_data_replaces_the_runs_prompts(sound, tmp_path):
    prompts = ["x " * 3000, "One.", "One.", "Two.", "Three."]
    data = tiny.write_rows(tmp_path / "mine.jsonl", [{"prompt": prompt} for prompt in prompts])
    checks = checks_of(sound, data=data, rows=2)
    assert re.search(r"on 2 prompts of mine.jsonl and 6 probes; 1 left out \(empty, or over", checks["prompts"])
    assert "answers to the prompts of mine.jsonl" in checks["cost"]


def test_what_the_model_cannot_read_is_left_out_and_named(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}"
    words = verified.tokenizer(template=refusal + verified.TEMPLATE)
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    tiny.build("llama", vocab_size=len(words), **ONE_LAYER, **ids).save_pretrained(tmp_path / "model")
    words.add_tokens(["<extra>"])
    words.save_pretrained(tmp_path / "model")
    checks = checks_of(
        tmp_path / "model",
        run=tmp_path / "model",
        data=tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "<extra>"}]),
    )
    assert having("fail", checks) == []
    assert "1 left out (the model has no embedding for '<extra>')" in checks["prompts"]
    assert "the probe with a system message is left out" in checks["prompts"]


def test_a_slow_stage_is_named_on_standard_error(sound, command, monkeypatch):
    cases_of = export_checks.cases_of
    monkeypatch.setattr(stages, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(export_checks, "cases_of", lambda *arguments: time.sleep(0.1) or cases_of(*arguments))
    _, out, errors = command("verify", sound, "--rows", 0)
    assert "treadle: sending 6 prompts to transformers ...\ntreadle: comparing it with the trained model" in errors
    assert "..." not in out


@pytest.fixture(scope="module")
def address(sound):
    with served.hosting(sound) as server:
        yield server.url


def test_treadles_own_server_passes(sound, address):
    checks = checks_of(sound, url=address)
    assert having("pass", checks) == ["prompts", "stops", "answers", "cost"]
    assert "number of tokens" in checks["prompts"]
    assert "forced to write it" in checks["stops"]
    assert re.search("9 of 9 greedy answers .* its logits are off by", checks["answers"])


@pytest.mark.parametrize(("fault", "failing"), [("template", "prompts"), ("weights", "answers")])
def test_a_server_with_a_faulty_copy_fails(fault, failing, sound, export):
    FAULTS[fault][0](export)
    with served.hosting(export) as server:
        assert having("fail", checks_of(sound, url=server.url, rows=1)) == [failing]


def test_a_server_that_gives_only_text_is_compared_by_that(sound, export, address, monkeypatch):
    call = Connection.call

    def plain_call(self, route, body=None, **options):
        if {"logprobs", "logit_bias"} & set(body or ()):
            raise Refused("unknown field")
        return call(self, route, body, **options)

    monkeypatch.setattr(Connection, "call", plain_call)
    checks = checks_of(sound, url=address)
    assert re.match("pass: 9 of 9 .* only its text was compared", checks["answers"])
    assert re.match("pass: .* cannot be made to write a token; 9 of 9 answers end", checks["stops"])
    other_weights(export)
    with served.hosting(export) as server:
        assert checks_of(sound, url=server.url)["answers"].startswith("fail")


def test_a_servers_key_is_sent_and_never_shown(sound, command, monkeypatch):
    with served.hosting(sound, api_key="right-key") as server:
        monkeypatch.setenv("TREADLE_API_KEY", "wrong-key")
        status, out, errors = command("verify", sound, "--url", server.url)
        assert status == 2
        assert "Put the server's key in TREADLE_API_KEY" in errors
        assert "wrong-key" not in out + errors
        monkeypatch.setenv("TREADLE_API_KEY", "right-key")
        assert command("verify", sound, "--url", server.url, "--rows", 0)[0] == 0


def test_an_address_that_does_not_answer_is_refused(sound, command):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, _, errors = command("verify", sound, "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}/v1")
    assert status == 2
    assert "does not answer" in errors


REFUSED = {
    "EXPORT --in vllm": "vllm is not one of transformers, llama.cpp, ollama",
    "EXPORT --in ollama": "it runs GGUF files",
    "EXPORT --in transformers --url nowhere": "give only one of them",
    "EXPORT --url nowhere": "it should be like http://",
    "EXPORT --served-name tiny": "--served-name names a model at --url",
    "EXPORT --rows -1": "-1 is not a number of rows",
    "EXPORT --run absent": "--run: absent",
    "EXPORT --run empty": "--run: empty is not a run",
    "EXPORT --data absent.jsonl": "absent.jsonl: No such file",
    "EXPORT --data columns.jsonl": "Its columns are: a, b. Put them in a column named prompt",
    "EXPORT --data header.csv": "header.csv has no prompts",
    "EXPORT --data empty.jsonl": "empty.jsonl has no prompts",
    "recipe.yaml --in ollama": "--in is for an export or a run",
    "EXPORT train.steps=1": "only a recipe takes overrides",
    "empty": "is neither an export nor a run",
    "absent.gguf": "there is no such file or folder",
    "absent --in ollama": "there is no such file or folder",
    "recipe.yaml --rows 0": "--rows is for an export or a run",
    "model.gguf": "llama-server is not on the PATH. Install it with",
    "model.gguf --in transformers": "is a GGUF export; check it in llama.cpp or ollama",
}


@pytest.mark.parametrize("arguments", REFUSED)
def test_bad_options_are_refused(arguments, sound, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    (tmp_path / "empty").mkdir()
    (tmp_path / "recipe.yaml").touch()
    (tmp_path / "model.gguf").touch()
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "header.csv").write_text("prompt\n")
    tiny.write_rows(tmp_path / "columns.jsonl", [{"a": "One.", "b": "Two."}])
    status, out, errors = command("verify", *arguments.replace("EXPORT", str(sound)).split())
    assert (status, out) == (2, "")
    assert REFUSED[arguments] in errors
