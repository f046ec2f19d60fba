"""A tokenizer as GGUF keys: what is recognised, what is refused, and the notes. tests/programs runs such files."""

import json

import gguf
import pytest
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import echo_gguf
import tiny
import treadle
from tiny_vocabularies import DIGITS, KINDS, LLAMA3, QWEN2, SIZE, ordinary, special, splits, tokenizer
from treadle.data.formats.prompting import Prompting
from treadle.models.export.gguf.families import FAMILIES
from treadle.models.export.gguf.ollama_tokenizer import PRETOKENIZERS as OLLAMA_PRETOKENIZERS
from treadle.models.export.gguf.pretokenizers import PRETOKENIZERS
from treadle.models.export.gguf.vocabulary import Vocabulary
from treadle.runs.export.gguf_folder import GgufOptions, export_gguf
from treadle.runtime.errors import InputError

# For each kind, llama.cpp's pre-tokenizer, whether it adds a space before a text, and words of each note.
EXPECTED = {
    "gpt2": ("gpt-2", None, []),
    "smollm": ("refact", None, []),
    "llama3": ("llama-bpe", None, []),
    "qwen2": ("qwen2", None, ["NFC normalizer"]),
    "tekken": ("tekken", None, ["combining marks"]),
    "phi4": ("dbrx", None, []),
    "gpt4o": ("gpt-4o", None, ["combining marks"]),
    "deepseek3": ("deepseek-v3", None, ["does not count ~"]),
    "deepseek_coder": ("deepseek-coder", None, ["whitespace beyond ASCII"]),
    "llama2": ("default", True, []),
    "mistral": ("default", False, ["at the very start of a prompt. The model's usual prompts are not affected"]),
    "zephyr": ("default", True, ["that a space follows. The model's usual prompts are not affected"]),
    "phi3": ("default", True, ["strips only ASCII whitespace"]),
    "gemma": ("default", False, ["U+2581"]),
}
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "</s>")


def convert(source, rows=None, stops=None, adds_bos=False, **options):
    """By default, every token that looks like an end is a stop token, so that no note is about those."""
    ends = [index for token, index in source.get_added_vocab().items() if token in END_TOKENS]
    stop_ids = [source.eos_token_id, *ends] if stops is None else source.convert_tokens_to_ids(stops)
    return Vocabulary.of(source, rows or len(source), stop_ids, adds_bos, **options)


def keys_of(vocabulary):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in vocabulary.keys.items()}


def types_of(vocabulary):
    keys = keys_of(vocabulary)
    return dict(zip(keys["tokens"], keys["token_type"], strict=True))


def adding(kind, tokens):
    source = tokenizer(kind)
    source.add_tokens(tokens)
    return source


def edited(kind, vocab=lambda vocab: vocab, **model):
    """Return a tokenizer with other settings of its BPE model. `vocab` changes the list of its tokens."""
    source = tokenizer(kind)
    config = json.loads(source.backend_tokenizer.to_str())
    tokens = vocab(sorted(config["model"]["vocab"], key=config["model"]["vocab"].get))
    config["model"] |= model | {"vocab": {token: index for index, token in enumerate(tokens)}}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(config)), eos_token=source.eos_token)


def without(kind, token):
    return edited(kind, lambda vocab: [other for other in vocab if other != token])


def of_model(model):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), eos_token="a")


def with_pretokenizer(*steps):
    source = tokenizer("gpt2")
    source.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    return source


def assert_notes(notes, expected):
    assert len(notes) == len(expected), notes
    for note, words in zip(notes, expected, strict=True):
        assert words in note


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_recognised(kind):
    pre, adds_space, notes = EXPECTED[kind]
    vocabulary = convert(tokenizer(kind))
    keys = keys_of(vocabulary)
    assert keys["pre"] == pre
    assert keys["model"] == ("llama" if pre == "default" else "gpt2")
    assert keys.get("add_space_prefix") == adds_space
    assert_notes(vocabulary.notes, notes)


def test_the_tables_are_complete():
    assert {pre for pre, _, _ in EXPECTED.values()} == {known.name for known in PRETOKENIZERS} | {"default"}
    assert set(OLLAMA_PRETOKENIZERS) == {family.architecture for family in FAMILIES.values() if family.ollama_engine}


