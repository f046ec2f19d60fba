"""Attention for decoding: one query for each sequence, over keys and values that lie in the pages of a KV cache.

Row s of the block table lists sequence s's pages in order, so its token t is at

    pages[table[s, t // page size], head, t % page size]

The query is that of the sequence's last token, whose key and value are in the pages already. Whatever a query does not
attend to may hold anything, such as NaN or the number of no page, and has no effect. A length of 0 gives zeros. No back
end waits for the device, so a CUDA graph can capture them all.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.attention import AttentionRule, eager_attention
from treadle.kernels.cpu import paged_attention as in_c
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, choose, missing_requirement

PagedAttend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, AttentionRule], Tensor]


class PagedShape(NamedTuple):
    """The sizes that a back end is compiled and self-tested for."""

    heads: int
    key_heads: int
    page_size: int
    key_size: int
    value_size: int


def paged_attention(
    query: Tensor,  # [sequences, heads, key size]
    key_pages: Tensor,  # [pages, key heads, page size, key size]
    value_pages: Tensor,  # [pages, key heads, page size, value size]
    table: Tensor,  # [sequences, most pages], int32
    lengths: Tensor,  # [sequences], int32
    rule: AttentionRule,
) -> Tensor:
    """Return the outputs, [sequences, heads, value size], in the dtype of the values."""
    sequences, heads, key_size = query.shape
    pages, key_heads, page_size, value_size = value_pages.shape
    # The fast back ends take these for granted.
    assert key_pages.shape == (pages, key_heads, page_size, key_size) and heads % key_heads == 0
    assert key_pages.is_contiguous() and value_pages.is_contiguous() and key_pages.dtype == value_pages.dtype
    assert table.shape[0] == lengths.shape[0] == sequences and table.dtype == lengths.dtype == torch.int32
    shape = PagedShape(heads, key_heads, page_size, key_size, value_size)
    attend = BACKENDS[fastest_backend(shape, query.device, key_pages.dtype)]
    query = query.to(key_pages.dtype).contiguous()
    return attend(query, key_pages, value_pages, table.contiguous(), lengths.contiguous(), rule)


def reference(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, rule: AttentionRule
) -> Tensor:
    """Copy each sequence's keys and values out of their pages, and attend to the copy."""
    key_heads, page_size = key_pages.shape[1:3]
    capacity = table.shape[1] * page_size
    ends = lengths.long()[:, None]
    firsts = _first_attended(ends, rule)
    places = firsts + torch.arange(min(capacity, rule.reach or capacity), device=query.device)
    visible = (places < ends)[:, None, None]
    # Other places read the first one again, and so see no page or slot that is not the sequence's.
    places = torch.where(places < ends, places, firsts)
    pages = table.gather(1, places // page_size).masked_fill(ends == 0, 0)
    key = key_pages[pages, :, places % page_size].transpose(1, 2)
    value = value_pages[pages, :, places % page_size].transpose(1, 2)
    query = query.unflatten(1, (key_heads, -1))  # heads that share keys take the place of a sequence
    if rule.cap or rule.sinks is not None:
        output = eager_attention(query, key, value, visible, rule, (key_heads, -1))
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=rule.scale)
    return output.flatten(1, 2).masked_fill(ends[:, None] == 0, 0).to(value_pages.dtype)


def _first_attended(lengths: Tensor, rule: AttentionRule) -> Tensor:
    """Return the place of the first key that the last token of each sequence attends to."""
    if rule.chunk:
        return (lengths - 1).clamp(min=0) // rule.chunk * rule.chunk
    return (lengths - rule.window).clamp(min=0) if rule.window else torch.zeros_like(lengths)


def native(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, rule: AttentionRule
) -> Tensor:
    settings = rule.scale, rule.window, rule.chunk, rule.cap, rule.sinks
    return in_c.paged_attention(query, key_pages, value_pages, table, lengths, *settings)


def with_triton(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, table: Tensor, lengths: Tensor, rule: AttentionRule
) -> Tensor:
    from treadle.kernels.triton.paged_attention import paged_attention

    return paged_attention(query, key_pages, value_pages, table, lengths, rule)


BACKENDS: dict[str, PagedAttend] = {"triton": with_triton, "native": native, "reference": reference}


@functools.cache
def fastest_backend(shape: PagedShape, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the fastest back end that passes its self-test on such pages."""
    unreadable = in_c.unsupported_reason(dtype, max(shape.key_size, shape.value_size))
    test = functools.partial(self_test, shape=shape, device=device, dtype=dtype)
    reasons: dict[str, UnsupportedReason] = {
        "triton": missing_requirement("triton", device) or functools.partial(test, "triton"),
        "native": missing_requirement("native", device) or unreadable or functools.partial(test, "native"),
        "reference": None,
    }
    return choose("paged_attention", "auto", reasons)


def self_test(backend: str, shape: PagedShape, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare a back end with the reference under each kind of rule, on sequences that share pages and need splits."""
    longest = 300
    pages = -(-longest // shape.page_size)
    lengths = torch.tensor([longest, 0, 37], dtype=torch.int32, device=device)
    table = torch.arange(pages, dtype=torch.int32, device=device).flip(0).repeat(len(lengths), 1)
    scale = shape.key_size**-0.5

    def run(name: str, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor) -> list[Tensor]:
        rules = AttentionRule(scale), AttentionRule(scale, 21, 1.0, sinks), AttentionRule(scale, chunk=140)
        with torch.autocast(device.type, enabled=False):
            return [BACKENDS[name](query, keys, values, table, lengths, rule) for rule in rules]

    shapes = [
        (len(lengths), shape.heads, shape.key_size),
        (pages, shape.key_heads, shape.page_size, shape.key_size),
        (pages, shape.key_heads, shape.page_size, shape.value_size),
        (shape.heads,),
    ]
    tested = functools.partial(run, backend)
    return disagreement(tested, functools.partial(run, "reference"), shapes, device, dtype, backward=False)
