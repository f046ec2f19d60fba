"""The files of an export that go to the hub. They are named here, since the folder may hold anything."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from treadle import hub
from treadle.data.formats.prompting import Prompting
from treadle.hub.weight_names import weight_names
from treadle.models.export import source_files
from treadle.models.export.metadata import INDEX
from treadle.models.families.names import EXTRA_FILES
from treadle.models.weights.storage import read_header
from treadle.objectives.objective import HEAD_FILE
from treadle.runs.export.local_paths import holds_path, without_paths
from treadle.runs.export.origins import stamp_of
from treadle.runs.ownership import CARD, files_under
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    EXPORT_STAMP,
    EXTRA_TENSORS,
    GGUF_ADAPTER,
    GGUF_BASE,
    GGUF_MODEL,
    GGUF_TOKENIZER,
    MODELFILE,
)
from treadle.runtime.terminal import printable

TOKENIZER_FILES = (*source_files.CONFIGS, *source_files.VOCABULARIES, *source_files.PROMPTING)
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, hub.BASE_CONFIG, hub.CONFIG_OVERRIDES, hub.QUANTISED)
# What a loader reads in each format, but for a whole model's weights and its code, whose names vary.
SAFETENSORS_FILES = (*TOKENIZER_FILES, *ADAPTER_FILES, *EXTRA_FILES, EXTRA_TENSORS, HEAD_FILE, INDEX)
GGUF_FILES = (GGUF_MODEL, GGUF_BASE, GGUF_ADAPTER, MODELFILE, *(f"{GGUF_TOKENIZER}/{name}" for name in TOKENIZER_FILES))
# The files that can hold a path. In a vocabulary or a template, what looks like one is the model's own text.
MAY_HOLD_PATHS = (*source_files.CONFIGS, ADAPTER_CONFIG, hub.BASE_CONFIG, hub.CONFIG_OVERRIDES, hub.MEDIA, CARD)
RECIPE_IN_CARD = b"## Recipe\n\nThe settings that differ from the defaults."  # as a format-1 export's card has it


@dataclass(frozen=True)
class UploadFiles:
    """What is uploaded of an export."""

    contents: dict[str, Path | bytes]  # by their names in the repository. Bytes take the place of a file with paths
    notes: list[str]  # for the user, on what is left out
    step: int | None
    quant: str | None  # of a GGUF export
    id: str | None = None  # the same for two GGUF exports that differ only in `quant`


def upload_files(folder: Path, with_system: bool) -> UploadFiles:
    """Return the files that an export wrote, without local paths. Refuse one that is not whole, or not to be shared."""
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder")
    stamp = stamp_of(folder)
    if not stamp and not (folder / "config.json").is_file():  # a converted model or a merged adapter has no stamp
        raise InputError(f"{folder} is not an export, as it has no {EXPORT_STAMP}. To write one, add --out DIR")
    is_gguf = stamp.get("format") == "gguf"
    present = [path.relative_to(folder).as_posix() for path in files_under(folder)]
    names = _written_names(folder, present, is_gguf)
    _check_contents(folder, names)
    if not with_system:
        _refuse_system_message(folder)

    notes = []
    if strays := [name for name in present if name not in names]:
        notes.append(f"Not uploaded, since an export does not write them: {listed(strays)}.")
    if CARD in names and RECIPE_IN_CARD in (folder / CARD).read_bytes().replace(b"\r", b""):
        names.remove(CARD)
        notes.append(
            f"{CARD} is not uploaded: an earlier release wrote the recipe into it. --out DIR writes a new one."
        )

    paths = {name: (folder / name).absolute() for name in names}
    step = stamp.get("step")
    return UploadFiles(
        contents={name: without_paths(path) if path.name in MAY_HOLD_PATHS else path for name, path in paths.items()},
        notes=notes,
        step=step if isinstance(step, int) else None,
        quant=str(stamp.get("quant")).upper() if is_gguf else None,
        id=_gguf_id(folder, stamp, GGUF_ADAPTER in names) if is_gguf else None,
    )


def listed(names: list[str], most: int = 8) -> str:
    """Return the names of files for a message."""
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a file's whole name fits one of the patterns, in which `*` does not match a `/`."""
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)


def is_licence(name: str) -> bool:
    return matches(name, hub.LICENCES) and bool(source_files.LICENCE.fullmatch(name))


def _gguf_id(folder: Path, stamp: dict[str, object], as_adapter: bool) -> str:
    """Return a digest of what a GGUF export was made from, and of how it is prompted."""
    prompting = (folder / GGUF_TOKENIZER / hub.PROMPTING).read_bytes()
    return hashlib.sha256(f"{stamp.get('id')} {as_adapter}".encode() + prompting).hexdigest()[:8]


def _written_names(folder: Path, present: list[str], is_gguf: bool) -> list[str]:
    """Return those of the folder's files that an export writes. Refuse it if one that it needs is missing."""
    needed = _needed_for_gguf(present) if is_gguf else _needed_for_safetensors(folder, present)
    if missing := [name for name in needed if name not in present]:
        raise InputError(f"{folder} lacks {missing[0]}, so it is not a whole export. Export it again")
    patterns = GGUF_FILES if is_gguf else SAFETENSORS_FILES
    code = _code_files(folder, GGUF_TOKENIZER if is_gguf else "")
    named = {*needed, *code, CARD, EXPORT_STAMP}
    return [name for name in present if name in named or matches(name, patterns) or is_licence(name)]


def _needed_for_gguf(present: list[str]) -> list[str]:
    weights = [GGUF_BASE, GGUF_ADAPTER] if GGUF_BASE in present or GGUF_ADAPTER in present else [GGUF_MODEL]
    return [*weights, MODELFILE, f"{GGUF_TOKENIZER}/{hub.PROMPTING}"]


def _needed_for_safetensors(folder: Path, present: list[str]) -> list[str]:
    if ADAPTER_CONFIG in present:
        return [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    weights = weight_names(folder, [name for name in present if ".safetensors" in name])
    return ["config.json", *(weights or ["model.safetensors"])]


def _code_files(folder: Path, inside: str) -> list[str]:
    """Return the Python files that the configs in this part of the export name."""
    return [PurePosixPath(inside, name).as_posix() for name in source_files.code_files(folder / inside)]


def _check_contents(folder: Path, names: list[str]) -> None:
    """Refuse a link, and weights with a path in their metadata, which only another program writes."""
    for path in (folder / name for name in names):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and links are not followed. Put the file itself there")
        if path.suffix == ".safetensors" and holds_path(read_header(path)[1]):
            raise InputError(f"{path} has a local path in its metadata. To write it without, add --out DIR")


def _refuse_system_message(folder: Path) -> None:
    for place in (folder, folder / GGUF_TOKENIZER):
        prompting = Prompting.read(place)
        if prompting and prompting.system:
            raise InputError(
                f"{folder} holds the run's system message, which an upload would share. Give --with-system to share "
                "it. It cannot be taken out of these files: export the run again, with a new --out and --no-system"
            )
