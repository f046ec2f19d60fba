"""`treadle.verify`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.api.objects import Objects
from treadle.api.recipes import load_checked
from treadle.recipe.load import Overrides, RecipeLike
from treadle.runtime.api_functions import registered
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import MODELFILE
from treadle.runtime.stages import telling_if_slow

if TYPE_CHECKING:
    from treadle.verification.differences import Check

FLAGS = {  # for each field of `ExportOptions`
    "program": "--in",
    "url": "--url",
    "served_name": "--served-name",
    "run": "--run",
    "data": "--data",
    "rows": "--rows",
    "trust_remote_code": "--trust-remote-code",
}


@dataclass(frozen=True)
class ExportOptions:
    """The options of `verify` that only an export takes."""

    program: str | None
    url: str | None
    served_name: str | None
    run: Path | None
    data: Path | None
    rows: int | None
    trust_remote_code: bool

    @property
    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


def verify(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    program: str | None = None,
    url: str | None = None,
    served_name: str | None = None,
    run: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    rows: int | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, str]]:
    """Check the invariants on a recipe, or check an export in the program that will run it.

    Each check has a `name`, a `status` (pass, fail or skipped) and a `detail`.

    In place of a recipe, give an export's folder, its .gguf file, or a run. `program` is then transformers, llama.cpp
    or ollama. Or `url` is an OpenAI-compatible server, which is sent the prompts: the first `rows` of `data`, or of
    the run's held-out ones. `run` is where the export's run is, if it has moved.
    """
    run_path = None if run is None else Path(run).expanduser()
    data_path = None if data is None else Path(data).expanduser()
    options = ExportOptions(program, url, served_name, run_path, data_path, rows, trust_remote_code)
    return [vars(check) for check in checks_of(recipe, overrides, options)]


def checks_of(target: RecipeLike, overrides: Overrides, options: ExportOptions) -> Iterator["Check"]:
    """Yield the checks of a recipe or of an export, each as soon as it is known."""
    path = Path(target).expanduser() if isinstance(target, str | os.PathLike) else None
    if path and path.name == MODELFILE:
        raise InputError(f"{path}: to check a Modelfile, give its export's folder and --in ollama")
    if path and (os.path.isdir(path) or path.suffix.lower() == ".gguf"):  # noqa: PTH112 (never raises)
        if overrides:
            raise InputError(f"{path} is an export or a run, and only a recipe takes overrides")
        with telling_if_slow("importing PyTorch and transformers"):
            from treadle.verification.exports.checks import check_export

        yield from check_export(path, **options.given)  # type: ignore[arg-type]
        return
    if options.given:
        if path and not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise InputError(f"{path}: there is no such file or folder")
        flag = FLAGS[next(iter(options.given))]
        raise InputError(f"{flag} is for an export or a run, and this is a recipe; give the folder of either")
    objects = Objects()
    loaded = load_checked(target, overrides, objects)
    from treadle.verification.checks import run_checks

    with registered(objects.functions):
        yield from run_checks(loaded)
