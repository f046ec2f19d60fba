"""Attention after cached prefixes: a chunk's outputs are the last of those of its whole sequence."""

import warnings

import pytest
import torch

import gpu_libraries
from treadle.kernels import attention, cpu
from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.prefix_attention import with_prefixes

CPU = torch.device("cpu")


def check(attend, rule):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(150, heads, 16, generator=generator).bfloat16() for heads in (4, 2, 2))
    whole = attention.reference(query.float(), key.float(), value.float(), AttentionLayout.of((120, 30)), rule)
    new = [*range(70, 120), 149]
    layout = AttentionLayout.of_runs((50, 1), (120, 30), CPU).to(CPU)
    with torch.inference_mode():
        actual = with_prefixes(attend)(query[new], key, value, layout, rule)
    torch.testing.assert_close(actual.float(), whole[new], rtol=0, atol=0.02)


@pytest.mark.parametrize("settings", [{}, {"window": 9}, {"chunk": 32}], ids=str)
@pytest.mark.parametrize("backend", ["flash2", "flash3", "flash4", "cudnn", "varlen", "ascend", "native", "sdpa"])
def test_the_models_own_back_end_runs_after_a_prefix(backend, settings):
    if backend == "native" and cpu.missing_requirement():
        pytest.skip("needs the C kernels")
    with gpu_libraries.installed(), warnings.catch_warnings():
        warnings.filterwarnings("error", "kernels.attention")
        check(attention.BACKENDS[backend], AttentionRule(0.25, **settings))


@pytest.mark.parametrize("settings", [{}, {"cap": 1.0, "sinks": torch.arange(4.0)}], ids=["plain", "cap and sinks"])
def test_a_back_end_that_ignores_the_prefix_is_passed_over(settings):
    def faulty(query, key, value, layout, rule):
        own = len(query)
        return attention.reference(query, key[-own:], value[-own:], AttentionLayout.of(layout.lengths), rule)

    with pytest.warns(UserWarning, match="passed over after a cached prefix"):
        check(faulty, AttentionRule(0.25, **settings))
