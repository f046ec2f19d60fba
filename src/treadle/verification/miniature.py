"""A recipe in small: the user's architecture, data and layout, at a size that a laptop trains in seconds."""

import dataclasses
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from treadle import hub
from treadle.data.sample import IGNORE, Sample
from treadle.hub.llada2 import is_llada2
from treadle.kernels.slots import PLATFORMS
from treadle.models.export.writer import TrainedWeights
from treadle.models.probe import ModelTraits, probe
from treadle.models.stock import Model, layers_of, skeleton
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.optim.muon.iteration import SCHEDULES
from treadle.parallel import devices
from treadle.parallel.fit import check_fit
from treadle.parallel.launch.places import count_processes
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_data import RunData
from treadle.verification.four_bit import can_quantise, write_decoded_copy
from treadle.verification.objective_table import Oracle, checks_for
from treadle.verification.oracle import Rows

MOST_WEIGHTS = 300_000_000  # summed over the ranks
MOST_RANKS = 8
MOST_TOKENS = 128  # in a sample
MOST_COMPRESSION = 16  # tokens in one entry of compressed attention, in a shrunk model

# Upper limits for a shrunk model. Counts of heads and experts stay, since layouts depend on them.
WIDTHS = {
    **dict.fromkeys(
        ["intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner"], 128
    ),
    **dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(["index_topk", "indexer_budget"], 16),  # so that short samples have sparse attention
    "hidden_size_per_layer_input": 8,  # Gemma has an embedding of this width for each layer
}
# Upper limits for the lengths past which attention changes, so that short samples meet them.
REACHES = {"sliding_window": 16, "attention_chunk_size": 24, "floor_scale": 24}


