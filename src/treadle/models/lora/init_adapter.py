"""Reading the PEFT adapter that a run starts from, `lora.init`."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from treadle import hub
from treadle.models.lora import adapters
from treadle.models.lora.adapter_files import PEFT, base_key, peft_names, spare_keys
from treadle.models.lora.other_classes import check_alpha_pattern, key_mapping, mapped
from treadle.models.replacements import experts
from treadle.models.stock import Model, is_named_by, stored_names
from treadle.models.vocabulary_lora import EMBEDDING_A, EMBEDDING_B
from treadle.models.weights.adaptation import BaseChange
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, TensorEntry, bands, read_header, read_whole
from treadle.models.weights.token_rows import ROWS, embedding_and_head_of
from treadle.recipe.adapter_config import largest_rank, read_adapter_config
from treadle.recipe.adapter_folder import lora_of
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError
from treadle.runtime.file_names import ADAPTER_WEIGHTS

A_MATRICES = (adapters.A, experts.A, EMBEDDING_A)
B_MATRICES = (adapters.B, experts.B, EMBEDDING_B)
# With the tensors, these keys of its config decide what an adapter computes.
DIGEST_KEYS = ("init_lora_weights", "loftq_config", "rank_pattern", "alpha_pattern", "trainable_token_indices")
# The values of `init_lora_weights` with which PEFT loads an adapter onto the base as it is.
SAME_BASE = ("true", "false", "gaussian", "orthogonal", "eva", "mica", "nora", "lora_ga")
# PEFT's variants of LoRA that have another forward pass.
VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "use_bdlora",
    "use_qalora",
)

MERGE_ADVICE = "merge it with PEFT's merge_and_unload, and give the result as model.name"
CONVERT_ADVICE = "convert it to plain LoRA with path_initial_model_for_weight_conversion in PEFT's save_pretrained"


@dataclass(frozen=True)
class InitAdapter:
    """A PEFT adapter on disk, with the recipe's settings for it."""

    folder: Path
    settings: LoraSettings
    config: dict[str, Any]
    entries: list[TensorEntry]

    @classmethod
    def open(cls, settings: LoraSettings, model: Model) -> Self:
        """Read the adapter's config and header, and check that the recipe can hold it."""
        folder = Path(settings.init or "")
        own = lora_of(folder, "lora.init")
        config = read_adapter_config(folder)
        if variant := next((key for key in VARIANTS if config.get(key)), None):
            raise InputError(f"lora.init: {folder} uses {variant}, which treadle does not compute; {MERGE_ADVICE}")
        if (bias := config.get("bias") or "none") != "none":
            raise InputError(f"lora.init: {folder} has trained the base's biases (bias: {bias}); {MERGE_ADVICE}")
        if settings.rank < own["rank"]:
            raise InputError(f"lora.init: {folder} needs lora.rank: {own['rank']}, or more")
        if settings.dora != own.get("dora", False):
            raise InputError(f"lora.init: {folder} needs lora.dora: {json.dumps(not settings.dora)}")
        stored = read_header(folder / ADAPTER_WEIGHTS)[0]
        mapping = key_mapping(model, (entry.key for entry in stored))
        check_alpha_pattern(config, mapping, folder)
        entries = [replace(entry, key=mapped(entry.key, mapping)) for entry in stored]
        spare = spare_keys(model, {entry.key for entry in entries})
        return cls(folder, settings, config, [entry for entry in entries if entry.key not in spare])

    @functools.cached_property
    def digest(self) -> str:
        """Identify the adapter by what it computes, and not by where it or its base model lies."""
        with (self.folder / ADAPTER_WEIGHTS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps([self.config.get(key) or None for key in DIGEST_KEYS], sort_keys=True).encode())
        return digest.hexdigest()

    def tokens(self, source: SourceModel) -> set[int]:
        """Return the tokens whose rows in the embedding or the head it replaces."""
        given = self.config.get("trainable_token_indices") or []
        tokens = {token for tokens in (given.values() if isinstance(given, dict) else [given]) for token in tokens}
        for entry, module in self._frozen_ends(source).items():
            tokens |= _changed_rows(entry, module, source)
        return tokens

    def unties(self, model: Model) -> bool:
        """Return whether it has trained a tied embedding and head apart. PEFT copies each of `modules_to_save`."""
        ends = embedding_and_head_of(model)
        embedding, head = ends.values()
        if embedding.weight is not head.weight or self.config.get("ensure_weight_tying"):
            return False
        return any(is_named_by(name, self.config.get("modules_to_save") or ()) for name in ends)

    def reaches(self, modules: Iterable[str]) -> bool:
        """Return whether it has a tensor inside any of these modules."""
        prefixes = tuple(f"{PEFT}{module}." for module in modules)
        return any(entry.key.startswith(prefixes) for entry in self.entries)

    def _frozen_ends(self, source: SourceModel) -> dict[TensorEntry, str]:
        """Return its copies of an embedding or a head that this run leaves frozen, each with the module's name.

        PEFT saves them when they are adapted or resized. Their rows that differ from the model's become trained rows.
        """
        ends = embedding_and_head_of(source.architecture)
        trained = {end.weight for name, end in ends.items() if is_named_by(name, self.settings.modules_to_save)}
        frozen = [name for name, end in ends.items() if end.weight not in trained]
        modules = {base_key(name, adapted): name for name in frozen for adapted in (False, True)}
        modules |= {base_key(f"{name}.token_adapter", adapted=True): name for name in frozen}
        return {entry: modules[entry.key] for entry in self.entries if entry.key in modules}

    def check_base(self, overrides: Mapping[str, Any]) -> None:
        """Refuse a recipe that forgets the `model.config` under which the adapter was trained."""
        trained_with = hub.read_object(self.folder / hub.CONFIG_OVERRIDES)
        if forgotten := {key: value for key, value in trained_with.items() if key not in overrides}:
            raise InputError(
                f"lora.init: {self.folder} was trained with model.config: {json.dumps(forgotten)}; "
                "give those keys here too, with these or other values"
            )

    def base_change(self, source: SourceModel) -> BaseChange | None:
        """Return the change that PEFT makes to the base model when it loads this adapter, if it makes one."""
        given = str(self.config.get("init_lora_weights", True)).lower()
        if given in SAME_BASE:
            return None
        # The fast PiSSA is a randomised estimate of the same SVD, which PEFT draws anew at each load.
        method = re.sub(r"^pissa_niter_\d+$", "pissa", given)
        problem = f"lora.init: {self.folder} was made with {given}, which changes the base model"
        if method not in ("pissa", "olora", "loftq"):
            raise InputError(f"{problem} in a way that the adapter's files do not tell; {CONVERT_ADVICE}")
        layers, stacks = adapters.targets_in(source.architecture, self.settings)
        layers = {name: layer for name, layer in layers.items() if self.reaches([name])}
        if self.settings.quantize:
            raise InputError(f"{problem}, and so cannot be used with lora.quantize. Remove that key, or {MERGE_ADVICE}")
        has_ends = adapters.adapted_ends(source.architecture, self.settings)
        if stacks or has_ends or source.pieces is None or self._has_layer_patterns:
            raise InputError(f"{problem}, and treadle cannot repeat that for these layers; {MERGE_ADVICE}")
        if (self.settings.rank, self.settings.scale) != (self.config["r"], self._scale(self.config["r"], "")):
            raise InputError(f"{problem} for its own rank and scale. Give those in lora, or {CONVERT_ADVICE}")
        loftq = self.config.get("loftq_config") or {}
        return BaseChange(
            method=method,  # type: ignore[arg-type]
            weights=tuple(f"{layer}.weight" for layer in layers),
            rank=self.settings.rank,
            scale=self.settings.scale,
            bits=loftq.get("loftq_bits", 4),
            iterations=loftq.get("loftq_iter", 1),
        )

    def read(self, shapes: Mapping[str, Shape], source: SourceModel) -> dict[str, Tensor]:
        """Return the adapter's tensors by their names in the model. `shapes` are those of all the trained ones.

        A layer that it has no tensors for is left out, and starts as a new adapter does.
        """
        model = source.architecture
        ties = {path: name for path, name in stored_names(model).items() if name in shapes}
        names = peft_names(model, {name: name for name in shapes} | ties)
        frozen_ends = self._frozen_ends(source)
        found = {}
        for entry in self.entries:
            if module := frozen_ends.get(entry):
                if module + ROWS in shapes:
                    found[module + ROWS] = _trained_rows(entry, module, source)
                continue
            name = names.get(entry.key)
            if name is None and _is_heads_own_bias(entry, source):
                continue
            if name and name.endswith(ROWS):  # any copy of the whole weight has come first, as keys are sorted
                value = self._among_rows(entry.read(), name.removesuffix(ROWS), source, found.get(name))
            else:
                value = self._in_model_form(entry, name, shapes[name], source) if name else None
            if name is None or value is None:
                raise InputError(
                    f"lora.init: {entry.key} has no place here; match lora.targets and lora.modules_to_save to it, "
                    "and check that the model is its base"
                )
            found[name] = value
        adapted = {_layer_of(name) for name in found if "lora_" in name}
        if missing := [name for name in shapes if "lora_" in name and _layer_of(name) in adapted and name not in found]:
            raise InputError(f"lora.init: {self.folder} has no {missing[0]}, but has that layer's other tensors")
        return found

    def _in_model_form(self, entry: TensorEntry, name: str, shape: Shape, source: SourceModel) -> Tensor | None:
        """Return a stored tensor in the form that the model holds, or None if it does not fit."""
        value = entry.read()
        if name.endswith((experts.A, experts.B)):
            if self._has_layer_patterns or value.shape[0 if name.endswith(experts.A) else 1] % shape[0]:
                return None
            value = experts.from_peft(name, value, shape[0])
        if value.ndim != len(shape):
            return None
        is_a = name.endswith(A_MATRICES)
        if is_a or name.endswith(B_MATRICES):
            return self._at_recipes_rank(value.float(), name, shape, source, rank_dim=-2 if is_a else -1)
        if name.removesuffix(".weight") in embedding_and_head_of(source.architecture) and value.shape[1:] == shape[1:]:
            return _filled(source.row_reader(name)(slice(0, shape[0])), value)
        return value if value.shape == shape else None

    def _at_recipes_rank(
        self, value: Tensor, name: str, shape: Shape, source: SourceModel, rank_dim: int
    ) -> Tensor | None:
        """Return a matrix at the recipe's rank and scale, with which its layer computes what it did.

        Added ranks start as a new adapter's do. Ranks that a `rank_pattern` withheld are zeros, which get no gradient.
        """
        rank = value.shape[rank_dim]
        fixed_dims = set(range(len(shape))) - {len(shape) + rank_dim, _vocabulary_dim(name, source)}
        if rank > shape[rank_dim] or any(value.shape[dim] != shape[dim] for dim in fixed_dims):
            return None
        first = adapters.first_value(name, shape, source, seed=0)
        assert first is not None
        first.narrow(rank_dim, 0, largest_rank(self.config)).zero_()
        if rank_dim == -1:
            value = value * (self._scale(rank, _layer_of(name)) / self.settings.scale)
        return _filled(first, value)

    def _scale(self, rank: int, layer: str) -> float:
        """Return the factor on a layer's output, as PEFT finds it."""
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(alphas, self.config["lora_alpha"])
        return LoraSettings(rank=rank, alpha=alpha, rslora=bool(self.config.get("use_rslora"))).scale

    def _among_rows(self, value: Tensor, module: str, source: SourceModel, rows: Tensor | None) -> Tensor | None:
        """Put the adapter's token rows among the `rows` that this run trains, which are the model's if None."""
        tokens = self.config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            tokens = next((own for ending, own in tokens.items() if is_named_by(module, [ending])), [])
        if rows is None:
            rows = source.first_rows(module)
        if value.shape != (len(tokens), rows.shape[1]) or not set(tokens) <= set(source.trained_tokens):
            return None
        rows[[source.trained_tokens.index(token) for token in tokens]] = value.float()
        return rows

    @property
    def _has_layer_patterns(self) -> bool:
        """Whether its layers have ranks or alphas of their own, as after EVA."""
        return bool(self.config.get("rank_pattern") or self.config.get("alpha_pattern"))


