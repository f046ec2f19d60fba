"""Takes local paths out of what is uploaded of an export's configs and model card. The files on disk keep them."""

import json
import os
import re
from pathlib import Path, PurePath
from typing import Any

from treadle import hub
from treadle.runtime.file_names import ADAPTER_CONFIG

BASE = "base_model_name_or_path"
PATH_KEY = re.compile(r".*(path|file|dir|folder)")
TOKEN_KEY = re.compile(r".*_tokens?|added_tokens_decoder|chat_template")  # the model's own text
# Any other key's value counts only with two parts, since a special token may look like `/think`.
ABSOLUTE = re.compile(r"(~|/[\w.@+-]+)(/[^/\n]+)+/?")
IN_TEXT = re.compile(r"(?<![\w:/.<~-])(?P<top>/[\w.@+-]+)(/[^/\s`'\"|,)\]]+)+/?")
IN_HUB_CACHE = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")


def without_paths(file: Path) -> Path | bytes:
    """Return the contents of a JSON or text file without its local paths, or the file itself if it has none."""
    if file.suffix != ".json":
        text = file.read_text(encoding="utf-8", errors="surrogateescape")
        shared = IN_TEXT.sub(_last_part_if_local, text)
        return file if shared == text else shared.encode("utf-8", "backslashreplace")
    config = hub.read_object(file)
    scrubbed = _scrubbed(config | _shared_base(config) if file.name == ADAPTER_CONFIG else config)
    return file if scrubbed == config else (json.dumps(scrubbed, indent=2) + "\n").encode()


def holds_path(metadata: dict[str, str]) -> bool:
    return bool(_scrubbed(metadata) != metadata)


def shared_base(adapter: Path) -> str | None:
    """Return the base model that an uploaded adapter names: a hub name, or None if it is a local folder."""
    return _shared_base(hub.read_object(adapter / ADAPTER_CONFIG))[BASE]


def _shared_base(config: dict[str, Any]) -> dict[str, str | None]:
    """Return the adapter's keys for its base. A folder's bare name would be taken for another model on the hub."""
    base = config.get(BASE)
    if cached := IN_HUB_CACHE.fullmatch(str(base)):
        return {BASE: f"{cached['owner']}/{cached['name']}", "revision": cached["commit"]}
    return {BASE: None if base and _is_path(BASE, base) else base}


def _scrubbed(value: Any, key: str = "") -> Any:
    """Return a JSON value with only the last part of each path. A key that names a file is left out instead."""
    if isinstance(value, dict):
        # transformers looks for a tokenizer's files beside its config, unless such a key names another place.
        kept = {name: item for name, item in value.items() if not (name.endswith("_file") and _is_path(name, item))}
        return {name: item if TOKEN_KEY.fullmatch(name) else _scrubbed(item, name) for name, item in kept.items()}
    if isinstance(value, list):
        return [_scrubbed(item, key) for item in value]
    return PurePath(value).name if _is_path(key, value) else value


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or "://" in value:
        return False
    if PATH_KEY.fullmatch(key):
        return value.startswith(("/", "~", "./", "../")) or value.count("/") > 1  # a hub name has one
    return bool(ABSOLUTE.fullmatch(value))


def _last_part_if_local(match: re.Match[str]) -> str:
    """Shorten a path in prose, unless it cannot be one of this machine, such as `/v1/chat/completions`."""
    return PurePath(match[0]).name if os.path.isdir(match["top"]) else match[0]  # noqa: PTH112 (never raises)