@dataclass(frozen=True)
class Miniature:
    """A small recipe that has the user's architecture, with its rows and the layout to try it on."""

    recipe: Recipe  # two fp32 steps in one process, each in one pack
    oracle: Oracle  # of that recipe's loss
    steps: list[Rows]  # the rows of each, as `input_ids` and `labels`
    sizes: MeshSizes  # the layout to try
    wanted: MeshSizes  # the recipe's own
    layout_device: str
    selective: bool  # whether the model allows selective recomputation
    notes: list[str]  # how it differs from the user's recipe

    @classmethod
    def of(cls, recipe: Recipe, data: RunData, folder: Path) -> Self:
        """Write the miniature's model and rows into `folder`."""
        trust = recipe.model.trust_remote_code
        oracle = checks_for(recipe).oracle
        notes = []
        samples = list(data.train.samples[:64])
        if recipe.objective.sampling:  # the model and the layout are checked by learning the prompts themselves
            samples = [Sample.from_labels([*s.tokens, *s.tokens], [1] * 2 * len(s)) for s in samples]
        try:
            kind = devices.kind_of(recipe.train.device)
        except InputError:
            kind = "cpu"
            notes.append(f"on the CPU, as there is no {recipe.train.device} device here")
        quantization = hub.read_quantization(hub.fetch(recipe.model, weights=False))
        config = hub.model_config(recipe.model)
        model = skeleton(config, trust)
        wanted = MeshSizes.of(recipe.parallel, count_processes(recipe.parallel, kind))

        sizes = _fewer_ranks(wanted)
        weights = sum(weight.numel() for weight in model.parameters())
        small = None
        if weights * sizes.processes > MOST_WEIGHTS:
            small = _shrunk(model, sizes, oracle.shrinks_window)
        traits = probe(small or config, trust, data.longest(recipe), torch.device("cpu"))
        packed = SourceModel.from_config(recipe.model).prepared((), FrozenBase.of(recipe.lora)).packed
        check_fit(model, traits, wanted, packed)
        if small:
            count = _write_random(small, trust, folder / "model")
            notes.append(f"the model is shrunk from {weights:,} weights to {count:,} random ones")
        elif is_llada2(config):  # under the stock class's own names, which stock code can load
            SourceModel.open(recipe.model).load_whole(torch.float32).save_pretrained(folder / "model")
        elif (source := SourceModel.open(recipe.model)).needs_decoding:
            (folder / "model").mkdir()
            TrainedWeights(source, {}, None).write_model(folder / "model", torch.float32)
            if quantization and not packed:
                notes.append(f"its {quantization.format} weights are decoded to fp32")
        else:
            _link(recipe.model, folder / "model")
        without_dropout(folder / "model" / "config.json")
        data.encoder.tokenizer.save_pretrained(folder / "model")

        size = max(3, sizes.replicate * sizes.shard + 1)  # so that ranks get unequal shares
        rows = [_row(samples[index % len(samples)], index) for index in range(2 * size)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = _small_settings(recipe, folder, size, kind)
        settings["data"]["add_tokens"] = data.encoder.tokenizer.convert_ids_to_tokens(list(data.encoder.new_tokens))
        notes += _simplify(settings, recipe, has_media=bool(data.kinds))
        if packed:
            notes.append(_hold_in_4_bits(settings, recipe, traits, sizes, shrunk=bool(small)))
        oracle.adapt(settings, recipe, data, MOST_TOKENS)
        enough = kind == "cpu" or devices.count(kind) >= sizes.processes
        return cls(
            Recipe.model_validate(settings),
            oracle,
            [rows[:size], rows[size:]],
            sizes,
            wanted,
            kind if enough else "cpu",
            not traits.modifies_matmul_outputs,
            notes,
        )


def _small_settings(recipe: Recipe, folder: Path, rows_in_step: int, device: str) -> dict[str, Any]:
    """Return the recipe's settings for two fp32 steps in one process, on the model and the rows in `folder`."""
    given = recipe.model_dump(mode="json")
    model = {
        "name": str(folder / "model"),
        "trust_remote_code": recipe.model.trust_remote_code,
        "extra_tensors": recipe.model.extra_tensors,
    }
    constant_rate = {"lr": 1e-3, "schedule": "constant", "warmup": 0, "decay": None, "min_lr": 0}
    return {
        **given,
        "model": model,
        "lora": recipe.lora and {**given["lora"], "dropout": 0, "quantize": None, "init": None},
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False},
        "sampler": {},
        "moe": {**given["moe"], "routing_replay": False},  # its rows come from no sampler
        "recovery": {},
        "towers": {},
        "eval": {},
        # Near a zero gradient, Adam with its usual eps turns rounding into whole steps.
        "optimizer": {**given["optimizer"], **constant_rate, "eps": 1e-2, "bits": 32, "betas": (0.5, 0.9)},
        "batch": {"rows": rows_in_step, "micro_tokens": rows_in_step * MOST_TOKENS},
        "train": {"steps": 2, "precision": "fp32", "device": device, "recompute": recipe.train.recompute},
        "parallel": {"processes": 1},
        "output": {"save_every": 1, "dtype": "fp32"},
    }


def _simplify(settings: dict[str, Any], recipe: Recipe, has_media: bool) -> list[str]:
    """Replace the settings that cannot be compared in fp32 on text. Returns notes on that for the user."""
    notes = []
    if recipe.model.adapter:
        notes.append("on the base model of its adapter")
    if recipe.lora and has_media:  # the miniature's rows have none, so the towers are frozen
        settings["lora"]["targets"] = ["all-linear", *{"experts"} & set(recipe.lora.targets)]
        notes.append("with adapters on all the decoder's layers")
    platform_slots = [slot for slot, backend in settings["kernels"].items() if backend in PLATFORMS]
    if platform_slots:
        settings["kernels"] |= dict.fromkeys(platform_slots, "auto")
        notes.append("with the kernels that `auto` takes in fp32")
    if muon := settings["optimizer"]["muon"]:
        rounds = muon["coefficients"]
        if isinstance(rounds, str):
            rounds = SCHEDULES[rounds][0]
        # Five rounds magnify the rounding in a gradient's smallest singular values 500 times.
        muon |= {"dtype": "fp32", "coefficients": rounds[:3]}
    return notes


