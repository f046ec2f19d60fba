"""The scans on the GPU kernels of flash-linear-attention, mamba-ssm and causal-conv1d, given the samples' bounds.

Every size comes from the layout's lengths on the host, so nothing is read back from the device.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from treadle.kernels.attention import repeat_kv
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans import convolution as plain
from treadle.kernels.scans.paths import ALL_TOKENS, TokenSlice, on_each_path

FLA_CHUNK = 64
MAMBA2_CHUNK = 128

# Takes each input's pieces, one for each segment of a batch, the segments' first states (None if all are empty), and
# whether their last states are wanted. Returns each segment's output, and those last states.
Recurrence = Callable[[list[list[Tensor]], Tensor | None, bool], tuple[Sequence[Tensor], Tensor | None]]


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: AttentionLayout) -> Tensor:
    """Run the delta rule on flash-linear-attention: one call for a pack, or one for each level of shared prefixes."""
    per_channel = g.shape[2] > 1
    if per_channel:
        from fla.ops.kda import chunk_kda as kernel
    else:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as kernel

    def run(inputs: Sequence[Tensor], lengths: tuple[int, ...], states: Tensor | None, keeps_states: bool) -> Any:
        bounds, host_bounds, chunk_indices = _fla_bounds(lengths, value.device)
        output, last_states = kernel(
            *(x[None] for x in inputs),
            initial_state=states,
            output_final_state=keeps_states,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds,
            cu_seqlens_cpu=host_bounds,
            **({} if per_channel else {"chunk_indices": chunk_indices}),
        )
        return output[0], last_states

    def recurrence(pieces: list[list[Tensor]], states: Tensor | None, keeps_states: bool) -> Any:
        lengths = tuple(map(len, pieces[0]))
        output, last_states = run([torch.cat(parts) for parts in pieces], lengths, states, keeps_states)
        return output.split(lengths), last_states

    heads = value.shape[1]  # earlier releases need a key for each value head
    inputs = (repeat_kv(query, heads), repeat_kv(key, heads), value, g.squeeze(2), beta.squeeze(2))
    if layout.paths is None:
        return run(inputs, layout.lengths, None, False)[0]
    return _by_level(recurrence, inputs, layout, padded_to=None)


@functools.lru_cache(maxsize=32)  # the library caches what it derives from them by their identity, for all layers
@torch.inference_mode(False)
def _fla_bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return `cu_seqlens` on the device and on the host, and each chunk's sequence and number within it."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)])
    chunks = [(row, start // FLA_CHUNK) for row, length in enumerate(lengths) for start in range(0, length, FLA_CHUNK)]
    return _sent(bounds, device), bounds, _sent(torch.tensor(chunks), device)


def _sent(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for the work that is queued there."""
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def mamba2_scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, layout: AttentionLayout) -> Tensor:
    """Run Mamba-2's scan on mamba-ssm. It takes a first state only for each row, so a forest goes in padded batches."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def run(rows: Sequence[Tensor], **options: Any) -> Any:
        x, dt, b, c = rows
        return mamba_chunk_scan_combined(x, dt, a[:, 0].contiguous(), b, c, MAMBA2_CHUNK, D=d[:, 0], **options)

    def recurrence(pieces: list[list[Tensor]], states: Tensor | None, keeps_states: bool) -> Any:
        rows = [pad_sequence(parts, batch_first=True) for parts in pieces]  # where dt is zero, the state stays
        result = run(rows, initial_states=states, return_final_states=keeps_states)
        output, last_states = result if keeps_states else (result, None)
        return [row[: len(part)] for row, part in zip(output.unbind(), pieces[0], strict=True)], last_states

    inputs = (x, dt.squeeze(2), b, c)
    if layout.paths is None:
        return run([tensor[None] for tensor in inputs], seq_idx=_seq_idx(layout))[0]
    return _by_level(recurrence, inputs, layout, padded_to=MAMBA2_CHUNK)


def mamba1_scan(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, layout: AttentionLayout
) -> Tensor:
    """Run Mamba-1's scan on mamba-ssm. Its kernel takes neither bounds nor a first state, so each sample is a call."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    def on_sample(inputs: list[Tensor]) -> list[Tensor]:
        u, delta, own_b, own_c = (tensor.flatten(1).T[None].to(x.dtype).contiguous() for tensor in inputs)
        output = selective_scan_fn(
            u, delta, a.contiguous(), own_b, own_c, D=d[:, 0], delta_bias=dt_bias[:, 0], delta_softplus=True
        )
        return [output[0].T[..., None]]

    return on_each_path(on_sample, (x, dt, b, c), layout)[0]


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor, layout: AttentionLayout, silu: bool, own: TokenSlice = ALL_TOKENS
) -> Tensor:
    """Run the convolution on causal-conv1d, where its kernel for channels-last rows takes these sizes."""
    from causal_conv1d import causal_conv1d_fn

    channels, width = weight.shape
    if channels % 8 or not 2 <= width <= 4:
        return plain.convolution(x, weight, bias, layout, silu, own)

    def on_row(row: Tensor, seq_idx: Tensor | None = None) -> Tensor:
        if row.stride(1) != 1 or row.stride(0) % 8 or row.storage_offset() % 8:
            row = row.clone(memory_format=torch.contiguous_format)
        activation = "silu" if silu else None
        return causal_conv1d_fn(row[None].mT, weight, bias.to(weight.dtype), seq_idx, activation=activation)[0].T

    if layout.paths is None and own.ranks == 1:
        return on_row(x, _seq_idx(layout))
    return plain.convolve(on_row, x, layout, width - 1, own)


