"""A recipe's workload, from the model's config: no weights, and neither its data nor its devices need be here."""

import copy
import dataclasses
import math
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from treadle import hub
from treadle.data.chat.positions import max_length_of
from treadle.data.readers.files import check_files, on_hub
from treadle.models.mixers.finding import calls_attention
from treadle.models.mixers.state_size import recurrent_state_bytes
from treadle.models.moe import learned_routers
from treadle.models.probe import ModelTraits, probe
from treadle.models.router_probe import with_routes
from treadle.models.stock import layers_of, towers_of
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.objectives.build import objective_of
from treadle.parallel import devices
from treadle.parallel.cards import Card
from treadle.planning.cluster import Cluster
from treadle.planning.stand_ins import without_outside_kernels
from treadle.planning.workload import RowStats, Workload
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.adaptation import adaptation_of, frozen_towers
from treadle.training.inputs.row_stats import row_stats_of
from treadle.training.inputs.run_data import RunData
from treadle.verification.miniature import WIDTHS, keep_first_layers, limit_sizes

CPU = torch.device("cpu")
PROBED = 8  # layers: enough to meet each kind


def workload_of(recipe: Recipe, kind: str, memory: float, reads_data: bool, cluster: Cluster) -> tuple[Workload, str]:
    """Return the recipe's workload on a kind of device, and a line that says which sample lengths it assumes."""
    source = SourceModel.from_config(recipe.model)
    unread_reason = _why_unread(recipe, source) if reads_data else "the rows were not read"
    if unread_reason:
        positions = max_length_of(recipe.data, source.config)
        needs = objective_of(recipe.objective).needs
        longest = 2 * positions if needs.blocks else positions  # diffusion adds a noisy copy
        steps = recipe.train.steps
        has_towers = bool(towers_of(source.architecture))
        rows = RowStats(longest, longest, media=float(has_towers))
        source = source.prepared((), FrozenBase.of(recipe.lora), recipe.towers.freeze)
        all_media = ", all for media" if has_towers else ""
        assumption = f"every sample is taken to have {positions:,} tokens{all_media}, since {unread_reason}"
    else:
        data = RunData.read(recipe)
        positions = data.context_length(recipe)
        needs = data.objective.needs
        steps = data.steps(recipe)
        rows = row_stats_of(data, recipe)
        source = _prepared_for(recipe, data, source)
        assumption = f"samples have {rows.mean:,.0f} tokens on average, and at most {rows.longest:,}"

    reference = recipe.objective.reference_model
    device = torch.device("cuda" if kind == "npu" else kind)  # torch may not know npu
    workload = Workload(
        recipe=recipe,
        model=source,
        other=SourceModel.from_config(reference).as_frozen() if isinstance(reference, ModelSettings) else None,
        traits=_traits(source, positions, recipe.moe.routing_replay),
        needs=needs,
        rows=rows,
        device=device,
        dtype=_compute_dtype(recipe.train.compute_precision, device, cluster.card),
        memory=memory,
        cluster=cluster,
        steps=steps,
        shares=needs.shares,
    )
    return workload, assumption


def _prepared_for(recipe: Recipe, data: RunData, source: SourceModel) -> SourceModel:
    """Return the model as a run on these rows would have it: with its frozen towers and its trained token rows."""
    source = source.prepared((), FrozenBase.of(recipe.lora), frozen_towers(recipe, data, source))
    if not recipe.lora or not hub.has_weights(source.folder):  # only weights tell which token rows are untrained
        return source
    with_weights = SourceModel.open(recipe.model).prepared(data.encoder.new_tokens, base=None)
    adaptation = adaptation_of(recipe, data, with_weights)
    return dataclasses.replace(source.with_own_head() if adaptation.own_head else source, adaptation=adaptation)


def _compute_dtype(precision: str, device: torch.device, card: Card) -> torch.dtype:
    """Return the compute dtype. A GPU need not be on this machine, so its `Card` decides `auto`."""
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if card.has_bf16 else torch.float32
    return devices.compute_dtype(precision, device)


def _why_unread(recipe: Recipe, source: SourceModel) -> str | None:
    """Return why the rows cannot be read on this machine, or None if they can."""
    if any(on_hub(file.path) for file in recipe.data.train):
        return "the rows are not on this machine"
    try:
        check_files(recipe.data.train, "data.train")
        hub.read_tokenizer(source.folder, source.trust_remote_code)
    except InputError as error:
        return f"the rows cannot be read ({error})"
    return None


def _probed_depth(text: Any, layers: int, fewest: int) -> int:
    """Return how many of the first layers to probe, so that repeating those gives the model's own mix of layers."""
    if getattr(text, "num_kv_shared_layers", 0):  # its last layers are unlike its first
        return layers
    types = list(getattr(text, "layer_types", None) or ())
    repeating = (depth for depth in range(fewest, fewest + PROBED) if types[depth:] == types[:-depth])
    return min(layers, next(repeating, fewest))


def _traits(source: SourceModel, positions: int, replays_routing: bool = False) -> ModelTraits:
    """Probe a small copy of the model, with few layers, narrow MLPs and a short vocabulary, then scale it up."""
    config = copy.deepcopy(source.config)
    layers = len(layers_of(source.architecture))
    text = config.get_text_config()
    attending = [index for index, layer in enumerate(layers_of(source.architecture)) if _attends(layer)]
    depth = _probed_depth(text, layers, max(PROBED, min(attending, default=0) + 1))  # a hybrid may attend late
    limit_sizes(text, {name: width for name, width in WIDTHS.items() if "size" in name or "ffn" in name})
    keep_first_layers(text, depth, layers)
    text.vocab_size = min(text.vocab_size, 1024)
    text.pad_token_id = 0
    with without_outside_kernels():
        traits = probe(config, source.trust_remote_code, positions, CPU)
        if replays_routing:
            traits = with_routes(traits, config, source.trust_remote_code, CPU)
    scale = (
        Fraction(len(attending), sum(index < depth for index in attending)) if attending else Fraction(layers, depth)
    )
    calls = (traits.calls * math.ceil(scale))[: int(len(traits.calls) * scale)]
    recurrent_bytes = recurrent_state_bytes(source.architecture, traits.mixers)
    routes = traits.routes and dataclasses.replace(traits.routes, layers=len(learned_routers(source.architecture)))
    return dataclasses.replace(traits, calls=calls, recurrent_bytes=recurrent_bytes, routes=routes)


def _attends(layer: nn.Module) -> bool:
    return any(map(calls_attention, layer.modules()))
