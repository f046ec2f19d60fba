"""A miniature whose base is held in 4 bits, beside the decoded copy that stock code computes with."""

import importlib.util
from pathlib import Path

import torch
from torch import Tensor

from treadle.models.probe import ModelTraits
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes, require
from treadle.verification import oracle


def can_quantise(model: ModelSettings, lora: LoraSettings, traits: ModelTraits, sizes: MeshSizes) -> bool:
    """Return whether `lora.quantize` can stand for the user's 4 bits in a shrunk model, whose rows are shorter."""
    if lora.quantize:
        require("bitsandbytes", "lora.quantize")
    elif lora.dora or lora.modules_to_save or not importlib.util.find_spec("bitsandbytes"):
        return False
    try:
        source = SourceModel.from_config(model).prepared((), FrozenBase(quantize=True))
        check_fit(source.architecture, traits, sizes, source.packed)
    except InputError:
        return False
    return True


def write_decoded_copy(model: ModelSettings, lora: LoraSettings, plain: Path) -> int:
    """Write the copy of a model that `oracle.load` prefers, and return how many weights training holds in 4 bits.

    `plain` has the model's weights as plain tensors. Those that `lora.quantize` applies to are rounded here.
    """
    source = SourceModel.open(model).prepared((), FrozenBase.of(lora))
    stock = oracle.load(plain, plain, model.trust_remote_code)
    for name, packed in source.packed.items():
        if not packed.stored_as:
            weight = stock.get_parameter(name).data
            _round_to_nf4(weight.mT if packed.transposed else weight)
    stock.save_pretrained(Path(model.name) / oracle.DECODED)
    return len(source.packed)


def _round_to_nf4(rows: Tensor) -> None:
    """Round rows in place as bitsandbytes does, but with scales in fp16."""
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(rows.contiguous(), blocksize=64, quant_type="nf4")
    state.absmax = state.absmax.half().float()
    with torch.compiler.set_stance("force_eager"):  # it would compile its decoder for each shape
        rows.copy_(dequantize_4bit(codes, state))
