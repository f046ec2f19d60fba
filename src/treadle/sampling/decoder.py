"""A stock model with a key-value cache of numbered slots, one for each completion in progress."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import Attend, Rule
from treadle.kernels.layout import Layout
from treadle.models.attention import PACKED
from treadle.models.network import logits_at, run_flat
from treadle.models.stock import Model
from treadle.models.swaps import turn_products


class Decoder(Protocol):
    def prefill(self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        """The logits that follow each prompt, and its state. A past, unless None, is the state of its start."""

    def state(self, slot: int, length: int) -> Any:
        """A copy, to serve as a past. None if that cannot be."""

    def place(self, slot: int, state: Any) -> None:
        """Start a slot from a prompt's state, which can be used again."""

    def move(self, source: int, target: int, length: int) -> None: ...

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """One more token for each of the first slots. Returns the logits that follow."""


def decoder_of(model: Model, entry: str, dtype: torch.dtype, slots: int, length: int) -> Decoder:
    """`entry` is that of the attention slot."""
    turn_products(model)
    if entry in attention.ENTRIES:
        return SlotDecoder(model.eval(), attention.ENTRIES[entry], dtype, slots, length)
    return StockDecoder(model.eval(), dtype)


@contextmanager
def running(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


class SlotDecoder:
    """All slots advance in one forward pass, as a pack of one-token samples whose attention looks into the cache."""

    def __init__(self, model: Model, attend: Attend, dtype: torch.dtype, slots: int, length: int) -> None:
        self.model, self.attend, self.slots, self.length = model, attend, slots, length
        self.device = model.get_input_embeddings().weight.device
        self.running = functools.partial(running, self.device, dtype)
        # Keys and values in turn, for each call of attention: [slots, heads, length, size]. The first prompt shows how
        # many there are.
        self.cache: list[Tensor] = []
        model.set_attn_implementation(PACKED)

    def prefill(self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        spans = [
            range(past[0].shape[1] if past else 0, len(prompt)) for prompt, past in zip(prompts, pasts, strict=True)
        ]
        lengths, kept = list(map(len, spans)), list[list[Tensor]]()
        own, whole = Layout.of(lengths).to(self.device), Layout.of(list(map(len, prompts))).to(self.device)

        def keeping(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
            for tensor in (key, value):
                parts = zip(pasts, tensor.transpose(0, 1).split(lengths, 1), strict=True)
                kept.append([torch.cat([past[len(kept)], new], 1) if past else new for past, new in parts])
            if not any(pasts):
                return self.attend(query, key, value, layout, rule)
            key, value = (torch.cat(parts, 1).transpose(0, 1) for parts in kept[-2:])
            longer = dataclasses.replace(layout, key_lengths=whole.lengths, key_bounds=whole.bounds)
            # The flash kernel has been tried only on as many keys as queries.
            return (attention.sdpa if self.attend is attention.varlen else self.attend)(query, key, value, longer, rule)

        with self.running():
            pairs = [(prompt[place], place) for prompt, span in zip(prompts, spans, strict=True) for place in span]
            tokens, positions = torch.tensor(pairs, device=self.device).T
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

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        stores, count, longest = iter(self.cache), len(tokens), max(positions) + 1
        ids, places = torch.tensor([tokens, positions], device=self.device)
        slots, behind = (
            torch.arange(count, device=self.device),
            places[:, None] - torch.arange(longest, device=self.device),
        )

        @functools.cache
        def visible(window: int | None) -> Tensor:
            return ((behind >= 0) & (behind < (window or longest)))[:, None, None]

        def cached(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
            keys, values = next(stores)[:count, :, :longest], next(stores)[:count, :, :longest]
            keys[slots, :, places], values[slots, :, places] = key, value
            query = query.unflatten(1, (key.shape[1], -1))  # heads that share keys take the place of a sequence
            if rule.cap or rule.sinks is not None:
                found = attention.explicit(query, keys, values, visible(rule.window), rule, (key.shape[1], -1))
            else:
                found = F.scaled_dot_product_attention(query, keys, values, visible(rule.window), scale=rule.scale)
            return found.flatten(1, 2)

        with self.running():
            return run_flat(self.model, ids, places, Layout.of([1] * count), cached).logits[0]


class StockDecoder:
    """For a model that cannot be packed: each slot has the model's own cache, and a forward pass of its own."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.device = model, dtype, model.get_input_embeddings().weight.device
        self.states: dict[int, tuple[list[int], dict[str, Any]]] = {}

    def prefill(self, prompts: Sequence[Sequence[int]], pasts: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        logits, caches = zip(*(self._run(prompt, {}) for prompt in prompts), strict=True)
        return torch.stack(logits), list(zip(map(list, prompts), caches, strict=True))

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.states[slot] = copy.deepcopy(state)

    def state(self, slot: int, length: int) -> Any:
        return None

    def move(self, source: int, target: int, length: int) -> None:
        self.states[target] = self.states.pop(source)

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        found = []
        for slot, token in enumerate(tokens):
            before, cache = self.states[slot]
            logits, cache = self._run([token] if cache else [*before, token], cache)
            self.states[slot] = [*before, token], cache
            found.append(logits)
        return torch.stack(found)

    def _run(self, tokens: Sequence[int], cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """A model takes its cache under the name by which it returns it. Without one, it reads all the tokens again."""
        with running(self.device, self.dtype):
            output = self.model(input_ids=torch.tensor([tokens], device=self.device), use_cache=True, **cache)
            names = ("cache", "past_key_values", "cache_params", "state")
            return output.logits[0, -1].clone(), {name: output[name] for name in output if name in names}
