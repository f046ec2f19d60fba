"""The Triton kernels as a GPU gets them: with 64-bit counts and offsets, and compiled for three generations.

The interpreter ignores a parameter's annotation, so only the compiler shows what a count of 2^31 becomes.
"""

import importlib
import importlib.util
import itertools
import os
import pkgutil
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from four_bit_rows import LAYOUTS
from paged_cases import paged_case
from treadle.kernels import backends, head, max_logits, paged_attention, recurrence, symmetric
from treadle.kernels.four_bit import decoding

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

VARIANTS = {"rms_norm": [300], "swiglu": [200], "rope": [40], "head": [head.LogitTransform(0.5, 3.0)]}


def all_kernels():
    """Every kernel in the package. Those with an underscore are called only from other kernels."""
    import triton

    import treadle.kernels.triton as package

    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    members = itertools.chain.from_iterable(vars(module).items() for module in modules)
    return {kernel for name, kernel in members if isinstance(kernel, triton.JITFunction) and not name.startswith("_")}


def launches():
    """Run the self-tests without their kernels, and return the arguments and options that each is launched with."""
    import triton

    seen = {}

    def record(kernel, *arguments, grid, warmup, **options):
        seen[kernel] = (arguments, options)

    cpu = torch.device("cpu")
    with mock.patch.object(triton.JITFunction, "run", record), mock.patch.object(symmetric, "MIN_TRITON_ROWS", 128):
        for slot, variants in VARIANTS.items():
            backends.self_test(slot, "triton", variants, cpu, torch.bfloat16)
        symmetric.self_test(cpu, torch.bfloat16)
        max_logits.self_test(cpu, torch.bfloat16, 96)
        recurrence.self_test("triton", cpu)
    assert len(seen) == 10
    found = list(seen.items())
    for rule, dtype in [("chunk", torch.float32), ("cap", torch.bfloat16), ("sinks", torch.bfloat16)]:
        with mock.patch.object(triton.JITFunction, "run", record):
            paged_attention.with_triton(*paged_case([300], rule, 8, 2, 128, 128, dtype=dtype))
        found += [seen.popitem(), seen.popitem()]
    for layout in LAYOUTS.values():
        with mock.patch.object(triton.JITFunction, "run", record):
            ends = torch.ones(2, dtype=torch.int32) if layout.factors == "none" else None
            decode = decoding.backend_of("triton")
            decode(decoding.random_rows(layout, (2, 5)), layout, slice(0, 2), torch.bfloat16, ends)
        found.append(seen.popitem())
    return found


def compile_launch(kernel, arguments, options, capability):
    """Compile a kernel for the types that Triton's own launcher gives these arguments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    _, signature, constants, attributes = kernel._pack_args(backend, options, *bind(*arguments, **options))
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants, attributes), target, options)


def check_offsets():
    narrow = [
        f"{kernel.fn.__module__}.{kernel.fn.__name__}({parameter.name})"
        for kernel in all_kernels()
        for parameter in kernel.params
        if parameter.annotation in ("i32", "u32")
    ]
    for kernel, launch in launches():
        code = compile_launch(kernel, *launch, 90).asm
        assert code["cubin"]
        # A count has to arrive whole, and a product of an index and a stride must not wrap around.
        if found := re.search(r"tt\.func public.*%\w+: i32|arith\.muli .*[ x]i32\b", code["ttir"]):
            narrow.append(f"{kernel.fn.__module__}.{kernel.fn.__name__}: {found[0][:60]}")
    assert not narrow, "\n".join(narrow)


def check_generations():
    for (kernel, launch), capability in itertools.product(launches(), (80, 100)):
        assert compile_launch(kernel, *launch, capability).asm["cubin"]


def apart(function, cache):
    """In another process, since Triton settles on import whether it interprets."""
    program = f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_counts_and_offsets_have_64_bits_on_hopper(tmp_path):
    apart(check_offsets, tmp_path)


def test_tritons_compile_for_ampere_and_blackwell(tmp_path):
    apart(check_generations, tmp_path)


@pytest.mark.gpu
def test_swiglu_writes_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    gate = torch.ones(2**31 + 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    swiglu = backends.backend_of("swiglu", "triton")
    for tensor in (out := swiglu(gate, gate.detach()), *torch.autograd.grad(out, gate, gate.detach())):
        assert tensor.min() == tensor.max() > 0.7
