"""Opens what `treadle export` is given: a run's checkpoint, an adapter's folder or a model's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.chat.encoder import Encoder
from treadle.data.formats.prompting import Prompting
from treadle.data.rows import BadRow
from treadle.models.export.writer import TrainedWeights
from treadle.models.lora.merged_model import with_adapter_merged
from treadle.models.objective_head import HEAD_PREFIX
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Piece
from treadle.recipe.adapter_folder import base_of, is_adapter
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runs.best import ResultStep, result_of
from treadle.runs.checkpoint.files import pinned, saved_steps
from treadle.runs.checkpoint.format import ID_LENGTH, Checkpoint, DamagedCheckpoint, checkpoint_id
from treadle.runs.checkpoint.input_record import InputRecord
from treadle.runs.export.origins import run_around, stamp_of
from treadle.runs.folder import RunFolder
from treadle.runs.ownership import CARD, OwnFiles, files_under
from treadle.runtime.errors import InputError, NeedsRemoteCode


@dataclass(frozen=True)
class RunStep:
    """A run's checkpoint, with the source model that it was trained from."""

    folder: RunFolder
    checkpoint: Checkpoint
    recipe: Recipe
    source: SourceModel
    chosen: ResultStep | None = None  # why it is this step

    @property
    def path(self) -> Path:
        return self.checkpoint.folder

    @property
    def given(self) -> Path:
        """The folder that opens it again."""
        return self.folder.path

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def step(self) -> int:
        return self.checkpoint.state.step

    @property
    def id(self) -> str:
        return checkpoint_id(self.path)

    @property
    def prompting_folder(self) -> Path:
        """The folder of the tokenizer, the chat template and the stop tokens."""
        return self.folder.tokenizer

    @property
    def prompting(self) -> Prompting:
        """How it was prompted in training, with the system message. A format-1 run has only its recipe."""
        return Prompting.read(self.folder.tokenizer) or Prompting.of(self.recipe.data)

    @property
    def weights(self) -> TrainedWeights:
        """The language model's weights, without the objective's own head."""
        tensors = {name: pieces for name, pieces in self._tensors.items() if not name.startswith(HEAD_PREFIX)}
        return TrainedWeights(self.source, tensors, self.recipe.lora)

    @property
    def head(self) -> dict[str, list[Piece]]:
        """The weights of the objective's own head, by their names in it."""
        own = [name for name in self._tensors if name.startswith(HEAD_PREFIX)]
        return {name.removeprefix(HEAD_PREFIX): self._tensors[name] for name in own}

    @property
    def _tensors(self) -> dict[str, list[Piece]]:
        return self.checkpoint.named_for(self.source.config.model_type).model_tensors


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder, or an adapter's, which `source` has merged into its base."""

    path: Path
    source: SourceModel
    prompting_folder: Path
    step: None = None
    chosen: None = None

    @property
    def given(self) -> Path:
        return self.path

    @property
    def name(self) -> str:
        return (run_around(self.path) or self.path.resolve()).name

    @property
    def id(self) -> str:
        return self.source.fingerprint[:ID_LENGTH]

    @property
    def prompting(self) -> Prompting:
        """How it was prompted in training. Only the run around it, if there is one, has the system message."""
        run = run_around(self.path)
        whole = Prompting.read(RunFolder(run).tokenizer) if run else None
        return whole or Prompting.read(self.prompting_folder) or Prompting()

    @property
    def weights(self) -> TrainedWeights:
        return TrainedWeights(self.source, {}, None)


Exportable = RunStep | ModelFolder


@contextmanager
def open_exportable(
    path: Path, step: int | None, model: str | None, trust_remote_code: bool | None = None
) -> Iterator[Exportable]:
    """Open a run's result or its checkpoint `step`, or the folder of a model or an adapter.

    `model` is where the source model, or the adapter that was merged into it, has moved to. By default the model's own
    code is run only if the run's recipe allowed it.
    """
    folder = RunFolder(path)
    if step is None and is_adapter(path):
        yield _merged_adapter(path.resolve(), model, bool(trust_remote_code))
    elif step is None and (path / "config.json").is_file() and not folder.checkpoints.exists():
        settings = ModelSettings(name=str(path.resolve()), trust_remote_code=bool(trust_remote_code))
        yield ModelFolder(path, SourceModel.open(settings), path)
    else:
        with _pinned_checkpoint(folder, step) as (checkpoint, chosen):
            recipe = Recipe.model_validate(checkpoint.state.inputs.recipe)
            if trust_remote_code is not None:
                as_trusted = recipe.model.model_copy(update={"trust_remote_code": trust_remote_code})
                recipe = recipe.model_copy(update={"model": as_trusted})
            settings = _located(recipe.model, checkpoint.state.inputs.commit, model)
            if model:
                recipe = recipe.model_copy(update={"model": settings})
            yield RunStep(folder, checkpoint, recipe, _unchanged_source(settings, recipe, checkpoint), chosen)


