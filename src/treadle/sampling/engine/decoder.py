"""A stock model with a KV cache of numbered slots, one for each completion in progress."""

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

from treadle.data.media.loader import MediaLoader
from treadle.data.sample import Media
from treadle.kernels import attention
from treadle.kernels.attention import Attend, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed_attention
from treadle.models.families.gated_deltanet import recurrent_of
from treadle.models.linears import linear_backend_is_faster, use_linear_backend
from treadle.models.network import logits_at, run_flat
from treadle.models.rope_scaling import table_limits, use_table_of_each_sample
from treadle.models.stock import Model
from treadle.models.towers import Towers
from treadle.sampling.engine import cuda_graphs


class Decoder(Protocol):
    """Runs the model for the engine, and holds the state (the KV cache) of each slot."""

    towers: Towers

    def prefill(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        """Return the logits after each prompt, and its state. A prefix is the state of the prompt's start, or None."""

    def state(self, slot: int, length: int) -> Any:
        """Return a copy of a slot's state for use as a prefix, or None if the decoder takes no prefixes."""

    def place(self, slot: int, state: Any) -> None:
        """Start a slot from a prompt's state, which can be used again."""

    def move(self, source: int, target: int, length: int) -> None:
        """Move the state of a slot with `length` tokens to another slot."""

    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        """Feed one token to each of the first slots, and return the logits that follow."""


def build_decoder(
    model: Model, backend: str, dtype: torch.dtype, slots: int, length: int, loader: MediaLoader | None = None
) -> Decoder:
    """Build the fastest decoder that the model allows. `backend` names its attention back end."""
    use_decoding_kernels(model, dtype)
    towers = Towers(model.eval(), loader)
    if backend in attention.BACKENDS and not recurrent_of(model):
        return SlotDecoder(towers, attention.BACKENDS[backend], dtype, slots, length)
    return StockDecoder(towers, dtype)


def use_decoding_kernels(model: Model, dtype: torch.dtype) -> None:
    """Switch the linear layers to the faster matmul kernel, if there is one for this device and dtype."""
    if linear_backend_is_faster(model, model.device, dtype):
        use_linear_backend(model)


@contextmanager
def inference(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Run the model without gradients, in the compute dtype."""
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def _shifted(places: Tensor, shifts: Sequence[float]) -> Tensor:
    return places + torch.tensor(shifts, device=places.device) if any(shifts) else places


class SlotDecoder:
    """Advances all slots in one forward pass, as a pack of one-token samples that attend to the KV cache."""

    def __init__(self, towers: Towers, attend: Attend, dtype: torch.dtype, slots: int, length: int) -> None:
        model = towers.model
        self.model = model
        self.towers = towers
        self.attend = attend
        self.slots = slots
        self.length = length
        self.device = model.get_input_embeddings().weight.device
        self.inference = functools.partial(inference, self.device, dtype)
        # Keys and values in turn, for each call of attention: [slots, heads, length, size]. The first prompt shows how
        # many there are.
        self.cache: list[Tensor] = []
        use_packed_attention(model)
        capture = cuda_graphs.capture_on(self.device)
        self.graphs = cuda_graphs.Graphs(self._advance, capture, self.device) if capture else None

    def prefill(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        starts = [prefix[0].shape[1] if prefix else 0 for prefix in prefixes]
        spans = [range(start, len(prompt)) for start, prompt in zip(starts, prompts, strict=True)]
        lengths = list(map(len, spans))
        new_layout = AttentionLayout.of(lengths).to(self.device)
        full_layout = AttentionLayout.of(list(map(len, prompts))).to(self.device)
        recorded: list[list[Tensor]] = []  # as `self.cache`, with a tensor for each prompt

        def record(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            for tensor in (key, value):
                index = len(recorded)
                parts = zip(prefixes, tensor.transpose(0, 1).split(lengths, 1), strict=True)
                recorded.append([torch.cat([prefix[index], new], 1) if prefix else new for prefix, new in parts])
            if not any(prefixes):
                return self.attend(query, key, value, layout, rule)
            key = torch.cat(recorded[-2], 1).transpose(0, 1)
            value = torch.cat(recorded[-1], 1).transpose(0, 1)
            layout = dataclasses.replace(layout, key_lengths=full_layout.lengths, key_bounds=full_layout.bounds)
            # The fast kernels have been tested only with as many keys as queries.
            attend = attention.reference if rule.cap or rule.sinks is not None else attention.sdpa
            return attend(query, key, value, layout, rule)

        placed_media: list[tuple[Media, int]] = []
        shifts: list[float] = []
        for items, prefix, end, length in zip(media, prefixes, itertools.accumulate(lengths), lengths, strict=True):
            if prefix:  # it holds all the media
                shifts += [self.towers.shift(items)] * length
            else:
                shifts += [0] * length
                placed_media += [(dataclasses.replace(item, start=item.start + end - length), end) for item in items]

        with self.inference():
            pairs = [(prompt[place], place) for prompt, span in zip(prompts, spans, strict=True) for place in span]
            tokens, places = torch.tensor(pairs, device=self.device).T
            positions = _shifted(places, shifts)
            with self.towers.feeding(placed_media, positions):
                logits = logits_at(self.model, tokens, positions, new_layout, record, new_layout.bounds[1:].long() - 1)
            if not self.cache:
                self.cache = [x.new_zeros(self.slots, len(x), self.length, x.shape[2]) for x, *_ in recorded]
            return logits, list(zip(*recorded, strict=True))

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
        inputs = [torch.tensor([tokens, positions])]
        if any(shifts):
            inputs.append(torch.tensor(shifts, dtype=torch.float32))
        with torch.inference_mode():
            if not (self.graphs and self.graphs.usable):
                return self._advance(longest, *(tensor.to(self.device) for tensor in inputs))
            # The slots that fill a graph up are free, so what it writes at their starts is never read.
            spare = cuda_graphs.rounded(count, 4, self.slots) - count
            padded = (F.pad(tensor, (0, spare)) for tensor in inputs)
            return self.graphs(cuda_graphs.rounded(longest, 256, self.length), *padded)[:count]

    def _advance(self, longest: int, inputs: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Run one token for each slot. `inputs` has the tokens and their places, [2, slots].

        A CUDA graph captures this, so nothing here may wait for the device.
        """
        stores = iter(self.cache)
        count = inputs.shape[1]
        ids, places = inputs
        slots = torch.arange(count, device=self.device)
        distance = places[:, None] - torch.arange(longest, device=self.device)

        @functools.cache
        def visible(window: int | None) -> Tensor:
            return ((distance >= 0) & (distance < (window or longest)))[:, None, None]

        def cached(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
            keys = next(stores)[:count, :, :longest]
            values = next(stores)[:count, :, :longest]
            keys[slots, :, places] = key
            values[slots, :, places] = value
            query = query.unflatten(1, (key.shape[1], -1))  # heads that share keys take the place of a sequence
            if rule.cap or rule.sinks is not None:
                output = attention.eager_attention(query, keys, values, visible(rule.window), rule, (key.shape[1], -1))
            else:
                output = F.scaled_dot_product_attention(query, keys, values, visible(rule.window), scale=rule.scale)
            return output.flatten(1, 2)

        with self.inference():
            positions = places if shifts is None else places + shifts
            return run_flat(self.model, ids, positions, AttentionLayout.of([1] * count), cached).logits[0]


class StockDecoder:
    """Decodes a model that is recurrent or cannot be packed: each slot has a stock cache and its own forward pass."""

    def __init__(self, towers: Towers, dtype: torch.dtype) -> None:
        self.towers = towers
        self.model = towers.model
        self.dtype = dtype
        self.device = self.model.get_input_embeddings().weight.device
        self.states: dict[int, tuple[list[int], dict[str, Any]]] = {}
        use_table_of_each_sample(self.model)
        self.longrope_limit = table_limits(self.model.config).get("longrope")

    def prefill(
        self, prompts: Sequence[Sequence[int]], prefixes: Sequence[Any], media: Sequence[Sequence[Media]]
    ) -> tuple[Tensor, list[Any]]:
        results = [self._run(prompt, {}, items) for prompt, items in zip(prompts, media, strict=True)]
        logits, caches = zip(*results, strict=True)
        return torch.stack(logits), list(zip(map(list, prompts), caches, strict=True))

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.states[slot] = copy.deepcopy(state)

    def state(self, slot: int, length: int) -> Any:
        return None

    def move(self, source: int, target: int, length: int) -> None:
        self.states[target] = self.states.pop(source)

    def decode(self, tokens: Sequence[int], positions: Sequence[int], shifts: Sequence[float]) -> Tensor:
        all_logits = []
        for slot, token in enumerate(tokens):
            earlier, cache = self.states[slot]
            # Here longrope changes its table, so the cached keys are stale. Media could not be fed again.
            if len(earlier) == self.longrope_limit and not self.towers.modules:
                cache = {}
            arguments = dict(cache)
            # A model with towers would derive the position from the last prompt that it saw, which may be another's.
            if cache and self.towers.modules:
                place = torch.tensor([[len(earlier)]], device=self.device)
                arguments["position_ids"] = _shifted(place, shifts[slot : slot + 1])
            logits, cache = self._run([token] if cache else [*earlier, token], arguments)
            self.states[slot] = [*earlier, token], cache
            all_logits.append(logits)
        return torch.stack(all_logits)

    def _run(
        self, tokens: Sequence[int], cache: dict[str, Any], media: Sequence[Media] = ()
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the last logits and the cache, which a model takes back under the name by which it returns it."""
        placed_media = [(item, len(tokens)) for item in media]
        places = torch.arange(len(tokens), device=self.device)
        with inference(self.device, self.dtype), self.towers.feeding(placed_media, places):
            output = self.model(input_ids=torch.tensor([tokens], device=self.device), use_cache=True, **cache)
            names = ("cache", "past_key_values", "cache_params", "state")
            return output.logits[0, -1].clone(), {name: output[name] for name in output if name in names}
