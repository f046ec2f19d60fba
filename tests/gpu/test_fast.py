"""Each back end and setting that is there for speed, asked for by name, against a run with the reference kernels."""

import importlib.util

import pytest
import torch

import plain
import tiny
import treadle
from treadle.kernels import attention, attention_choice, slots
from treadle.models.tiling import tiler
from treadle.parallel import activation_offload
from treadle.training.loss import StepLoss

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(is passed over|without CUDA graphs)")]

CUDA = torch.device("cuda")
SLOTS = ("rms_norm", "swiglu", "rope", "head")
PLAINEST = [f"kernels.{slot}=reference" for slot in ("attention", *SLOTS, "experts")]


@pytest.fixture
def gradient(make_recipe):
    def first(family, *overrides):
        train, rows = {"device": "cuda", "precision": "bf16", "steps": 1}, tiny.token_rows(40)
        recipe = make_recipe(family, rows, batch={"rows": 40}, train=train, parallel={"processes": 1})
        grads = plain.history(treadle.train(recipe, list(overrides)).folder).grads[0]
        return torch.cat([grads[name].flatten() for name in sorted(grads)])

    return first


def distance(found, expected):
    return (found - expected).norm() / expected.norm()


def needs(backend):
    if reason := slots.missing_requirement(backend, CUDA):
        pytest.skip(reason)


@pytest.mark.parametrize("backend", ["flash4", "flash3", "cudnn", "flash2", "varlen", "flex"])
def test_attention_with_a_shared_prefix_and_every_feature_of_the_back_end(backend):
    needs(backend)
    features = attention_choice.FEATURES[backend]
    rule = attention.AttentionRule(
        1, 99, 30.0 if "cap" in features else None, torch.ones(8) if "sinks" in features else None
    )
    call = attention.AttentionCall(rule, 8, 64, 64, 2)
    assert (
        attention_choice.disagreement(attention_choice.SELF_TESTED[backend], call, CUDA, torch.bfloat16, forest=True)
        is None
    )


@pytest.mark.parametrize("backend", ["triton", "liger"])
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_a_run_with_one_back_end_in_every_slot(backend, recompute, gradient):
    needs(backend)
    found = gradient("qwen3", f"train.recompute={recompute}", *(f"kernels.{slot}={backend}" for slot in SLOTS))
    assert distance(found, gradient("qwen3", *PLAINEST, "train.precision=fp32")) < 0.05


@pytest.mark.parametrize(
    ("family", "override", "limit"),
    [
        ("gemma2", "kernels.attention=flex", 0.05),
        ("llama", "train.compile=true", 0.05),
        ("llama", "train.precision=fp16", 0.01),
        ("llama", "train.precision=fp8", 0.3),
    ],
)
def test_a_run_with_a_setting(family, override, limit, gradient):
    if "fp8" in override and not (importlib.util.find_spec("torchao") and torch.cuda.get_device_capability() >= (8, 9)):
        pytest.skip("needs torchao and compute capability 8.9")
    assert distance(gradient(family, override), gradient(family, *PLAINEST, "train.precision=fp32")) < limit


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_tiled_recomputation_in_fp32_equals_none(family, gradient, monkeypatch):
    monkeypatch.setattr(tiler, "TILE_TOKENS", 64)
    found, expected = (
        gradient(family, "train.precision=fp32", f"train.recompute={mode}") for mode in ("tiled", "none")
    )
    assert distance(found, expected) < 1e-4


def test_offloaded_activations_change_no_bit(gradient, monkeypatch):
    monkeypatch.setattr(activation_offload, "SMALLEST", 1)
    common = "train.deterministic=true", "batch.micro_tokens=200"
    assert torch.equal(*(gradient("llama", *common, f"parallel.offload_activations={on}") for on in ("true", "false")))


def test_packs_are_pinned_and_none_waits_for_the_device(gradient, monkeypatch):
    accumulate, seen = StepLoss.accumulate, []

    def strictly(loss, packs, *args, **kwargs):
        seen.extend(pack.tokens.is_pinned() and pack.layout.bounds.is_pinned() for pack in packs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return accumulate(loss, packs, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(StepLoss, "accumulate", strictly)
    gradient("llama", "batch.micro_tokens=200")
    assert len(seen) > 1
    assert all(seen)
