"""The JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

from treadle.runtime.errors import InputError, first_line


def read_object(file: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    if not file.is_file():
        return {}
    try:
        return {**json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"model.name: {file} is not a JSON object ({first_line(error)})") from None


def read_list(file: Path) -> list[str]:
    """Return the JSON list of texts in a file, or an empty one if there is no such file."""
    if not file.is_file():
        return []
    try:
        return list(map(str, json.loads(file.read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON list ({first_line(error)})") from None
