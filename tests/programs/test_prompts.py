"""The real llama-server and Ollama build treadle's prompts from a GGUF export, under real chat templates."""

import functools
import json
import random
import re
from dataclasses import dataclass, field

import pytest

import portable_cases as cases
import tiny
import tiny_vocabularies
from portable_cases import (
    AGAIN,
    ANSWER,
    ASK,
    AWKWARD,
    CHATS,
    FORMAT,
    KEYWORDS,
    SYSTEM,
    TOOLS,
    UNQUOTABLE,
    Oracle,
    Settings,
)
from treadle import hub
from treadle.data.chat.template import CHATML
from treadle.recipe.sections.model import ModelSettings
from treadle.runs.export.gguf_folder import GgufOptions, export_gguf
from treadle.verification.exports.programs.connection import Refused
from treadle.verification.exports.programs.servers import OLLAMA_MODEL, llama_server, ollama_server

CONTEXT = 4096
PARAMETERS = {"num_thread": 1, "num_predict": 1}


@dataclass(frozen=True)
class Model:
    """One of TRL's templates with a small vocabulary of its family, or a hub model's template and vocabulary."""

    template: str
    vocabulary: str | None = None
    settings: Settings = field(default_factory=Settings)
    tools: bool = False  # whether both programs can write its tools
    family: str = "llama"

    def tokenizer(self):
        if self.vocabulary is None:
            return hub.read_tokenizer(hub.fetch(ModelSettings(name=self.template), weights=False), False)
        tokenizer = tiny_vocabularies.tokenizer(self.vocabulary)
        tokenizer.chat_template = cases.template(self.template)
        marks = set(re.findall(r"\[/?[A-Z_]{4,}\]", tokenizer.chat_template)) if self.vocabulary == "tekken" else ()
        tokenizer.add_tokens(tiny_vocabularies.special(*sorted(marks)), special_tokens=True)
        return tokenizer


MODELS = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "llama3": Model("llama3", "llama3"),
    "llama3.1": Model("llama3_1", "llama3", tools=True),
    "llama3.2": Model("llama3_2", "llama3", tools=True),
    "mistral": Model("mistral", "mistral"),
    "mistral-generation-tags": Model("mistral_v2", "mistral"),
    "mistral-medium": Model("mistral_medium_3_5", "tekken", tools=True),
    "qwen2.5": Model("qwen2_5", "qwen2", tools=True),
    "qwen3": Model("qwen3", "qwen2", tools=True, family="qwen3"),
    "gemma2": Model("gemma", "gemma"),
    "gemma3": Model("gemma3", "gemma", family="gemma3_text"),
    "phi3": Model("phi3", "phi3"),
    "olmo3": Model("olmo3_instruct", "qwen2"),  # it tells absent tools from undefined ones
    "granite3.3": Model("ibm-granite/granite-3.3-2b-instruct", tools=True),
    "granite4": Model("ibm-granite/granite-4.0-350m", tools=True),
    "system": Model("llama3_2", "llama3", Settings({"system": AWKWARD}, {"date_string": "1 Jan '99"}), tools=True),
    "keywords-system": Model("smollm2", "gpt2", Settings({"system": KEYWORDS})),
    "unquotable-system": Model("smollm2", "gpt2", Settings({"system": UNQUOTABLE})),
    "fold": Model("gemma", "gemma", Settings({"system": AWKWARD, "system_role": "fold"})),
    "drop": Model("qwen2_5", "qwen2", Settings({"system": AWKWARD, "system_role": "drop"}), tools=True),
    "no-thinking": Model("qwen3", "qwen2", Settings(variables={"enable_thinking": False}), tools=True),
    "alpaca": Model("mistral", "mistral", Settings({"prompt_format": "alpaca", "system": AWKWARD})),
    "own-format": Model("qwen2_5", "qwen2", Settings({"prompt_format": FORMAT})),
    "raw": Model("llama3", "llama3", Settings({"raw": True})),
}


