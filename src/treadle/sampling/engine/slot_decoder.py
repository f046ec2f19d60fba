"""Batched decoding: a stock model with a cache of numbered slots, one for each completion in progress."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.data.sample import Media
from treadle.kernels.attention import Attend
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed_attention
from treadle.models.mixers.packing import hide_padding_mask
from treadle.models.network import logits_at, run_flat
from treadle.models.towers import Towers
from treadle.sampling.engine import cuda_graphs
from treadle.sampling.engine.cached_attention import PrefillAttention, StepAttention
from treadle.sampling.engine.decoder import inference, shifted
from treadle.sampling.engine.passes import Prefill, StatefulModule, Step
from treadle.sampling.engine.slot_cache import SequenceState, SlotCache


class SlotDecoder:
    """Advances all slots in one forward pass, as a pack of one-token samples that each continue from their slot."""

    cache: SlotCache  # made by the first prefill

    def __init__(
        self,
        towers: Towers,
        attend: Attend,
        stateful: Sequence[StatefulModule],
        dtype: torch.dtype,
        slots: int,
        length: int,
        takes_prefixes: bool = True,
    ) -> None:
        """`takes_prefixes` is false if a module cannot read several tokens on from an earlier state."""
        self.model = towers.model
        self.towers = towers
        self.attend = attend
        self.stateful = stateful
        self.slots = slots
        self.length = length
        self.takes_prefixes = takes_prefixes
        self.device = self.model.get_input_embeddings().weight.device
        self.inference = functools.partial(inference, self.device, dtype)
        use_packed_attention(self.model)
        hide_padding_mask(self.model)
        capture = cuda_graphs.capture_on(self.device)
        self.graphs = cuda_graphs.Graphs(self._advance, capture, self.device) if capture else None

    def prefill(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        prefill = Prefill(list(map(len, prompts)), prefixes, self.device)
        placed_media, shifts = self._place_media(prefill, media)
        two_way = [span for item, _ in placed_media for span in item.two_way_spans]
        layout = AttentionLayout.of(prefill.lengths, two_way=two_way).to(self.device)
        spans = [range(start, len(prompt)) for start, prompt in zip(prefill.starts, prompts, strict=True)]
        pairs = [(prompt[place], place) for prompt, span in zip(prompts, spans, strict=True) for place in span]
        forwards = {one.module: functools.partial(one.prefill, prefill) for one in self.stateful}
        with self.inference(), _replacing(forwards):
            tokens, places = torch.tensor(pairs, device=self.device).T
            positions = shifted(places, shifts)
            attend = PrefillAttention(prefill, self.attend, self.device)
            with self.towers.feeding(placed_media, positions):
                logits = logits_at(self.model, tokens, positions, layout, attend, layout.bounds[1:].long() - 1)
            if not hasattr(self, "cache"):
                self.cache = SlotCache(prefill.states[0], self.slots, self.length)
        return logits, prefill.states

    def _place_media(
        self, prefill: Prefill, media: Sequence[Sequence[Media]]
    ) -> tuple[list[tuple[Media, int]], list[float]]:
        """Return the media to feed, as `Towers.feeding` takes them, and what earlier media add to each position."""
        placed: list[tuple[Media, int]] = []
        shifts: list[float] = []
        ends = itertools.accumulate(prefill.lengths)
        for items, prefix, end, length in zip(media, prefill.prefixes, ends, prefill.lengths, strict=True):
            if prefix:  # it holds all the media
                shifts += [self.towers.shift(items)] * length
            else:
                shifts += [0] * length
                placed += [(dataclasses.replace(item, start=item.start + end - length), end) for item in items]
        return placed, shifts

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.cache.place(slot, state)

    @torch.inference_mode()
    def state(self, slot: int, length: int) -> SequenceState | None:
        return self.cache.copy(slot, length) if self.takes_prefixes else None

    @torch.inference_mode()
    def move(self, source: int, target: int, length: int) -> None:
        self.cache.place(target, self.cache.view(source, length))

    @torch.inference_mode()
    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        count = len(tokens)
        longest = max(positions) + 1
        inputs = [torch.tensor([tokens, positions])]
        if any(shifts):
            inputs.append(torch.tensor(shifts, dtype=torch.float32))
        if not (self.graphs and self.graphs.usable):
            return self._advance(longest, *(tensor.to(self.device) for tensor in inputs))
        # The slots that fill a graph up are free, and `place` overwrites whatever it leaves in them.
        size = cuda_graphs.rounded(count, 4, self.slots)
        padded = [F.pad(tensor, (0, size - count)) for tensor in inputs]
        changed = self.cache.fixed.tensors(slice(size))
        return self.graphs(cuda_graphs.rounded(longest, 256, self.length), padded, changed)[:count]

    def _advance(self, longest: int, inputs: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Run one token for each slot. `inputs` has the tokens and their places, [2, slots].

        A CUDA graph captures this, so nothing here may wait for the device.
        """
        ids, places = inputs
        step = Step(self.cache, places, longest)
        with self.inference(), _replacing({one.module: functools.partial(one.step, step) for one in self.stateful}):
            positions = places if shifts is None else places + shifts
            return run_flat(self.model, ids, positions, step.layout, StepAttention(step)).logits[0]


@contextmanager
def _replacing(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give these modules another `forward` for the passes inside."""
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in previous.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own
