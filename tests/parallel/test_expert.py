"""One MoE layer's experts, whole or split: how often they wait for the device, what they copy, and how they sum."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from treadle.kernels.experts import TokenPermutation
from treadle.models.moe import experts_of
from treadle.models.replacements import experts
from treadle.parallel.expert import split_experts
from treadle.planning.stand_ins import fake_axis

TOKENS = 96
PICKS = 4
SPLITS = [{}, {"expert": 4}, {"tensor": 2}, {"expert": 2, "tensor": 2}]


class Operators(TorchDispatchMode):
    """Notes the operators that read a value back on CUDA, and the size of the largest fp32 result."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.largest_fp32 = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        unknown_size = name == "repeat_interleave" and not (kwargs or {}).get("output_size")
        if unknown_size or name in ("_local_scalar_dense", "bincount", "nonzero", "masked_select", "_unique2"):
            self.waits.append(name)
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.dtype == torch.float32:
                self.largest_fp32 = max(self.largest_fp32, tensor.numel())
        return result


class Copies(TorchFunctionMode):
    """Notes the methods that read a tensor back without an operator."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu"):
            self.waits.append(function.__name__)
        return function(*args, **(kwargs or {}))


def watched_pass(expert=1, tensor=1):
    """Run one layer's experts forward and backward in bf16, as the first rank of those that split them."""
    model = tiny.build("qwen3_moe", num_hidden_layers=1).bfloat16()
    (stack,) = experts_of(model).values()
    experts.install(stack, grouped=True, dtype=torch.bfloat16)
    if expert * tensor > 1:
        split_experts(model, fake_axis(expert), fake_axis(tensor))
    hidden = torch.randn(TOKENS, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    top_k_index = torch.randint(model.config.num_experts, (TOKENS, PICKS))
    top_k_weights = torch.rand(TOKENS, PICKS, requires_grad=True)
    with Operators() as operators, Copies(operators.waits):
        with torch.autocast("cpu", torch.bfloat16):
            output = stack(hidden, top_k_index, top_k_weights)
        output.backward(torch.ones_like(output))
    assert top_k_weights.grad.any()
    return operators, hidden, output


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_a_layer_waits_once_if_its_experts_are_split_and_otherwise_never(split):
    operators, *_ = watched_pass(**split)
    assert operators.waits == (["tolist"] if split else [])


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_without_the_grouped_kernel_a_layer_waits_once_and_gives_the_same(split, monkeypatch):
    torch.manual_seed(0)
    _, expected_hidden, expected = watched_pass(**split)
    monkeypatch.setattr("treadle.kernels.experts._lacks_grouped_kernel", lambda rows: True)
    torch.manual_seed(0)
    operators, hidden, output = watched_pass(**split)
    assert operators.waits == ["tolist"]
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
    torch.testing.assert_close(hidden.grad, expected_hidden.grad, rtol=0, atol=0)


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_no_pick_is_copied_to_fp32(split):
    operators, hidden, _ = watched_pass(**split)
    assert operators.largest_fp32 < hidden.numel()


@pytest.mark.parametrize("kept", [1, 0.5, 0], ids="{} of the picks".format)
def test_a_tokens_rows_are_summed_with_one_rounding(kept):
    """With 64 picks, adding in bf16 would be off by several times the spacing."""
    generator = torch.Generator().manual_seed(0)
    tokens, k, width = 8, 64, 32
    picks = torch.randperm(tokens * k, generator=generator)[: int(kept * tokens * k)]
    permutation = TokenPermutation.of(picks, torch.empty(tokens, k))
    rows = torch.rand(len(picks), width, generator=generator).bfloat16().requires_grad_()
    weights = torch.rand(tokens, k, generator=generator).bfloat16().requires_grad_()
    hidden = torch.zeros(tokens, width, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.rand(tokens, width, generator=generator).bfloat16()

    combined = permutation.combine(rows, weights)
    combined.backward(grad)
    permutation.dispatch(hidden).backward(rows.detach())

    exact_rows = rows.detach().double().requires_grad_()
    exact_weights = weights.detach().double().requires_grad_()
    owner = torch.nn.functional.one_hot(picks // k, tokens).double().T
    exact = owner @ (exact_rows * exact_weights.flatten()[picks, None])
    exact.backward(grad.double())
    one_rounding = {"rtol": 2**-8, "atol": 0, "check_dtype": False}
    torch.testing.assert_close(combined, exact, **one_rounding)
    torch.testing.assert_close(hidden.grad, owner @ exact_rows, **one_rounding)
    torch.testing.assert_close(rows.grad, exact_rows.grad, **one_rounding)
    # Its products are rounded before they are summed.
    torch.testing.assert_close(weights.grad, exact_weights.grad, rtol=2**-7, atol=0, check_dtype=False)
