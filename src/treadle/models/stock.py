"""Building a stock transformers model without its weights, and finding its parts."""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from treadle import hub
from treadle.runtime.errors import InputError, first_line

PROJECTOR = re.compile(r"merger|connector|projector|audio_tower\.proj")

Model = Any  # a transformers PreTrainedModel


def skeleton(config: Any, trust_remote_code: bool) -> Model:
    """Parameters on the meta device, but real buffers: checkpoints do not store the rotary tables."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(parameter)["_is_hf_initialized"] = True  # to draw values for it would be most of the time, even on meta
        return parameter

    config = copy.deepcopy(config)
    if fp8_block(config):
        del config.quantization_config  # its weights are widened as they are read
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            model = hub.auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model.name: not usable as a causal language model: {first_line(error)}") from None
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA path has no cap
    return model


def fp8_block(config: Any) -> tuple[int, ...] | None:
    """The size of the blocks that share a scale, if the weights are stored in fp8. No other quantisation is read."""
    if not (given := getattr(config, "quantization_config", None)):
        return None
    given = given if isinstance(given, dict) else given.to_dict()
    if given.get("quant_method") != "fp8" or not given.get("weight_block_size"):
        raise InputError("model.name: its weights are quantised, and not as fp8 in blocks; name the unquantised model")
    return tuple(given["weight_block_size"])


def language_model_of(model: Model) -> Model:
    """The innermost transformers model that holds the embedding."""
    path = next(name for name, module in model.named_modules() if module is model.get_input_embeddings()).split(".")
    holders = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
    return next(module for module in holders if isinstance(module, PreTrainedModel))


def parent_of(model: Model, child: nn.Module) -> Model:
    return next((module for module in model.modules() if child in module.children()), model)


def towers_of(model: Model) -> dict[str, nn.Module]:
    """By name, all that lies beside the decoder in a model that takes media."""
    config = getattr(model, "config", None)
    if not any(getattr(config, f"{kind}_config", None) for kind in ("vision", "audio")):
        return {}
    if (decoder := language_model_of(model)) is model:
        return {}
    beside = set(parent_of(model, decoder).children()) - {decoder, model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if module in beside and [*module.parameters()]}


def tower_blocks(model: Model) -> list[nn.Module]:
    parts = (part for tower in towers_of(model).values() for part in tower.modules())
    return [block for part in parts if isinstance(part, nn.ModuleList) for block in part]


def tower_weights(model: Model) -> Iterator[tuple[str, nn.Parameter, set[str]]]:
    """Each with the parts that freeze it: `vision` or `audio`, or else `projector`, or all that is for one sense."""
    for path, tower in towers_of(model).items():
        for name, weight in tower.named_parameters(path):
            sense = "audio" if "audio" in path else "vision"
            yield name, weight, {"projector" if PROJECTOR.search(name) else sense, f"all {sense}"}


def layers_of(model: Model) -> nn.ModuleList:
    """The decoder's blocks: the list of modules that holds the most weights."""
    lists = [
        module
        for module in (language_model_of(model) if towers_of(model) else model).modules()
        if isinstance(module, nn.ModuleList)
    ]
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())


def tensors_of(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and stored buffers. A tied weight comes once for each of its names."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            yield name, tensor


def stored_names(model: Model) -> dict[str, str]:
    """The name under which each tensor is stored: without PEFT's wrappers, and one for all names of a tied weight."""
    first: dict[int, str] = {}
    return {
        path: first.setdefault(id(tensor), path.replace(".base_layer.", ".").replace(".default.", "."))
        for path, tensor in tensors_of(model)
    }


@contextmanager
def intercepting(module: nn.Module, answer: Tensor) -> Iterator[list[Tensor]]:
    """Collect the module's inputs and give this answer, in place of running it."""
    inputs: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        inputs.append(hidden)
        return answer

    own = {name: value for name, value in vars(module).items() if name == "forward"}
    vars(module)["forward"] = forward
    try:
        yield inputs
    finally:
        del vars(module)["forward"]
        vars(module).update(own)


def twin(module: nn.Module, **attributes: Any) -> Any:
    """The same class and settings, with some weights or children replaced."""
    other = object.__new__(type(module))  # FSDP's classes cannot be copied in the usual way
    vars(other).update(vars(module) | attributes)
    vars(other).pop("forward", None)
    return other


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(forward, ...)` in place of `forward(...)`. Unlike a wrapping module, this changes no names."""
    vars(module)["forward"] = functools.partial(wrapper, module.forward)


def lower_frozen(model: Model, dtype: torch.dtype) -> None:
    """Matrices that are not trained are held in the compute dtype."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad and weight.ndim > 1]
    replace_parameters(model, {weight: weight.to(dtype) for weight in frozen if dtype != weight.dtype})


def allocate(
    model: Model, device: torch.device, home: torch.device, given: Mapping[torch.Tensor, torch.Tensor] | None = None
) -> None:
    """Give a skeleton's weights memory on `home`, unless it is `given`, and move its buffers to `device`."""
    given = given or {}
    replace_parameters(
        model, {w: given[w] if w in given else torch.empty_like(w, device=home) for w in model.parameters()}
    )
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def replace_parameters(model: Model, new: dict[nn.Parameter, torch.Tensor]) -> None:
    """Swaps in place, so that ties, and FSDP's references, hold."""
    for parameter, tensor in new.items():
        torch.utils.swap_tensors(parameter, nn.Parameter(tensor, parameter.requires_grad))
