"""What the engine needs of a decoder, and what all decoders share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from treadle.data.sample import Media
from treadle.models.linears import linear_backend_is_faster, use_linear_backend
from treadle.models.stock import Model
from treadle.models.towers import Towers


class Decoder(Protocol):
    """Runs the model for the engine, and holds the state of each slot: its KV cache and any recurrent state."""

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


def use_decoding_kernels(model: Model, dtype: torch.dtype) -> None:
    """Switch the linear layers to the faster matmul kernel, if there is one for this device and dtype."""
    if linear_backend_is_faster(model, model.device, dtype):
        use_linear_backend(model)


@contextmanager
def inference(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Run the model without gradients, in the compute dtype."""
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def shifted(places: Tensor, shifts: Sequence[float]) -> Tensor:
    """Return the positions of the tokens at these places. They differ only after media with multi-axis RoPE."""
    return places + torch.tensor(shifts, device=places.device) if any(shifts) else places
