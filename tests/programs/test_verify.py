"""`treadle verify` in llama.cpp and Ollama: it passes sound exports, and names the fault in others."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import transformers

import portable_cases
import tiny_vocabularies
import treadle
import verified
from treadle.verification.exports.programs.servers import OLLAMA_MODEL, llama_server, ollama_server
from verified import CHECKS, change_gguf, change_text, checks_of, gguf_value, having

PROGRAMS = ["llama.cpp", "ollama"]
QUICK_START = Path(__file__).parents[2] / "examples" / "quickstart" / "recipe.yaml"
ADDED = "skeins"  # a word of the quick start's rows, so that its new embedding is trained
ORDERS = [
    "I need 9 skeins of possum, in ochre.",
    "Order 1234567:  12 cones of silk at 89.50, in red.",
    "Pour Zoë à Besançon: 3 balls of crêpe, in écru.",
    "🧶 7skeins of wool in blue, please 👍🏽",
]
LENGTH = 32
TEMPLATE_KEY = "tokenizer.chat_template"


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """The quick start's GGUF export, and for each order its prompt's tokens and treadle's answer."""
    folder = tmp_path_factory.mktemp("quick")
    run = treadle.train(QUICK_START, [f"data.add_tokens=[{ADDED}]", f"output.dir={folder / 'run'}"]).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    expected = {}
    for order in ORDERS:
        ids = tokenizer.apply_chat_template(asking(order), add_generation_prompt=True)["input_ids"]
        assert (len(tokenizer) - 1 in ids) == (ADDED in order)
        expected[order] = ids, treadle.generate(run, order, max_tokens=LENGTH, precision="fp32")
    assert expected[ORDERS[0]][1] == '{"fibre": "possum", "colour": "ochre", "count": 9}'
    return treadle.export(run, folder / "gguf", format="gguf", verify=False), expected


def asking(text):
    return [{"role": "user", "content": text}]


def test_the_quick_start_has_treadles_tokens_and_answers_in_llama_cpp(quick_start):
    export, expected = quick_start
    with llama_server(export / "model.gguf") as server:
        for order, (ids, answer) in expected.items():
            body = {"messages": asking(order), "temperature": 0, "max_tokens": LENGTH}
            text = server.call("/apply-template", body)["prompt"]
            assert server.call("/tokenize", {"content": text, "add_special": True})["tokens"] == ids
            reply = server.call("/v1/chat/completions", body)
            assert reply["usage"]["prompt_tokens"] == len(ids)
            assert reply["choices"][0]["message"]["content"] == answer
            assert reply["choices"][0]["finish_reason"] == "stop"


def test_the_quick_start_has_treadles_tokens_and_answers_in_ollama(quick_start):
    export, expected = quick_start
    request = {"model": OLLAMA_MODEL, "stream": False, "options": {"num_predict": LENGTH, "num_thread": 1}}
    with ollama_server(export / "Modelfile") as server:
        for order, (ids, answer) in expected.items():
            reply = server.call("/api/chat", request | {"messages": asking(order)})
            assert reply["prompt_eval_count"] == len(ids)
            assert reply["message"]["content"] == answer
            assert reply["done_reason"] == "stop"
            assert server.call("/api/generate", request | {"prompt": order})["context"][: len(ids)] == ids


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_quick_start_passes(quick_start, program):
    checks = checks_of(quick_start[0], program=program, rows=3)
    assert having("pass", checks) == ["prompts", "stops", "weights", "answers", "cost"]
    assert re.search(r"treadle's \d+ tokens on 3 held-out prompts and 6 probes", checks["prompts"])
    assert "9 of 9 greedy answers" in checks["answers"]
    assert "f16 export too" not in checks["answers"]


@pytest.mark.parametrize(("quant", "kinds"), [("q4_k_m", "Q5_0 + Q8_0 + Q4_K"), ("bf16", "BF16")])
def test_the_quick_start_passes_coarsely_rounded_and_says_what_that_may_hide(quant, kinds, quick_start, tmp_path):
    """The source model is in bf16, so rounding to that undoes much of the update, which is no random error."""
    export = treadle.export(quick_start[0].parent / "run", tmp_path / "out", format="gguf", quant=quant, verify=False)
    checks = checks_of(export, rows=1)
    assert having("fail", checks) == []
    assert "check an f16 export too" in checks["answers"]
    assert checks["cost"].startswith(f"pass: {kinds}")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return treadle.export(verified.train(folder), folder / "gguf", format="gguf", verify=False)


