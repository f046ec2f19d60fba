"""Choosing the sampler for a model that is in this process."""

import torch

from treadle.data.media.loader import MediaLoader
from treadle.models.stock import Model
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder
from treadle.sampling.engine.decoder import build_decoder
from treadle.sampling.engine.scheduler import Engine


def build_engine(
    model: Model,
    attention: str,
    dtype: torch.dtype,
    slots: int,
    max_length: int,
    loader: MediaLoader | None = None,
    blocks: BlockConfig | None = None,
) -> Engine | BlockDecoder:
    """Build a sampler for `slots` completions at once, each of up to `max_length` tokens with its prompt.

    `attention` names the model's attention back end. `blocks` is given for a block-diffusion model.
    """
    if blocks:
        return BlockDecoder(model, dtype, blocks, slots)
    return Engine(build_decoder(model, attention, dtype, slots, max_length, loader), slots)
