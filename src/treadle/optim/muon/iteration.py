"""The Newton-Schulz iteration, which orthogonalises Muon's update.

A round with the coefficients (a, b, c) maps the matrix X, and so each of its singular values s, as follows:

    X -> a X + (b R + c R^2) X,    where R = X X^T
    s -> a s + b s^3 + c s^5

X is first divided by its Frobenius norm. A few rounds then take all singular values near 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.kernels import symmetric

Rounds = tuple[tuple[float, float, float], ...]

# Each schedule's coefficients, and the safety factor on the norm that the matrix is first divided by.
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
class NewtonSchulz:
    """A configured Newton-Schulz iteration. Call it on a batch of matrices."""

    rounds: Rounds
    margin: float
    dtype: torch.dtype  # of the input and output, and so of what the ranks send each other
    gram_dtype: torch.dtype | None  # of the Gram iteration, or None to do without it
    kernel: str  # the back end of the symmetric slot

    @classmethod
    def of(
        cls,
        coefficients: str | Sequence[Sequence[float]],
        dtype: torch.dtype,
        device: torch.device,
        gram: bool = True,
        kernel: str = "auto",
    ) -> Self:
        """Build the iteration from a schedule's name, or from a list of (a, b, c)."""
        if not isinstance(coefficients, str):
            rounds = tuple((float(a), float(b), float(c)) for a, b, c in coefficients)
            margin = 1.0
        elif coefficients in SCHEDULES:
            rounds, margin = SCHEDULES[coefficients]
        else:
            raise ValueError(f"coefficients: {coefficients} is not one of {', '.join(SCHEDULES)}")
        # The Gram matrix squares the condition number, which needs more precision than bf16 has. fp16 has enough, but
        # is slow on a CPU.
        gram_dtype: torch.dtype | None = dtype
        if dtype == torch.bfloat16:
            gram_dtype = None if device.type == "cpu" else torch.float16
        backend = symmetric.choose_backend(kernel, device, dtype)
        return cls(rounds, margin, dtype, gram_dtype if gram else None, backend)

    def cost(self, rows: int, columns: int) -> int:
        """Return the FLOPs for one matrix, counting full matmuls. The owner plan balances this over the ranks."""
        m, n = sorted((rows, columns))
        return 8 * m * m * n + 28 * m**3 if self._uses_gram(m, n) else 20 * m * m * n + 10 * m**3

    def __call__(self, batch: Tensor) -> Tensor:
        """Orthogonalise [count, rows, columns], where rows <= columns. A zero matrix stays zero."""
        norm_dtype = torch.promote_types(batch.dtype, torch.float32)
        # The norm goes row by row first: on a CPU, one fp32 sum of millions of squares is off in the fourth digit.
        norms = torch.linalg.vector_norm(batch, dim=2, keepdim=True, dtype=norm_dtype).norm(dim=1, keepdim=True)
        gram = self.gram_dtype if self._uses_gram(*batch.shape[1:]) else None
        x = torch.div(batch, self.margin * norms + 1e-7, out=torch.empty_like(batch, dtype=gram or self.dtype))
        if not gram:
            return self._standard(x)
        # Restart after rounds 2 and 5 and after each later one, before negative eigenvalues from rounding can grow.
        runs = [self.rounds[:2], self.rounds[2:5], *((later,) for later in self.rounds[5:])]
        for rounds in runs:
            if rounds:
                x = self._gram(x, rounds)
        return x.to(self.dtype)

    def _uses_gram(self, m: int, n: int) -> bool:
        """Return whether an m x n matrix is wide enough for the Gram iteration to be cheaper."""
        return self.gram_dtype is not None and n > 1.5 * m

    def _standard(self, x: Tensor) -> Tensor:
        matmul = symmetric.BACKENDS[self.kernel]
        for a, b, c in self.rounds:
            square = matmul(x, x.mT)
            x = torch.baddbmm(x, matmul(square, square, square, b, c), x, beta=a)
        return x

    def _gram(self, x: Tensor, rounds: Rounds) -> Tensor:
        """Run rounds on the small square matrix R = X X^T in place of X (Gram Newton-Schulz, from Dao-AILab).

            P = a I + b R + c R^2    the factor that a round multiplies X by
            Q <- Q P                 the product of the factors so far
            R <- P R P

        The result is Q X. All of these are polynomials in R, so they are symmetric and commute.
        """
        matmul = symmetric.BACKENDS[self.kernel]
        r = matmul(x, x.mT)
        q = None
        for number, (a, b, c) in enumerate(rounds, 1):
            z = matmul(r, r, r, b, c)  # P = a I + Z
            if q is None:
                q = z.clone()
                q.diagonal(dim1=1, dim2=2).add_(a)
            else:
                q = matmul(q, z, q, a)
            if number < len(rounds):
                rp = matmul(r, z, r, a)  # R P
                r = matmul(z, rp, rp, a)  # P R P
        assert q is not None
        return torch.bmm(q, x)
