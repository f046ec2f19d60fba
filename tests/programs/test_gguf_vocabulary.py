"""llama.cpp and Ollama read text as the tokenizer does and stop where treadle stops, or a note says otherwise."""

import re
from dataclasses import replace

import pytest
from tokenizers import decoders

import echo_gguf
import tiny_vocabularies as vocabularies
from tiny_vocabularies import KINDS, PIECES, SAMPLE_CHAT, ordinary, special
from treadle import hub
from treadle.models.export.gguf.pretokenizers import PRETOKENIZERS
from treadle.models.export.gguf.vocabulary import Vocabulary
from treadle.recipe.sections.model import ModelSettings

CODE = ("def f(x):", "x[0]->y;", "//", "\\n", "^", "|", "https://a.b/c?d=1", "<0x41>", "[PAD770]", " " * 40, "\n" * 13)
RARE = ("e\u0301", "\x04", "\x0b", "\x85", "\u2028", "\x7f", "\xad", "\u200b", "\ufeff", "▁", "'S", "ǅ", "Ⅷ", "²", "İ")
WIDE_SPACE = r"[^\S\x20\t\n\r\f]"
NEW_TOKENS = ordinary("flax seed", "<new>", "亚麻") + special("<|plan|>")
NEW_TOKEN = "|".join(re.escape(token.content) for token in NEW_TOKENS)
# Words of a note, and the texts that it warns of. Every other text must get the tokenizer's ids.
WARNED_OF = {
    "NFC normalizer": "\u0301",
    "combining marks": "[\u0301\u0900-\u0e7f\ufe0fÉÜП\u0412ǅİ]",
    "does not count ~": "~",
    "such as the ideographic space": WIDE_SPACE,
    "strips only ASCII whitespace": rf">\s*{WIDE_SPACE}",
    "such as a dozen newlines": rf"{WIDE_SPACE}|(?s:(.)\1\1)",
    "adds no space before text at the very start": "^[^ ]",
    "adds a space before text that begins with one": f"(^|>|{NEW_TOKEN})[ ▁]",
    "setting of 'flax seed', '<new>', '亚麻', '<|plan|>'": rf"({NEW_TOKEN})\s",
    "U+2581": "▁▁",
    "no token for the bytes '0x04'": "\x04",
}
# A program, and the architecture of the file. Ollama runs llama with its copy of llama.cpp, and the others itself.
LLAMA_CPP = ("llama.cpp", "llama")
OLLAMA = ("ollama", "llama")
OWN_QWEN = ("ollama", "qwen3")
OWN_GEMMA = ("ollama", "gemma3")
OWN_ENGINE = [("qwen2", OWN_QWEN), ("gemma", OWN_GEMMA), ("gpt2", OWN_GEMMA), ("mistral", OWN_GEMMA)]
EVERY_ENGINE = [("qwen2", LLAMA_CPP), ("qwen2", OLLAMA), ("gemma", LLAMA_CPP), ("gemma", OLLAMA), *OWN_ENGINE[:2]]
PIECE_DECODER = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


def named(value):
    return "-".join(value) if isinstance(value, tuple) else None


def vocabulary_of(tokenizer, stops=None, adds_bos=False):
    return Vocabulary.of(tokenizer, len(tokenizer) + 8, stops or [tokenizer.eos_token_id], adds_bos)


def notes_of(vocabulary, engine):
    return "\n".join(vocabulary.notes + vocabulary.ollama_notes(engine[1]))


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def fuzzed(tokenizer, notes, count):
    """Return random texts, with the tokenizer's added tokens among them, of which no note warns."""
    added = tuple(tokenizer.get_added_vocab())
    warned = [pattern for words, pattern in WARNED_OF.items() if words in notes]
    drawn = vocabularies.texts(20 * count, seed=1, pieces=PIECES + CODE + RARE + added)
    texts = [text for text in drawn if not any(re.search(pattern, text) for pattern in warned)]
    assert len(texts) >= count
    return texts[:count]