def _layer_of(name: str) -> str:
    """Return the name of what an adapter's tensor adapts."""
    return re.split(r"[._]lora_", name)[0]


def _vocabulary_dim(name: str, source: SourceModel) -> int | None:
    """Return the dimension of an adapter's matrix that runs over the vocabulary, which this run may have enlarged."""
    embedding, head = embedding_and_head_of(source.architecture)
    return {embedding + EMBEDDING_A: 1, head + adapters.B: 0}.get(name)


def _filled(target: Tensor, value: Tensor) -> Tensor:
    """Copy `value` into the start of `target`, as far as both reach, and return that."""
    common = tuple(slice(0, min(sizes)) for sizes in zip(target.shape, value.shape, strict=True))
    target[common] = value[common]
    return target


def _changed_rows(entry: TensorEntry, module: str, source: SourceModel) -> set[int]:
    """Return the rows in which a stored copy of the embedding or the head differs from the model's."""
    rows, width = source.architecture.get_submodule(module).weight.shape
    if entry.shape[1:] != (width,):
        raise InputError(f"lora.init: {entry.key} has no place here; check that the model is its base")
    read = source.row_reader(stored_names(source.architecture)[f"{module}.weight"])
    changed = set()
    for span, _ in bands((min(rows, entry.shape[0]), width)):
        differs = (entry.read((span,)) != read(span).to(entry.dtype)).any(1)
        changed.update((differs.nonzero().flatten() + span.start).tolist())
    return changed


def _trained_rows(entry: TensorEntry, module: str, source: SourceModel) -> Tensor:
    """Return the rows that this run trains, from a stored copy of the embedding or the head where it has them."""
    rows = source.first_rows(module)
    tokens = torch.tensor(source.trained_tokens)
    stored = tokens < entry.shape[0]
    rows[stored] = entry.read()[tokens[stored]].float()
    return rows


def _is_heads_own_bias(entry: TensorEntry, source: SourceModel) -> bool:
    """Return whether the entry is an unchanged copy of the head's bias, which PEFT saves with the head's weight."""
    _, head = embedding_and_head_of(source.architecture)
    pieces = (source.pieces or {}).get(f"{head}.bias")
    if not pieces or entry.key not in (f"{PEFT}{head}.bias", f"{PEFT}{head}.base_layer.bias"):
        return False
    return torch.equal(entry.read(), read_whole(pieces).to(entry.dtype))
