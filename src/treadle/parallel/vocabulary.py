"""Tensor parallelism of the embedding and the head: each rank keeps the rows of one range of the vocabulary.

The embedding looks up the tokens in its range, and an all-reduce fills in the others. The head computes its own
columns of the logits, and the ranks exchange five numbers for each target, as in Megatron's parallel cross-entropy.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.two_pass_head import CORRECT, ENTROPY, LOG_PROB, LOGSUMEXP, TwoPassHead
from treadle.models.network import Network
from treadle.models.patching import wrap_forward
from treadle.models.weights.token_rows import ROWS, embedding_and_head_of, keep_trained_rows
from treadle.parallel.collectives import all_reduce, all_reduce_gradient
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import Cut, cut, part_of

MAX_LOGIT = 4  # the column that the ranks exchange beside a chunk's statistics
# The tensors of the embedding and the head that are split, each with its dimension that runs over the vocabulary.
VOCABULARY_DIMS = {"weight": 0, "bias": 0, "lora_B.weight": 0, "lora_embedding_A": 1}


def split_vocabulary(network: Network, axis: Axis) -> tuple[dict[str, Cut], set[str]]:
    """Split the embedding and the head. Return the cuts by weight name, and the weights whose gradient is partial."""
    if not _splittable(network):
        return {}, set()
    embedding = network.model.get_input_embeddings()
    head = network.model.get_output_embeddings()
    tied = embedding.weight is head.weight
    embedded = part_of(len(embedding.weight), axis.index, axis.size)
    vocabulary_size = len(head.weight)

    cuts = {}
    partial_gradients = set()
    for path, module in embedding_and_head_of(network.model).items():
        if keep_trained_rows(module, part_of(len(module.weight), axis.index, axis.size)):
            partial_gradients.add(path + ROWS)
        for name, _ in list(module.named_parameters()):
            if name in VOCABULARY_DIMS:
                holder, _, leaf = name.rpartition(".")
                dim = VOCABULARY_DIMS[name]
                cuts[f"{path}.{name}"] = cut(module.get_submodule(holder), leaf, dim, axis.index, axis.size)
            elif name == "lora_embedding_B":
                partial_gradients.add(f"{path}.{name}")
    if tied:
        head.weight = embedding.weight

    padding = embedding.padding_idx  # its row takes no gradient
    embedding.padding_idx = padding - embedded.start if padding is not None and padding in embedded else None
    wrap_forward(embedding, functools.partial(_embed, axis, embedded, network.dtype))
    network.make_head = functools.partial(_make_head, axis, vocabulary_size, network.make_head)
    return cuts, partial_gradients


def _splittable(network: Network) -> bool:
    """Return whether the embedding is a plain table and the head a plain matmul, and nothing else reads their rows."""
    embedding = network.model.get_input_embeddings()
    known = {*VOCABULARY_DIMS, "lora_embedding_B", ROWS.lstrip(".")}
    other_weights = {name for name, _ in embedding.named_parameters()} - known
    # Per-layer embeddings, as in Gemma 4, take the padding token's row straight from the weight.
    reads_rows = getattr(network.model.config.get_text_config(), "hidden_size_per_layer_input", None)
    plain_table = isinstance(embedding, nn.Embedding) and not other_weights and not reads_rows
    return plain_table and network.logit_transform is not None


def _embed(axis: Axis, own: range, dtype: torch.dtype, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Embed the tokens on the ranks that have their rows. The sum is exact in any dtype, as one addend is not zero."""
    rows = tokens - own.start
    clamped = rows.clamp(0, len(own) - 1)
    embeddings = forward(clamped).to(dtype)
    return all_reduce(embeddings.masked_fill((rows != clamped)[..., None], 0), axis)


def _make_head(
    axis: Axis, vocabulary_size: int, make_whole: Callable[..., ChunkedHead], hidden: Tensor, *arguments: Any
) -> ChunkedHead:
    """Return the head of this rank's rows, with the chosen back end's `Softmax` if that has one."""
    whole = make_whole(all_reduce_gradient(hidden, axis), *arguments)
    return VocabularyParallelHead(**vars(whole), axis=axis, whole_size=vocabulary_size)


@dataclass(frozen=True, kw_only=True)
class VocabularyParallelHead(TwoPassHead):
    """A `Head` whose weight has only this rank's rows. Its results are those of the whole vocabulary, on every rank."""

    axis: Axis
    whole_size: int

    @property
    def vocabulary_size(self) -> int:
        return self.whole_size

    @property
    def columns(self) -> slice:
        own = part_of(self.whole_size, self.axis.index, self.axis.size)
        return slice(own.start, own.stop)

    def statistics(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the whole vocabulary's statistics, from each rank's statistics of its own softmax.

        With w the share of the probability that lies on a rank, and H that rank's own entropy:

            entropy = sum over ranks of w * (H - log w)
        """
        columns = targets - self.columns.start
        clamped = columns.clamp(0, logits.shape[1] - 1)
        own = super().statistics(logits, clamped)
        # As a logit, the target's value can be summed over the ranks, since only one of them has it.
        own[:, LOG_PROB] = torch.where(columns == clamped, own[:, LOG_PROB] + own[:, LOGSUMEXP], 0)
        own[:, CORRECT] *= columns == clamped
        own = torch.cat([own, logits.amax(-1, keepdim=True).float()], dim=1)
        ranks = own.new_zeros(self.axis.size, *own.shape)  # [ranks, rows, 5]
        ranks[self.axis.index] = own
        dist.all_reduce(ranks, group=self.axis.group)

        logsumexp = ranks[..., LOGSUMEXP].logsumexp(0)
        log_shares = ranks[..., LOGSUMEXP] - logsumexp
        target_log_probs = ranks[..., LOG_PROB].sum(0) - logsumexp
        entropy = (log_shares.exp() * (ranks[..., ENTROPY] - log_shares)).sum(0)
        likeliest_rank = ranks[..., MAX_LOGIT].argmax(0, keepdim=True)
        correct = ranks[..., CORRECT].gather(0, likeliest_rank).squeeze(0)
        return torch.stack([target_log_probs, entropy, correct, logsumexp], dim=1)

    def gradient(self, logits: Tensor, targets: Tensor, stats: Tensor, grad_stats: Tensor) -> Tensor:
        return super().gradient(logits, targets - self.columns.start, stats, grad_stats)

    def logits(self, rows: slice, weight: Tensor | None = None) -> Tensor:
        """Return some rows' whole logits, for a loss that needs them all. They are gathered in the compute dtype."""
        weight = self.weight.to(self.hidden.dtype) if weight is None else weight
        return self.logit_transform(_GatherColumns.apply(self.raw_logits(rows, weight), self).float())


class _GatherColumns(torch.autograd.Function):
    """Joins the ranks' columns. Every rank then computes the same loss, so each keeps its own part of the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, head: VocabularyParallelHead) -> Tensor:
        ctx.columns = head.columns
        widths = [len(part_of(head.whole_size, rank, head.axis.size)) for rank in range(head.axis.size)]
        padded = F.pad(logits, (0, max(widths) - logits.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=head.axis.group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[:, ctx.columns], None
