"""A model whose only vocabulary is a `tokenizer.model`."""

import json
import shutil
import sys

import pytest
import sentencepiece
from transformers import AutoTokenizer

import treadle
from treadle import hub

TEXT = "the quick brown fox jumps over the lazy dog"


@pytest.fixture
def folder(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9), model_writer=file, vocab_size=50, model_type="bpe", minloglevel=2
        )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return folder


def test_it_trains_on_sentencepieces_tokens_and_exports_them(folder, make_recipe):
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT)
    result = treadle.train(make_recipe(folder, [{"text": TEXT}] * 5, train={"steps": 1}))
    for tokenizer in (hub.read_tokenizer(folder, False), AutoTokenizer.from_pretrained(result.model)):
        assert tokenizer.encode(TEXT, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("package", "module", "content"),
    [
        ("sentencepiece", "sentencepiece", None),
        ("protobuf", "google.protobuf", None),
        ("tiktoken", "tiktoken", b"IQ== 0\nIg== 1\n"),
    ],
)
def test_a_missing_package_is_named(package, module, content, folder, monkeypatch):
    if content:
        (folder / "tokenizer.model").write_bytes(content)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(treadle.InputError, match=rf"tokenizer\.model needs {package}; .*pip install {package}"):
        hub.read_tokenizer(folder, False)
