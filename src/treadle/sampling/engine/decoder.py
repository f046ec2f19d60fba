"""A stock model with a key-value cache of numbered slots, one for each completion in progress."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.sample import Media
from treadle.data.workers import Loader
from treadle.kernels import attention
from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed
from treadle.models.families.gated_deltanet import recurrent_of
from treadle.models.linears import entry_pays, use_entry
from treadle.models.network import logits_at, run_flat
from treadle.models.stock import Model
from treadle.models.towers import Towers
from treadle.sampling.engine import cuda_graphs


class Decoder(Protocol):
    towers: Towers

    def prefill(
        self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        """The logits that follow each prompt, and its state. A past, unless None, is the state of its start."""

    def state(self, slot: int, length: int) -> Any:
        """A copy, to serve as a past. None if that cannot be."""

    def place(self, slot: int, state: Any) -> None:
        """Start a slot from a prompt's state, which can be used again."""

    def move(self, source: int, target: int, length: int) -> None: ...

    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        """One more token for each of the first slots. Returns the logits that follow."""


def decoder_of(
    model: Model, entry: str, dtype: torch.dtype, slots: int, length: int, loader: Loader | None = None
) -> Decoder:
    """`entry` is that of the attention slot."""
    for_decoding(model, dtype)
    towers = Towers(model.eval(), loader)
    if entry in attention.BACKENDS and not recurrent_of(model):
        return SlotDecoder(towers, attention.BACKENDS[entry], dtype, slots, length)
    return StockDecoder(towers, dtype)


def for_decoding(model: Model, dtype: torch.dtype) -> None:
    if entry_pays(model, model.device, dtype):
        use_entry(model)