def export(model, folder, tokenizer=None, only_token=None):
    """Export a tiny model with this prompting. Return the export, treadle's own prompts and the notes for the user.

    With `only_token`, the model writes that token whatever it is asked.
    """
    tokenizer = tokenizer or model.tokenizer()
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
    weights = tiny.build(model.family, tie_word_embeddings=only_token is None, **sizes, **ids)
    if only_token is not None:
        for name, weight in weights.named_parameters():
            weight.data.fill_("embed" in name or "norm" in name)
        weights.lm_head.weight.data[only_token] = 1
    weights.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    model.settings.save(folder / "model")
    note = export_gguf(folder / "model", folder / "gguf", None, None, GgufOptions()).note
    return folder / "gguf", Oracle.of(folder / "model"), note or ""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return functools.cache(lambda name: export(MODELS[name], tmp_path_factory.mktemp("prompts")))


def for_openai(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def for_ollama(message):
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return {names.get(key, key): value for key, value in message.items()}


def ask_ollama(server, messages, tools=None, options=PARAMETERS, **fields):
    request = {"model": OLLAMA_MODEL, "messages": list(map(for_ollama, messages)), "tools": tools, "stream": False}
    return server.call("/api/chat", request | {"options": options} | fields)


def ollama_prompt(server, messages, tools=None, **fields):
    return ask_ollama(server, messages, tools, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]


def chats_of(model, oracle):
    """Yield the chats that treadle takes, with its text and tokens for each."""
    for name, (messages, tools) in CHATS.items():
        if (model.tools or not tools) and (prompt := oracle.prompt(messages, tools)):
            yield name, messages, tools, *prompt


def random_chat(draw, with_tools):
    """Return a chat of up to four exchanges, in which any answer may have reasoning, and any call text."""

    def reasoned(message):
        return message | {"reasoning_content": draw.choice(["Hm.", "\n Hm, é. \n"])} if draw.random() < 0.3 else message

    messages = draw.choice([[], [SYSTEM], [cases.says("system", "")]]) + draw.choice([[], [], [ANSWER]])
    ends = []
    for turn in range(draw.randint(1, 4)):
        messages.append(cases.says("user", draw.choice([ASK, AGAIN])["content"] + str(turn)))
        ends.append(len(messages))
        for _ in range(draw.randint(0, 2) if with_tools else 0):
            ids = [f"call{len(messages):03}{number:02}" for number in range(draw.choice([1, 1, 1, 2, 3]))]
            messages += [reasoned(cases.calls(*ids, content=draw.choice(["", " Wait.\n"]))), *map(cases.result, ids)]
            ends.append(len(messages))
        messages.append(reasoned(ANSWER))
    return messages[: draw.choice(ends)], TOOLS[: draw.randint(0, 3)] if with_tools else None


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_builds_treadles_tokens(name, exported):
    folder, oracle, note = exported(name)
    template = oracle.encoder.template
    with llama_server(folder / "model.gguf", context=CONTEXT) as server:
        compared = []
        for chat, messages, tools, text, ids in chats_of(MODELS[name], oracle):
            if "reason" in chat and not template.message_format.reasoning_key:
                continue  # llama.cpp leaves such a model's reasoning in the answer, which "think block" covers
            request = {"messages": list(map(for_openai, messages)), "tools": tools or []}
            prompt = server.call("/apply-template", request)["prompt"]
            assert prompt in (text, text.removeprefix(oracle.encoder.tokenizer.bos_token or "")), chat
            tokens = server.call("/tokenize", {"content": prompt, "add_special": True})["tokens"]
            gains_a_space = prompt.startswith(" ") and "adds a space before text that begins with one" in note
            assert (tokens == ids) != gains_a_space, chat
            compared.append(chat)
        answer = server.call("/v1/chat/completions", {"messages": [ASK], "max_tokens": 1, "logit_bias": {"a": 100}})
    assert answer["usage"]["prompt_tokens"] == len(oracle.prompt([ASK])[1])
    assert "question" in compared
    assert ("call, then turns" in compared) == MODELS[name].tools


@pytest.mark.parametrize("name", MODELS)
def test_ollama_builds_treadles_prompt(name, exported):
    model = MODELS[name]
    folder, oracle, note = exported(name)
    bos = oracle.encoder.tokenizer.bos_token or ""
    draw = random.Random(0)
    with ollama_server(folder / "Modelfile") as server:
        for chat, messages, tools, text, _ in chats_of(model, oracle):
            if chat == "think block" and "reasoning in `thinking`" in note:
                continue
            assert ollama_prompt(server, messages, tools) in (text, text.removeprefix(bos)), chat
        for _ in range(40):
            messages, tools = random_chat(draw, model.tools)
            if expected := oracle.prompt(messages, tools):
                prompt = ollama_prompt(server, messages, tools, truncate=False)
                assert prompt in (expected[0], expected[0].removeprefix(bos)), messages
        # Ollama does not show its tokens, but their number tells a missing or a doubled BOS.
        assert ask_ollama(server, [ASK])["prompt_eval_count"] == len(oracle.prompt([ASK])[1])
        if not model.tools:
            with pytest.raises(Refused, match="does not support tools"):
                ask_ollama(server, [ASK], TOOLS)


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", True), ("no-thinking", False), ("qwen2.5", False)])
def test_ollama_offers_thinking_only_where_training_had_it(name, thinks, exported):
    folder, oracle, _ = exported(name)
    with ollama_server(folder / "Modelfile") as server:
        assert ("thinking" in server.call("/api/show", {"model": OLLAMA_MODEL})["capabilities"]) == thinks
        assert ollama_prompt(server, [ASK], think=False) == oracle.prompt([ASK], enable_thinking=False)[0]


def test_ollama_shortens_a_long_chat_to_one_that_training_could_have(exported):
    folder, oracle, _ = exported("gemma3")  # its template refuses a chat that begins with an answer
    long_question = cases.says("user", "What is 12 + 345? " * 200)
    with ollama_server(folder / "Modelfile") as server:
        prompt = ollama_prompt(server, [SYSTEM, long_question, ANSWER, ASK], options=PARAMETERS | {"num_ctx": 512})
    assert "<bos>" + prompt == oracle.prompt([SYSTEM, ANSWER, ASK])[0]


def test_ollama_refuses_a_prompt_that_it_cannot_write(tmp_path):
    tokenizer = tiny_vocabularies.tokenizer("qwen2")
    tokenizer.chat_template = "{{ messages[0]['content'] | upper }}" + CHATML
    folder, oracle, note = export(Model("chatml"), tmp_path, tokenizer)
    assert "Ollama refuses every chat" in note
    with ollama_server(folder / "Modelfile") as server, pytest.raises(Refused, match=r"Use llama\.cpp"):
        ask_ollama(server, [ASK])
    with llama_server(folder / "model.gguf") as server:
        assert server.call("/apply-template", {"messages": [ASK]})["prompt"] == oracle.prompt([ASK])[0]


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "llama3.1", "mistral-medium", "granite4"])
def test_ollama_reads_an_answer_as_training_writes_it(name, exported, tmp_path):
    oracle = exported(name)[1]
    thought = {"reasoning_content": "Look it up."} if name == "qwen3" else {}
    call = cases.calls("call00001", **thought)
    call["tool_calls"][0]["function"]["arguments"]["city"] = "Bern"  # Ollama's own engine garbles an added token's "ü"
    whole = oracle.prompt([ASK, call, cases.result("call00001")], TOOLS)[0]
    answer = whole.removeprefix(oracle.prompt([ASK], TOOLS)[0])
    answer = oracle.encoder.template.stop_pattern.split(answer)[0]
    tokenizer = MODELS[name].tokenizer()
    tokenizer.add_tokens(tiny_vocabularies.ordinary(answer))
    folder, *_ = export(MODELS[name], tmp_path, tokenizer, tokenizer.convert_tokens_to_ids(answer))
    with ollama_server(folder / "Modelfile") as server:
        message = ask_ollama(server, [ASK], TOOLS)["message"]
    assert message["content"].strip() == ""
    assert message.get("thinking", "").strip() == thought.get("reasoning_content", "")
    (found,) = message["tool_calls"]
    assert call["tool_calls"][0]["function"].items() <= found["function"].items()
