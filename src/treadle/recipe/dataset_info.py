"""LLaMA-Factory's `dataset_info.json`: each of its entries as one of our paths."""

import difflib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from treadle.recipe.sections.data import DataFile
from treadle.runtime.errors import InputError, first_line

INFO = "dataset_info.json"
SOURCES = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name")
KEYS = {*SOURCES, "formatting", "ranking", "subset", "split", "folder", "num_samples", "columns", "tags", "file_sha1"}
COLUMNS = {
    **{"prompt": "user", "query": "input", "response": "assistant", "kto_tag": "label"},
    **{name: name for name in ("messages", "system", "history", "tools", "images", "videos", "audios")},
    **{name: name for name in ("chosen", "rejected")},
}
ROLES = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool"}
TAGS = {f"{tag}_tag": role for tag, role in (ROLES | {"function": "function_call"}).items()}


def read_info(path: Path) -> dict[str, dict[str, Any]]:
    """Return the entries by name. There are none in the file of the same name that the datasets library writes."""
    try:
        given = {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not a readable JSON object ({first_line(error)})") from None
    return {name: entry for name, entry in given.items() if isinstance(entry, dict) and entry.keys() & set(SOURCES)}


def described(path: Path, name: str, file: DataFile) -> DataFile:
    """Return the entry `name` as a path of the recipe. The keys that `file` sets replace the entry's."""
    entries = read_info(path)
    if name not in entries:
        close = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(name, entries, 1))
        raise InputError(f"{path} has no entry {name}.{close}")
    try:
        own = file.model_dump(exclude_defaults=True, exclude={"path", "subset"})
        entry = DataFile.model_validate(_translated(entries[name], path.parent) | own)
        if entry.draw and entry.rows and not file.draw:
            # LLaMA-Factory draws `num_samples` from the whole set, and only then keeps the first `max_samples`.
            return entry.model_copy(update={"draw": min(entry.draw, entry.rows), "rows": None})
        return entry
    except ValidationError as error:
        problem = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
    except (ValueError, TypeError, AttributeError) as error:
        problem = first_line(error)
    raise InputError(f"{path}, entry {name}: {problem}")


def described_columns(path: Path, names: list[str]) -> set[str] | None:
    """Return our names for the columns that these entries read, or None if the file does not tell."""
    try:
        files = [described(path, name, DataFile(path=str(path))) for name in names]
    except InputError:
        return None
    return {name for file in files if file.columns for name in file.columns.named}


def _translated(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the keys of a `DataFile` for one entry, or raise a ValueError."""
    entry = {key: value for key, value in entry.items() if value is not None}
    columns = entry.get("columns")
    tags = entry.get("tags", {})
    for given, known in ((entry, KEYS), (columns or {}, COLUMNS), (tags, {*TAGS, "role_tag", "content_tag"})):
        if unknown := given.keys() - set(known):
            raise ValueError(f"unknown key {min(unknown)}")
    source = next(key for key in SOURCES if key in entry)
    if source not in ("hf_hub_url", "file_name"):
        raise ValueError(f"{source} is not supported; download the rows, and give file_name")
    formatting = entry.get("formatting", "alpaca")
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise ValueError(f"formatting should be alpaca, sharegpt or openai, not {formatting}")
    chat = formatting != "alpaca"
    if columns is None:
        columns = {"messages": "conversations", "prompt": "instruction", "query": "input", "response": "output"}
    unread = ("prompt", "query", "response", "history") if chat else ("messages",)
    ours = {COLUMNS[name]: column for name, column in columns.items() if column and name not in unread}
    if entry.get("ranking"):
        ours.pop("assistant", None)
    else:
        ours = {name: column for name, column in ours.items() if name not in ("chosen", "rejected")}
    # LLaMA-Factory reads only the columns that are listed, where treadle would find these by their names.
    unlisted = dict.fromkeys(["system", "input", "history", "tools", "images", "videos", "audios"], False)
    roles = {tags[tag]: role for tag, role in TAGS.items() if tags.get(tag)}
    return {
        "path": entry[source] if source == "hf_hub_url" else str(folder / entry[source]),
        "subset": entry.get("subset") if source == "hf_hub_url" else None,
        "split": entry.get("split", "train"),
        "files": [f"{entry['folder']}/**"] if "folder" in entry else [],
        "draw": entry.get("num_samples"),
        "columns": {"text": ours["user"]} if list(ours) == ["user"] else unlisted | ours,
        "keys": {"role": tags.get("role_tag"), "content": tags.get("content_tag"), "roles": roles} if tags else None,
    }
