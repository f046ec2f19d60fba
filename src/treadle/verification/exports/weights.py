"""The check that each of an export's tensors is the trained one, within the rounding of its type."""

from collections import Counter
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from treadle import hub
from treadle.models.stock import Model, apply_family_fixes
from treadle.verification.differences import Check
from treadle.verification.exports.export import Export

# The relative error, as a root mean square, of rounding normally distributed values to a type.
FLOAT_ROUNDING = {"F32": 2e-6, "F16": 2.1e-4, "BF16": 1.7e-3}
FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
WORST_CASE = 3  # times that error, which bounds it for any values: a float's half step, or a block with one outlier
UNRELATED = 0.8  # no type may lose more. Rows in another order differ by about 1.4
SMALLEST_SIZE = 1e-3  # of a tensor's values. Below it, f16 and the f16 scales of quantised blocks lose digits
PROJECTIONS = 8


def block_rounding(bits: float) -> float:
    """Return the usual relative error of a block quantisation with so many bits for each weight, scales included."""
    return 2 * 2**-bits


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
    """Return a check that passes if every tensor is within its type's limit."""
    wrong = [tensor for tensor in errors if tensor.error > tensor.limit]
    if not wrong:
        worst = max(errors, key=lambda tensor: tensor.error / tensor.limit)
        nearest = f"nearest to its limit is {worst.name}, {worst.kind}, at {worst.error:.1e} of {worst.limit:.1e}"
        return Check("weights", "pass", f"{len(errors)} tensors are the trained ones within rounding; {nearest}")
    first = wrong[0]
    gap = (
        f" is off by {first.error:.1e}, where {first.kind} allows {first.limit:.1e}" if first.error < torch.inf else ""
    )
    cause = first.cause or "it is from another step or model, or has been changed"
    return Check("weights", "fail", f"{len(wrong)} of {len(errors)} tensors differ. {first.name}{gap}: {cause}")


@torch.no_grad()
def projections_of(model: Model) -> dict[str, Tensor]:
    """Return each weight times a few fixed random vectors, which keeps relative errors and takes little memory."""
    apply_family_fixes(model)
    projections = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        projections[name] = weight.detach().float().clone() if weight.ndim < 2 else weight.float() @ _vectors(weight)
    return projections


def _vectors(weight: Tensor) -> Tensor:
    inputs = weight.shape[-1]
    return torch.randn(inputs, PROJECTIONS, generator=torch.Generator().manual_seed(0)) / inputs**0.5


def loaded_errors(export: Export, loaded: dict[str, Tensor], reference: Model) -> list[TensorError]:
    """Compare the projections of the weights that stock transformers has loaded with those of the reference."""
    kind, rounding = _stored_kind(export)
    errors = []
    for name, expected in projections_of(reference).items():
        if name in loaded:
            error = relative_error(loaded[name], expected)
            cause = "" if loaded[name].shape == expected.shape else "it has another shape"
        else:
            error = torch.inf
            cause = "it is missing"
        errors.append(TensorError(name, name, kind, rounding, error, cause, expected.numel()))
    return errors


def _stored_kind(export: Export) -> tuple[str, float]:
    """Return the coarsest type in the export's files, and its rounding."""
    if (export.folder / hub.QUANTISED).is_file():  # stock PEFT gets the base without the NF4 rounding of training
        return "a base that is not in NF4", block_rounding(4.5)
    kinds = {"F32"}
    for file in export.folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            kinds.update(tensors.get_slice(key).get_dtype() for key in tensors.keys())  # noqa: SIM118
    kind = max(kinds & FLOAT_ROUNDING.keys(), key=FLOAT_ROUNDING.__getitem__)
    return kind, FLOAT_ROUNDING[kind]
