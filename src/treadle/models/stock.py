"""Building a stock transformers model without its weights, and finding its parts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from treadle import hub
from treadle.models.families.eval_mode import avoid_inference_shortcuts
from treadle.models.families.llama4 import stack_experts
from treadle.models.families.names import PROJECTOR_PATTERN
from treadle.runtime.errors import InputError, first_line

Model = Any  # a transformers PreTrainedModel

HUGE = 2**28  # elements. No buffer has as many


@dataclass(frozen=True)
class ConfigKey:
    """A config as the key of a cache. Two keys are equal if their configs had the same class and values."""

    config: Any = field(compare=False)
    trust_remote_code: bool
    contents: tuple[type, str]

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool) -> Self:
        return cls(config, trust_remote_code, (type(config), repr(config.to_dict())))


class _HugeOnMeta(TorchFunctionMode):
    """Makes huge blank tensors on the meta device. One stack of experts can be more than a machine will allocate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func in (torch.empty, torch.zeros)
            and (on_meta := func(*args, **kwargs | {"device": "meta"})).numel() >= HUGE
        ):
            return on_meta
        return func(*args, **kwargs)


def skeleton(config: Any, trust_remote_code: bool) -> Model:
    """Build the model with its parameters on the meta device. Buffers are real, as no file stores rotary tables."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(parameter)["_is_hf_initialized"] = True  # initialising it would take most of the time, even on meta
        return parameter

    config = hub.without_quantization(config)
    with register_module_parameter_registration_hook(to_meta), _HugeOnMeta():  # type: ignore[arg-type]
        try:
            model = hub.auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model.name: not usable as a causal language model: {first_line(error)}") from None
        except KeyError as error:  # transformers looks an activation or a kind of rope up by its name
            raise InputError(
                f"model.name: its config needs {error}, which transformers does not know. "
                "Check the spelling in config.json and model.config, or upgrade transformers"
            ) from None
        except ImportError as error:
            raise hub.needs_package(error) from None
    apply_family_fixes(model)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA path has no cap
    return model


def apply_family_fixes(model: Model) -> None:
    """Change the modules that a few families cannot train with as they are. Every stock model gets this, once."""
    stack_experts(model)
    avoid_inference_shortcuts(model)


def is_named_by(path: str, endings: Iterable[str]) -> bool:
    """Return whether a module's path ends in any of these whole parts, as PEFT matches its targets."""
    return any(f".{path}".endswith(f".{ending}") for ending in endings)


def language_model_of(model: Model) -> Model:
    """Return the innermost transformers model that holds the embedding."""
    path = next(name for name, module in model.named_modules() if module is model.get_input_embeddings()).split(".")
    holders = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
    return next(module for module in holders if isinstance(module, PreTrainedModel))


def parent_of(model: Model, child: nn.Module) -> Model:
    """Return the module that holds `child` directly."""
    return next((module for module in model.modules() if child in module.children()), model)


def towers_of(model: Model) -> dict[str, nn.Module]:
    """Return the towers by name: the vision and audio encoders and projectors that lie beside the decoder."""
    config = getattr(model, "config", None)
    if not any(getattr(config, f"{kind}_config", None) for kind in ("vision", "audio")):
        return {}
    decoder = language_model_of(model)
    if decoder is model:
        return {}
    beside = _beside_decoder(model, wrapper_of(model))
    return {name: module for name, module in model.named_modules() if module in beside}


def wrapper_of(model: Model) -> Model:
    """Return the module that runs the towers and then the decoder. Llama 4's holds the decoder in a causal model."""
    wrapper = parent_of(model, language_model_of(model))
    while wrapper is not model and not _beside_decoder(model, wrapper):
        wrapper = parent_of(model, wrapper)
    return wrapper


def _beside_decoder(model: Model, holder: nn.Module) -> list[nn.Module]:
    """Return the children of `holder` that have weights, and hold neither the embedding nor the head."""
    ends = {model.get_input_embeddings(), model.get_output_embeddings()}
    return [child for child in holder.children() if [*child.parameters()] and ends.isdisjoint(child.modules())]


