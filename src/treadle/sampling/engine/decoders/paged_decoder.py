"""Batched decoding: a stock model with a paged KV cache, and a slot of fixed state for each completion in progress."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.data.sample import Media
from treadle.kernels.attention import Attend
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed_attention
from treadle.models.mixers.packing import hide_padding_mask
from treadle.models.network import run_flat
from treadle.models.towers import Towers
from treadle.sampling.engine.cache.budget import CacheNeeds, CacheSize, pages_for
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.paged_cache import PageCopy
from treadle.sampling.engine.cache.storage import CacheShapes, CacheStorage, cloned
from treadle.sampling.engine.decoder import Chunk, inference, shifted
from treadle.sampling.engine.decoders import cuda_graphs
from treadle.sampling.engine.layers.cached_attention import PrefillAttention, StepAttention
from treadle.sampling.engine.layers.passes import Prefill, StatefulModule, Step
from treadle.sampling.engine.layers.routes import RouteRecorder, RouteStream
from treadle.sampling.engine.prompt_logits import PromptLogits


class PagedDecoder:
    """Advances all slots in one forward pass, as a pack of one-token samples that each continue from their pages."""

    shapes: CacheShapes  # found by `needs`
    size: CacheSize  # these are made by `open`
    storage: CacheStorage
    graphs: cuda_graphs.Graphs | None

    def __init__(
        self,
        towers: Towers,
        attend: Attend,
        stateful: Sequence[StatefulModule],
        dtype: torch.dtype,
        continues: bool = True,
        recorder: RouteRecorder | None = None,
    ) -> None:
        """`continues` is false if a module cannot read several tokens on from an earlier state."""
        self.model = towers.model
        self.towers = towers
        self.attend = attend
        self.route_stream = RouteStream(recorder) if recorder else None
        self.stateful = [*stateful, self.route_stream] if self.route_stream else stateful
        self.continues = continues
        self.device = self.model.get_input_embeddings().weight.device
        self.inference = functools.partial(inference, self.device, dtype)
        use_packed_attention(self.model)
        hide_padding_mask(self.model)

    @property
    def allocated_bytes(self) -> int:
        return self.storage.nbytes

    def needs(self, max_length: int) -> CacheNeeds:
        prefill = self._unstored_token()
        with self.inference():
            self._read(prefill)
        self.shapes = CacheShapes(prefill.shapes, prefill.states[0])
        return self.shapes.needs(max_length, self.continues)

    @torch.inference_mode()
    def open(self, size: CacheSize) -> None:
        self.size = size
        self.storage = CacheStorage(self.shapes, size, self.device)
        self.graphs = self._new_graphs()
        self._moves = 0  # of the storage's tensors, before those graphs

    @torch.inference_mode()
    def prepare_pages(self, highest: Sequence[int], copies: Sequence[PageCopy] = ()) -> None:
        self.storage.reserve_pages(highest)
        self.storage.copy_pages(copies)

    def prefill(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[Any]]:
        prefill = Prefill(chunks, self.storage, self.device)
        ends = list(itertools.accumulate(prefill.lengths))
        with self.inference():
            last = [end - 1 for end in ends]
            logits = PromptLogits(
                self.model, lambda: self._read(prefill), last, lambda: self._read(self._unstored_token())
            )
            for chunk, end in zip(chunks, ends, strict=True):
                if chunk.scoring:
                    logits.score(chunk.scoring, end - chunk.stop, chunk.stop)
            # A module's states may be views of one tensor, all of which a snapshot would keep alive.
            for states in zip(*prefill.states, strict=True):
                for state, own in zip(states, cloned(states), strict=True):
                    state.update(own)
        return logits.last, prefill.states

    def _unstored_token(self) -> Prefill:
        return Prefill([Chunk(Context([0], (), 1), 0, 1)], None, self.device)

    def _read(self, prefill: Prefill) -> Tensor:
        """Run the model on the chunks, and return its logits."""
        tokens: list[int] = []
        places: list[int] = []
        shifts: list[float] = []  # what the media before a chunk add to its positions
        media: list[tuple[Media, int]] = []  # as `Towers.feeding` takes them
        for chunk in prefill.chunks:
            context = chunk.context
            offset = len(tokens) - chunk.start
            inside = (item for item in context.media if chunk.start <= item.start < chunk.stop)
            media += [(dataclasses.replace(item, start=item.start + offset), chunk.stop + offset) for item in inside]
            tokens += context.tokens[chunk.start : chunk.stop]
            places += range(chunk.start, chunk.stop)
            shifts += [context.shift_at(chunk.start)] * (chunk.stop - chunk.start)
        two_way = [span for item, _ in media for span in item.two_way_spans]
        layout = AttentionLayout.of(prefill.lengths, two_way=two_way).to(self.device)
        ids, indices = torch.tensor([tokens, places], device=self.device)
        positions = shifted(indices, shifts)
        forwards = {one.module: functools.partial(one.prefill, prefill) for one in self.stateful}
        with _replacing(forwards), self.towers.feeding(media, positions):
            return run_flat(self.model, ids, positions, layout, PrefillAttention(prefill, self.attend)).logits[0]

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.storage.write_slot(slot, state)

    @torch.inference_mode()
    def state(self, slot: int) -> Any:
        return cloned(self.storage.read_slots(slot))

    @torch.inference_mode()
    def move(self, source: int, target: int) -> None:
        self.storage.write_slot(target, self.storage.read_slots(source))

    def free(self, slot: int) -> None:
        """Do nothing, since `place` overwrites a slot."""

    def routes(self, slot: int, context: Context, start: int) -> Tensor | None:
        return self.route_stream.read(context, start) if self.route_stream else None

    @torch.inference_mode()
    def decode(self, contexts: Sequence[Context]) -> Tensor:
        count = len(contexts)
        places = [context.length for context in contexts]
        longest = max(places) + 1
        rows = count
        in_graphs = bool(self.graphs and self.graphs.usable)
        if in_graphs:  # the slots that fill a graph up are free, and `place` overwrites whatever it leaves in them
            rows = cuda_graphs.rounded(count, 4, self.size.slots)
            longest = cuda_graphs.rounded(longest, 256, self.size.max_length)
            self.storage.reserve_slots(rows)

        tables = np.zeros((len(self.size.pages), rows, pages_for(longest, self.storage.page_size)), np.int32)
        for row, context in enumerate(contexts):
            tables[:, row, : context.columns] = context.tables[:, : context.columns]
        tokens = [context.tokens[context.length] for context in contexts]
        inputs = [F.pad(torch.tensor([tokens, places]), (0, rows - count)), torch.from_numpy(tables)]
        shifts = [sum(context.shifts) for context in contexts]
        if any(shifts):
            inputs.append(F.pad(torch.tensor(shifts, dtype=torch.float32), (0, rows - count)))
        if not in_graphs:
            return self._advance(longest, *(tensor.to(self.device) for tensor in inputs))

        if self._moves != self.storage.moves:  # the graphs would write to the tensors' old places
            self.graphs = self._new_graphs()
            self._moves = self.storage.moves
        assert self.graphs
        changed = (tensor[:rows] for tensor in self.storage.fixed_tensors())
        return self.graphs(longest, inputs, changed, count)

    def _new_graphs(self) -> cuda_graphs.Graphs | None:
        capture = cuda_graphs.capture_on(self.device)
        return cuda_graphs.Graphs(self._advance, capture, self.device) if capture else None

    def _advance(self, longest: int, inputs: Tensor, tables: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Run one token for each slot. `inputs` has the tokens and their places, [2, slots].

        A CUDA graph captures this, so nothing here may wait for the device.
        """
        ids, places = inputs
        step = Step(self.storage, places, tables, longest)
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