@contextmanager
def running(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def _shifted(places: Tensor, shifts: Sequence[float]) -> Tensor:
    return places + torch.tensor(shifts, device=places.device) if any(shifts) else places


class SlotDecoder:
    """All slots advance in one forward pass, as a pack of one-token samples whose attention looks into the cache."""

    def __init__(self, towers: Towers, attend: Attend, dtype: torch.dtype, slots: int, length: int) -> None:
        self.model = model = towers.model
        self.towers = towers
        self.attend = attend
        self.slots = slots
        self.length = length
        self.device = model.get_input_embeddings().weight.device
        self.running = functools.partial(running, self.device, dtype)
        # Keys and values in turn, for each call of attention: [slots, heads, length, size]. The first prompt shows how
        # many there are.
        self.cache: list[Tensor] = []
        use_packed(model)
        capture = cuda_graphs.capture_on(self.device)
        self.graphs = cuda_graphs.Graphs(self._advance, capture, self.device) if capture else None

    def prefill(
        self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        spans = [
            range(past[0].shape[1] if past else 0, len(prompt)) for prompt, past in zip(prompts, pasts, strict=True)
        ]
        lengths = list(map(len, spans))
        kept = list[list[Tensor]]()
        own = AttentionLayout.of(lengths).to(self.device)
        whole = AttentionLayout.of(list(map(len, prompts))).to(self.device)

        def keeping(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            for tensor in (key, value):
                parts = zip(pasts, tensor.transpose(0, 1).split(lengths, 1), strict=True)
                kept.append([torch.cat([past[len(kept)], new], 1) if past else new for past, new in parts])
            if not any(pasts):
                return self.attend(query, key, value, layout, rule)
            key, value = (torch.cat(parts, 1).transpose(0, 1) for parts in kept[-2:])
            longer = dataclasses.replace(layout, key_lengths=whole.lengths, key_bounds=whole.bounds)
            # The fast kernels have been tried only on as many keys as queries.
            plain = attention.reference if rule.cap or rule.sinks is not None else attention.sdpa
            return plain(query, key, value, longer, rule)

        with self.running():
            pairs = [(prompt[place], place) for prompt, span in zip(prompts, spans, strict=True) for place in span]
            tokens, positions = torch.tensor(pairs, device=self.device).T
            spots = list[tuple[Media, int]]()
            shifts = []
            for some, past, end, length in zip(media, pasts, itertools.accumulate(lengths), lengths, strict=True):
                spots += [(dataclasses.replace(one, start=one.start + end - length), end) for one in some if not past]
                shifts += [self.towers.shift(some) if past else 0] * length  # a past holds all the media
            with self.towers.feeding(spots, positions := _shifted(positions, shifts)):
                logits = logits_at(self.model, tokens, positions, own, keeping, own.bounds[1:].long() - 1)
            self.cache = self.cache or [x.new_zeros(self.slots, len(x), self.length, x.shape[2]) for x, *_ in kept]
            return logits, list(zip(*kept, strict=True))

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        torch._foreach_copy_([store[slot, :, : state[0].shape[1]] for store in self.cache], list(state))

    @torch.inference_mode()
    def state(self, slot: int, length: int) -> Any:
        return [store[slot, :, :length].clone() for store in self.cache]

    def move(self, source: int, target: int, length: int) -> None:
        self.place(target, [store[source, :, :length] for store in self.cache])

    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        count = len(tokens)
        longest = max(positions) + 1
        inputs = [torch.tensor([tokens, positions]), *[torch.tensor(shifts, dtype=torch.float32)] * any(shifts)]
        with torch.inference_mode():
            if not (self.graphs and self.graphs.usable):
                return self._advance(longest, *(tensor.to(self.device) for tensor in inputs))
            # The slots that fill a graph up are free, so what it writes at their starts is never read.
            spare = cuda_graphs.rounded(count, 4, self.slots) - count
            padded = (F.pad(tensor, (0, spare)) for tensor in inputs)
            return self.graphs(cuda_graphs.rounded(longest, 256, self.length), *padded)[:count]

    def _advance(self, longest: int, given: Tensor, shifts: Tensor | None = None) -> Tensor:
        """`given` is the tokens and their places, [2, slots]. Nothing here may wait for the device."""
        stores = iter(self.cache)
        count = given.shape[1]
        (ids, places) = given
        slots = torch.arange(count, device=self.device)
        behind = places[:, None] - torch.arange(longest, device=self.device)

        @functools.cache
        def visible(window: int | None) -> Tensor:
            return ((behind >= 0) & (behind < (window or longest)))[:, None, None]

        def cached(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            keys = next(stores)[:count, :, :longest]
            values = next(stores)[:count, :, :longest]
            keys[slots, :, places] = key
            values[slots, :, places] = value
            query = query.unflatten(1, (key.shape[1], -1))  # heads that share keys take the place of a sequence
            if rule.cap or rule.sinks is not None:
                found = attention.explicit(query, keys, values, visible(rule.window), rule, (key.shape[1], -1))
            else:
                found = F.scaled_dot_product_attention(query, keys, values, visible(rule.window), scale=rule.scale)
            return found.flatten(1, 2)

        with self.running():
            positions = places if shifts is None else places + shifts
            return run_flat(self.model, ids, positions, AttentionLayout.of([1] * count), cached).logits[0]


class StockDecoder:
    """For a model that is recurrent or cannot be packed: each slot has the model's own cache, and its own pass."""

    def __init__(self, towers: Towers, dtype: torch.dtype) -> None:
        self.towers = towers
        self.model = towers.model
        self.dtype = dtype
        self.device = self.model.get_input_embeddings().weight.device
        self.states: dict[int, tuple[list[int], dict[str, Any]]] = {}

    def prefill(
        self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        logits, caches = zip(
            *(self._run(prompt, {}, some) for prompt, some in zip(prompts, media, strict=True)), strict=True
        )
        return torch.stack(logits), list(zip(map(list, prompts), caches, strict=True))

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.states[slot] = copy.deepcopy(state)

    def state(self, slot: int, length: int) -> Any:
        return None

    def move(self, source: int, target: int, length: int) -> None:
        self.states[target] = self.states.pop(source)

    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        found = []
        for slot, token in enumerate(tokens):
            before, cache = self.states[slot]
            # A model with towers would find its place from the last prompt that it saw, which may be another's.
            place = _shifted(torch.tensor([[len(before)]], device=self.device), shifts[slot : slot + 1])
            given = cache | ({"position_ids": place} if cache and self.towers.modules else {})
            logits, cache = self._run([token] if cache else [*before, token], given)
            self.states[slot] = [*before, token], cache
            found.append(logits)
        return torch.stack(found)

    def _run(
        self, tokens: Sequence[int], cache: dict[str, Any], media: Sequence[Media] = ()
    ) -> tuple[Tensor, dict[str, Any]]:
        """A model takes its cache under the name by which it returns it. Without one, it reads all the tokens again."""
        spots = [(one, len(tokens)) for one in media]
        places = torch.arange(len(tokens), device=self.device)
        with running(self.device, self.dtype), self.towers.feeding(spots, places):
            output = self.model(input_ids=torch.tensor([tokens], device=self.device), use_cache=True, **cache)
            names = ("cache", "past_key_values", "cache_params", "state")
            return output.logits[0, -1].clone(), {name: output[name] for name in output if name in names}