def _hold_in_4_bits(
    settings: dict[str, Any], recipe: Recipe, traits: ModelTraits, sizes: MeshSizes, shrunk: bool
) -> str:
    """Let the miniature hold its base in 4 bits, as the user's run does. Returns a note on that for the user."""
    assert recipe.lora is not None
    model = ModelSettings(**settings["model"])
    folder = plain = Path(model.name)
    if shrunk and not can_quantise(model, recipe.lora, traits, sizes):
        return "its base is not held in 4 bits"
    settings["lora"]["quantize"] = "nf4" if shrunk else recipe.lora.quantize
    if not shrunk and SourceModel.from_config(recipe.model).quantization:  # it trains on the user's own files
        plain = folder.rename(folder.with_name("plain"))
        _link(recipe.model, folder)
        without_dropout(folder / "config.json")
        hub.read_tokenizer(plain, model.trust_remote_code).save_pretrained(folder)
    count = write_decoded_copy(model, LoraSettings(**settings["lora"]), plain)
    return f"{count} weights are held in {'nf4' if shrunk else '4 bits'}"


def _row(sample: Sample, index: int) -> dict[str, list[int]]:
    """Return a stretch that has targets. The lengths differ, or a mean taken in the wrong place would not show."""
    labels = sample.labels
    length = MOST_TOKENS - 7 * (index % 8)
    first = next(place for place, label in enumerate(labels) if label != IGNORE)
    start = max(0, min(first - MOST_TOKENS // 3, len(sample) - length))
    return {"input_ids": sample.tokens[start : start + length].tolist(), "labels": labels[start : start + length]}


def _fewer_ranks(sizes: MeshSizes) -> MeshSizes:
    """Cut each kind of parallelism down to its smallest size and then, if need be, drop replicas and plain shards."""
    if sizes.processes <= MOST_RANKS:
        return sizes
    least = {name: _smallest_factor(size) for name, size in vars(sizes).items()}
    sizes = MeshSizes(**least | {name: min(2, least[name]) for name in ("replicate", "shard", "pipeline")})
    for name in ("replicate", "shard"):
        if sizes.processes > MOST_RANKS:
            sizes = dataclasses.replace(sizes, **{name: 1})
    short = sizes.expert // math.gcd(sizes.expert, sizes.replicate * sizes.weight_shards)
    return dataclasses.replace(sizes, shard=sizes.shard * short)


def _smallest_factor(size: int) -> int:
    return next((factor for factor in range(2, size + 1) if size % factor == 0), 1)


def _shrunk(model: Model, sizes: MeshSizes, windows: bool) -> Any:
    """Return the model's config with few and narrow layers. With `windows` its windows and chunks shrink too."""
    config = type(model.config).from_dict(model.config.to_dict())
    text = config.get_text_config()
    layers = layers_of(model)
    types = getattr(text, "layer_types", None) or [None] * len(layers)
    kinds = [
        (kind, *(name for name, _ in layer.named_parameters())) for kind, layer in zip(types, layers, strict=False)
    ]
    depth = min(len(layers), max(2, sizes.pipeline, 1 + max(map(kinds.index, kinds))))  # one layer of each kind
    limits = {name: width * sizes.tensor for name, width in WIDTHS.items()}
    limit_sizes(text, limits | REACHES if windows else limits)
    keep_first_layers(text, depth, len(layers))
    if rates := getattr(text, "compress_rates", None):
        text.compress_rates = {kind: min(rate, MOST_COMPRESSION) for kind, rate in rates.items()}
    if heads := getattr(text, "num_attention_heads", None):
        rope = getattr(text, "rope_parameters", None) or {}
        # Multi-axis RoPE gets 8 rotated numbers in a head, however small a part of the head those are.
        head_size = int(8 / rope.get("partial_rotary_factor", 1)) if "mrope_section" in rope else 8
        _narrow(text, min(text.hidden_size, head_size * heads))
        _fit_towers(config, text)
    return config


def limit_sizes(text: Any, limits: dict[str, int]) -> None:
    """Lower the sizes in a decoder's config to these limits. A size may be a list, with a number for each layer."""
    for name, limit in limits.items():
        value = vars(text).get(name)
        if isinstance(value, int):
            vars(text)[name] = min(value, limit)
        elif isinstance(value, list):
            vars(text)[name] = [min(size, limit) for size in value]


def keep_first_layers(text: Any, depth: int, layers: int) -> None:
    """Cut the config of a decoder with `layers` layers down to its first `depth`."""
    if depth == layers:
        return
    for name, value in vars(text).items():
        if isinstance(value, list) and len(value) == layers and "token" not in name:
            vars(text)[name] = value[:depth]
    if shared := getattr(text, "num_kv_shared_layers", 0):  # they count from the last layer
        text.num_kv_shared_layers = max(0, shared - (layers - depth))
    if getattr(text, "is_heterogeneous", False):
        overrides = text.to_dict()["per_layer_config"]
        text.per_layer_config = {index: own for index, own in overrides.items() if int(index) < depth}
    text.num_hidden_layers = depth


def _narrow(text: Any, hidden_size: int) -> None:
    """Set the hidden size, and cut the rotary scaling's lists to match if the head size follows from it."""
    rope = getattr(text, "rope_parameters", None) or {}
    for name, value in rope.items():
        if name.endswith("_factor") and isinstance(value, list) and not vars(text).get("head_dim"):
            rope[name] = value[: len(value) * hidden_size // text.hidden_size]
    text.hidden_size = hidden_size


def _fit_towers(config: Any, text: Any) -> None:
    """Give the towers two blocks each, and outputs as wide as the decoder now is."""
    if "mrope_section" in (getattr(text, "rope_parameters", None) or {}) and not vars(text).get("head_dim"):
        text.rope_parameters["mrope_section"] = [2, 1, 1]
    for tower in filter(None, (getattr(config, f"{kind}_config", None) for kind in ("vision", "audio"))):
        widths = ("hidden_size",) if hasattr(tower, "embed_dim") else ("out_hidden_size", "output_dim")
        small: dict[str, Any] = {"deepstack_visual_indexes": [0, 1], "fullatt_block_indexes": [1]}
        small |= dict.fromkeys(widths, text.hidden_size)
        small |= dict.fromkeys(["depth", "num_hidden_layers", "encoder_layers", "conf_num_hidden_layers"], 2)
        vars(tower).update({name: value for name, value in small.items() if name in vars(tower)})


def _write_random(config: Any, trust_remote_code: bool, folder: Path) -> int:
    """Save a model with random weights, and return their number."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = hub.auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    for buffer in model.buffers():
        buffer.nan_to_num_()  # Gemma 4's clamps start with infinite limits, whose differences cannot be compared
    _soften_unscaled_attention(model)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def _soften_unscaled_attention(model: Model) -> None:
    """Divide the queries by the root of the head size, in the layers that leave that to their norm's learned weight.

    With a weight of 1, Gemma 4's softmax is so sharp that each layer magnifies rounding, and right results differ.
    """
    for module in layers_of(model).modules():
        attention: Any = module
        if getattr(attention, "scaling", None) == 1 and hasattr(getattr(attention, "q_norm", None), "weight"):
            attention.q_norm.weight.data *= attention.head_dim**-0.5


def _link(model: ModelSettings, folder: Path) -> None:
    """Make a folder with links to the model's weights, and with `model.config` written into its config."""
    source = hub.fetch(model, weights=True)
    folder.mkdir()
    for file in source.iterdir():
        if file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file.resolve())
        elif file.suffix in (".json", ".py"):
            shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(hub.config_json(source, model.trust_remote_code, model.config)))


def without_dropout(path: Path) -> None:
    """Set every dropout and jitter in a `config.json` to 0."""

    def zeroed(config: dict[str, Any]) -> dict[str, Any]:
        random = ("dropout", "pdrop", "layerdrop", "jitter_noise", "dropout_prob", "dropout_rate")
        return {
            key: 0.0 if key.endswith(random) and isinstance(value, float) else value for key, value in config.items()
        }

    path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=zeroed)))
