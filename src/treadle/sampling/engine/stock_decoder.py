"""Decoding one slot at a time, for a model that cannot be decoded in batches."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.data.sample import Media
from treadle.models.rope_scaling import table_limits, use_table_of_each_sample
from treadle.models.towers import Towers
from treadle.sampling.engine.decoder import inference, shifted


class StockDecoder:
    """Gives each slot a stock cache and its own forward pass."""

    def __init__(self, towers: Towers, dtype: torch.dtype) -> None:
        self.towers = towers
        self.model = towers.model
        self.dtype = dtype
        self.device = self.model.get_input_embeddings().weight.device
        self.states: dict[int, tuple[list[int], dict[str, Any]]] = {}
        use_table_of_each_sample(self.model)
        self.longrope_limit = table_limits(self.model.config).get("longrope")
        # A model with towers would derive a token's position from the last prompt that it saw, which may be another's,
        # and Bamba would count from 0 again. Learned positions, as in RoBERTa, may have an offset of their own.
        has_rope = getattr(self.model.config.get_text_config(), "rope_parameters", None)
        self.takes_positions = bool(self.towers.modules or has_rope)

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
            if cache and self.takes_positions:
                place = torch.tensor([[len(earlier)]], device=self.device)
                arguments["position_ids"] = shifted(place, shifts[slot : slot + 1])
            logits, cache = self._run([token] if cache else [*earlier, token], arguments)
            self.states[slot] = [*earlier, token], cache
            all_logits.append(logits)
        return torch.stack(all_logits)

    @functools.cached_property
    def _cache_works(self) -> bool:
        """Whether the model can go on from its cache. If not, as with BLT and CPM-Ant, each step reads every token."""
        tokens = torch.ones(1, 3, dtype=torch.long, device=self.device)
        try:
            with inference(self.device, self.dtype):
                cache = _cache_in(self.model(input_ids=tokens, use_cache=True))
                self.model(input_ids=tokens[:, :1], use_cache=True, **cache)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever its own code does with the cache
            return False
        return True

    def _run(
        self, tokens: Sequence[int], cache: dict[str, Any], media: Sequence[Media] = ()
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the last logits and the cache."""
        use_cache = self._cache_works
        placed_media = [(item, len(tokens)) for item in media]
        places = torch.arange(len(tokens), device=self.device)
        with inference(self.device, self.dtype), self.towers.feeding(placed_media, places):
            output = self.model(input_ids=torch.tensor([tokens], device=self.device), use_cache=use_cache, **cache)
            return output.logits[0, -1].clone(), _cache_in(output) if use_cache else {}


def _cache_in(output: Any) -> dict[str, Any]:
    """Return the cache in a model's output, which the model takes back under the same name."""
    return {name: output[name] for name in output if name in ("cache", "past_key_values", "cache_params", "state")}