@pytest.fixture
def export(sound, tmp_path):
    return verified.copied(sound, tmp_path)


def wrong_template(export, program):
    if program == "ollama":
        change_text(export / "Modelfile", r"assistant\n", r"model\n")
    else:
        template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
        change_gguf(export / "model.gguf", {TEMPLATE_KEY: template.replace("assistant\n", "model\n")})


def missing_stop(export, program):
    other = verified.tokenizer().convert_tokens_to_ids("<|end_of_text|>")
    removed = {f"tokenizer.ggml.{key}": None for key in ("eos_token_ids", "eot_token_id", "eom_token_id")}
    change_gguf(export / "model.gguf", removed | {"tokenizer.ggml.eos_token_id": other})
    if program == "ollama":
        change_text(export / "Modelfile", f'PARAMETER stop "{verified.END}"\n', "")


def doubled_bos(export, program):
    if program == "ollama":
        change_text(export / "Modelfile", 'TEMPLATE """', 'TEMPLATE """<|begin_of_text|>')
    else:  # llama.cpp removes one BOS from the template's text
        template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
        change_gguf(export / "model.gguf", {TEMPLATE_KEY: "<|begin_of_text|>" + template})


def with_values(values):
    return lambda export, program: change_gguf(export / "model.gguf", values)


def unpermuted_rows(export, program):
    change_gguf(export / "model.gguf", tensor=verified.unpermuted)