def _seq_idx(layout: AttentionLayout) -> Tensor:
    """Return the number of each token's segment, [1, tokens], in int32."""
    tokens = torch.arange(sum(layout.lengths), dtype=torch.int32, device=layout.bounds.device)
    return torch.bucketize(tokens, layout.bounds[1:], out_int32=True, right=True)[None]


def _by_level(
    recurrence: Recurrence, inputs: Sequence[Tensor], layout: AttentionLayout, padded_to: int | None
) -> Tensor:
    """Run a recurrence on a forest, in batches of segments. If it pads them, `padded_to` is its kernel's chunk."""
    segments = [x.split(list(layout.lengths)) for x in inputs]
    has_children = set(layout.parents)
    states: dict[int | None, Tensor] = {}
    outputs: dict[int, Tensor] = {}
    for batch in _batches(layout, padded_to):
        pieces = [[parts[index] for index in batch] for parts in segments]
        first_states = _stacked([states.get(layout.parents[index]) for index in batch])
        results, last_states = recurrence(pieces, first_states, batch[0] in has_children)
        outputs |= zip(batch, results, strict=True)
        if last_states is not None:
            states |= zip(batch, last_states.float().unbind(), strict=True)
    return torch.cat([outputs[index] for index in range(len(layout.lengths))])


def _batches(layout: AttentionLayout, padded_to: int | None) -> Iterator[list[int]]:
    """Yield the segments that run together: those with children a level at a time, and then all the leaves.

    The lengths in a batch that is padded are within a factor of two.
    """
    has_children = set(layout.parents)
    depths: list[int] = []
    batches = defaultdict(list)
    for index, (length, parent) in enumerate(zip(layout.lengths, layout.parents, strict=True)):
        depths.append(0 if parent is None else depths[parent] + 1)
        level = depths[index] if index in has_children else len(layout.lengths)
        size_class = ((length - 1) // padded_to).bit_length() if padded_to else 0
        batches[level, size_class].append(index)
    for key in sorted(batches):
        yield batches[key]


def _stacked(states: Sequence[Tensor | None]) -> Tensor | None:
    """Stack the segments' first states, with zeros for the roots. Returns None if all are roots."""
    known = next((state for state in states if state is not None), None)
    if known is None:
        return None
    empty = torch.zeros_like(known)
    return torch.stack([empty if state is None else state for state in states])
