"""The kernels of the `cuda` dispatch key.

Each checks its arguments' devices, notes a launch, and allocates the outputs that the operator's meta kernel gives.
Indices, counts and masks are computed, by the CPU's kernel, so code that branches on them gets true answers.
Floating-point tensors are never computed: they are zeros on the device, and `READ_VALUE` when read back.
"""

import functools
import re

import torch
from torch import Tensor

from fake_gpu import driver
from fake_gpu.record import MixedDevicesError, note_launch, note_read_back

READ_VALUE = 2.0  # as a loss or a gradient's norm it is finite, and large enough to be clipped
MOST_COMPUTED = 2**20  # elements; larger tensors of integers are left as zeros too
COMPUTED_DTYPES = {torch.bool, torch.int16, torch.int32, torch.int64}  # bytes hold quantised or offloaded floats

# These change only a tensor's description, so the CPU's kernel serves any device.
DESCRIPTIVE = {"set_", "resize_", "is_set_to"}
# CUDA has kernels of its own for these, where a CPU build would break them up into other operators.
FUSED_ON_CUDA = re.compile(
    r"_foreach_.*|_fused_rms_norm|_grouped_mm|_chunk_cat.*|split_with_sizes_copy.out|copy_|convolution(_backward)?"
)
# The shape or the value of their result is on the device, so the host waits for it.
READS_BACK = {
    *("nonzero", "masked_select", "bincount", "equal"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
TAKES_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", *INDEXING}  # as pointwise operators do

_libraries = []  # a registration lasts as long as its library


def install():
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, operator = name.partition("::")
        wanted = namespace == "aten" and (has_kernel(name, "CPU") or FUSED_ON_CUDA.fullmatch(operator))
        if wanted and not has_kernel(name, "CUDA"):
            library.impl(name, functools.partial(_run_named, name), "CUDA")
    others = torch.library.Library("_", "IMPL")
    others.fallback(run, "CUDA")
    _libraries.extend([library, others])


def stand_in_for(name):
    """Give another library's operator, such as `bitsandbytes::quantize_4bit`, one launch in place of its default."""
    library = torch.library.Library(name.partition("::")[0], "IMPL")
    library.impl(name, functools.partial(_run_named, name), "CUDA")
    _libraries.append(library)


def _run_named(name, /, *args, **kwargs):
    return run(_operator(name), *args, **kwargs)


@functools.cache
def _operator(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def run(op, /, *args, **kwargs):
    name = op._opname
    if op.is_view or name in DESCRIPTIVE:
        return op._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
    if name in SPECIAL:
        return SPECIAL[name](*args, **kwargs)
    _check_devices(op, args, kwargs)
    if name not in ("empty", "empty_strided"):
        note_launch(name)
    if name in INDEXING and _indexes_by_mask(name, *args):
        return _run_on_host(op, args, kwargs, "boolean indexing")
    if name in READS_BACK or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return _run_on_host(op, args, kwargs, name)
    if name == "_grouped_mm":
        return _grouped_mm(op, *args, **kwargs)

    result = _allocate_outputs(op, args, kwargs)
    if name == "topk" and args[0].is_floating_point():
        _spread_evenly(result[1], *args)
    elif name not in ("empty", "empty_strided"):
        _compute_integers(op, args, kwargs, result)
    return result


def _tensors(value):
    """Return the tensors in nested lists, tuples and dictionaries."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in _tensors(item)] if isinstance(value, list | tuple) else []


def _mapped(value, convert, device):
    """Return nested arguments with each tensor converted, and each device replaced by `device`."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(item, convert, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_mapped(item, convert, device) for item in value)
    if isinstance(value, torch.Generator):
        return None
    return torch.device(device) if isinstance(value, torch.device) else value


def _call(op, args, kwargs):
    """Call an operator. torch gives a kernel a number in place of a wrapped one, which only another overload takes."""
    pairs = zip(op._schema.arguments, args, strict=False)
    has_number = any(str(argument.type) == "Tensor" and isinstance(value, int | float) for argument, value in pairs)
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def _written(op, args, kwargs):
    """Return the tensors that an operator changes in place."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])


def _check_devices(op, args, kwargs):
    name = op._opname
    strays = [tensor for tensor in _tensors((args, kwargs)) if not tensor.is_cuda]
    if not strays:
        return
    if name in INDEXING and args[0].is_cuda:
        host_indices = {id(index) for index in _tensors(args[1]) if index.is_cpu}
        strays = [tensor for tensor in strays if id(tensor) not in host_indices]
        if host_indices:
            note_read_back("blocking copy of indices to the device")
    if torch.Tag.pointwise in op.tags or name in TAKES_HOST_SCALARS or name.startswith("_foreach_"):
        written = {id(tensor) for tensor in _written(op, args, kwargs)}
        strays = [tensor for tensor in strays if tensor.ndim or not tensor.is_cpu or id(tensor) in written]
    if strays:
        raise MixedDevicesError(f"{op} got cuda tensors, and one of shape {[*strays[0].shape]} on {strays[0].device}")


def _indexes_by_mask(name, tensor, indices, values=None, *_):
    masks = [index for index in _tensors(indices) if index.dtype == torch.bool and index.is_cuda]
    becomes_masked_fill = name != "index" and values.is_cpu and len(_tensors(indices)) == 1
    return bool(masks) and not becomes_masked_fill


def _run_on_host(op, args, kwargs, what):
    """Run an operator whose result's shape depends on its inputs' values."""
    note_read_back(what)
    if op._schema.is_mutable and args[0].dtype not in COMPUTED_DTYPES:
        return args[0]
    host_args, host_kwargs = _mapped((args, kwargs), driver.on_host, "cpu")
    result = _call(op, host_args, host_kwargs)
    return args[0] if op._schema.is_mutable else _mapped(result, _to_device, "cuda")


def _to_device(tensor):
    moved = driver.allocate(tensor.shape, tensor.stride(), tensor.dtype)
    _copy_integers(moved, tensor)
    return moved


class _Layout(tuple):
    """A tensor's shape, strides and dtype, and whether it is a scalar on the host."""

    @classmethod
    def of(cls, tensor):
        return cls((tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_cpu and not tensor.ndim))


_outputs = {}  # by operator and arguments. Meta kernels are slow, and a model's layers repeat


def _allocate_outputs(op, args, kwargs):
    inputs = _tensors((args, kwargs))
    key = (op, repr(_mapped((args, kwargs), _Layout.of, "meta")))
    if key not in _outputs:
        _outputs[key] = _infer_outputs(op, args, kwargs)
    resized, outputs = _outputs[key]
    for index, shape in resized.items():
        inputs[index].resize_(shape)
    return _built(outputs, inputs)


def _built(output, inputs):
    if isinstance(output, _Layout):
        return driver.allocate(*output[:3])
    if isinstance(output, slice):  # it is one of the inputs
        return inputs[output.start]
    return type(output)(_built(item, inputs) for item in output) if isinstance(output, list | tuple) else output


def _infer_outputs(op, args, kwargs):
    """Run the meta kernel. Return the new shapes of the `out=` tensors that it resized, and its outputs' layouts."""

    def on_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    meta_args, meta_kwargs = _mapped((args, kwargs), on_meta, "meta")
    result = _call(op, meta_args, meta_kwargs)
    meta_inputs = _tensors((meta_args, meta_kwargs))
    pairs = enumerate(zip(_tensors((args, kwargs)), meta_inputs, strict=True))
    resized = {index: after.shape for index, (before, after) in pairs if before.shape != after.shape}
    positions = {id(tensor): index for index, tensor in enumerate(meta_inputs)} if op._schema.is_mutable else {}

    def described(output):
        if isinstance(output, Tensor):
            return slice(positions[id(output)], None) if id(output) in positions else _Layout.of(output)
        if isinstance(output, list):
            return list(map(described, output))
        return tuple(map(described, output)) if isinstance(output, tuple) else output

    return resized, described(result)


def _compute_integers(op, args, kwargs, result):
    """Fill in the integer and boolean outputs of an operator on small tensors."""
    outputs = _tensors(result) or _written(op, args, kwargs)
    if not outputs or not any(tensor.dtype in COMPUTED_DTYPES for tensor in outputs):
        return
    inputs = _tensors((args, kwargs))
    if any(tensor.numel() > MOST_COMPUTED for tensor in inputs + outputs):
        return
    if op._opname == "histc":  # on a CPU it takes no integers
        _copy_integers(result, op(driver.on_host(args[0]).double(), *args[1:], **kwargs))
        return
    is_random_draw = torch.Tag.nondeterministic_seeded in op.tags and any(map(Tensor.is_floating_point, inputs))
    if is_random_draw or op._opname.startswith(("_embedding_bag", "_efficient_attention", "_flash_attention")):
        return
    host_args, host_kwargs = _mapped((args, kwargs), driver.on_host, "cpu")
    computed = _call(op, host_args, host_kwargs)
    if not op._schema.is_mutable:
        for output, values in zip(outputs, _tensors(computed), strict=True):
            _copy_integers(output, values)


def _copy_integers(target, source):
    if target.dtype in COMPUTED_DTYPES and target.numel() <= MOST_COMPUTED:
        driver.on_host(target).copy_(driver.on_host(source))


def _grouped_mm(op, left, right, *args, **kwargs):
    """torch has a kernel for bf16 on two generations of GPU. Otherwise it reads the offsets back, and loops."""
    if left.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] not in (9, 10):
        note_read_back("_grouped_mm without a kernel")
    assert left.dtype == right.dtype
    # The meta kernel knows only bf16.
    factors = [torch.empty_strided(x.shape, x.stride(), dtype=torch.bfloat16, device="meta") for x in (left, right)]
    _, (shape, stride, *_) = _infer_outputs(op, (*factors, *args), kwargs)
    return driver.allocate(shape, stride, left.dtype)


def _spread_evenly(indices, scores, k, dim=-1, *_):
    """Let `topk` pick each column in turn, as a balanced router does."""
    picks = indices.movedim(dim, -1)
    _copy_integers(picks, torch.arange(picks.numel(), device="cpu").view(picks.shape) % scores.shape[dim])


def _copy(target, source, non_blocking=False):
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    source = source.expand_as(target)
    if not target.numel():
        return target
    note_launch("copy_")
    if target.is_cpu and not (non_blocking and target.is_pinned()):
        note_read_back("copy to the host")
    elif source.is_cpu and not non_blocking:
        note_read_back("blocking copy to the device")  # it waits for all that the stream has queued
    if target.is_cpu and source.is_floating_point() and target.numel() <= MOST_COMPUTED:
        return target.fill_(READ_VALUE)
    _copy_integers(target, source)
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    if all(tensor.is_cuda for tensor in (*targets, *sources)):
        note_launch("_foreach_copy_")
        for target, source in zip(targets, sources, strict=True):
            _copy_integers(target, source.expand_as(target))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)


def _item(tensor):
    note_read_back("item")
    return READ_VALUE if tensor.is_floating_point() else driver.on_host(tensor).item()


def _cummax(source, values, indices, dim):
    """It has no meta kernel. Indexers use it on their counts of tokens."""
    note_launch("cummax")
    for output, computed in zip((values, indices), driver.on_host(source).cummax(dim), strict=True):
        if output.dtype in COMPUTED_DTYPES:
            driver.on_host(output).copy_(computed)


SPECIAL = {
    "_cummax_helper": _cummax,
    "copy_": _copy,
    "_foreach_copy_": _foreach_copy,
    "_local_scalar_dense": _item,
    "record_stream": lambda tensor, stream: None,
    "_assert_async": lambda *args: None,
}
