"""The grouped experts: their biases' gradients, and their matmuls on a GPU that has no grouped kernel."""

from unittest import mock

import pytest
import torch

import cuda_numerics
import fake_gpu
import own_loop
import plain
import tiny
from treadle.kernels import experts
from treadle.models.moe import experts_of
from treadle.models.replacements.experts import install

A100 = fake_gpu.Card("NVIDIA A100-SXM4-80GB", capability=(8, 0))


def test_an_experts_bias_gets_the_gradient_of_all_its_tokens():
    """In bf16, 256 + 1 is 256."""
    stack, *_ = experts_of(tiny.build("gpt_oss")).values()
    install(stack, grouped=True, dtype=torch.bfloat16)
    picks = torch.tensor([[3]] * 1000 + [[1]] * 7)
    with cuda_numerics.emulated() as rounded_sums:
        stack(torch.randn(len(picks), 64), picks, torch.ones(len(picks), 1)).sum().backward()
    assert stack.down_proj_bias.grad[:, 0].tolist() == [0, 7, 0, 1000]
    assert not rounded_sums


@pytest.fixture
def without_kernel(monkeypatch):
    monkeypatch.setattr(experts, "_lacks_grouped_kernel", lambda rows: True)
    monkeypatch.setattr(torch, "_grouped_mm", None)


def test_the_loop_over_experts_passes_the_self_test(without_kernel):
    assert experts.self_test(torch.device("cpu"), torch.float32) is None


def test_the_loop_over_experts_trains_like_stock_and_is_not_recomputed(make_recipe, tiny_model, steps, without_kernel):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    recipe = make_recipe(model, train={"recompute": "selective"}, batch={"micro_tokens": 4096})
    with (
        mock.patch("treadle.parallel.parallelize.linear_backend_is_faster", return_value=False),  # as on a GPU
        mock.patch.object(experts, "multiply_each", wraps=experts.multiply_each) as loops,
    ):
        found = own_loop.train(recipe | {"moe": {"balance_loss": 0}}, steps[:1])
    plain.assert_same(found, plain.train(plain.load(model), steps[:1]))
    assert loops.call_count == 2 * 3  # two matmuls, each with two more in the backward pass


@pytest.mark.parametrize(
    ("card", "train", "lora"),
    [
        pytest.param(A100, {"recompute": "selective"}, None, id="a100"),
        pytest.param(A100, {"recompute": "selective"}, {"quantize": "nf4"}, id="qlora"),
        pytest.param(
            fake_gpu.H100, {"recompute": "none", "precision": "fp16"}, None, id="fp16", marks=pytest.mark.extended
        ),
    ],
)
def test_a_layer_waits_once_on_a_gpu_without_the_kernel(card, train, lora, tmp_path):
    model = fake_gpu.model_folder(tmp_path, "qwen3-30b-moe", num_hidden_layers=2, num_experts=8)
    recipe = {"model": {"name": model}, "lora": lora, "train": train, "batch": {"micro_tokens": 64}}
    (step,) = fake_gpu.train(recipe, [fake_gpu.token_rows([64])], card=card, traces=False)
    assert step.read_backs.total() == 2 + 2, step.read_backs  # beside the step's loss and the experts' counts
