"""What the engine needs of a decoder, and what all decoders share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from treadle.models.linears import use_linear_backend
from treadle.models.stock import Model
from treadle.models.towers import Towers
from treadle.sampling.engine.cache.budget import CacheNeeds, CacheSize
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.cache.paged_cache import PageCopy
from treadle.sampling.engine.prompt_logits import Scoring


@dataclass(frozen=True)
class Chunk:
    """The next tokens of a context, which one pass reads. It splits no image or clip."""

    context: Context
    start: int
    stop: int
    scoring: Scoring | None = None  # if the request wants its prompt's log-probabilities


class Decoder(Protocol):
    """Runs the model for the engine. It holds the pages' tensors, and the fixed state of each slot."""

    towers: Towers

    @property
    def allocated_bytes(self) -> int:
        """The memory that it has taken for pages and slots."""

    def needs(self, max_length: int) -> CacheNeeds:
        """Run the model on a few tokens, to find what it keeps of a sequence."""

    def open(self, size: CacheSize) -> None:
        """Make the cache's tensors, in place of any earlier ones. It comes after `needs`, and before all below."""

    def prepare_pages(self, highest: Sequence[int], copies: Sequence[PageCopy] = ()) -> None:
        """Make room for each pool's pages up to these, and copy some."""

    def prefill(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[Any]]:
        """Return the logits and the fixed state after each chunk. If it fails, it can be called again."""

    def place(self, slot: int, state: Any) -> None:
        """Start a slot from a fixed state, which can be used again."""

    def state(self, slot: int) -> Any:
        """Return a copy of a slot's fixed state. Only a decoder that can continue from a state is asked."""

    def move(self, source: int, target: int) -> None:
        """Move a slot's fixed state to a free slot."""

    def free(self, slot: int) -> None: ...

    def routes(self, slot: int, context: Context, start: int) -> Tensor | None:
        """Return the routes of the tokens that a slot has read, from the one at `start` on, if it records any."""

    def decode(self, contexts: Sequence[Context]) -> Tensor:
        """Read the next token of the context in each of the first slots, and return the logits that follow."""


def use_decoding_kernels(model: Model) -> None:
    """Switch the linear layers to the linear slot on a CPU, where it has a kernel for a step's few rows."""
    if model.device.type == "cpu":
        use_linear_backend(model)


@contextmanager
def inference(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Run the model without gradients, in the compute dtype."""
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def shifted(places: Tensor, shifts: Sequence[float]) -> Tensor:
    """Return the positions of the tokens at these places. They differ only after media with multi-axis RoPE."""
    return places + torch.tensor(shifts, device=places.device) if any(shifts) else places
