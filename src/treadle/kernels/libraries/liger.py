"""Back ends on Liger's kernels. None overwrites the gradient that it is given, which a residual path may share."""

import torch
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from treadle.kernels.chunked_head import ChunkedHead


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "gemma", False)  # all in fp32, and not in place


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return LigerSiLUMulFunction.apply(gate, up)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = LigerStridedRopeFunction.apply(query[:, None], key[:, None], cos, sin, cos.shape[1])
    return query.squeeze(1), key.squeeze(1)


class LigerHead(ChunkedHead):
    """The chunked head with Liger's fused linear cross-entropy.

    With a weight for each target, Liger computes the logits twice and synchronises with the device.
    """

    def cross_entropy(self, weights: Tensor) -> Tensor:
        # Liger would give no gradient without targets, and would not scale the bias.
        if not len(weights) or self.bias is not None:
            return super().cross_entropy(weights)
        inputs = self.hidden * self.logit_transform.scale, self.weight.to(self.hidden.dtype), self.targets
        # bias, class weights, ignore_index, z-loss, label smoothing, reduction, soft cap, return z-loss, sum's dtype
        options = None, None, -100, 0.0, 0.0, "none", self.logit_transform.cap, False, torch.float32
        losses = LigerFusedLinearCrossEntropyFunction.apply(*inputs, *options)[0]
        if self.log_probs_out is not None:
            self.log_probs_out.copy_(-losses.detach())
        return (weights * losses).sum()