@contextmanager
def open_preferring_the_run(path: Path, step: int | None, model: str | None) -> Iterator[Exportable]:
    """Open as `open_exportable` does, but a run's own export, such as `model/`, as the checkpoint that it is of.

    Only a checkpoint tells what training changed. The export itself is opened if the user has edited it, or if the
    checkpoint or the source model has gone.
    """
    run = run_around(path)
    exported_step = stamp_of(path).get("step")
    with ExitStack() as stack:
        opened = None
        if run and step is None and isinstance(exported_step, int) and _is_unedited(path.resolve(), run):
            with suppress(InputError):
                opened = stack.enter_context(open_exportable(run, exported_step, model))
        yield opened or stack.enter_context(open_exportable(path, step, model))


def _is_unedited(export: Path, run: Path) -> bool:
    own = OwnFiles(run)
    return all(own.owns(file) for file in files_under(export) if file.name != CARD)


def encoder_of(folder: Path, source: SourceModel, prompting: Prompting) -> tuple[Prompting, Encoder]:
    """Return how `treadle generate` prompts the model whose tokenizer is in `folder`: raw, if that has no template."""
    tokenizer = hub.read_tokenizer(folder, source.trust_remote_code)
    if prompting.templated and not tokenizer.chat_template:
        prompting = prompting.model_copy(update={"raw": True})
    try:
        encoder = Encoder.for_inference(
            tokenizer,
            folder,
            source.config,
            prompting,
            weights_folder=source.folder,
            trust_remote_code=source.trust_remote_code,
        )
    except BadRow as problem:
        raise InputError(f"{folder}: {problem}") from None
    return prompting, encoder


def _merged_adapter(adapter: Path, base: str | None, trust_remote_code: bool) -> ModelFolder:
    """Open an adapter's folder as a whole model. `base` is where its base model has moved to."""
    settings = ModelSettings(**base_of(adapter, base), adapter=str(adapter), trust_remote_code=trust_remote_code)
    source = SourceModel.open(settings)
    tokenizer = hub.model_tokenizer(settings)
    added = hub.tokens_of_adapter(settings, tokenizer, source.config.get_text_config().vocab_size)
    source = with_adapter_merged(source.prepared(added, base=None), settings.adapter)
    return ModelFolder(adapter, source, hub.folder_with(settings, "tokenizer_config.json"))


def _located(recorded: ModelSettings, commit: str | None, moved_to: str | None) -> ModelSettings:
    """Return a run's model, at the commit that it trained on or in its new place."""
    settings = recorded.model_copy(update={"revision": commit})
    if moved_to is None:
        return settings
    if not (recorded.adapter and is_adapter(Path(moved_to))):
        return recorded.model_copy(update={"name": moved_to, "revision": None})
    base_is_there = commit or Path(recorded.name).is_dir()
    base = recorded.name if base_is_there else base_of(Path(moved_to))["name"]
    return settings.model_copy(update={"name": base, "adapter": moved_to})


@contextmanager
def _pinned_checkpoint(folder: RunFolder, step: int | None) -> Iterator[tuple[Checkpoint, ResultStep]]:
    """Open and verify a checkpoint, and keep a running job from deleting it meanwhile."""
    while True:
        chosen = result_of(folder) if step is None else ResultStep(step, "as asked")
        if chosen is None:
            raise InputError(f"{folder.path} is not a run folder with a checkpoint")
        with pinned(folder.checkpoints / f"step-{chosen.step}") as exists:
            if not exists and step is None:  # the job has just replaced it
                continue
            try:
                checkpoint = folder.open(chosen.step)
                assert checkpoint is not None
                checkpoint.verify()
            except DamagedCheckpoint as error:
                steps = ", ".join(map(str, saved_steps(folder.checkpoints)))
                raise InputError(f"{error}. Name another with --step; the run has {steps}") from None
            yield checkpoint, chosen
            return


def source_of(settings: ModelSettings, recipe: Recipe, record: InputRecord) -> SourceModel:
    """Open the model that `settings` names, as the run with this recipe and these inputs used it."""
    source = SourceModel.open(settings).prepared(record.new_tokens, FrozenBase.of(recipe.lora), record.frozen)
    source = with_adapter_merged(source, recipe.merged_adapter)
    return source.adapted(Adaptation.model_validate(record.adaptation))


def _unchanged_source(settings: ModelSettings, recipe: Recipe, checkpoint: Checkpoint) -> SourceModel:
    """Open the run's source model, and refuse one that differs from what the run started from."""
    try:
        source = source_of(settings, recipe, checkpoint.state.inputs)
        if source.fingerprint != checkpoint.state.inputs.model:
            raise InputError(f"model.name: {settings.name} is no longer the model that this run started from")
    except NeedsRemoteCode:
        raise
    except InputError as error:
        raise InputError(f"{error}. If the source model has moved, name it with `treadle export --model`") from None
    return source
