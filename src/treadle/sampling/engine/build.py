"""Choosing the sampler for a model that is in this process."""

from typing import Any

import torch

from treadle.data.media.loader import MediaLoader
from treadle.kernels.attention import Attend
from treadle.models.routes.choice import RouteLayout
from treadle.models.stock import Model
from treadle.models.towers import Towers
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder
from treadle.sampling.engine.decoder import Decoder, use_decoding_kernels
from treadle.sampling.engine.decoders.decoding_check import SlotSupport, slot_support
from treadle.sampling.engine.decoders.paged_decoder import PagedDecoder
from treadle.sampling.engine.decoders.stock_decoder import StockDecoder
from treadle.sampling.engine.layers.routes import RouteRecorder
from treadle.sampling.engine.layers.stateful import stateful_modules
from treadle.sampling.engine.scheduler import Engine


def build_engine(
    model: Model,
    attend: Attend | None,
    dtype: torch.dtype,
    slots: int,
    max_length: int,
    loader: MediaLoader | None = None,
    blocks: BlockConfig | None = None,
    tokenizer: Any = None,
    cache_bytes: int | None = None,
    routes: RouteLayout | None = None,
) -> Engine | BlockDecoder:
    """Build a sampler for up to `slots` completions at once, each of up to `max_length` tokens with its prompt.

    `attend` is the attention back end, or None for the model's own. `blocks` is given for a block-diffusion model.
    The tokenizer is needed only for stop strings. With `routes`, each completion has its tokens' experts.

    The cache takes memory as it is used, up to `cache_bytes`, or else up to `max_length` tokens for each slot. A small
    budget lowers `Engine.max_length`, and for a hybrid the slots too.
    """
    if blocks:
        return BlockDecoder(model, dtype, blocks, slots, tokenizer)
    return Engine(_build_decoder(model, attend, dtype, loader, routes), slots, max_length, tokenizer, cache_bytes)


def _build_decoder(
    model: Model, attend: Attend | None, dtype: torch.dtype, loader: MediaLoader | None, routes: RouteLayout | None
) -> Decoder:
    """Build the fastest decoder that the model allows."""
    use_decoding_kernels(model)
    towers = Towers(model.eval(), loader)
    recorder = RouteRecorder(model, routes) if routes else None
    if attend is None:  # it cannot be packed
        return StockDecoder(towers, dtype, recorder)
    stateful = stateful_modules(model)
    # Without such modules it takes only attention to decode, and `probe` has checked that.
    support = slot_support(model) if stateful else SlotSupport.FULL
    if support is SlotSupport.NONE:
        return StockDecoder(towers, dtype, recorder)
    return PagedDecoder(towers, attend, stateful, dtype, continues=support is SlotSupport.FULL, recorder=recorder)
