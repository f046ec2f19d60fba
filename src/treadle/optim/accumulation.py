"""Summing bf16 gradients over many micro-batches.

Autograd and FSDP add to `.grad` with rounding to nearest. Once the sum is 256 times an addend, the addend is lost
whole, so a long step would train on its first micro-batches only. Later additions are therefore rounded stochastically.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from treadle.kernels.rounding import Rounding
from treadle.parallel.shard import Shard

# Up to this many addends, rounding to nearest is about as accurate, and it costs nothing.
PLAIN_ADDENDS = 16


@contextmanager
def stochastic_sums(
    shards: Sequence[Shard], rounding: Callable[[Shard, int], Rounding], device: torch.device
) -> Iterator[None]:
    """Take over the summing of these shards' gradients. After the block, `.grad` has the sum as usual.

    `rounding` gives the rounding for a shard and the number of an addend. The gradients are computed on `device`.
    """
    counts: Counter[Shard] = Counter()
    sums: dict[Shard, tuple[Tensor, Tensor]] = {}  # as `.grad` holds it, and its local part
    one = torch.ones((), device=shards[0].local.device)

    @torch.no_grad()
    def add(shard: Shard, tensor: Tensor) -> None:
        """Move a new gradient from `.grad` into the shard's sum. Autograd has summed the first `PLAIN_ADDENDS`."""
        grad = shard.grad
        counts[shard] += 1
        if grad is None or tensor.grad is None or counts[shard] < PLAIN_ADDENDS:
            return
        if shard in sums:
            if grad.device.type != device.type:  # an offloaded gradient may still be on its way to the host
                torch.accelerator.current_stream().synchronize()
            rounding(shard, counts[shard]).addcmul(sums[shard][1], shard.offset, grad, one)
        else:
            sums[shard] = tensor.grad, grad
        tensor.grad = None  # so that the next addend arrives alone

    with ExitStack() as hooks:
        for shard in shards:  # FSDP calls a shard's hooks too, after each reduce-scatter
            hooks.enter_context(shard.tensor.register_post_accumulate_grad_hook(functools.partial(add, shard)))
        yield
    for shard, (total, _) in sums.items():
        shard.tensor.grad = total
