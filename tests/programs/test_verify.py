"""`treadle verify` in llama.cpp and Ollama: it passes sound exports, and names the fault in others."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gguf
import psutil
import pytest
import transformers

import gguf_models
import portable_cases
import tiny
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


def passing(program, tools=False):
    """Return the checks that a sound export passes."""
    names = [name for name in CHECKS if tools or name != "tools"]
    if program == "llama.cpp":
        names.insert(names.index("stops") + 1, "chat")
    return names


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
        assert server.call("/props")["default_generation_settings"]["params"]["temperature"] == 0
        for order, (ids, answer) in expected.items():
            body = {"messages": asking(order), "max_tokens": LENGTH}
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
    assert having("pass", checks) == passing(program)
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
    assert having("pass", checks) == passing(program)
    assert "3 of 3 answers unchanged" in checks["cost"]


def test_without_its_run_an_export_still_has_its_prompts_and_stops_checked(export):
    (export / "treadle.json").unlink()
    assert having("pass", checks_of(export)) == ["prompts", "stops", "chat"]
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


def test_a_lost_system_message_and_a_forgotten_adapter_are_named(tmp_path):
    run = verified.train(tmp_path, lora={}, data={"system": "Be brief."})
    export = treadle.export(run, tmp_path / "gguf", format="gguf", merge=False, verify=False)
    with llama_server(export / "base.gguf") as server:
        checks = checks_of(export, url=server.url)
    assert checks["weights"].startswith("pass: in the file on disk")
    assert re.match("fail: .*--lora adapter.gguf$", checks["answers"])
    change_text(export / "Modelfile", 'SYSTEM """Be brief."""', "")
    assert "the run's system message is missing" in checks_of(export, program="ollama")["prompts"]


def with_tools(template):
    words = tiny_vocabularies.tokenizer("qwen2")
    words.chat_template = portable_cases.template(template)
    return words


WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}  # a K type's block is 256 long
SYSTEM = {"data": {"system": "Be brief."}}
# What llama.cpp and Ollama look for in a template's source, to tell which family's it is.
MARKERS = "Never write <|channel|>, <|start|> or <|end|>. List of tools: [search]. {{ .Tools }}"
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
    "phi3-added-token": ("phi3", lambda: tiny_vocabularies.tokenizer("phi3"), {"data": {"add_tokens": ["<sku>"]}}, {}),
    "markers": ("llama", verified.tokenizer, {"data": {"system": MARKERS}}, {}),
    "untrained": ("llama", verified.tokenizer, {"steps": 1}, {}),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_export_raises_no_alarm(case, tmp_path):
    family, words, training, exporting = SOUND[case]
    run = verified.train(tmp_path, family, words(), **training)
    export = treadle.export(run, tmp_path / "gguf", format="gguf", verify=False, **exporting)
    for program in PROGRAMS:
        checks = checks_of(export, program=program)
        assert having("fail", checks) == []
        if case != "untrained":  # its answers may not be text
            assert having("pass", checks) == passing(program, tools=case in ("tools", "reasoning"))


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


def exported(folder, *arguments, **options):
    return treadle.export(verified.train(folder, *arguments, **options), folder / "gguf", format="gguf", verify=False)


def rows_in(folder, *rows):
    return tiny.write_rows(folder / "rows.jsonl", list(rows))


def training_on(folder, answer, *added):
    """Return the settings of a run that adds these tokens, and learns one answer."""
    rows = rows_in(folder, *[verified.chat("Name the token.", answer)] * 2)
    return {"batch": {"rows": 2}, "data": {"train": str(rows), "eval": None, "add_tokens": list(added)}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("qwen"), "qwen2", with_tools("qwen2_5"), steps=1)


def with_tool(**function):
    return {"messages": asking("Add 1."), "tools": [{"type": "function", "function": {"name": "add"} | function}]}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_programs_own_rewriting_of_tools_passes_and_is_named(program, qwen, tmp_path):
    properties = {"a": {"type": ["integer"], "default": 0}, "b": {"anyOf": [{"type": "string", "format": "date"}]}}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    whole = with_tool(description="Adds.", parameters=schema, strict=True, **{"return": {"type": "integer"}})
    tools = checks_of(qwen, program=program, data=rows_in(tmp_path, whole, with_tool()))["tools"]
    assert re.match("pass: .*drops `strict`, drops `return`; in the tools it adds `description`, adds `param", tools)
    assert ("drops `default`" in tools) == (program == "ollama")


def test_a_fault_beside_a_rewritten_tool_fails(qwen, tmp_path):
    export = verified.copied(qwen, tmp_path)
    template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
    fault = "{% if tools and tools[0].function.name == 'add' %}!{% endif %}"
    change_gguf(export / "model.gguf", {TEMPLATE_KEY: fault + template})
    assert having("fail", checks_of(export, data=rows_in(tmp_path, with_tool(strict=True)))) == ["tools"]


def test_a_template_that_raises_on_tools_fails(qwen, tmp_path):
    export = verified.copied(qwen, tmp_path)
    template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
    fault = "{% if tools %}{{ raise_exception('No.') }}{% endif %}"
    change_gguf(export / "model.gguf", {TEMPLATE_KEY: fault + template})
    change_text(export / "Modelfile", 'TEMPLATE """', 'TEMPLATE """{{ if .Tools }}{{ index .Tools 9 }}{{ end }}')
    for program in PROGRAMS:
        assert re.match("fail: .* it is refused", checks_of(export, program=program, rows=0)["tools"])


def test_tools_that_the_modelfile_declines_are_skipped(tmp_path):
    export = exported(tmp_path, "qwen2", with_tools("qwen3_coder"), steps=1)
    assert checks_of(export, program="ollama", rows=0)["tools"].startswith("skipped: Ollama takes no tools")


def test_a_row_that_is_not_in_nfc_fails_with_its_remedy(qwen, tmp_path):
    prompts = checks_of(qwen, data=rows_in(tmp_path, {"prompt": "cafe\u0301"}))["prompts"]
    assert re.match("fail: 1 of .* does not normalise text to NFC .* No export can mend that", prompts)
    assert having("fail", checks_of(qwen, data=rows_in(tmp_path, {"prompt": "caf\u00e9"}))) == []


def test_a_row_whose_whitespace_phi3_strips_fails_with_its_remedy(tmp_path):
    export = exported(tmp_path, "phi3", tiny_vocabularies.tokenizer("phi3"), steps=1, data={"add_tokens": ["<sku>"]})
    prompts = checks_of(export, data=rows_in(tmp_path, {"prompt": "Say <sku> now."}))["prompts"]
    assert re.match("fail: 1 of .* strips the whitespace next to '<sku>', so write none there", prompts)


def test_a_token_that_strips_whitespace_in_training_does_not_fail_its_probe(tmp_path):
    words = verified.tokenizer()
    words.add_tokens([transformers.AddedToken("<sku>", lstrip=True, normalized=False)])
    checks = checks_of(exported(tmp_path, words=words, steps=1, data={"add_tokens": ["<sku>"]}))
    assert re.match("pass: .* has whitespace next to '<sku>' that training did not", checks["prompts"])


@pytest.mark.parametrize(("answer", "status"), [("the model", "pass"), ("the model[PAD] token", "fail")])
def test_a_token_on_whose_name_llama_cpp_stops_fails_only_if_an_answer_has_it(answer, status, tmp_path):
    export = exported(tmp_path, steps=1, **training_on(tmp_path, answer, "[PAD]"))
    assert re.match(rf"{status}: .*stops on '\[PAD\]'.* the name", checks_of(export)["stops"])


def test_an_added_token_that_the_chat_route_drops_fails(tmp_path, capsys):
    export = exported(tmp_path, steps=40, **training_on(tmp_path, "<|sku|>the<answer>model", "<|sku|>", "<answer>"))
    assert "Ollama shows '<|sku|>' in an answer" in capsys.readouterr().out
    assert checks_of(export)["chat"].startswith("pass")
    file = export / "model.gguf"
    types = gguf_value(file, "tokenizer.ggml.token_type")
    types[gguf_value(file, "tokenizer.ggml.tokens").index("<answer>")] = int(gguf.TokenType.CONTROL)
    change_gguf(file, {"tokenizer.ggml.token_type": types})
    checks = checks_of(export)
    assert having("fail", checks) == ["chat"]
    assert "chat route gives 'themodel'" in checks["chat"]


def test_reasoning_that_the_chat_route_parses_out_passes(tmp_path):
    training = training_on(tmp_path, "<think>\nthe model\n</think>\n\nthe token")
    export = exported(tmp_path, "qwen3", with_tools("qwen3"), steps=40, **training)
    with llama_server(export / "model.gguf") as server:
        reply = server.call("/v1/chat/completions", {"messages": asking("Name the token."), "temperature": 0})
    assert reply["choices"][0]["message"]["reasoning_content"].strip() == "the model"
    assert checks_of(export)["chat"].startswith("pass")


def test_a_template_that_llama_cpp_takes_for_another_familys_fails(export):
    template = gguf_value(export / "model.gguf", TEMPLATE_KEY)
    change_gguf(export / "model.gguf", {TEMPLATE_KEY: "{# <|channel|> #}" + template})
    assert having("fail", checks_of(export)) == ["chat"]


def test_a_stop_string_that_is_an_ordinary_added_token_fails(tmp_path):
    export = exported(tmp_path, "gemma2", tiny_vocabularies.tokenizer("gemma"), steps=1)
    change_text(export / "Modelfile", "PARAMETER temperature", 'PARAMETER stop "<table>"\nPARAMETER temperature')
    assert "fail: Ollama stops on the text '<table>'" in checks_of(export, program="ollama")["stops"]


def test_a_context_that_is_too_short_for_the_prompts_fails_in_ollama(export):
    change_text(export / "Modelfile", "num_ctx 2048", "num_ctx 8")
    checks = checks_of(export, program="ollama")
    assert having("fail", checks) == ["context"]
    assert "num_ctx is 8," in checks["context"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_longrope_is_checked_with_the_factors_of_training(program, tmp_path):
    """The prompt is also long enough for flash attention's sums in f16 to fail it."""
    config = {"original_max_position_embeddings": 4096, "max_position_embeddings": 8192}
    config |= gguf_models.longrope(8, 4096)
    export = exported(tmp_path, "phi3", config=config)
    prompts = [{"prompt": "Name the token. " * count} for count in (385, 500)]
    assert 4096 - 256 < len(verified.tokenizer().encode(prompts[0]["prompt"])) < 3950
    checks = checks_of(export, program=program, data=rows_in(tmp_path, *prompts))
    assert having("fail", checks) == []
    assert re.search("on 1 prompt of rows.jsonl", checks["prompts"])
    assert "context" not in checks
    change_text(export / "Modelfile", "num_ctx 4096", "num_ctx 8192")
    checks = checks_of(export, program=program)
    assert having("pass", checks) == passing(program)
    assert "context of 8,192 gives them to every prompt" in checks["context"]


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
