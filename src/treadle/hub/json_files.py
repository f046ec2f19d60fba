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
