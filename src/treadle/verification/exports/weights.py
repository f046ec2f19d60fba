"""The check that each of an export's tensors is the trained one, within the rounding of its type."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from safetensors import safe_open
from torch import Tensor

from treadle import hub
from treadle.models.stock import Model, apply_family_fixes
from treadle.verification.differences import Check
from treadle.verification.exports.export import Export
from treadle.verification.exports.reference import WeightReader
from treadle.verification.exports.update_share import UpdateShare, update_share

# The relative error, as a root mean square, of rounding normally distributed values to a type.
FLOAT_ROUNDING = {"F32": 2e-6, "F16": 2.1e-4, "BF16": 1.7e-3}
FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
WORST_CASE = 3  # times that error, which bounds it for any values: a float's half step, or a block with one outlier
UNRELATED = 0.8  # no type may lose more. Rows in another order differ by about 1.4
SMALLEST_SIZE = 1e-3  # of a tensor's values. Below it, f16 and the f16 scales of quantised blocks lose digits
PROJECTIONS = 8
LEAST_UPDATE = 0.25  # the share of the run's update that an export must hold


def block_rounding(bits: float) -> float:
    """Return the usual relative error of a block quantisation with so many bits for each weight, scales included."""
    return 2 * 2**-bits


NF4_ROUNDING = block_rounding(4.5)


@dataclass(frozen=True)
class TensorError:
    """How far one of an export's tensors is from the trained one."""

    name: str  # in the export
    parameter: str  # in the transformers model
    kind: str  # its type, such as F16 or Q4_K
    rounding: float  # that type's usual relative error
    error: float
    cause: str = ""  # if the error shows one
    size: int = 0  # its number of values
    update: UpdateShare = field(default_factory=UpdateShare)

    @property
    def limit(self) -> float:
        return min(WORST_CASE * self.rounding, UNRELATED)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`, or infinity for another shape or a NaN."""
    if found.shape != expected.shape:
        return torch.inf
    scale = expected.norm().clamp(min=SMALLEST_SIZE * expected.numel() ** 0.5)
    return ((found - expected).norm() / scale).nan_to_num(torch.inf, torch.inf).item()


def main_kind(errors: list[TensorError]) -> str:
    """Return the types that hold the weights, the commonest first, without those of a few small tensors."""
    sizes: Counter[str] = Counter()
    for tensor in errors:
        sizes[tensor.kind] += tensor.size
    return " + ".join(kind for kind, size in sizes.most_common() if size > 0.02 * sizes.total())


def check_weights(errors: list[TensorError]) -> Check:
    """Return a check that passes if every tensor is within its type's limit, and together they hold the update."""
    if wrong := [tensor for tensor in errors if tensor.error > tensor.limit]:
        return Check("weights", "fail", _difference(wrong, len(errors)))
    update = sum((tensor.update for tensor in errors), UpdateShare())
    if update.is_below(LEAST_UPDATE):
        held = max(0.0, update.held / update.whole)
        detail = (
            f"it holds only {held:.0%} of the run's update. Either it is of the source model or an early step, or "
            f"{main_kind(errors)} is too coarse for so small an update; then export it in 32 bits, or as an adapter"
        )
        return Check("weights", "fail", detail)

    worst = max(errors, key=lambda tensor: tensor.error / tensor.limit)
    parts = [f"{len(errors)} tensors are the trained ones within rounding"]
    if update.share is not None:
        parts.append(f"they hold {update.share:.0%} of the run's update")
    elif update.whole:
        parts.append("the run's update is too small to be seen through it")
    parts.append(f"nearest to its limit is {worst.name}, {worst.kind}, at {worst.error:.1e} of {worst.limit:.1e}")
    return Check("weights", "pass", "; ".join(parts))


def _difference(wrong: list[TensorError], total: int) -> str:
    first = wrong[0]
    gap = (
        f" is off by {first.error:.1e}, where {first.kind} allows {first.limit:.1e}" if first.error < torch.inf else ""
    )
    cause = first.cause or "it is from another step or model, or has been changed"
    return f"{len(wrong)} of {total} tensors differ. {first.name}{gap}: {cause}"


@torch.no_grad()
def projections_of(model: Model) -> dict[str, Tensor]:
    """Return each weight times a few fixed random vectors, which keeps relative errors and takes little memory."""
    apply_family_fixes(model)
    return {name: _projected(weight) for name, weight in model.named_parameters(remove_duplicate=False)}


def _projected(weight: Tensor) -> Tensor:
    if weight.ndim < 2:
        return weight.detach().float().clone()
    inputs = weight.shape[-1]
    vectors = torch.randn(inputs, PROJECTIONS, generator=torch.Generator().manual_seed(0)) / inputs**0.5
    return weight.float() @ vectors


def loaded_errors(export: Export, loaded: dict[str, Tensor], weights: WeightReader) -> list[TensorError]:
    """Compare the projections of the weights that stock transformers has loaded with those of the trained ones."""
    kind = _stored_kind(export)
    rounding = FLOAT_ROUNDING[kind]
    swaps_base = is_on_unquantised_base(export)
    if swaps_base and weights.source.adaptation.base_change:  # what was rounded is not the base that PEFT loads
        swaps_base = False
        rounding = NF4_ROUNDING
    errors = []
    for name, _ in weights.skeleton.named_parameters(remove_duplicate=False):
        expected = _projected(weights.trained(name))
        start = _projected(weights.start(name))
        if swaps_base:
            stored = _projected(weights.stored(name))
            expected = stored + (expected - start)
            start = stored
        found = loaded.get(name)
        if found is None or found.shape != expected.shape:
            cause = "it is missing" if found is None else "it has another shape"
            errors.append(TensorError(name, name, kind, rounding, torch.inf, cause))
            continue
        update = update_share(found, expected, start, rounding)
        error = relative_error(found, expected)
        errors.append(TensorError(name, name, kind, rounding, error, size=expected.numel(), update=update))
    return errors


def is_on_unquantised_base(export: Export) -> bool:
    """Return whether it is QLoRA's adapter, which stock PEFT puts on a base without the NF4 rounding of training."""
    return (export.folder / hub.QUANTISED).is_file()


def _stored_kind(export: Export) -> str:
    """Return the coarsest type in the export's files."""
    kinds = {"F32"}
    for file in export.folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            kinds.update(tensors.get_slice(key).get_dtype() for key in tensors.keys())  # noqa: SIM118
    return max(kinds & FLOAT_ROUNDING.keys(), key=FLOAT_ROUNDING.__getitem__)