def tower_blocks(model: Model) -> list[nn.Module]:
    """Return the repeated layers of all towers."""
    return [block for tower in towers_of(model).values() for block in blocks_of(tower)]


def blocks_of(tower: Model) -> list[nn.Module]:
    """Return the repeated layers of one tower. timm's are grouped in stages."""
    if hasattr(tower, "timm_model"):
        return [block for stage in tower.timm_model.blocks for block in stage.children()]
    return [block for part in tower.modules() if isinstance(part, nn.ModuleList) for block in part]


def tower_weights(model: Model) -> Iterator[tuple[str, nn.Parameter, set[str]]]:
    """Yield each tower weight's name, the weight, and the names of the parts that it belongs to.

    One part is `vision`, `audio` or `projector`. The other is `all vision` or `all audio`, which includes projectors.
    """
    for path, tower in towers_of(model).items():
        modality = "audio" if "audio" in path or not getattr(model.config, "vision_config", None) else "vision"
        for name, weight in tower.named_parameters(path):
            part = "projector" if re.search(PROJECTOR_PATTERN, name) else modality
            yield name, weight, {part, f"all {modality}"}


def with_frozen_towers(model: Model, frozen: tuple[str, ...]) -> Model:
    """Freeze these parts of the model's towers, thaw the others, and return the model."""
    for _, weight, parts in tower_weights(model):
        weight.requires_grad_(parts.isdisjoint(frozen))
    return model


def layers_of(model: Model) -> nn.ModuleList:
    """Return the decoder's layers: the list of modules that holds the most weights."""
    decoder = language_model_of(model) if towers_of(model) else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())


def tied_layers(model: Model) -> list[nn.Module]:
    """Return the layers that share a weight with another, as those with Zamba's one attention block do."""
    layers = list(layers_of(model).children())
    holders = Counter(id(weight) for layer in layers for weight in layer.parameters())
    return [layer for layer in layers if any(holders[id(weight)] > 1 for weight in layer.parameters())]


def shared_by_layers(model: Model) -> set[str]:
    """Return every path of the weights that are tied between modules of the decoder's layers."""
    holders = Counter(id(weight) for part in layers_of(model).modules() for weight in part.parameters(recurse=False))
    return {path for path, weight in model.named_parameters(remove_duplicate=False) if holders[id(weight)] > 1}


def tensors_of(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and persistent buffers, with their paths. A tied weight comes once for each path."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            yield name, tensor


def stored_names(model: Model) -> dict[str, str]:
    """Map each tensor's path to its stored name, which has none of PEFT's wrappers. Tied weights share one name."""
    name_by_id: dict[int, str] = {}
    names = {}
    for path, tensor in tensors_of(model):
        unwrapped = path.replace(".base_layer.", ".").replace(".default.", ".")
        names[path] = name_by_id.setdefault(id(tensor), unwrapped)
    return names


def cast_frozen_weights(model: Model, dtype: torch.dtype) -> None:
    """Cast the matrices that are not trained to the compute dtype. Quantised ones stay bytes."""
    matrices = [weight for weight in model.parameters() if weight.ndim > 1 and weight.is_floating_point()]
    frozen = [weight for weight in matrices if not weight.requires_grad]
    replace_parameters(model, {weight: weight.to(dtype) for weight in frozen if dtype != weight.dtype})


def allocate(
    model: Model,
    device: torch.device,
    weight_device: torch.device,
    borrowed: Mapping[torch.Tensor, torch.Tensor] | None = None,
) -> None:
    """Allocate a skeleton's weights on `weight_device`, and move its buffers to `device`. Either may be `borrowed`."""
    borrowed = borrowed or {}
    memory = {
        weight: borrowed[weight] if weight in borrowed else torch.empty_like(weight, device=weight_device)
        for weight in model.parameters()
    }
    replace_parameters(model, memory)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, borrowed.get(buffer, buffer).to(device))


def replace_parameters(model: Model, new: dict[nn.Parameter, torch.Tensor]) -> None:
    """Give parameters new tensors. They are swapped in place, so that ties and FSDP's references hold."""
    for parameter, tensor in new.items():
        torch.utils.swap_tensors(parameter, nn.Parameter(tensor, parameter.requires_grad))
