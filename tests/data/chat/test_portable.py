"""The templates of a GGUF export. tests/programs/test_prompts.py runs them in llama.cpp and Ollama themselves."""

import ast
import re

import jinja2
import pytest

import portable_cases as cases
import tiny
from portable_cases import ASK, AWKWARD, CHATS, FORMAT, KEYWORDS, UNQUOTABLE, Oracle, Settings
from treadle.data.chat.portable.jinja_template import self_contained, without_template
from treadle.data.chat.portable.prompt import PortablePrompt
from treadle.data.chat.template import CHATML
from treadle.models.export.gguf.sampling import Sampling
from treadle.runs.export.modelfile import modelfile

CASES = {
    "system": ("llama3_2", Settings({"system": UNQUOTABLE}, {"date_string": "1 Jan '99 {{ 6 * 7 }}\\"})),
    "clock": ("llama3_2", Settings()),
    "fold": ("gemma", Settings({"system": KEYWORDS, "system_role": "fold"})),
    "drop": ("qwen2_5", Settings({"system": AWKWARD, "system_role": "drop"})),
    "no-thinking": ("qwen3", Settings(variables={"enable_thinking": False})),
    "short-macro-call": ("mistral_medium_3_5", Settings()),
    "alpaca": ("qwen2_5", Settings({"prompt_format": "alpaca", "system": UNQUOTABLE})),
    "own-format": ("qwen2_5", Settings({"prompt_format": FORMAT})),
    "raw": ("qwen2_5", Settings({"raw": True})),
}
GO_STRING = r'"(?:[^"\\\n]|\\.)*"'
INSTRUCTION = re.compile(r'#[^\n]*\n|(\w+) (?:"""(.*?)"""|([^\n]*))\n', re.DOTALL)


@pytest.fixture
def oracle_of(tmp_path):
    def build(source, settings):
        tokenizer = tiny.tokenizer(chat_template=source, bos_token="<|endoftext|>")
        tokenizer.add_tokens(["<|eot_id|>", "<end_of_turn>"], special_tokens=True)
        settings.save(tmp_path)
        return Oracle.of(tmp_path, tokenizer)

    return build


def instructions(oracle):
    """Return the keyword and the value of each instruction in the Modelfile."""
    prompt = PortablePrompt.of(oracle.encoder, oracle.prompting)
    text = modelfile(prompt, oracle.encoder, Sampling(), "model.gguf", None, 64)
    found = list(INSTRUCTION.finditer(text))
    assert "".join(each[0] for each in found) == text
    return [(each[1], each[2] or each[3]) for each in found if each[1]]


@pytest.mark.parametrize("name", CASES)
def test_the_jinja_alone_gives_the_encoders_tokens(name, oracle_of):
    source, settings = CASES[name]
    oracle = oracle_of(cases.template(source), settings)
    encoder = oracle.encoder
    prompting = oracle.prompting
    jinja = self_contained(encoder.template, prompting) if prompting.templated else without_template(prompting, "")
    compared = []
    for chat, (messages, tools) in CHATS.items():
        if "reason" in chat and not (prompting.templated and encoder.template.message_format.reasoning_key):
            continue  # other programs leave such a model's reasoning in the answer, which "think block" covers
        if expected := oracle.prompt(messages, tools):
            options = {"chat_template": jinja, "add_generation_prompt": True, "return_dict": False}
            assert encoder.tokenizer.apply_chat_template(messages, tools, **options) == expected[1], chat
            compared.append(chat)
    assert "question" in compared
    assert ("system and turns" in compared) == prompting.templated


def test_a_template_that_needs_nothing_stays_as_it_is(oracle_of):
    oracle = oracle_of(CHATML, Settings())
    prompt = PortablePrompt.of(oracle.encoder, oracle.prompting)
    assert prompt.jinja == CHATML
    assert prompt.notes == []


