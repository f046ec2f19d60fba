"""A recipe's workload, from the model's config: no weights, and neither its data nor its devices need be here."""

import copy
import dataclasses

import torch

from treadle import hub
from treadle.data.chat.encoder import max_length_of
from treadle.data.readers.files import check_files, on_hub
from treadle.models.probe import ModelTraits, probe
from treadle.models.stock import layers_of, towers_of
from treadle.models.weights.source_model import SourceModel
from treadle.objectives.build import objective_of
from treadle.parallel import devices
from treadle.planning.workload import RowStats, Workload
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.adaptation import adaptation_of
from treadle.training.inputs.row_stats import row_stats_of
from treadle.training.inputs.run_data import RunData
from treadle.verification.miniature import WIDTHS

CPU = torch.device("cpu")
PROBED = 8  # layers: enough to meet each kind


def workload_of(recipe: Recipe, kind: str, memory: float, reads_data: bool) -> tuple[Workload, str]:
    """With a line that says which lengths it assumes."""
    source = _from_config(recipe.model)
    objective = recipe.objective
    if unread := _why_unread(recipe, source) if reads_data else "the rows were not read":
        length = reach = max_length_of(recipe.data, source.config)
        needs = objective_of(objective).needs
        longest = 2 * length if needs.blocks else length  # diffusion adds a noisy copy
        rows = RowStats(longest, longest, media=float(bool(towers_of(source.architecture))))
        source = source.prepared((), recipe.quantised, recipe.towers.freeze)
        said = f"every sample is taken to have {length:,} tokens{', all for media' * bool(rows.media)}, since {unread}"
    else:
        data = RunData.read(recipe)
        rows = row_stats_of(data, recipe)
        needs = data.objective.needs
        source = source.prepared((), recipe.quantised, (*recipe.towers.freeze, *data.unused_senses))
        if recipe.lora and any(source.folder.glob("model*.safetensors")):  # only weights tell which rows are untrained
            whole = SourceModel.open(recipe.model).prepared(data.encoder.new_tokens, quantised=False)
            source = dataclasses.replace(source, adaptation=adaptation_of(recipe, data, whole))
        reach = data.context_length(recipe)
        said = f"samples have {rows.mean:,.0f} tokens on average, and at most {rows.longest:,}"
    named = objective.reference_model
    other = _from_config(named) if isinstance(named, ModelSettings) else None
    device = torch.device("cuda" if kind == "npu" else kind)  # torch may not know npu
    precision = recipe.train.precision
    absent = precision == "auto" and kind in ("cuda", "npu") and not torch.cuda.is_available()
    dtype = torch.bfloat16 if absent else devices.compute_dtype(precision, device)
    compiled = recipe.train.compile is True or (recipe.train.compile, precision, kind) == ("auto", "fp8", "cuda")
    traits = _traits(source, reach)
    return Workload(recipe, source, other, traits, needs, rows, device, dtype, memory, needs.shares, compiled), said


def _from_config(settings: ModelSettings) -> SourceModel:
    folder = hub.fetch(settings, weights=False)
    return SourceModel(folder, hub.model_config(settings), settings.trust_remote_code, [], [], None)


def _why_unread(recipe: Recipe, source: SourceModel) -> str | None:
    if any(on_hub(file.path) for file in recipe.data.train):
        return "the rows are not on this machine"
    try:
        check_files(recipe.data.train, "data.train")
        hub.read_tokenizer(source.folder, source.trust_remote_code)
    except InputError as error:
        return f"the rows cannot be read ({error})"
    return None


def _traits(source: SourceModel, reach: int) -> ModelTraits:
    """The probe computes with real numbers, so it gets few layers, narrow MLPs and a short vocabulary."""
    config = copy.deepcopy(source.config)
    count = len(layers_of(source.architecture))
    text = config.get_text_config()
    depth = min(count, PROBED)
    if getattr(text, "num_kv_shared_layers", 0):  # they count from the last layer
        depth = count
    for name, value in vars(text).items():
        if name in WIDTHS and isinstance(value, int) and ("size" in name or "ffn" in name):
            vars(text)[name] = min(value, WIDTHS[name])
        elif isinstance(value, list) and len(value) == count and "token" not in name:
            vars(text)[name] = value[:depth]
    if depth < count:
        text.num_hidden_layers = depth
    text.vocab_size = min(text.vocab_size, 1024)
    text.pad_token_id = 0
    traits = probe(config, source.trust_remote_code, reach, CPU)
    calls = traits.calls * -(-count // depth)
    return dataclasses.replace(traits, calls=calls[: len(traits.calls) * count // depth])
