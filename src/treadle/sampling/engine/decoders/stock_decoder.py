"""Decoding one slot at a time, for a model that cannot be decoded in batches."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.data.sample import Media
from treadle.models.rope_scaling import table_limits, use_table_of_each_sample
from treadle.models.towers import Towers
from treadle.sampling.engine.cache.budget import EVERYTHING, PAGE_SIZE, CacheNeeds, CacheSize
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.paged_cache import PageCopy
from treadle.sampling.engine.decoder import Chunk, inference, shifted
from treadle.sampling.engine.layers.routes import RouteRecorder
from treadle.sampling.engine.prompt_logits import PromptLogits

StockCache = dict[str, Any]  # by the name of the model's argument. It is empty if the model cannot go on from it
PROBED_TOKENS = 3


@dataclass
class StockState:
    """All that the model has made of a sequence."""

    cache: StockCache = field(default_factory=dict)
    routes: list[Tensor] = field(default_factory=list)  # of each pass's new tokens, if they are recorded


class StockDecoder:
    """Gives each slot a stock cache and its own forward pass. Prompts are read whole, and pages only count memory."""

    def __init__(self, towers: Towers, dtype: torch.dtype, recorder: RouteRecorder | None = None) -> None:
        self.towers = towers
        self.model = towers.model
        self.dtype = dtype
        self.recorder = recorder
        self.device = self.model.get_input_embeddings().weight.device
        self.states: dict[int, StockState] = {}  # by slot
        self.cache_works = False  # if not, as with BLT and CPM-Ant, each step reads every token
        use_table_of_each_sample(self.model)
        self.longrope_limit = table_limits(self.model.config).get("longrope")
        # A model with towers would derive a token's position from the last prompt that it saw, which may be another's,
        # and Bamba would count from 0 again. Learned positions, as in RoBERTa, may have an offset of their own.
        has_rope = getattr(self.model.config.get_text_config(), "rope_parameters", None)
        self.takes_positions = bool(self.towers.modules or has_rope)

    @property
    def allocated_bytes(self) -> int:
        return _bytes_in(list(self.states.values()))

    def needs(self, max_length: int) -> CacheNeeds:
        tokens = torch.ones(1, PROBED_TOKENS, dtype=torch.long, device=self.device)
        try:
            with inference(self.device, self.dtype):
                cache = _cache_in(self.model(input_ids=tokens, use_cache=True))
                before = _bytes_in(cache)
                after = _bytes_in(_cache_in(self.model(input_ids=tokens[:, :1], use_cache=True, **cache)))
            self.cache_works = True
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever its own code does with the cache
            before = after = 0
        token_bytes = max(0, after - before)
        fixed_bytes = max(0, before - PROBED_TOKENS * token_bytes)
        page_bytes = {EVERYTHING: PAGE_SIZE * token_bytes}
        return CacheNeeds(PAGE_SIZE, page_bytes, fixed_bytes, continues=False, shares_pages=False)

    def open(self, size: CacheSize) -> None:
        """Do nothing, since the model makes its own caches."""

    def prepare_pages(self, highest: Sequence[int], copies: Sequence[PageCopy] = ()) -> None:
        """Do nothing, since `place` copies a whole cache."""

    def prefill(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[Any]]:
        logits, states = zip(*map(self._read, chunks), strict=True)
        return torch.cat(logits), list(states)

    @torch.inference_mode()
    def place(self, slot: int, state: Any) -> None:
        self.states[slot] = copy.deepcopy(state)

    @torch.inference_mode()
    def state(self, slot: int) -> Any:
        return copy.deepcopy(self.states[slot])

    def move(self, source: int, target: int) -> None:
        self.states[target] = self.states.pop(source)

    def free(self, slot: int) -> None:
        del self.states[slot]

    def routes(self, slot: int, context: Context, start: int) -> Tensor | None:
        return torch.cat(self.states[slot].routes)[start:] if self.recorder else None

    def decode(self, contexts: Sequence[Context]) -> Tensor:
        all_logits = []
        for slot, context in enumerate(contexts):
            state = self.states[slot]
            cache = state.cache
            # Here longrope changes its table, so the cached keys are stale.
            if context.length == self.longrope_limit:
                cache = {}
            arguments = dict(cache)
            if cache and self.takes_positions:
                place = torch.tensor([[context.length]], device=self.device)
                arguments["position_ids"] = shifted(place, [sum(context.shifts)])
            tokens, media = (context.tokens[-1:], ()) if cache else (context.tokens, context.media)
            logits, state.cache = self._run(tokens, arguments, media)
            if self.recorder:
                state.routes.append(self.recorder.take()[-1:].clone())
            all_logits.append(logits[-1].clone())
        return torch.stack(all_logits)

    def _read(self, chunk: Chunk) -> tuple[Tensor, StockState]:
        """Return the logits after a whole context, [1, vocabulary], and its state."""
        state = StockState()

        def forward() -> Tensor:
            logits, state.cache = self._run(chunk.context.tokens, {}, chunk.context.media)
            if self.recorder:
                state.routes.append(self.recorder.take())
            return logits

        with inference(self.device, self.dtype):
            logits = PromptLogits(self.model, forward, [-1], lambda: self._run([1], {})[0])
            if chunk.scoring:
                logits.score(chunk.scoring, 0, chunk.stop)
        return logits.last, state

    def _run(
        self, tokens: Sequence[int], arguments: dict[str, Any], media: Sequence[Media] = ()
    ) -> tuple[Tensor, StockCache]:
        """Return the logits, [tokens, vocabulary], and the cache."""
        placed_media = [(item, len(tokens)) for item in media]
        places = torch.arange(len(tokens), device=self.device)
        ids = torch.tensor([tokens], device=self.device)
        with inference(self.device, self.dtype), self.towers.feeding(placed_media, places):
            output = self.model(input_ids=ids, use_cache=self.cache_works, **arguments)
        return output.logits[0], _cache_in(output) if self.cache_works else {}


def _cache_in(output: Any) -> StockCache:
    """Return the cache in a model's output, which the model takes back under the same name."""
    return {name: output[name] for name in output if name in ("cache", "past_key_values", "cache_params", "state")}


def _bytes_in(cache: object) -> int:
    """Return the size of all tensors in a cache, wherever its class keeps them."""
    total = 0
    seen: set[int] = set()
    stack = [cache]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            total += item.nbytes
        elif isinstance(item, dict):
            stack += list(item.values())
        elif isinstance(item, list | tuple):
            stack += item
        else:
            stack += list(getattr(item, "__dict__", {}).values())
    return total
