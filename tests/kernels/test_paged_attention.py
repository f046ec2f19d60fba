"""Paged attention against attention written out in float64, on pools that are NaN wherever no query attends."""

import dataclasses
from unittest import mock

import pytest
import torch

from paged_cases import RULES, expected_outputs, paged_case
from treadle.kernels import cpu, paged_attention
from treadle.kernels.paged_attention import BACKENDS, PagedShape

needs_native = pytest.mark.skipif(bool(cpu.missing_requirement()), reason="needs the C kernels")
ON_A_CPU = ["reference", pytest.param("native", marks=needs_native)]
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 0.03}
LENGTHS = [1, 16, 0, 17, 24, 25, 256, 531]


def check(attend, case):
    actual = attend(*case)
    assert actual.dtype == case[2].dtype
    torch.testing.assert_close(actual.double(), expected_outputs(*case), rtol=0, atol=LIMITS[actual.dtype])


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("backend", ON_A_CPU)
def test_a_query_attends_to_its_own_tokens_only(backend, rule, dtype):
    check(BACKENDS[backend], paged_case(LENGTHS, rule, dtype=dtype))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 3, 5), (9, 3, 16, 64, 64), (35, 1, 7, 192, 128), (2, 2, 512, 512, 512), (1, 1, 4, 1032, 8)]
)
def test_any_shape(shape):
    check(paged_attention.paged_attention, paged_case([3, 270], "plain", **PagedShape(*shape)._asdict()))


@needs_native
def test_the_kernel_for_avx2():
    library = cpu.library.__wrapped__
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2"):
        narrow = library("paged_attention")
    with mock.patch.object(paged_attention.in_c, "library", lambda name: narrow):
        for dtype in LIMITS:
            check(BACKENDS["native"], paged_case(LENGTHS, "plain", dtype=dtype))


@needs_native
def test_a_native_output_does_not_depend_on_the_other_sequences():
    query, keys, values, table, lengths, rule = paged_case(LENGTHS, "plain")
    together = BACKENDS["native"](query, keys, values, table, lengths, rule)
    assert torch.equal(BACKENDS["native"](query[-1:], keys, values, table[-1:], lengths[-1:], rule), together[-1:])


@pytest.mark.parametrize("backend", ON_A_CPU)
def test_a_nan_that_is_attended_to_is_not_hidden(backend):
    query, keys, values, table, lengths, rule = paged_case([300, 5], "cap")
    keys[table[0, 17], :, 2] = torch.nan
    outputs = BACKENDS[backend](query, keys, values, table, lengths, rule)
    assert outputs[0].isnan().all() and outputs[1].isfinite().all()


@needs_native
def test_a_length_past_the_table_is_refused():
    query, keys, values, table, lengths, rule = paged_case([20], "plain")
    with pytest.raises(IndexError, match="block table"):
        paged_attention.paged_attention(query, keys, values, table[:, :1], lengths, rule)


@needs_native
@pytest.mark.parametrize("ignored", ["window", "chunk", "cap", "sinks"])
def test_a_back_end_that_ignores_part_of_the_rule_is_passed_over(ignored):
    def faulty(*arguments):
        return paged_attention.reference(*arguments[:-1], dataclasses.replace(arguments[-1], **{ignored: None}))

    choose = paged_attention.fastest_backend.__wrapped__
    arguments = PagedShape(4, 2, 16, 8, 8), torch.device("cpu"), torch.bfloat16
    assert choose(*arguments) == "native"
    with mock.patch.dict(BACKENDS, native=faulty), pytest.warns(UserWarning, match="native is passed over"):
        assert choose(*arguments) == "reference"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_cuda_graph_reads_the_lengths_and_the_table_anew(backend):
    case = paged_case([531, 40], "plain", device="cuda")
    table, lengths = case[3:5]
    BACKENDS[backend](*case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = BACKENDS[backend](*case)
    table.copy_(table.flip(0))
    lengths.copy_(torch.tensor([33, 300]))
    graph.replay()
    check(lambda *_: outputs.cpu(), case)