LETTERS = {"a": 0, "b": 1, "c": 2, "d": 3}
UNKNOWN = "has a pre-tokenizer that is none of gpt-2, refact"
NEITHER = "is neither byte-level BPE nor SentencePiece-style"
REFUSED = {
    "regex": (lambda: tokenizer("qwen2", steps=splits(QWEN2.replace("|'d", ""))), UNKNOWN),
    "behavior": (lambda: tokenizer("qwen2", steps=splits(QWEN2, behavior="removed")), UNKNOWN),
    "two-regexes": (lambda: tokenizer("llama3", steps=splits(LLAMA3), use_regex=True), UNKNOWN),
    "no-regex": (lambda: tokenizer("gpt2", use_regex=False), UNKNOWN),
    "whole-numbers": (lambda: tokenizer("smollm", steps=[pre_tokenizers.Digits()]), UNKNOWN),
    "order": (lambda: with_pretokenizer(pre_tokenizers.ByteLevel(False), DIGITS), UNKNOWN),
    "prefix-space": (lambda: with_pretokenizer(pre_tokenizers.ByteLevel(True)), "sets add_prefix_space"),
    "nfkc": (lambda: tokenizer("qwen2", normalizer=normalizers.NFKC()), "has a NFKC normalizer"),
    "lowercase": (lambda: tokenizer("gemma", normalizer=normalizers.Lowercase()), NEITHER),
    "split-words": (lambda: tokenizer("mistral", pre_tokenizer=pre_tokenizers.Metaspace(split=True)), NEITHER),
    "no-fallback": (lambda: edited("llama2", byte_fallback=False), "does not set byte_fallback"),
    "lost-byte": (lambda: without("llama2", "<0xF0>"), "lacks the byte tokens '<0xF0>'"),
    "dropout": (lambda: edited("gpt2", dropout=0.1), "sets dropout"),
    "suffix": (lambda: edited("gpt2", end_of_word_suffix="</w>"), "sets end_of_word_suffix"),
    "unigram": (lambda: of_model(models.Unigram([("a", 0.0)], 0)), "is a Unigram model, not BPE"),
    "wordpiece": (lambda: of_model(models.WordPiece(LETTERS, unk_token="a")), "is a WordPiece model, not BPE"),
    "python": (ByT5Tokenizer, "is a ByT5Tokenizer, which has no tokenizer.json"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_tokenizer_that_llama_cpp_cannot_imitate_is_refused(case):
    build, reason = REFUSED[case]
    with pytest.raises(InputError, match=f"the model's tokenizer {reason}.*Leave out --format to export safetensors"):
        convert(build())


@pytest.mark.parametrize("case", ["nfkc", "wordpiece"])
def test_an_export_is_refused_before_it_writes(case, tmp_path):
    build, reason = REFUSED[case]
    tiny.build("llama", num_hidden_layers=1, vocab_size=SIZE).save_pretrained(tmp_path / "model")
    build().save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=reason):
        treadle.export(tmp_path / "model", tmp_path / "out", format="gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_tokenizer_that_does_not_fit_the_model_is_refused():
    source = tokenizer("llama2")
    with pytest.raises(InputError, match="the tokenizer has 768 tokens, but the model's embedding has only 767 rows"):
        convert(source, rows=SIZE - 1)
    for stop_ids in ([], [-1, SIZE]):
        with pytest.raises(InputError, match="the model has no stop token"):
            Vocabulary.of(source, SIZE, stop_ids, adds_bos=False)
    with pytest.raises(InputError, match="prompts begin with a BOS token, but the tokenizer names none"):
        convert(tokenizer("qwen2"), adds_bos=True)


def test_special_tokens_are_hidden_from_answers_unless_clients_need_them():
    source = adding("qwen2", special("<|plan|>", "[TOOL_CALLS]") + ordinary("<new>", "<done>"))
    types = types_of(convert(source, stops=["<|im_end|>", "<done>"]))
    of_type = {kind: {token for token in types if types[token] == kind} for kind in set(types.values())}
    assert set(of_type) == {TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED}
    assert of_type[TokenType.CONTROL] == {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|plan|>", "<done>"}
    visible = {"<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<new>"}
    assert of_type[TokenType.USER_DEFINED] == visible


def test_gemmas_bytes_are_bytes_and_its_whitespace_is_merged_longest_first():
    vocabulary = convert(tokenizer("gemma"))
    types = types_of(vocabulary)
    assert [token for token in types if types[token] == TokenType.BYTE] == [f"<0x{byte:02X}>" for byte in range(256)]
    assert [token for token in types if types[token] == TokenType.USER_DEFINED] == ["<table>"]
    scores = dict(zip(types, keys_of(vocabulary)["scores"], strict=True))
    assert scores["\n\n\n"] > scores["\n\n"] > max(scores[token] for token in scores if token.strip())


def test_the_tokens_are_padded_to_the_embedding_and_all_differ():
    source = adding("qwen2", ordinary("[PAD770]"))
    keys = keys_of(convert(source, rows=SIZE + 4))
    assert keys["tokens"][: SIZE + 1] == source.convert_ids_to_tokens(range(SIZE + 1))
    assert len(set(keys["tokens"])) == len(keys["token_type"]) == SIZE + 4
    assert keys["token_type"][SIZE:] == [TokenType.USER_DEFINED] + 3 * [TokenType.UNUSED]
    assert len(keys_of(convert(tokenizer("llama2"), rows=SIZE + 4))["scores"]) == SIZE + 4


def test_an_added_token_beyond_the_embedding_is_left_out():
    source = tokenizer("llama2")
    source.add_special_tokens({"pad_token": "<pad>"})
    vocabulary = convert(source, rows=SIZE)
    assert len(keys_of(vocabulary)["tokens"]) == SIZE
    assert "padding_token_id" not in keys_of(vocabulary)
    assert_notes(vocabulary.notes, ["The model has no embedding for '<pad>'"])


def test_a_token_that_only_looks_like_a_stop_token_is_left_out():
    vocabulary = convert(edited("gpt2", lambda vocab: [*vocab, "</s>"]))
    assert "</s>" not in types_of(vocabulary)
    assert vocabulary.notes == []


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_file_holds_the_named_tokens_and_flags(adds_bos, tmp_path):
    vocabulary = convert(tokenizer("gemma"), stops=["<end_of_turn>", "<eos>"], adds_bos=adds_bos)
    fields = gguf.GGUFReader(echo_gguf.write(tmp_path / "model.gguf", vocabulary)).fields
    ids = {"padding": 0, "eom": None, "bos": 2, "unknown": 3, "eos": 5, "eot": 1}
    expected = {f"{name}_token_id": token for name, token in ids.items()}
    expected |= {"eos_token_ids": [5, 1], "add_bos_token": adds_bos, "add_eos_token": False}
    found = {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in fields.items()}
    assert {key: found.get(key) for key in expected} == expected
    assert fields["tokenizer.ggml.eos_token_id"].types == [gguf.GGUFValueType.UINT32]


def test_without_a_bos_token_llama_cpp_is_not_left_to_pick_one():
    source = tokenizer("qwen2")
    assert keys_of(convert(source))["bos_token_id"] == source.eos_token_id


def test_six_stop_tokens_get_a_key_and_a_note_names_the_rest():
    stops = [f"<stop{index}>" for index in range(7)]
    source = adding("gpt2", special(*stops))
    vocabulary = convert(source, stops=[stops[0], "<|im_end|>", *stops[1:]])
    keys = keys_of(vocabulary)
    slots = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    assert source.convert_ids_to_tokens([keys[f"{slot}_token_id"] for slot in slots]) == stops[:6]
    assert len(keys["eos_token_ids"]) == 8
    assert_notes(vocabulary.notes, ["does not stop on '<stop6>'.", "also ends an answer at '<|endoftext|>', where"])


def test_the_name_says_phi3_only_for_its_tokenizer():
    assert convert(tokenizer("phi3")).model_name("mine") == "mine (Phi-3)"
    assert convert(tokenizer("phi3")).model_name("Phi-3-mini") == "Phi-3-mini"
    assert convert(tokenizer("llama2")).model_name("delphi3-Phi-3") == "delphi 3-Phi 3"


def with_unmerged_word(kind, **model):
    return edited(kind, lambda vocab: [*vocab, "aI"], **model)


NOTED = {
    "lstrip": (lambda: adding("gpt2", ordinary("<new>", lstrip=True)), ["single_word setting of '<new>':"]),
    "phi3-unstripped": (lambda: adding("phi3", special("<new>")), ["setting of '<new>':", "strips only ASCII"]),
    "normalized": (lambda: adding("llama2", [AddedToken("<new>")]), ["the added tokens '<new>' together with"]),
    "overlap": (lambda: adding("gpt2", ordinary("flax", "xylem")), ["The end of 'flax' is"]),
    "runs": (lambda: adding("gpt2", ordinary("    ", "     ")), []),
    "lost-byte": (lambda: without("gpt2", "Ą"), ["no token for the bytes '0x04'."]),
    "impossible-byte": (lambda: without("gpt2", "ÿ"), []),
    "ignore_merges": (lambda: with_unmerged_word("gpt2", ignore_merges=True), ["than in training: 'aI'."]),
    "same-ignore_merges": (lambda: with_unmerged_word("llama3"), []),
    "no-merge": (lambda: with_unmerged_word("llama2"), ["llama.cpp builds the tokens 'aI',"]),
}


@pytest.mark.parametrize("case", NOTED)
def test_a_note_names_the_tokens_that_llama_cpp_reads_differently(case):
    build, expected = NOTED[case]
    assert_notes(convert(build()).notes, expected)


@pytest.mark.parametrize(
    ("prompt", "adds_space", "effect"),
    [
        ("Hello", True, "usual prompts are not affected"),
        ("[INST] Hello[/INST]", False, "usual prompts are not affected"),
        ("Task: [INST]Hello[/INST]Answer:", False, "other tokens in 1 of its 3 parts"),
    ],
)
def test_the_space_before_a_text_is_chosen_for_the_runs_prompt_format(prompt, adds_space, effect):
    vocabulary = convert(tokenizer("mistral"), templated=False, plain_prompt=prompt)
    assert keys_of(vocabulary)["add_space_prefix"] == adds_space
    assert_notes(vocabulary.notes, [effect])


SPLITTING = "such as a dozen newlines"
OLLAMA_NOTED = {
    "its-llama.cpp": (lambda: adding("qwen2", ordinary("flax", "flaxseed")), "qwen2", []),
    "gemma": (lambda: adding("gemma", ordinary("flaxseed", "flax", "señal")), "gemma3", []),
    "qwen": (lambda: tokenizer("qwen2"), "qwen3moe", [SPLITTING]),
    "shadowed": (lambda: adding("gemma", ordinary("flax", "flaxseed")), "gemma3", ["added tokens 'flaxseed':"]),
    "accents": (lambda: adding("qwen2", ordinary("señal", "亚麻")), "qwen3", [SPLITTING, "tokens 'señal' in an"]),
    "whole-word": (lambda: with_unmerged_word("qwen2"), "qwen3", [SPLITTING, "reads the words 'aI' as one"]),
    "other-regex": (lambda: tokenizer("llama3"), "qwen3", ["cannot run qwen3 with this kind"]),
    "sentencepiece": (lambda: tokenizer("gemma"), "qwen3", ["cannot run qwen3 with this kind"]),
    "space": (lambda: tokenizer("llama2"), "gemma3", ["cannot run gemma3 with this kind"]),
}


@pytest.mark.parametrize("case", OLLAMA_NOTED)
def test_the_notes_on_ollamas_own_engine(case):
    build, architecture, expected = OLLAMA_NOTED[case]
    assert_notes(convert(build()).ollama_notes(architecture), expected)


def test_an_export_tells_the_user_of_its_own_prompt_format_and_of_ollama(tmp_path):
    tiny.build("qwen3", num_hidden_layers=1, vocab_size=SIZE).save_pretrained(tmp_path / "model")
    tokenizer("mistral").save_pretrained(tmp_path / "model")
    Prompting(prompt_format={"text": "Task: [INST]{instruction}[/INST]Answer:"}).write(tmp_path / "model")
    note = export_gguf(tmp_path / "model", tmp_path / "out", None, None, GgufOptions()).note
    assert "other tokens in 1 of its 3 parts" in note
    assert "cannot run qwen3 with this kind of tokenizer" in note
