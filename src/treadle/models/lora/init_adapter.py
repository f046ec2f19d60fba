"""Reading the PEFT adapter that a run starts from, `lora.init`."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle import hub
from treadle.models.lora import adapters
from treadle.models.lora.adapter_files import PEFT, peft_names, to_peft
from treadle.models.replacements import experts
from treadle.models.stock import stored_names
from treadle.models.weights.adaptation import BaseChange
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import Shape, TensorEntry, read_header
from treadle.models.weights.token_rows import ROWS
from treadle.recipe.sections.model import LoraSettings
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.file_names import ADAPTER_CONFIG

# The keys of `lora` that must describe the adapter, with their names in PEFT.
PEFT_KEYS = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
# With the tensors, these keys of its config decide what an adapter computes.
DIGEST_KEYS = ("init_lora_weights", "loftq_config", "rank_pattern", "alpha_pattern", "trainable_token_indices")
# The values of `init_lora_weights` with which PEFT loads an adapter onto the base as it is.
SAME_BASE = ("true", "false", "gaussian", "orthogonal", "eva", "mica", "nora", "lora_ga")
# PEFT's variants of LoRA that have another forward pass.
VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora", "use_qalora")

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
    def open(cls, settings: LoraSettings) -> Self:
        """Read the adapter's config and header, and check that the recipe describes it."""
        folder = Path(settings.init or "")
        try:
            config = {**json.loads((folder / ADAPTER_CONFIG).read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"lora.init: {folder} has no readable {ADAPTER_CONFIG} ({first_line(error)}). Give the adapter's "
                "own folder, which in a run folder is model/"
            ) from None
        if config.get("peft_type") != "LORA":
            raise InputError(f"lora.init: {folder} is not a LoRA adapter; {MERGE_ADVICE}")
        if variant := next((key for key in VARIANTS if config.get(key)), None):
            raise InputError(f"lora.init: {folder} uses {variant}, which treadle does not compute; {MERGE_ADVICE}")
        needed = {ours: config.get(theirs, False) for ours, theirs in PEFT_KEYS.items()}
        needed["rank"] = max([needed["rank"], *(config.get("rank_pattern") or {}).values()])
        if wrong := [key for key, value in needed.items() if getattr(settings, key) != value]:
            keys = " and ".join(f"lora.{key}: {json.dumps(needed[key])}" for key in wrong)
            raise InputError(f"lora.init: {folder} needs {keys}")
        return cls(folder, settings, config, read_header(folder / "adapter_model.safetensors")[0])

    @functools.cached_property
    def digest(self) -> str:
        """Identify the adapter by what it computes, and not by where it or its base model lies."""
        with (self.folder / "adapter_model.safetensors").open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps([self.config.get(key) or None for key in DIGEST_KEYS], sort_keys=True).encode())
        return digest.hexdigest()

    @property
    def tokens(self) -> set[int]:
        """The tokens whose rows in the embedding or the head it replaces."""
        given = self.config.get("trainable_token_indices") or []
        return {token for tokens in (given.values() if isinstance(given, dict) else [given]) for token in tokens}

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
        if self.settings.quantize:
            raise InputError(f"{problem}, and so cannot be used with lora.quantize. Remove that key, or {MERGE_ADVICE}")
        if stacks or source.pieces is None or self._has_layer_patterns:
            raise InputError(f"{problem}, and treadle cannot repeat that for these layers; {MERGE_ADVICE}")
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
        """Return the adapter's tensors by their names in the model. `shapes` are those of all the trained ones."""
        model = source.architecture
        ties = {path: name for path, name in stored_names(model).items() if name in shapes}
        names = peft_names(model, {name: name for name in shapes} | ties)
        found = {}
        for entry in self.entries:
            name = names.get(entry.key)
            value = self._in_model_form(entry, name, shapes[name], source) if name else None
            if name is None or value is None:
                raise InputError(
                    f"lora.init: {entry.key} has no place here; match lora.targets and lora.modules_to_save to it"
                )
            found[name] = value
        missing = [name for name in shapes if "lora_" in name and name not in found]
        if (
            self._has_layer_patterns
        ):  # EVA leaves out the layers to which it gives no rank. They start as new adapters do.
            kinds = {_kind(name) for name in found}
            missing = [name for name in missing if _kind(name) not in kinds]
        if missing:
            raise InputError(f"lora.init: {self.folder} has no {missing[0]}; match lora.targets to it")
        return found

    def _in_model_form(self, entry: TensorEntry, name: str, shape: Shape, source: SourceModel) -> Tensor | None:
        """Return a stored tensor in the form that the model holds, or None if it does not fit."""
        value = entry.read()
        if name.endswith(ROWS):
            return self._among_rows(value, name.removesuffix(ROWS), source)
        if name.endswith((adapters.A, adapters.B)) and self._has_layer_patterns:
            value = self._at_common_rank(value, entry.key.removeprefix(PEFT))
        if value.shape != to_peft(name, torch.empty(shape, device="meta")).shape:
            return None
        if not name.endswith((experts.A, experts.B)):
            return value
        return None if self._has_layer_patterns else experts.from_peft(name, value, shape[0])

    def _among_rows(self, value: Tensor, module: str, source: SourceModel) -> Tensor | None:
        """Put the adapter's token rows among those that this run trains, which may be more."""
        tokens = self.config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            tokens = next((own for ending, own in tokens.items() if f".{module}".endswith(f".{ending}")), [])
        rows = source.first_rows(module)
        if value.shape != (len(tokens), rows.shape[1]) or not set(tokens) <= set(source.trained_tokens):
            return None
        rows[[source.trained_tokens.index(token) for token in tokens]] = value.float()
        return rows

    @property
    def _has_layer_patterns(self) -> bool:
        """Whether its layers have ranks or alphas of their own, as after EVA."""
        return bool(self.config.get("rank_pattern") or self.config.get("alpha_pattern"))

    def _at_common_rank(self, value: Tensor, name: str) -> Tensor:
        """Pad a matrix to the recipe's rank with zeros, which get no gradient, and fold its layer's scale into B."""
        if name.endswith(adapters.A):
            return F.pad(value, (0, 0, 0, self.settings.rank - len(value)))
        layer = name.removesuffix(adapters.B)
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        own = self.settings.model_copy(update={"rank": value.shape[1], "alpha": next(alphas, self.settings.alpha)})
        return F.pad(value.float() * (own.scale / self.settings.scale), (0, self.settings.rank - own.rank))


def _kind(name: str) -> str:
    """Return a tensor's name without the number of its layer."""
    return re.sub(r"\d+", "", name)
