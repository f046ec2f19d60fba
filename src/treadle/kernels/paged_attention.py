"""Attention for decoding: one query for each sequence, over keys and values that lie in the pages of a KV cache.

Row s of the block table lists sequence s's pages in order, so its token t is at

    pages[table[s, t // page size], head, t % page size]

The query is that of the sequence's last token, whose key and value are in the pages already. Whatever a query does not
attend to may hold anything, such as NaN or the number of no page, and has no effect. A length of 0 gives zeros. No back
end waits for the device, so a CUDA graph can capture them all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.attention import AttentionRule, eager_attention


def paged_attention(
    query: Tensor,  # [sequences, heads, key size]
    key_pages: Tensor,  # [pages, key heads, page size, key size]
    value_pages: Tensor,  # [pages, key heads, page size, value size]
    table: Tensor,  # [sequences, most pages], int32
    lengths: Tensor,  # [sequences], int32
    rule: AttentionRule,
) -> Tensor:
    """Return the outputs, [sequences, heads, value size], in the dtype of the values."""
    return reference(query, key_pages, value_pages, table, lengths, rule)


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
    query = query.to(key.dtype).unflatten(1, (key_heads, -1))  # heads that share keys take the place of a sequence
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
