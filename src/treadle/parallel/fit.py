"""Checks that a parallel layout suits the model, before any weight is read."""

from collections.abc import Callable, Iterable, Mapping

from torch import nn

from treadle.models.families.names import REUSES_KV
from treadle.models.moe import experts_of
from treadle.models.probe import ModelTraits
from treadle.models.stock import Model, layers_of, tied_layers
from treadle.models.weights.four_bit.selection import PackedWeight
from treadle.parallel import pipeline, tensor
from treadle.parallel.mesh import MeshSizes
from treadle.runtime.errors import InputError


def check_fit(
    model: Model, traits: ModelTraits, sizes: MeshSizes, packed: Mapping[str, PackedWeight] | None = None
) -> None:
    """Raise InputError if the model cannot be split this way. The message lists the sizes that would work.

    `packed` has the weights that are held in 4 bits, whose blocks cannot be cut.
    """

    def require(key: str, fits: Callable[[int], bool], reason: str) -> None:
        size = getattr(sizes, key)
        if not fits(size):
            valid = ", ".join(str(other) for other in range(1, 65) if other == 1 or fits(other))
            raise InputError(f"parallel.{key}: {size} does not fit this model: {reason}. These do: {valid}")

    def divides(counts: Iterable[int]) -> Callable[[int], bool]:
        return lambda size: bool(counts) and all(count % size == 0 for count in counts)

    experts = {stack.num_experts for stack in experts_of(model).values()}
    # FSDP reduces the gradients that exist, in order. Ranks whose idle experts differ would mix them up.
    if any(isinstance(part, nn.ModuleList) and "expert" in name for name, part in layers_of(model).named_modules()):
        for key in ("replicate", "shard", "sequence"):
            require(key, lambda size: size == 1, "its experts are separate modules, and not one stack")
    if sizes.tensor > 1:
        widths = tensor.must_divide(model)
        if widths and experts:
            widths["experts"] = min(experts)
        for path in tensor.row_wise_layers(model):
            if packed and (weight := packed.get(f"{path}.weight")):
                widths[f"4-bit blocks in a row of {path.rpartition('.')[2]}"] = weight.layout.blocks
        uneven = [f"its {name} ({width})" for name, width in widths.items() if width % sizes.tensor]
        reason = f"it must divide {', '.join(uneven)}" if widths else "it has no tensor-parallel plan"
        require("tensor", divides(widths.values()), reason)
    if sizes.expert > 1:
        per_rank = {count // sizes.tensor for count in experts}
        reason = (
            f"it must divide its {min(per_rank)} experts{_per_tensor_rank(sizes)}"
            if per_rank
            else "it has no stacked experts"
        )
        require("expert", divides(per_rank), reason)
    if sizes.sequence > 1:
        require("sequence", lambda _: not traits.unpackable, f"its samples cannot be split, since {traits.unpackable}")
        head_shards = sizes.tensor if tensor.splits_heads(model) else 1
        heads = {call.heads // head_shards for call in traits.calls}
        require(
            "sequence",
            lambda size: not heads or divides(heads)(size),
            f"it must divide its {min(heads, default=0)} attention heads{_per_tensor_rank(sizes)}",
        )
    if sizes.pipeline > 1:
        shares_kv = any(getattr(module, REUSES_KV, False) for module in layers_of(model).modules())
        require("pipeline", lambda _: not shares_kv, "its later layers reuse the keys and values of earlier ones")
        require("pipeline", lambda _: not tied_layers(model), "some of its layers share their weights")
        require(
            "pipeline",
            lambda _: traits.plain_layers and pipeline.splittable(model),
            "it is not just an embedding, layers and a norm",
        )
        count = len(layers_of(model))
        require("pipeline", lambda size: size <= count, f"it has {count} layers")


def _per_tensor_rank(sizes: MeshSizes) -> str:
    return " on each tensor-parallel rank" if sizes.tensor > 1 else ""