def test_tools_are_none_where_a_template_tells_that_from_undefined(oracle_of):
    oracle = oracle_of("{% if tools is not none %}Tools: {{ tools }}{% endif %}" + CHATML, Settings())
    jinja = self_contained(oracle.encoder.template, oracle.prompting)
    assert (
        jinja2.Template(jinja, trim_blocks=True).render(messages=[ASK], add_generation_prompt=True)
        == oracle.prompt([ASK])[0]
    )


def test_only_a_macro_that_lacks_arguments_gets_defaults(oracle_of):
    macros = "{% macro short(a, b, c='x') %}{{ a }}{{ b }}{% endmacro %}{% macro full(a, b) %}{% endmacro %}"
    oracle = oracle_of(macros + "{{ short('A', c=1) }}{{ full(1, b=2) }}" + CHATML, Settings())
    jinja = self_contained(oracle.encoder.template, oracle.prompting)
    assert "short(a=left_undefined, b=left_undefined, c='x')" in jinja
    assert "full(a, b)" in jinja


@pytest.mark.parametrize("system", [AWKWARD, KEYWORDS, UNQUOTABLE], ids=["syntax", "keywords", "triple-quotes"])
def test_a_system_message_stays_text_in_the_modelfile(system, oracle_of):
    plain = instructions(oracle_of(CHATML, Settings()))
    found = instructions(oracle_of(CHATML, Settings({"system": system})))
    if system != UNQUOTABLE:
        assert found == [plain[0], ("SYSTEM", system), *plain[1:]]
        return
    assert found[:-1] == plain[:-1]
    go = found[-1][1]
    assert system in map(ast.literal_eval, re.findall(GO_STRING, go))  # these escapes are Python's too
    assert go.partition("\n")[2] == plain[-1][1].partition("\n")[2]
    assert re.fullmatch(r"\{\{- \$hasSystem := true }}\{\{ \$system := " + GO_STRING + " }}", go.partition("\n")[0])


def test_a_templates_own_text_stays_text_in_go(oracle_of):
    go = instructions(oracle_of("{{ motto }}" + CHATML, Settings(variables={"motto": UNQUOTABLE})))[-1][1]
    assert any(UNQUOTABLE in ast.literal_eval(text) for text in re.findall(GO_STRING, go))
    assert "6 * 7" not in re.sub(GO_STRING, "", go)


def test_a_template_that_go_cannot_follow_is_named_and_refuses(oracle_of):
    shouting = CHATML.replace(
        "message['content']", "(message['content'] | upper if loop.first else message['content'])"
    )
    oracle = oracle_of("{{ messages[0]['content'] }}" + shouting, Settings())
    prompt = PortablePrompt.of(oracle.encoder, oracle.prompting)
    assert ASK["content"].upper() in oracle.prompt([ASK])[0]
    assert prompt.notes == [
        "Ollama's templates cannot write this model's prompt, so Ollama refuses every chat. Use llama.cpp, or write "
        "the Modelfile's TEMPLATE yourself."
    ]
    assert "Ollama cannot write this model's prompt" in prompt.go.text()


def test_a_feature_that_go_cannot_follow_is_named_and_refused(oracle_of):
    numbered = CHATML.replace("message['role']", "message['role'] ~ (loop.index if loop.index > 2 else '')")
    oracle = oracle_of(numbered, Settings())
    prompt = PortablePrompt.of(oracle.encoder, oracle.prompting)
    assert "cannot write several turns as this model's does, so Ollama refuses such requests" in prompt.notes[0]
    assert '"start then user"' in prompt.go.text()
    assert "user then assistant" not in prompt.go.text()


def test_go_trims_reasoning_as_rows_are_read(oracle_of):
    oracle = oracle_of(CHATML, Settings())
    go = PortablePrompt.of(oracle.encoder, oracle.prompting).go.text()
    assert '{{- template "trim space before and space after" $message.Thinking }}' in go
    assert not re.search(r"\{\{-? \$message.Thinking }}", go)
