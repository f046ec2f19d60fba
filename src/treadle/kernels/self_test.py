"""An entry is tried against its reference on the run's own device, forward and backward, before it is trusted."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.runtime.errors import first_line

Function = Callable[..., Tensor | Sequence[Tensor]]


def disagreement(
    entry: Function,
    reference: Function,
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    limit: float | None = None,
    backward: bool = True,
) -> str | None:
    """Both get the same random tensors of these shapes, and the reference gets them in fp32."""
    limit = limit or (1e-4 if dtype == torch.float32 else 0.02)

    @torch.inference_mode(False)  # which also turns gradients on
    def results(function: Function, kind: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def noise(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype).to(device, kind)

        leaves = [noise(shape).requires_grad_(backward) for shape in shapes]
        outputs = [found] if isinstance(found := function(*leaves), Tensor) else list(found)
        outers = [noise(output.shape).to(output.dtype) for output in outputs]
        kept = [output.detach().clone() for output in outputs]
        return [*kept, *torch.autograd.grad(outputs, leaves, outers)] if backward else kept

    try:
        pairs = zip(results(entry, dtype), results(reference, torch.float32), strict=True)
        agrees = all((found - expected).norm() <= limit * expected.norm() for found, expected in pairs)
    except Exception as error:  # each compiler and library has errors of its own
        return f"it fails a trial: {first_line(error)}"
    return None if agrees else "it differs from the reference in a trial"
