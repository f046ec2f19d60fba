"""What a CPU can show of flex attention, the rope slot and the self-tests."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention

import families
import plain
import tiny
from treadle.kernels import attention, attention_choice, backends, elementwise, experts, slots
from treadle.kernels.attention import AttentionCall, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.libraries import flex
from treadle.models.replacements import rotary
from treadle.runtime.errors import InputError

CPU, FP32 = torch.device("cpu"), torch.float32


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("rule", "how"),
    [
        (AttentionRule(1), {}),
        (AttentionRule(1, 99, 30.0, torch.ones(4)), {"forest": True}),
        (AttentionRule(1), {"blocks": True}),
    ],
)
def test_flex_equals_the_reference(rule, how, monkeypatch):
    """Uncompiled, it has a backward pass that works on a CPU."""
    monkeypatch.setattr(flex, "kernel", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    assert attention_choice.disagreement(attention.flex, AttentionCall(rule, 4, 16, 8, 2), CPU, FP32, **how) is None


@pytest.mark.parametrize(("window", "blocks"), [(None, False), (300, False), (None, True)])
def test_flexs_tiles_cover_the_mask(window, blocks):
    """The compiled kernel skips tiles that are not listed, and does not mask the full ones."""
    layout = AttentionLayout.of(
        (400, 1, 250, 390), (None, 0, 0, None), blocks=torch.arange(1041) // 8 if blocks else None
    )
    mask = flex.block_mask(layout, window)
    pairs = zip(layout.lengths, layout.key_lengths, strict=True)
    parts = (
        [m == 0 for m in layout.block_masks(FP32)] if blocks else [attention.visible(*p, window, CPU) for p in pairs]
    )
    expected = torch.block_diag(*parts)
    q, k = torch.arange(len(expected))[:, None], torch.arange(expected.shape[1])

    def listed(counts, indices):
        tiles = torch.zeros_like(indices[0, 0], dtype=torch.bool)
        tiles.scatter_(1, indices[0, 0].long(), torch.arange(tiles.shape[1]) < counts[0, 0, :, None])
        return tiles[q // flex.TILE, k // flex.TILE]

    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(full | (partial & mask.mask_mod(0, 0, q, k)), expected)
    assert not (partial & full).any()
    assert (partial | full).float().mean() < 0.5
    assert full.any() != blocks


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_rope_slot_changes_one_model_and_not_its_logits(family, tiny_model):
    model, other = (plain.load(tiny_model(family)) for _ in range(2))
    kernel, tokens = mock.Mock(side_effect=elementwise.rope), torch.arange(3, 17).view(2, 7)
    for module in model.modules():
        if hasattr(module, "head_dim") and (stock := rotary.stock_rotation(module)):
            module.forward = rotary.rotating_with(kernel, module, stock)
    expected = other(tokens).logits
    assert not kernel.called
    torch.testing.assert_close(model(tokens).logits, expected)
    listed_as_usual = families.FAMILIES.get(family, families.USUAL)["rope"]
    never_call_it = ("cohere", "gpt_neox", "bloom", "falcon", "granitemoehybrid", "deepseek_v32")
    assert kernel.called == (listed_as_usual and family not in never_call_it)


@pytest.mark.parametrize("slot", ["rms_norm", "swiglu"])
def test_auto_passes_over_an_entry_that_fails_its_self_test(slot, monkeypatch):
    right = getattr(elementwise, slot)

    def kernel(backend, x, *more):
        if backend == "triton":
            raise RuntimeError("no such instruction")
        return right(0.9 * x + 0.1 * x.detach(), *more)  # only its gradient is wrong

    monkeypatch.setattr(
        backends,
        "missing_requirement",
        lambda backend, device: None if backend in ("triton", "liger") else "it is absent",
    )
    monkeypatch.setattr(backends, "backend_of", lambda slot, backend: functools.partial(kernel, backend))
    reasons = backends.unsupported_reasons(slot, [8], CPU, torch.bfloat16)
    with pytest.warns(UserWarning, match="is passed over") as caught:
        assert slots.choose(slot, "auto", reasons) == "fused"
    assert ["no such instruction" in str(one.message) for one in caught] == [True, False]
    with pytest.raises(InputError, match=f"kernels.{slot}: liger cannot run here, because it differs"):
        slots.choose(slot, "liger", reasons)


def test_the_self_test_of_grouped_matmuls(monkeypatch):
    assert experts.self_test(CPU, FP32) is None
    right = torch._grouped_mm
    monkeypatch.setattr(torch, "_grouped_mm", lambda rows, weight, ends: right(rows, weight.roll(1, 0), ends))
    assert "differs" in experts.self_test(CPU, FP32)
