"""How far two results are apart, and whether that counts as equal."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.verification.oracle import StepResult

LOSS, GRADIENT = 1e-5, 1e-4  # the largest relative differences that count as equal in fp32
BF16_LOSS, BF16_GRADIENT = 0.01, 0.1  # and between bf16 and fp32
Differences = dict[str, tuple[float, float]]  # what was compared: the difference and its limit


@dataclass(frozen=True)
class Check:
    """The result of one check, as `treadle verify --json` prints it."""

    name: str
    status: str  # pass, fail or skipped
    detail: str

    def __str__(self) -> str:
        """Return its line in the table."""
        return f"{self.status:<8}{self.name:<11} {self.detail}"


def rounding_of(weight: Tensor) -> float:
    """Return the size below which an update, a difference of fp32 weights, is lost in their rounding."""
    return weight.float().norm().item() * torch.finfo().eps / GRADIENT


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, over that of `expected`."""
    return ((found - expected).norm() / expected.norm()).item()


def compared(found: StepResult, expected: StepResult) -> Differences:
    """Return the relative differences of two steps' losses, gradient norms and least alike gradients."""
    worst, name = worst_of(found.grads, expected.grads)
    return {
        "loss": (abs(found.loss - expected.loss) / (abs(expected.loss) or 1), LOSS),
        "gradient norm": (abs(found.grad_norm / expected.grad_norm - 1), GRADIENT),
        "worst gradient" + ("" if worst <= GRADIENT else f" ({name})"): (worst, GRADIENT),
    }


def worst_of(
    found: dict[str, Tensor], expected: dict[str, Tensor], floors: dict[str, float] | None = None
) -> tuple[float, str]:
    """Return the largest of `differences_of`, and its tensor's name."""
    return max((difference, name) for name, difference in differences_of(found, expected, floors).items())


def differences_of(
    found: dict[str, Tensor], expected: dict[str, Tensor], floors: dict[str, float] | None = None
) -> dict[str, float]:
    """Return each tensor's relative difference. One that is zero but for rounding is measured against the rest."""
    norms = {name: tensor.detach().float().norm().item() for name, tensor in expected.items()}
    floor = 1e-3 * max(norms.values()) or 1.0
    differences = {}
    for name in found.keys() | expected.keys():
        gap = (found.get(name, torch.zeros(())) - expected.get(name, torch.zeros(()))).detach().float().norm()
        scale = max(norms.get(name, 0), floor, (floors or {}).get(name, 0))
        differences[name] = (gap / scale).nan_to_num(float("inf")).item()
    return differences


def check_limits(name: str, what: str, differences: Differences) -> Check:
    """Return a check that passes if every difference is within its limit."""
    figures = []
    for key, (value, limit) in differences.items():
        over = "" if value <= limit else f" (over {limit:g})"
        figures.append(f"{key} {value:.1e}{over}")
    passed = all(value <= limit for value, limit in differences.values())
    return Check(name, "pass" if passed else "fail", f"{what}: {', '.join(figures)}")