def misread(program, tokenizer, texts):
    return [text for text in texts if program.read(text)[0] != ids_of(tokenizer, text)]


@pytest.fixture
def running(tmp_path):
    def start(engine, vocabulary, name="echo"):
        program, architecture = engine
        return echo_gguf.running(program, echo_gguf.write(tmp_path / "model.gguf", vocabulary, architecture, name))

    return start


@pytest.mark.parametrize(
    ("kind", "engine"), [(kind, engine) for kind in KINDS for engine in (LLAMA_CPP, OLLAMA)] + OWN_ENGINE, ids=named
)
def test_fuzzed_text_gets_the_tokenizers_ids_and_decodes_back(kind, engine, running):
    tokenizer = vocabularies.tokenizer(kind)
    tokenizer.add_tokens(NEW_TOKENS)
    vocabulary = vocabulary_of(tokenizer)
    texts = fuzzed(tokenizer, notes_of(vocabulary, engine), 200)
    texts.append(tokenizer.apply_chat_template(SAMPLE_CHAT, tokenize=False, add_generation_prompt=True))
    with running(engine, vocabulary) as program:
        assert misread(program, tokenizer, texts) == []
        for text in texts[-40:]:
            # SentencePiece's tokens hold the space that it puts before a text, and none that Phi-3 strips.
            tokens = tokenizer.convert_ids_to_tokens(ids_of(tokenizer, text))
            spelled = text if kind in vocabularies.BYTE_LEVEL else PIECE_DECODER.decode(tokens)
            assert program.spelled(text) == spelled


