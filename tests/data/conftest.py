"""Model folders without weights, and a short way from rows to samples."""

import functools
import importlib.util
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, PreTrainedTokenizerFast

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompt_rows import RowSpec
from treadle.data.sources.prepare import PreparedData, prepare
from treadle.data.workers import DataWorkers
from treadle.recipe.sections.data import DataSettings
from treadle.recipe.sections.model import ModelSettings
from treadle.runtime.errors import InputError


@dataclass
class Result:
    prepared: PreparedData
    encoder: Encoder

    @property
    def pairs(self):
        return [(sample.tokens.tolist(), sample.labels) for sample in self.prepared.samples]

    @property
    def texts(self):
        return [self.encoder.tokenizer.decode(ids) for ids, _ in self.pairs]

    @property
    def supervised(self):
        """For each sample, the text of each run of labels."""
        runs = (itertools.groupby(labels, lambda label: label != -100) for _, labels in self.pairs)
        return [[self.encoder.tokenizer.decode(list(run)) for scored, run in sample if scored] for sample in runs]


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parent / "samples"


@pytest.fixture(scope="session")
def smol():
    return hub.fetch(ModelSettings(name="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=False)


@pytest.fixture(scope="session")
def real_templates():
    """The models' own templates that trl ships, without its rewrites of them."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    files = sorted(folder.glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files if "_training" not in file.stem}


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """Makes a folder whose tokenizer has one token for each byte, so that labels show spans to the character."""

    def make(template=None, special=("<|im_start|>", "<|im_end|>"), adds_bos=False, config=None, stops=()):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *alphabet])}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens(["<s>", "</s>", *special, *stops])
        if adds_bos:
            core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
        )
        folder = tmp_path_factory.mktemp("model")
        tokenizer.save_pretrained(folder)
        ends = [2, *map(core.token_to_id, stops)]
        config = config or LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=ends)
        config.save_pretrained(folder)
        return folder

    return make


@functools.cache
def _encoder(folder, settings):
    return Encoder.load(ModelSettings(name=folder), DataSettings(train="unused", **json.loads(settings)))


@pytest.fixture
def run(tmp_path, smol):
    """Prepares a path, some bytes or a list of rows. `reads` is the kind of row that the objective wants."""

    def run(rows, model=smol, reads="answers", **settings):
        path = rows if isinstance(rows, Path) else tmp_path / "rows.jsonl"
        if path is not rows:
            path.write_bytes(rows if isinstance(rows, bytes) else "".join(json.dumps(r) + "\n" for r in rows).encode())
        data = DataSettings(**{"train": path} | settings)
        own = {
            key: settings[key] for key in settings.keys() - {"train", "columns", "transform", "overlong", "bad_rows"}
        }
        encoder = _encoder(model, json.dumps(own, sort_keys=True, default=str))
        prepared = prepare(data.train, data, DataWorkers(encoder, data.workers), "data.train", RowSpec(reads))
        assert "transform" in settings or prepared.counts.kept == len(set(prepared.samples.rows))
        return Result(prepared, encoder)

    return run


@pytest.fixture(scope="session")
def qwen(byte_model, real_templates):
    """A model folder with Qwen2.5's template, which shows tools, calls and results."""
    return byte_model(real_templates["qwen2_5"])


@pytest.fixture
def transform(tmp_path):
    """Saves a module's source, or a lambda's, and returns the value of `data.transform` for it."""

    def save(source):
        path = tmp_path / "transform.py"
        path.write_text(f"transform = {source}" if source.startswith("lambda") else source)
        return f"{path}:transform"

    return save


@pytest.fixture
def advised(run, transform):
    """Expects a refusal, and returns the settings that it advises: `columns`, `transform` or both."""

    def refuse(match, *arguments, **settings):
        with pytest.raises(InputError, match=match) as error:
            run(*arguments, **settings)
        advice = {}
        if found := re.search(r"set data\.columns: (\{.*\})", str(error.value)):
            advice["columns"] = yaml.safe_load(found[1])
        if code := str(error.value).partition("transform.py:transform\n\n")[2]:
            advice["transform"] = transform(code)
        return advice

    return refuse


@pytest.fixture(scope="session")
def chat():
    """Makes a row of turns that alternate from the user on. A turn is its text, or a mapping of its keys."""

    def make(*turns, **columns):
        roles = itertools.cycle(["user", "assistant"])
        turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
        return {"messages": [{"role": role} | turn for role, turn in zip(roles, turns, strict=False)]} | columns

    return make
