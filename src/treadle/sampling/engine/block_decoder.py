"""The block decoder: each block starts as masks, and is filled in by confidence over a few forward passes."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed
from treadle.models.network import logits_at
from treadle.models.stock import Model
from treadle.recipe.sections.rl import SamplingSettings
from treadle.sampling.engine.decoder import for_decoding, running
from treadle.sampling.engine.token_sampling import candidates


@dataclass(frozen=True)
class BlockConfig:
    """How a model was trained."""

    mask: int
    size: int | None = 32  # None: the whole sequence is one block
    shift: bool = False


@dataclass(eq=False)
class Row:
    tokens: list[int]  # the prompt, and then the answer up to the end of the current block
    prompt: int
    limit: int  # of the answer's tokens
    stream: np.random.Generator
    block: int = 0  # where the current one starts
    step: int = 0  # within it
    passes: int = 0
    answer: list[int] | None = None  # once it has ended; without the stop token
    stopped: bool = False
    kept: int = 0  # the tokens whose keys and values are final
    cache: list[Tensor] = field(default_factory=list)  # keys and values in turn, [heads, length, size]
    first: Tensor | None = None  # with shifted labels: the logits for the block's first token


def accepted(confidences: Sequence[float], threshold: float, quota: int) -> list[int]:
    """All above the threshold, or else the `quota` most confident. The earliest wins a tie."""
    ranked = sorted(range(len(confidences)), key=lambda index: -confidences[index])
    return ranked[: max(quota, sum(confidence > threshold for confidence in confidences))]


@dataclass(frozen=True)
class BlockDecoder:
    model: Model
    dtype: torch.dtype
    blocks: BlockConfig
    stops: Collection[int]
    sampling: SamplingSettings
    threshold: float = 0.95
    steps: int | None = None  # the most passes for a block; its size if absent

    def decode(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        seed: int,
        watch: Callable[[list[Row]], object] = len,
    ) -> list[Row]:
        """All rows share each forward pass, wherever they stand. `watch` sees them after each."""
        for_decoding(self.model, self.dtype)
        use_packed(self.model.eval())
        rows = [
            Row(list(prompt), len(prompt), limit, np.random.default_rng(seed + index))
            for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
        ]
        for row in rows:
            self._open_block(row)
        while going := [row for row in rows if row.answer is None]:
            with running(self.model.device, self.dtype):
                for row, logits in zip(going, self._forward(going), strict=True):
                    self._fill(row, logits)
            watch(rows)
        return rows

    def _size(self, row: Row) -> int:
        return self.blocks.size or row.prompt + row.limit

    def _open_block(self, row: Row) -> None:
        size = self._size(row)
        row.block = len(row.tokens) // size * size
        row.step = 0
        row.tokens += [self.blocks.mask] * (row.block + size - len(row.tokens))

    def _open(self, row: Row) -> list[int]:
        return [
            place
            for place in range(max(row.block, row.prompt), len(row.tokens))
            if row.tokens[place] == self.blocks.mask
        ]

    def _forward(self, rows: list[Row]) -> list[Tensor]:
        """The logits for each row's masks.

        A finished block must be run once more, since its keys were computed from masks. It rides along with the next
        block's first pass, as the prompt does with the first block's.
        """
        device = self.model.device
        calls = itertools.count(0, 2)
        spans = [torch.arange(row.kept, len(row.tokens), device=device) for row in rows]
        lengths = list(map(len, spans))
        masks = [
            torch.arange(len(row.tokens), device=device) // self._size(row) <= span[:, None] // self._size(row)
            for row, span in zip(rows, spans, strict=True)
        ]

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            call = next(calls)
            found = []
            parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
            for row, mask, (q, *new) in zip(rows, masks, parts, strict=True):
                if len(row.cache) == call:
                    row.cache += [
                        x.new_empty(len(x), row.prompt + row.limit + self._size(row), x.shape[2]) for x in new
                    ]
                k, v = (store[None, :, : len(row.tokens)] for store in row.cache[call : call + 2])
                k[0, :, row.kept :], v[0, :, row.kept :] = new
                found.append(_attention(q[None], k, v, mask, rule)[0].transpose(0, 1))
            return torch.cat(found)

        reads = [[place - self.blocks.shift for place in self._open(row)] for row in rows]
        starts = itertools.accumulate(lengths, initial=0)
        places = [
            [at + p - row.kept for p in read if p >= row.kept]
            for row, read, at in zip(rows, reads, starts, strict=False)
        ]
        tokens = torch.tensor([token for row in rows for token in row.tokens[row.kept :]], device=device)
        wanted = torch.tensor(list(itertools.chain(*places)), dtype=torch.int64, device=device)
        logits = logits_at(self.model, tokens, torch.cat(spans), AttentionLayout.of(lengths), attend, wanted)
        found = list(logits.split(list(map(len, places))))
        for index, (row, read) in enumerate(zip(rows, reads, strict=True)):
            if read[0] < row.kept and row.first is not None:
                found[index] = torch.cat([row.first, found[index]])
            row.first, row.kept = found[index][:1].clone(), row.block
        return found

    def _fill(self, row: Row, logits: Tensor) -> None:
        places = self._open(row)
        size = self._size(row)
        steps = min(self.steps or size, size)
        tokens, confidences = candidates(logits, self.sampling, row.stream, never=self.blocks.mask)
        for index in accepted(confidences, self.threshold, size // steps + (row.step < size % steps)):
            row.tokens[places[index]] = tokens[index]
        row.step, row.passes = row.step + 1, row.passes + 1

        final = list(itertools.takewhile(lambda token: token != self.blocks.mask, row.tokens[row.prompt :]))
        answer = list(itertools.takewhile(lambda token: token not in self.stops, final[: row.limit]))
        row.stopped = len(answer) < len(final[: row.limit])
        if row.stopped or len(answer) == row.limit:
            row.answer = answer
            row.cache = []
        elif row.prompt + len(final) == len(row.tokens):
            self._open_block(row)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    if not rule.cap and rule.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return attention.explicit(q, k, v, mask, rule, sinks=(-1, 1))