@pytest.mark.parametrize("engine", [LLAMA_CPP, OLLAMA], ids=named)
def test_the_real_smollm2_vocabulary(engine, running):
    folder = hub.fetch(ModelSettings(name="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=False)
    tokenizer = hub.read_tokenizer(folder, False)
    vocabulary = vocabulary_of(tokenizer)
    texts = fuzzed(tokenizer, notes_of(vocabulary, engine), 300)
    joined = ["".join(texts[start : start + 15]) for start in range(0, 300, 15)]  # a call to Ollama reads the file
    with running(engine, vocabulary) as program:
        assert misread(program, tokenizer, joined) == []
        assert [program.spelled(text) for text in joined[:5]] == joined[:5]


@pytest.mark.parametrize(
    ("kind", "engine"), [(kind, LLAMA_CPP) for kind in vocabularies.BYTE_LEVEL] + [("smollm", OLLAMA)], ids=named
)
def test_any_other_pretokenizer_misreads_the_same_texts(kind, engine, running):
    tokenizer = vocabularies.tokenizer(kind)
    vocabulary = vocabulary_of(tokenizer)
    texts = fuzzed(tokenizer, notes_of(vocabulary, engine), 200)
    (right,) = (known for known in PRETOKENIZERS if known.name == vocabulary.keys["tokenizer.ggml.pre"])
    for wrong in (known.name for known in PRETOKENIZERS if known.regexes != right.regexes):
        with running(engine, replace(vocabulary, keys=vocabulary.keys | {"tokenizer.ggml.pre": wrong})) as program:
            assert any(misread(program, tokenizer, [text]) for text in texts), wrong


@pytest.mark.parametrize(
    ("kind", "added", "engine", "text", "words"),
    [
        ("qwen2", [], LLAMA_CPP, "cafe\u0301", "NFC normalizer"),
        ("tekken", [], LLAMA_CPP, "สวัสดี", "combining marks"),
        ("gpt4o", [], LLAMA_CPP, "ПриВет", "both a capital and a letter beyond A-Z"),
        ("deepseek3", [], LLAMA_CPP, "~\n", "does not count ~"),
        ("deepseek_coder", [], LLAMA_CPP, "\u3000 ", "such as the ideographic space"),
        ("mistral", [], LLAMA_CPP, "Hello", "adds no space before text at the very start"),
        ("zephyr", [], LLAMA_CPP, " Hello", "adds a space before text that begins with one"),
        ("phi3", [], LLAMA_CPP, "<|user|>\xa0a", "strips only ASCII whitespace"),
        ("gemma", [], LLAMA_CPP, " ▁▁", "U+2581"),
        ("gpt2", ordinary("<new>", lstrip=True), LLAMA_CPP, "a <new>", "lstrip, rstrip or single_word setting of"),
        ("gpt2", ordinary("flax", "xylem"), LLAMA_CPP, "flaxylem", "The end of 'flax'"),
        ("phi3", ordinary("<new>"), LLAMA_CPP, "<new> a", "gives every added token Phi-3's rstrip"),
        ("qwen2", [], OWN_QWEN, "a" + 5 * "\n", "three or more of one character"),
        ("qwen2", [], OWN_QWEN, "  \u3000", "whitespace beyond ASCII"),
        ("qwen2", ordinary("flax", "flaxseed"), OWN_QWEN, "flaxseed", "never reads the added tokens 'flaxseed'"),
        ("gemma", ordinary("flax", "flaxseed"), OWN_GEMMA, "flaxseed", "never reads the added tokens 'flaxseed'"),
        ("llama3", [], OWN_QWEN, "1234567", "cannot run qwen3 with this kind of tokenizer"),
        ("llama2", [], OWN_GEMMA, "Hello", "cannot run gemma3 with this kind of tokenizer"),
    ],
    ids=named,
)
def test_a_note_names_a_real_difference(kind, added, engine, text, words, running):
    tokenizer = vocabularies.tokenizer(kind)
    tokenizer.add_tokens(added)
    vocabulary = vocabulary_of(tokenizer)
    assert words in notes_of(vocabulary, engine)
    with running(engine, vocabulary) as program:
        assert misread(program, tokenizer, [text])


@pytest.mark.parametrize(("kind", "engine"), EVERY_ENGINE, ids=named)
def test_an_answer_ends_at_each_stop_token_and_shows_the_other_added_tokens(kind, engine, running):
    tokenizer = vocabularies.tokenizer(kind)
    stops = [f"<stop{index}>" for index in range(5)]
    tokenizer.add_tokens(special(*stops, "<|tool|>", "<|plan|>") + ordinary("<new>", "señal"))
    stops.insert(0, tokenizer.eos_token)
    vocabulary = vocabulary_of(tokenizer, tokenizer.convert_tokens_to_ids(stops))
    notes = notes_of(vocabulary, engine)
    with running(engine, vocabulary) as program:
        for token in stops:
            assert program.echo(f"a{token}") == ("", True)
        for token in ("<new>", "<|tool|>"):
            assert program.echo(f"a{token}") == (2 * token, False)
        assert (program.echo("a señal")[0] == 2 * "señal") != ("garbles the accented letters" in notes)
        others = [token for token in tokenizer.get_added_vocab() if token not in stops and token != "señal"]
        ended = {token for token in others if program.echo(f"a{token}")[1]}
    announced = {token for token in others if re.search(f"also ends an answer at .*{re.escape(repr(token))}", notes)}
    assert announced
    assert ended == (announced if engine[1] == "llama" else set())


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    ("kind", "engine"), [("llama3", LLAMA_CPP), ("llama3", OLLAMA), *EVERY_ENGINE[2:4], OWN_ENGINE[1]], ids=named
)
def test_bos_is_added_only_if_asked_and_eos_never(kind, engine, adds_bos, running):
    tokenizer = vocabularies.tokenizer(kind)
    with running(engine, vocabulary_of(tokenizer, adds_bos=adds_bos)) as program:
        assert program.read("Hello world")[1] == len(ids_of(tokenizer, "Hello world")) + adds_bos


@pytest.mark.parametrize("engine", [LLAMA_CPP, OLLAMA], ids=named)
def test_a_model_that_is_only_named_like_phi3_keeps_its_whitespace(engine, running):
    tokenizer = vocabularies.tokenizer("qwen2")
    with running(engine, vocabulary_of(tokenizer), name="delphi3") as program:
        assert misread(program, tokenizer, ["<|im_end|>\n<|im_start|> user"]) == []
