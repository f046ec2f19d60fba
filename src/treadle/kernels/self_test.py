"""The self-test: before a back end is used, it is compared with its reference on the run's own device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.runtime.errors import first_line

Function = Callable[..., Tensor | Sequence[Tensor]]


def disagreement(
    backend: Function,
    reference: Function,
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    limit: float | None = None,
    backward: bool = True,
) -> str | None:
    """Compare outputs, and gradients too if `backward`. Return what went wrong, or None if the two agree.

    Both functions get the same random inputs of these shapes, and the reference gets them in fp32. `limit` is the
    largest relative error allowed.
    """
    limit = limit or (1e-4 if dtype == torch.float32 else 0.02)

    @torch.inference_mode(False)  # which also turns gradients on
    def results(function: Function, input_dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype).to(device, input_dtype)

        inputs = [random(shape).requires_grad_(backward) for shape in shapes]
        returned = function(*inputs)
        outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        grad_outputs = [random(output.shape).to(output.dtype) for output in outputs]
        values = [output.detach().clone() for output in outputs]
        if not backward:
            return values
        return [*values, *torch.autograd.grad(outputs, inputs, grad_outputs)]

    try:
        pairs = zip(results(backend, dtype), results(reference, torch.float32), strict=True)
        agrees = all((actual - expected).norm() <= limit * expected.norm() for actual, expected in pairs)
    except Exception as error:  # each compiler and library has errors of its own
        return f"it fails its self-test: {first_line(error)}"
    return None if agrees else "it differs from the reference in its self-test"
