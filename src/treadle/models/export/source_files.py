"""The files beside a source model that go into an export. They are named here, since the folder may hold anything."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle import hub
from treadle.models.families.names import EXTRA_FILES
from treadle.runtime.file_names import EXTRA_TENSORS

CONFIGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
VOCABULARIES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "*.tiktoken",
)
# How a model is to be prompted. An export of a run takes these from the run, and not from its source.
PROMPTING = (
    "chat_template.jinja",
    "chat_template.json",
    f"{hub.NAMED_TEMPLATES}/*.jinja",
    hub.ORIGINAL_TEMPLATES,
    hub.TEMPLATE_ARGS,
    hub.PROMPTING,
    hub.MEDIA,
    hub.DIFFUSION,
)
# Such as LICENSE, NOTICE.txt and LICENSE-MODEL, but neither license.json nor license_key.txt.
LICENCE = re.compile(r"(?!(?i:.*(key|token|secret)))[\w -]+(\.[A-Z\d-]+)*(\.(txt|md|rst|pdf|html))?")
RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+\(?([\w\s,]*?)(?:[)#*]|$)", re.MULTILINE)


def copy_model_files(folder: Path, out: Path) -> None:
    """Copy the model's configs, vocabulary, own code and licence, except those that `out` has already."""
    _copy(folder, out, [*CONFIGS, *VOCABULARIES, *EXTRA_FILES, EXTRA_TENSORS, *code_files(folder)])
    copy_licences(folder, out)


def copy_tokenizer_files(folder: Path, out: Path) -> None:
    """Copy the tokenizer, processor and generation config. An adapter's take the place of its base model's."""
    _copy(folder, out, [*(name for name in CONFIGS if name != "config.json"), *VOCABULARIES])


def copy_licences(folder: Path, out: Path) -> None:
    names = [file.name for pattern in hub.LICENCES for file in folder.glob(pattern)]
    _copy(folder, out, filter(LICENCE.fullmatch, names))


def copy_prompting_files(folder: Path, out: Path) -> None:
    _copy(folder, out, PROMPTING)


def _copy(folder: Path, out: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for file in folder.glob(pattern):
            target = out / file.relative_to(folder)
            if file.is_file() and not target.exists():
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)


def code_files(folder: Path) -> set[str]:
    """Return the Python files that the configs name in `auto_map`, and those that these import in turn."""
    waiting = [module for name in CONFIGS for module in _named_modules(folder / name)]
    found = set()
    while waiting:
        file = folder / f"{waiting.pop()}.py"
        if file.name not in found and file.is_file():
            found.add(file.name)
            for module, names in RELATIVE_IMPORT.findall(file.read_text(encoding="utf-8", errors="replace")):
                waiting += [module] if module else re.findall(r"\w+", names)
    return found


def _named_modules(config: Path) -> Iterator[str]:
    try:
        given = json.loads(config.read_bytes())["auto_map"]
    except (OSError, ValueError, LookupError, TypeError):
        return
    # Its values are "module.Class", alone or in lists. Those of another repository begin with "owner/name--".
    yield from re.findall(r'"(\w+)\.\w+"', json.dumps(given))
