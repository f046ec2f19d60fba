"""Loading an adapter with PEFT for inference, also onto a base whose weights are held in 4 bits."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from treadle import hub
from treadle.kernels.four_bit.matmul import layout_of
from treadle.models.lora.adapter_files import nf4_scales_of, spare_keys
from treadle.models.lora.init_adapter import SAME_BASE
from treadle.models.lora.other_classes import check_alpha_pattern, key_mapping, mapped, module_of
from treadle.models.moe import experts_of, packed_kernels_of
from treadle.models.replacements import experts
from treadle.models.stock import Model
from treadle.models.weights.adaptation import Adaptation
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry, read_header
from treadle.models.weights.token_rows import embedding_and_head_of
from treadle.recipe.adapter_config import read_adapter_config
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import import_bitsandbytes
from treadle.runtime.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS

UNPLACED = "unexpected adapter keys: "  # in a warning of PEFT's


def base_under(source: SourceModel, folder: Path) -> SourceModel:
    """Return the model as the base of the adapter in `folder`: in 4 bits as in its training, or as it is stored."""
    config = read_adapter_config(folder)
    changes_base = str(config.get("init_lora_weights", True)).lower() not in SAME_BASE
    if config["peft_type"] != "LORA" or changes_base:  # PEFT then needs the weights as plain tensors
        return source
    quantize = (folder / hub.QUANTISED).is_file()
    base = FrozenBase(quantize, tuple(config.get("modules_to_save") or ()), bool(config.get("use_dora")))
    return source.adapted(Adaptation(nf4_scales=nf4_scales_of(folder))).prepared((), base, source.frozen)


def with_peft_adapter(model: Model, folder: Path) -> Model:
    """Return the model with the adapter in `folder` loaded onto it."""
    import_bitsandbytes()
    from peft import PeftConfig, PeftModel

    with _explaining_peft(folder):
        config = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise InputError(f"{folder} is a learned prompt, and only adapters of layers are supported")
    entries = read_header(folder / ADAPTER_WEIGHTS)[0]
    mapping = key_mapping(model, (entry.key for entry in entries))
    check_alpha_pattern(config.to_dict(), mapping, folder)
    _resize_as_in_training(model, entries, mapping)
    spare = spare_keys(model, {mapped(entry.key, mapping) for entry in entries})
    with (
        _adapting_packed_stacks(model),
        experts.stock_layouts_for_peft(model),
        _refusing_unplaced_tensors(folder, spare),
        _explaining_peft(folder),
    ):
        return PeftModel.from_pretrained(model, str(folder), key_mapping=mapping).get_base_model()


def _resize_as_in_training(model: Model, entries: list[TensorEntry], mapping: dict[str, str]) -> None:
    """Give the embedding and the head as many rows as the adapter's copies of them have, which PEFT insists on."""
    ends = embedding_and_head_of(model)
    copies = [entry for entry in entries if entry.key.endswith(".weight") and ".lora_" not in entry.key]
    rows = next((entry.shape[0] for entry in copies if module_of(mapped(entry.key, mapping)) in ends), None)
    if rows and rows != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


@contextmanager
def _explaining_peft(folder: Path) -> Iterator[None]:
    """Turn PEFT's refusal of an adapter into an `InputError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise InputError(f"PEFT cannot follow {folder / ADAPTER_CONFIG}: {first_line(error)}") from None
    except RuntimeError as error:
        if not (mismatch := re.search(r"size mismatch for .*", str(error))):
            raise
        raise InputError(f"{folder} does not fit its base model or its own config: {mismatch[0]}") from None


@contextmanager
def _refusing_unplaced_tensors(folder: Path, spare: set[str]) -> Iterator[None]:
    """Refuse a tensor that PEFT has no place for, unless it is `spare`. PEFT only warns, and answers without it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*{UNPLACED}")
        yield
    for warning in caught:
        _, is_about_keys, listed = str(warning.message).partition(UNPLACED)
        keys = re.findall(r"'([^']+)'", listed.partition("]")[0])
        if unplaced := next((key for key in keys if key not in spare), None):
            raise InputError(f"{folder} does not fit its base model, which has no place for {unplaced}")
        if not is_about_keys:
            warnings.warn(warning.message, stacklevel=1)


@contextmanager
def _adapting_packed_stacks(model: Model) -> Iterator[None]:
    """Let PEFT load adapters for packed stacks of experts, and then move those onto the stacks' own forward pass.

    PEFT would add an adapter to its whole stack. Meanwhile it sees matrices of the stock shape, which take no memory.
    """
    stacks = {path: stack for path, stack in experts_of(model).items() if packed_kernels_of(stack)}
    packed = {}
    for stack in stacks.values():
        for name, kernel in packed_kernels_of(stack).items():
            packed[stack, name] = weight = getattr(stack, name)
            blank = weight.new_zeros((), dtype=torch.float32).expand(*weight.shape[:2], layout_of(kernel).inputs)
            setattr(stack, name, nn.Parameter(blank.mT if stack.is_transposed else blank, requires_grad=False))
    yield
    for (stack, name), weight in packed.items():
        setattr(stack, name, weight)
    for path, stack in stacks.items():
        wrapper = model.get_submodule(path)
        while wrapper is not stack:  # PEFT wraps a stack once for each matrix
            _take_over(wrapper, stack)
            wrapper = wrapper.base_layer
        model.set_submodule(path, stack)


def _take_over(wrapper: Any, stack: Any) -> None:
    """Give the stack the adapter of one of PEFT's wrappers, with its scale folded into B."""
    stack.lora_scale = 1
    a = wrapper.lora_A.default.weight
    b = wrapper.lora_B.default.weight * wrapper.scaling["default"]
    for half, stored in ((experts.A, a), (experts.B, b)):
        values = experts.from_peft(half, stored.detach(), stack.num_experts).contiguous()
        stack.register_parameter(wrapper.parameter_name + half, nn.Parameter(values, requires_grad=False))
