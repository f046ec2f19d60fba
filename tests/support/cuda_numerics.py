"""Where CUDA's kernels give other numbers than the CPU's, emulated on the CPU.

- `_foreach_copy_`, with which FSDP moves weights, takes 16-bit floats through fp32. All NaNs come back alike.
- `index_add` and `scatter_add`, which are also the backward passes of `index_select` and `gather`, use atomics. In 16
  bits they round after each addend. So does the backward pass of indexing, and that of an embedding in a short pack.

The CPU's kernels are replaced in the dispatcher, since a dispatch mode would not see inside FSDP's own operators.
"""

import contextlib
import functools
import traceback
import warnings
from collections import Counter

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
CUDA_NAN = 0x7FFF  # in both


@contextlib.contextmanager
def emulated():
    """Give this process CUDA's numerics. Yield the longest sum that was rounded at each addend, by call site.

    Sums of one addend are exact, and are left out.
    """
    rounded_sums = Counter()
    add = functools.partial(_add_one_by_one, rounded_sums)
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("_foreach_copy_", _foreach_copy, "CPU")
        for name, kernel in HALF_KERNELS.items():
            either = functools.partial(_by_dtype, functools.partial(kernel, add), torch.library.get_kernel(name, "CPU"))
            library.impl(name, either, "CPU", with_keyset=True)
        yield rounded_sums


def call(function, *arguments):
    """Call a function under the emulation. Ranks take this as their work."""
    with emulated():
        return function(*arguments)


def _foreach_copy(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
        if target.dtype in HALF_DTYPES:
            target.view(torch.int16).masked_fill_(target.isnan(), CUDA_NAN)


def _by_dtype(half_kernel, stock_kernel, keys, first, *args, **kwargs):
    result = half_kernel(first, *args, **kwargs) if first.dtype in HALF_DTYPES else None
    return stock_kernel.call_boxed(keys, first, *args, **kwargs) if result is None else result


def _add_one_by_one(rounded_sums, target, pick, addends):
    """Add to the elements of `target` that `pick` selects, and round after each addend."""
    positions = pick(torch.arange(target.numel()).view(target.shape))
    addends = addends.expand(positions.shape).flatten()
    counted = addends != 0
    positions, order = positions.flatten()[counted].sort(stable=True)
    addends = addends[counted][order]
    turns = torch.arange(len(positions)) - torch.searchsorted(positions, positions)
    longest = int(turns.max()) + 1 if len(turns) else 0

    sums = target.flatten().clone()
    for turn in range(longest):
        now = turns == turn
        sums[positions[now]] += addends[now]
    if longest > 1:
        site = _call_site()
        rounded_sums[site] = max(rounded_sums[site], longest)
    return target.copy_(sums.view(target.shape))


def _call_site():
    """Return the autograd node that is running, or else the innermost caller outside torch and this file."""
    if node := torch._C._current_autograd_node():
        return node.name()
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    return next(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames) if frame.filename != __file__)


def _index_add_(add, target, dim, index, source, alpha=1):
    return add(target, lambda positions: positions.index_select(dim, index), source * alpha)


def _scatter_add_(add, target, dim, index, source):
    return add(target, lambda positions: positions.gather(dim, index), source[tuple(map(slice, index.shape))])


def _index_put_(add, target, indices, values, accumulate=False, unsafe=False):
    key = tuple(slice(None) if index is None else index for index in indices)
    return add(target, lambda positions: positions[key], values) if accumulate else None


def _embedding_dense_backward(add, grad, indices, rows, padding, scale_by_frequency):
    """CUDA's kernel for up to 3,072 tokens sums each 32 of them in fp32, and rounds as it adds those sums."""
    assert not scale_by_frequency
    indices = indices.flatten()
    addends = grad.reshape(len(indices), -1).float() * (indices != padding)[:, None]
    group_size = 32 if len(indices) <= 3072 else len(indices)
    groups = torch.arange(len(indices)) // group_size
    sums = addends.new_zeros(int(groups[-1]) + 1, rows, addends.shape[1])
    sums = sums.index_put_((groups, indices), addends, accumulate=True).to(grad.dtype)
    return add(torch.zeros_like(sums[0]), lambda positions: positions.expand(sums.shape), sums)


def _out_of_place(kernel):
    return lambda add, target, *args, **kwargs: kernel(add, target.clone(), *args, **kwargs)


HALF_KERNELS = {
    "aten::index_add_": _index_add_,
    "aten::index_add": _out_of_place(_index_add_),
    "aten::scatter_add_": _scatter_add_,
    "aten::scatter_add": _out_of_place(_scatter_add_),
    "aten::_index_put_impl_": _index_put_,
    "aten::embedding_dense_backward": _embedding_dense_backward,
}
