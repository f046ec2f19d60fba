"""Newton-Schulz: each round maps a matrix's singular values s to a s + b s^3 + c s^5, which takes them all near 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.kernels import symmetric

Rounds = tuple[tuple[float, float, float], ...]

# Each schedule's rounds, and the margin on the norm that the matrix is first divided by.
SCHEDULES: dict[str, tuple[Rounds, float]] = {
    "tuned": (
        (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
        1.0,
    ),
    "polar": (
        (
            (8.156554524902461, -22.48329292557795, 15.878769915207462),
            (4.042929935166739, -2.808917465908714, 0.5000178451051316),
            (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
            (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
            (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
        ),
        1.02,
    ),
    "classic": (((3.4445, -4.7750, 2.0315),) * 5, 1.0),
}


@dataclass(frozen=True)
class Iteration:
    rounds: Rounds
    margin: float
    dtype: torch.dtype  # of what comes in and goes out, and so of what ranks send each other
    gram_dtype: torch.dtype | None  # None: no Gram iteration
    kernel: str

    @classmethod
    def of(
        cls,
        coefficients: str | Sequence[Sequence[float]],
        dtype: torch.dtype,
        device: torch.device,
        gram: bool = True,
        kernel: str = "auto",
    ) -> Self:
        if not isinstance(coefficients, str):
            rounds = tuple((float(a), float(b), float(c)) for a, b, c in coefficients)
            margin = 1.0
        elif coefficients in SCHEDULES:
            rounds, margin = SCHEDULES[coefficients]
        else:
            raise ValueError(f"coefficients: {coefficients} is not one of {', '.join(SCHEDULES)}")
        # The Gram matrix squares the condition number, which takes more digits than bf16 has. A CPU's fp16 is slow.
        finer = dtype if dtype != torch.bfloat16 else None if device.type == "cpu" else torch.float16
        return cls(rounds, margin, dtype, finer if gram else None, symmetric.choose_backend(kernel, device, dtype))

    def cost(self, rows: int, columns: int) -> int:
        """FLOPs with whole products. The same for every dtype and device, so that all ranks plan alike."""
        m, n = sorted((rows, columns))
        return 8 * m * m * n + 28 * m**3 if self._wide(m, n) else 20 * m * m * n + 10 * m**3

    def __call__(self, batch: Tensor) -> Tensor:
        """[count, rows, columns] with rows <= columns. Zero gives zero."""
        exact = torch.promote_types(batch.dtype, torch.float32)
        # Row by row first: on a CPU one fp32 sum over millions of squares is off in the fourth digit.
        norms = torch.linalg.vector_norm(batch, dim=2, keepdim=True, dtype=exact).norm(dim=1, keepdim=True)
        gram = self.gram_dtype if self._wide(*batch.shape[1:]) else None
        x = torch.div(batch, self.margin * norms + 1e-7, out=torch.empty_like(batch, dtype=gram or self.dtype))
        if not gram:
            return self._plain(x)
        for rounds in filter(None, (self.rounds[:2], self.rounds[2:5], *zip(self.rounds[5:]))):
            x = self._gram(x, rounds)  # starting afresh, before rounding's negative eigenvalues have grown
        return x.to(self.dtype)

    def _wide(self, m: int, n: int) -> bool:
        return self.gram_dtype is not None and n > 1.5 * m

    def _plain(self, x: Tensor) -> Tensor:
        product = symmetric.ENTRIES[self.kernel]
        for a, b, c in self.rounds:
            square = product(x, x.mT)
            x = torch.baddbmm(x, product(square, square, square, b, c), x, beta=a)
        return x

    def _gram(self, x: Tensor, rounds: Rounds) -> Tensor:
        """The same rounds on the small square R = X X^T (Dao-AILab). All its polynomials commute, and are symmetric."""
        product = symmetric.ENTRIES[self.kernel]
        r = product(x, x.mT)
        q = None
        for number, (a, b, c) in enumerate(rounds, 1):
            z = product(r, r, r, b, c)  # a round multiplies X by P = a I + Z
            if q is None:
                q = z.clone()
                q.diagonal(dim1=1, dim2=2).add_(a)
            else:
                q = product(q, z, q, a)
            if number < len(rounds):
                half = product(r, z, r, a)
                r = product(z, half, half, a)  # P R P
        assert q is not None
        return torch.bmm(q, x)
