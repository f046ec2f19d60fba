"""Python objects in a recipe. Rows become a file and functions get a name, so that the rest sees a plain recipe."""

import functools
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import yaml

from treadle.data.readers.python_rows import as_json, json_lines
from treadle.recipe.adapter_folder import DownloadAdapter
from treadle.recipe.load import NO_DEFAULTS, Overrides, RecipeLike, load_recipe, require_data
from treadle.recipe.sections.data import Columns, DataFile
from treadle.recipe.settings import Recipe
from treadle.runtime.api_functions import PREFIX, Function
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.machine import cache_folder

ROWS = ("data.train", "data.eval")
FUNCTIONS = ("objective.rewards", "eval.scorers")
NAMED_CODE = ("objective.agent", "objective.tools", "objective.environment_factory", "objective.path")


@dataclass
class Objects:
    """Stands names in for the rows and functions of a recipe that is given in Python."""

    functions: dict[str, Function] = field(default_factory=dict)  # by the names that the recipe has for them
    _rows: dict[str, Any] = field(default_factory=dict)  # by the path that stands in for them
    _files: dict[tuple[str, str], Path] = field(default_factory=dict)  # by that path and the recipe's key

    def load(
        self,
        source: RecipeLike,
        overrides: Overrides,
        defaults: Mapping[str, Any] | None = None,
        download_adapter: DownloadAdapter | None = None,
    ) -> Recipe:
        """Load a recipe, and then write its rows to files. Rows are written once, however often it is called."""
        if isinstance(overrides, str):
            raise InputError(f"overrides: give a list or a mapping, such as [{overrides!r}]")
        if isinstance(overrides, Mapping):
            overrides = [f"{key}={_as_yaml(self._plain(key, value), key)}" for key, value in overrides.items()]
        recipe = load_recipe(self._plain("", source), overrides, defaults or NO_DEFAULTS, download_adapter)
        require_data(recipe)
        if not self._rows:
            return recipe
        cache = Path(recipe.data.cache or cache_folder()) / "rows"

        def written(file: DataFile, key: str) -> DataFile:
            if file.path not in self._rows:
                return file
            if (file.path, key) not in self._files:
                self._files[file.path, key] = _write(self._rows[file.path], key, cache)
            return file.model_copy(update={"path": str(self._files[file.path, key])})

        given = {name: files for name in ("train", "eval") if (files := getattr(recipe.data, name))}
        files = {name: tuple(written(file, f"data.{name}") for file in given[name]) for name in given}
        return recipe.model_copy(update={"data": recipe.data.model_copy(update=files)})

    def name(self, function: Function) -> str:
        """Register a function and return its path. That has its own name, which metrics show and a resume compares."""
        inner: Any = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        name = str(getattr(inner, "__name__", type(inner).__name__))
        name = name if name.isidentifier() else "function"
        paths = (f"{PREFIX}{name}{f'_{number}' if number > 1 else ''}" for number in itertools.count(1))
        path = next(path for path in paths if self.functions.setdefault(path, function) is function)
        return path

    def _plain(self, key: str, value: Any) -> Any:
        """Return a part of a recipe with paths in place of its rows and functions."""
        if key.removesuffix(".path") in ROWS and _is_rows(value, key):
            path = next((path for path, rows in self._rows.items() if rows is value), f"/<rows {len(self._rows)}>")
            self._rows[path] = value
            return path
        if key.removesuffix(".function") in FUNCTIONS and callable(value):
            return self.name(value)
        if key in NAMED_CODE and callable(value):
            raise InputError(f"{key}: it cannot be given as a Python object; name it as file.py:name or module:name")
        if isinstance(value, Mapping):
            return {name: self._plain(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
        return [self._plain(key, item) for item in value] if isinstance(value, list | tuple) else value


def _as_yaml(value: Any, key: str) -> str:
    try:
        return yaml.safe_dump(json.loads(json.dumps(value, default=as_json)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {first_line(error)}") from None


def _is_rows(value: Any, key: str) -> bool:
    """Return whether a value of `data.train` or `data.eval` holds rows, rather than naming files."""
    if hasattr(value, "column_names"):
        if isinstance(value, Mapping):
            raise InputError(f"{key}: give one split of the data set: {', '.join(map(str, value))}")
        if not hasattr(value, "__len__"):
            raise InputError(f"{key}: a data set without a length cannot be stored; give its name, with data.stream")
        return True
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)):
        return isinstance(value, Iterator)
    if key.endswith(".path") or "path" not in value[0]:
        return True
    unknown_keys = value[0].keys() - DataFile.model_fields.keys()  # a single one may be a misspelt key of a path
    return len(unknown_keys) > 1 or bool(unknown_keys & Columns.model_fields.keys())


def _write(rows: Any, key: str, cache: Path) -> Path:
    """Write rows to a file that is named by its contents, so that a resume and the token cache know it again."""
    # Arrow's own values are not the rows where a transform, or a column of JSON, stands between.
    columnar = hasattr(rows, "with_format") and rows.format["type"] != "custom" and "Json(" not in str(rows.features)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            partial = Path(folder, key.removeprefix("data.") + (".arrow" if columnar else ".jsonl"))
            with partial.open("w+b") as file:
                if columnar:
                    _write_arrow(rows, file)
                else:
                    _write_json(rows, file, key)
                file.seek(0)
                path = cache / hashlib.file_digest(file, "sha256").hexdigest()[:32] / partial.name
            path.parent.mkdir(exist_ok=True)
            if not path.exists() or path.stat().st_size != partial.stat().st_size:
                partial.replace(path)
            return path
    except OSError as error:
        raise InputError(f"data.cache: cannot write the rows to {cache}: {error}") from None


def _write_arrow(dataset: Any, file: IO[bytes]) -> None:
    import pyarrow as pa

    with pa.ipc.new_stream(file, dataset.data.schema.remove_metadata()) as writer:
        for table in dataset.with_format("arrow").iter(256):
            writer.write_table(table.combine_chunks())


def _write_json(rows: Iterable[Any], file: IO[bytes], key: str) -> None:
    for line in json_lines(rows, key):
        file.write(line.encode() + b"\n")
