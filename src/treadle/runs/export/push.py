"""Pushes an export to the hub, in one commit that also removes the files of an earlier model."""

import functools
import re
import shlex
from pathlib import Path

from treadle.hub.upload import Say, WrongRepository, parse_repository, upload
from treadle.runs.export.local_paths import shared_base
from treadle.runs.export.needed_models import needed_by_folder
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
from treadle.runtime.errors import TreadleError
from treadle.runtime.file_names import ADAPTER_CONFIG, GGUF_BASE, GGUF_MODEL
from treadle.runtime.hub_client import Branch, Commit

# A file on the hub is ours if the last commit that changed it has such a title. Any other is the user's.
OUR_TITLE = re.compile(r"Upload (step \d+|a model)( \((?P<id>\w+)\) as (?P<quant>\w+) GGUF)? with treadle")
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
LOCAL_BASE = (
    "Its base model is a local folder, so the uploaded adapter names none. Load the base yourself, and then the "
    "adapter with PeftModel.from_pretrained; or push a whole model, with --out DIR --merge."
)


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

    One that holds the run's system message is refused unless `with_system`. `given` is the run, if `folder` is only a
    temporary export of it. `say` gets the notes, and with `progress` a terminal shows bars.
    """
    parse_repository(name)
    given = given or folder
    files = upload_files(folder, with_system)
    needed = [model for each in {folder, given} for model in needed_by_folder(each)]
    try:
        uploaded = upload(name, private, functools.partial(plan_commit, files), say, progress, needed)
    except WrongRepository:
        raise
    except TreadleError as error:
        command = push_command(given, name, private, with_system)
        raise type(error)(f"{error}.\n{given} is intact. To try again: {command}") from None
    names_no_base = ADAPTER_CONFIG in files.contents and shared_base(folder) is None
    for note in [*files.notes, *([LOCAL_BASE] if names_no_base else []), *uploaded.notes]:
        say(note)
    return uploaded.url


def push_command(folder: Path, name: str, private: bool, with_system: bool) -> str:
    """Return the command that pushes an export which is already written, or a run's result."""
    flags = [flag for flag, on in {"--public": not private, "--with-system": with_system}.items() if on]
    return shlex.join(["treadle", "export", str(folder), "--push", name, *flags])


def plan_commit(files: UploadFiles, branch: Branch) -> Commit:
    """Return the commit after which the branch holds this export, and nothing that a loader would mix with it."""
    ours = {name: match for name, title in branch.files.items() if (match := OUR_TITLE.fullmatch(title))}
    add = dict(files.contents)
    notes = []
    if CARD in add and CARD in branch.files and CARD not in ours:
        del add[CARD]
        notes.append(f"The repository's {CARD} is yours, so it stays. Delete it there to get the model card.")

    # Of GGUF files in other types, only the same model's go with the new Modelfile, adapter and card.
    same_model = {name: title["quant"] for name, title in ours.items() if files.quant and title["id"] == files.id}
    delete = [
        name
        for name in branch.files
        if name not in add and _is_stale(name, name in ours, name in same_model, files.quant)
    ]
    copy = {
        _with_quant(name, same_model[name]): name
        for name in (GGUF_MODEL, GGUF_BASE)
        if same_model.get(name, files.quant) != files.quant
    }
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


def _is_stale(name: str, is_ours: bool, is_same_model: bool, quant: str | None) -> bool:
    """Return whether a file on the hub that the new export lacks must go. Files of the other format may stay."""
    if quant:
        same_quant = name in (_with_quant(GGUF_MODEL, quant), _with_quant(GGUF_BASE, quant))
        of_another_model = matches(name, ["*.gguf"]) and not is_same_model
        return is_ours and (same_quant or of_another_model or matches(name, GGUF_FILES) or is_licence(name))
    if matches(name, (*SAFETENSORS_FILES, *LOADED_WEIGHTS)):
        return True
    return is_ours and (matches(name, ["*.safetensors", "*.py"]) or is_licence(name))


def _with_quant(name: str, quant: str) -> str:
    """Return a GGUF file's name with its type, as in `model-Q8_0.gguf`."""
    return name.replace(".gguf", f"-{quant}.gguf")


def _title(files: UploadFiles) -> str:
    what = "a model" if files.step is None else f"step {files.step}"
    if files.quant:
        what += f" ({files.id}) as {files.quant} GGUF"
    return f"Upload {what} with treadle"
