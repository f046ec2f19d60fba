"""Kernels from outside torch must never get the planner's tensors, which are on no GPU and have no memory."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5

import scan_libraries
from planned import H100, estimator_of
from treadle.models import probe
from treadle.planning import fake_model

ROWS = [{"input_ids": list(range(3, 19))}]
# Each function of the model's file, with the kernel and the package that transformers puts in its place.
KERNELS = {
    "torch_chunk_gated_delta_rule": ("chunk_gated_delta_rule", "fla"),
    "causal_conv1d_fn": ("causal_conv1d_fn", "causal_conv1d"),
}


@pytest.fixture
def launched(monkeypatch):
    """Install kernels that note each call, wrapped as transformers 5.17 does: whatever device the inputs are on."""
    calls = []

    def kernel(*args):
        calls.append(args)
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    monkeypatch.setattr(hub_kernels, "resolve_internal_import", lambda *_: kernel)
    monkeypatch.setattr(probe, "_probe", probe._probe.__wrapped__)  # another test may have filled its cache
    for function, (name, package) in KERNELS.items():
        monkeypatch.setitem(sys.modules, package, SimpleNamespace())
        wrap = hub_kernels.use_kernel_func_from_hub_with_fallback(name, package)
        plain = getattr(modeling_qwen3_5, function)
        monkeypatch.setattr(modeling_qwen3_5, function, wrap(lambda *args, f=plain, **kwargs: f(*args, **kwargs)))
    return calls


def test_recurrent_layers_are_traced_without_their_kernels(make_recipe, launched):
    fake_model = estimator_of(make_recipe("qwen3_5", ROWS), H100).fake_model
    assert fake_model.workload.packable
    assert fake_model.trace(16, "full").backward[1].peak > 0  # the backward pass calls them too
    assert (launched, fake_model.trace_error) == ([], None)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "falcon_h1", "jamba"])
def test_an_installed_librarys_scan_is_planned_in_less_memory(family, make_recipe):
    def retained(**kernels):
        fake_model = estimator_of(make_recipe(family, ROWS, kernels=kernels), H100).fake_model
        trace = fake_model.trace(128, "none")
        assert fake_model.trace_error is None
        return trace.forward[1].retained

    with scan_libraries.installed():
        assert 0 < retained() < retained(scan="reference")
    assert scan_libraries.CALLS == []


def test_a_kernel_in_a_models_own_code_gets_no_address(make_recipe, monkeypatch):
    addresses = []
    forward = modeling_llama.LlamaDecoderLayer.forward

    def launching(layer, hidden, **kwargs):
        addresses.append(hidden.data_ptr())
        return forward(layer, hidden, **kwargs)

    recipe = make_recipe(rows=ROWS)
    estimator_of(recipe, H100)  # the probe, which has real tensors, is cached from here on
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", launching)
    fake_model = estimator_of(recipe, H100).fake_model
    assert fake_model.trace(64, "none").forward[1].retained > 0  # by formula
    assert addresses == []
    assert "data pointer" in fake_model.trace_error


def test_two_tiles_have_the_peaks_of_them_all(make_recipe, monkeypatch):
    def traced():
        trace = estimator_of(make_recipe(rows=ROWS), H100).fake_model.trace(3072, "tiled")
        phases = [*trace.forward, *trace.backward]
        return [(phase.peak, phase.retained) for phase in phases], sum(phase.allocated for phase in phases)

    levels, allocated = traced()
    monkeypatch.setattr(fake_model, "without_repeated_tiles", contextlib.nullcontext)
    all_levels, all_allocated = traced()
    assert levels == all_levels
    assert allocated < all_allocated
