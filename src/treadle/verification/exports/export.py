"""The files of an export, and the trained model that they should equal."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompting import Prompting
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.adapter_folder import base_of, is_adapter
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.export.exportable import Exportable, RunStep, encoder_of, open_exportable
from treadle.runs.export.origins import Origin, origin_of, stamp_of
from treadle.runs.folder import RunFolder
from treadle.runs.result import model_to_ask
from treadle.runtime.errors import InputError, ModelSettingError, NeedsRemoteCode
from treadle.runtime.file_names import GGUF_ADAPTER, GGUF_BASE, GGUF_MODEL, GGUF_TOKENIZER

NO_ORIGIN = "the run that it was exported from is not known here; name it with --run"


@dataclass(frozen=True)
class Export:
    """A GGUF export, or a folder that transformers or PEFT loads."""

    folder: Path
    gguf: Path | None = None  # the model's file, or that of the adapter's base
    gguf_adapter: Path | None = None
    run: Path | None = None  # if it was asked for as a run's result
    trust_remote_code: bool = False

    @property
    def prompting_folder(self) -> Path:
        """The folder of its tokenizer, template and stop tokens, as transformers reads them."""
        return self.folder / GGUF_TOKENIZER if self.gguf else self.folder

    @property
    def has_settings_built_in(self) -> bool:
        """Whether its template itself has the variables, the date, `system_role` and the prompt format of training."""
        return bool(self.gguf) or (self.folder / hub.ORIGINAL_TEMPLATES).is_file()

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that a user has to give its chat template."""
        return {} if self.has_settings_built_in else hub.read_object(self.folder / hub.TEMPLATE_ARGS)

    @property
    def model_settings(self) -> ModelSettings:
        """The model whose config it has: its own, or an adapter's base."""
        settings = base_of(self.folder) if is_adapter(self.folder) else {"name": str(self.prompting_folder.absolute())}
        return ModelSettings(**settings, trust_remote_code=self.trust_remote_code)


@contextmanager
def open_export(path: Path, trust_remote_code: bool) -> Iterator[Export]:
    """Yield the export that a user names: by its folder, by its .gguf file, or as a run's result."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if RunFolder(path).is_run:
        with model_to_ask(str(path)) as result:
            yield Export(Path(result.name), run=path, trust_remote_code=trust_remote_code)
    else:
        yield replace(_files_at(path), trust_remote_code=trust_remote_code)


def _files_at(path: Path) -> Export:
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.name not in (GGUF_BASE, GGUF_ADAPTER):
        return Export(folder, path)
    if path.is_file() or (folder / GGUF_ADAPTER).exists() or (folder / GGUF_BASE).exists():
        if missing := [name for name in (GGUF_BASE, GGUF_ADAPTER) if not (folder / name).is_file()]:
            raise InputError(f"{folder} has no {missing[0]}; export it again")
        return Export(folder, folder / GGUF_BASE, folder / GGUF_ADAPTER)
    if (folder / GGUF_MODEL).is_file():
        return Export(folder, folder / GGUF_MODEL)
    if (folder / "config.json").is_file() or is_adapter(folder):
        return Export(folder)
    raise InputError(f"{path} is neither an export nor a run: it has no {GGUF_MODEL}, config.json or recipe.yaml")


@dataclass(frozen=True)
class Trained:
    """What an export is compared with: the model that it was made from, or else the export's own record of it."""

    origin: Exportable | str  # or the reason why it cannot be had
    source: SourceModel  # for its config
    prompting: Prompting
    encoder: Encoder
    is_diffusion: bool

    @classmethod
    def of(cls, export: Export, origin: Exportable | str) -> Self:
        if isinstance(origin, str):
            folder = export.prompting_folder
            if not (folder / "tokenizer_config.json").is_file():
                raise InputError(f"{folder} has no tokenizer to compare with, and {origin}")
            source = SourceModel.from_config(export.model_settings)
            prompting = Prompting.read(folder) or Prompting()
        else:
            folder = origin.prompting_folder
            source = origin.source
            prompting = origin.prompting
        prompting, encoder = encoder_of(folder, source, prompting)
        return cls(origin, source, prompting, encoder, hub.read_diffusion(folder) is not None)

    @property
    def recipe(self) -> Recipe | None:
        return self.origin.recipe if isinstance(self.origin, RunStep) else None

    @property
    def added_tokens(self) -> list[int]:
        """The tokens that the run added."""
        texts = self.recipe.data.add_tokens if self.recipe else ()
        return list(dict.fromkeys([*self.source.new_tokens, *map(self.encoder.tokenizer.convert_tokens_to_ids, texts)]))

    def spelt(self, token: int) -> str:
        """Return a token as a message shows it."""
        return repr(self.encoder.tokenizer.decode([token]))


@contextmanager
def open_trained(export: Export, run: Path | None) -> Iterator[Trained]:
    """Yield the model that an export was made from. `run` is the user's word on where that is."""
    named = run or export.run
    origin = _named_origin(export, named) if named else origin_of(export.folder)
    with ExitStack() as stack:
        opened: Exportable | str = NO_ORIGIN
        try:
            if origin:
                opening = open_exportable(origin.path, origin.step, origin.model, export.trust_remote_code)
                opened = stack.enter_context(opening)
        except NeedsRemoteCode as error:
            raise InputError(error.without_recipe) from None
        except InputError as error:
            opened = str(error).partition(". Name another with --step")[0]  # an export is of one step
            if run:
                raise InputError(f"--run: {opened}") from None
        try:
            trained = Trained.of(export, opened)
        except ModelSettingError as error:
            raise InputError(error.without_recipe) from None
        yield trained


def _named_origin(export: Export, path: Path) -> Origin:
    """Return the export's step of a run, or a model's or an adapter's folder."""
    step = stamp_of(export.folder).get("step")
    recorded = origin_of(export.folder)
    is_run = RunFolder(path).checkpoints.is_dir() or RunFolder(path).is_run
    return Origin(path, step if is_run and isinstance(step, int) else None, recorded.model if recorded else None)