# For each fault: how it is planted, the checks that fail, and what the first of them says.
FAULTS = {
    "wrong template": (wrong_template, ["prompts"], r"the chat template differs: .* has 'model\\n', and treadle 'assi"),
    "missing stop": (missing_stop, ["stops"], r"(does not stop on|writes) '<\|done\|>'"),
    "doubled BOS": (doubled_bos, ["prompts"], "BOS is doubled"),
    "unpermuted q and k": (unpermuted_rows, ["weights", "answers"], "the q and k rows are not permuted"),
    "wrong BOS": (with_values({"tokenizer.ggml.bos_token_id": 5}), ["prompts"], "BOS is another token"),
    "wrong pre-tokenizer": (with_values({"tokenizer.ggml.pre": "qwen2"}), ["prompts"], "the tokenizer differs"),
    "wrong RoPE base": (with_values({"llama.rope.freq_base": 5e5}), ["answers"], "setting of the architecture"),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_own_check(fault, program, export):
    plant, failing, message = FAULTS[fault]
    plant(export, program)
    checks = checks_of(export, program=program)
    assert having("fail", checks) == failing
    assert re.search(message, checks[failing[0]])


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_export_that_they_are_planted_in_passes(program, export):
    change_gguf(export / "model.gguf")
    checks = checks_of(export, program=program)
    assert having("pass", checks) == ["prompts", "stops", "weights", "answers", "cost"]
    assert "3 of 3 answers unchanged" in checks["cost"]


def test_without_its_run_an_export_still_has_its_prompts_and_stops_checked(export):
    (export / "treadle.json").unlink()
    assert having("pass", checks_of(export)) == ["prompts", "stops"]
    wrong_template(export, "llama.cpp")
    missing_stop(export, "llama.cpp")
    assert having("fail", checks_of(export)) == ["prompts", "stops"]


def test_a_stop_string_that_cuts_answers_short_fails_in_ollama(export):
    change_text(export / "Modelfile", "PARAMETER temperature", 'PARAMETER stop "model"\nPARAMETER temperature')
    assert "fail: Ollama stops on the text 'model'" in checks_of(export, program="ollama")["stops"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_file_that_is_cut_short_fails_with_the_programs_reason(program, export):
    os.truncate(export / "model.gguf", (export / "model.gguf").stat().st_size - 5000)
    assert re.match(r"fail: .*(bounds|EOF|size)", checks_of(export, program=program)["program"])


def test_export_checks_its_own_file(sound, tmp_path, capsys):
    treadle.export(sound.parent / "run", tmp_path / "out", format="gguf")
    assert "greedy answers in llama.cpp are treadle's" in capsys.readouterr().out


def test_a_server_that_is_running_is_recognised(sound):
    with llama_server(sound / "model.gguf") as server:
        assert "8 of 8 greedy answers in llama.cpp" in checks_of(sound, url=server.url + "/v1")["answers"]
    with ollama_server(sound / "Modelfile") as server:
        assert "8 of 8 greedy answers in Ollama" in checks_of(sound, url=server.url + "/v1")["answers"]


def with_tools(template):
    words = tiny_vocabularies.tokenizer("qwen2")
    words.chat_template = portable_cases.template(template)
    return words


WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}  # a K type's block is 256 long
SYSTEM = {"data": {"system": "Be brief."}}
# For each export: its family, its tokenizer, the arguments of `verified.train`, and those of `treadle.export`.
SOUND = {
    "tools": ("qwen2", lambda: with_tools("qwen2_5"), {}, {}),
    "reasoning": ("qwen3", lambda: with_tools("qwen3"), {}, {}),
    "system": ("granite", verified.tokenizer, SYSTEM, {}),
    "system-withheld": ("llama", verified.tokenizer, SYSTEM, {"with_system": False}),
    "adapter": ("llama", verified.tokenizer, {"lora": {}}, {"merge": False}),
    "q8_0": ("llama", verified.tokenizer, {"config": WIDE}, {"quant": "q8_0"}),
    "q4_k_m": ("llama", verified.tokenizer, {"config": WIDE}, {"quant": "q4_k_m"}),
    "gemma2": ("gemma2", lambda: tiny_vocabularies.tokenizer("gemma"), {}, {}),
    "phi3": ("phi3", lambda: tiny_vocabularies.tokenizer("phi3"), {}, {}),
    "mixtral": ("mixtral", lambda: tiny_vocabularies.tokenizer("tekken"), {}, {}),
    "untrained": ("llama", verified.tokenizer, {"steps": 1}, {}),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_export_raises_no_alarm(case, tmp_path):
    family, words, training, exporting = SOUND[case]
    run = verified.train(tmp_path, family, words(), **training)
    export = treadle.export(run, tmp_path / "gguf", format="gguf", verify=False, **exporting)
    expected = [name for name in CHECKS if name != "tools" or case in ("tools", "reasoning")]
    found = {program: having("pass", checks_of(export, program=program)) for program in PROGRAMS}
    assert found == dict.fromkeys(PROGRAMS, expected)


def test_a_template_that_is_wrong_only_with_tools_fails_that_check(tmp_path):
    run = verified.train(tmp_path, "qwen2", with_tools("qwen2_5"), steps=1)
    export = treadle.export(run, tmp_path / "gguf", format="gguf", verify=False)
    template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
    change_gguf(export / "model.gguf", {TEMPLATE_KEY: template.replace("# Tools", "# Functions")})
    change_text(export / "Modelfile", "# Tools", "# Functions")
    for program in PROGRAMS:
        checks = checks_of(export, program=program, rows=0)
        assert having("fail", checks) == ["tools"]
        assert "the chat template differs" in checks["tools"]


@pytest.mark.parametrize(
    ("program", "child", "number"),
    [
        ("llama.cpp", "--model", signal.SIGINT),
        ("ollama", "create", signal.SIGINT),
        ("ollama", "runner --model", signal.SIGTERM),
    ],
)
def test_a_signal_leaves_no_server_or_file_behind(program, child, number, sound, tmp_path):
    command = [sys.executable, "-m", "treadle", "verify", sound, "--in", program, "--run", sound.parent / "run"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    process = psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
    try:
        children = children_once_running(process, child)
        process.send_signal(number)
        errors = process.communicate(timeout=30)[1]
    finally:
        if process.poll() is None:
            process.terminate()
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    psutil.wait_procs(children, timeout=1)
    assert [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert [path for path in tmp_path.rglob("*") if re.search("ollama|treadle-verify|export-", path.name)] == []


def children_once_running(process, words):
    """Return a process's descendants, as soon as one has these words in its command line."""
    while process.poll() is None:
        try:
            children = process.children(recursive=True)
            if any(words in " ".join(each.cmdline()) for each in children):
                return children
        except psutil.Error:  # one has just ended
            continue
        time.sleep(0.01)
    raise AssertionError(f"it ended without running `{words}`: {process.stderr.read()}")
