"""Pushes an export to the hub, in one commit that also removes the files of an earlier model."""

import functools
import re
import shlex
from pathlib import Path

from treadle.hub.upload import Say, parse_repository, upload
from treadle.recipe.sections.repository import Repository
from treadle.runs.export.local_paths import shared_base
from treadle.runs.export.upload_files import (
    GGUF_FILES,
    SAFETENSORS_FILES,
    UploadFiles,
    is_licence,
    listed,
    matches,
    upload_files,
)
from treadle.runs.ownership import CARD
from treadle.runtime import terminal
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.file_names import ADAPTER_CONFIG, GGUF_BASE, GGUF_MODEL
from treadle.runtime.hub_client import Branch, Commit

# A file on the hub is ours if the last commit that changed it has such a title. Any other is the user's.
OUR_TITLE = re.compile(r"Upload (step \d+|a model)( as (?P<quant>\w+) GGUF)? with treadle")
# Weights that a loader could take in place of the new ones. vLLM prefers Mistral's `consolidated` files.
LOADED_WEIGHTS = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "consolidated*.safetensors*",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
)
ANY_WEIGHTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin")


def push_export(
    folder: Path,
    name: str,
    private: bool,
    with_system: bool = False,
    *,
    given: Path | None = None,
    say: Say = terminal.say,
    progress: bool = True,
) -> str:
    """Upload an export to the repository `name`, and return its URL.

    One that holds the run's system message is refused unless `with_system`. `given` is what the user should name to
    try again, if not `folder`. `say` gets the notes, and with `progress` a terminal shows bars.
    """
    repository = parse_repository(name)
    files = upload_files(folder, with_system)
    notes = _base_notes(folder, repository) if ADAPTER_CONFIG in files.contents else []
    try:
        uploaded = upload(name, private, functools.partial(plan_commit, files), say, progress)
    except TreadleError as error:
        kept = given or folder
        command = ["treadle", "export", str(kept), "--push", name]
        command += [flag for flag, on in {"--public": not private, "--with-system": with_system}.items() if on]
        raise type(error)(f"{error}.\n{kept} is intact. To try again: {shlex.join(command)}") from None
    for note in [*files.notes, *notes, *uploaded.notes]:
        say(note)
    return uploaded.url


def plan_commit(files: UploadFiles, branch: Branch) -> Commit:
    """Return the commit after which the branch holds this export, and nothing that a loader would mix with it."""
    ours = {name: match for name, title in branch.files.items() if (match := OUR_TITLE.fullmatch(title))}
    add = dict(files.contents)
    notes = []
    if CARD in add and CARD in branch.files and CARD not in ours:
        del add[CARD]
        notes.append(f"The repository's {CARD} is yours, so it stays. Delete it there to get the model card.")

    delete = [name for name in branch.files if name not in add and _is_stale(name, name in ours, files.quant)]
    copy = {}
    for name in (GGUF_MODEL, GGUF_BASE):
        earlier_quant = ours[name]["quant"] if name in ours else None
        if files.quant and earlier_quant not in (None, files.quant):
            copy[_with_quant(name, earlier_quant)] = name
    notes += [f"The earlier {old} is now {new}." for new, old in copy.items()]

    removed = [name for name in delete if name not in copy.values()]
    replaced = [name for name in [*add, *copy] if name in branch.files and name not in ours]
    history = f"Commit {branch.head[:8]} still has them."
    if removed:
        notes.append(f"Removed from the repository, as parts of an earlier model: {listed(removed)}. {history}")
    if replaced:
        notes.append(f"Uploaded over files that treadle had not pushed: {listed(replaced)}. {history}")
    changed = {*add, *delete, *copy}
    if others := [name for name in branch.files if name not in changed and matches(name, ANY_WEIGHTS)]:
        notes.append(f"The repository also holds {listed(others)}, which may be of another model or step.")
    return Commit(_title(files), add, delete, copy, notes)


def _is_stale(name: str, is_ours: bool, quant: str | None) -> bool:
    """Return whether a file on the hub that the new export lacks must go. Files of the other format may stay."""
    if quant:
        same_quant = name in (_with_quant(GGUF_MODEL, quant), _with_quant(GGUF_BASE, quant))
        return is_ours and (same_quant or matches(name, GGUF_FILES) or is_licence(name))
    if matches(name, (*SAFETENSORS_FILES, *LOADED_WEIGHTS)):
        return True
    return is_ours and (matches(name, ["*.safetensors", "*.py"]) or is_licence(name))


def _with_quant(name: str, quant: str) -> str:
    """Return a GGUF file's name with its type, as in `model-Q8_0.gguf`."""
    return name.replace(".gguf", f"-{quant}.gguf")


def _title(files: UploadFiles) -> str:
    what = "a model" if files.step is None else f"step {files.step}"
    return f"Upload {what} as {files.quant} GGUF with treadle" if files.quant else f"Upload {what} with treadle"


def _base_notes(adapter: Path, repository: Repository) -> list[str]:
    """Say so if an adapter's base is not on the hub, and refuse to put the adapter in its base's place."""
    base = shared_base(adapter)
    if base is None:
        return [
            "Its base model is a local folder, so the uploaded adapter names none. Load the base yourself, and then "
            "the adapter with PeftModel.from_pretrained; or push a whole model, with --merge."
        ]
    if repository.is_model(base):
        raise InputError(f"cannot push to {base}: the adapter would replace its own base model. Choose another name")
    return []
