"""Training under CUDA's numerics: its rounding of sums in 16 bits, and its copies that rewrite NaNs."""

import pytest
import torch

import cuda_numerics
import own_loop
import plain
import tiny
import treadle
from treadle.kernels.gather import merge_repeats
from treadle.kernels.layout import AttentionLayout

pytestmark = pytest.mark.llama_layers(2)

BF16 = {"precision": "bf16", "steps": 1}
ONE_ROUNDING = 2**-9  # in bf16, of a tensor's norm
PAIRS = [{"prompt": f"Say the number {n}, and nothing else", "chosen": str(n), "rejected": "no" * n} for n in (1, 2, 3)]


def error(found, exact):
    return (found.double() - exact).norm() / exact.norm()


@pytest.mark.parametrize(
    "gather",
    [
        lambda rows, indices: rows.index_select(0, indices),
        lambda rows, indices: rows.gather(0, indices[:, None].expand(-1, 64)),
        lambda rows, indices: rows[indices],
        lambda rows, indices: torch.nn.functional.embedding(indices, rows),
    ],
    ids=["index_select", "gather", "index", "embedding"],
)
def test_the_emulation_rounds_each_addend(gather):
    """In bf16, 256 + 1 is 256. An embedding's kernel adds 32 rows at a time, so it gets one 1 in each 32."""
    rows = torch.zeros(2, 64, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.zeros(32 * 9, 64, dtype=torch.bfloat16)
    grad[::32] = 1
    grad[0] = 256
    with cuda_numerics.emulated() as rounded_sums:
        gather(rows, torch.ones(len(grad), dtype=torch.int64)).backward(grad)
    assert rows.grad[:, 0].tolist() == [0, 256]
    assert list(rounded_sums.values()) == [9]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_prefix_that_256_samples_share_has_its_gradient_rounded_once(dtype):
    layout = AttentionLayout.of([40] + [3] * 256, [None] + [0] * 256)
    keys = torch.zeros(sum(layout.lengths), 2, 16, dtype=dtype, requires_grad=True)
    grad = torch.randn(len(layout.paths), 2, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    with cuda_numerics.emulated():
        layout.along_paths(keys).backward(grad)
    exact = torch.zeros(keys.shape, dtype=torch.float64).index_add(0, layout.paths, grad.double())
    assert error(keys.grad, exact) < torch.finfo(dtype).eps / 4


def test_a_frequent_tokens_embedding_has_its_gradient_rounded_once():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, (2, 1500), generator=generator)
    grad = torch.randn(2, 1500, 64, generator=generator).bfloat16()
    exact = torch.zeros(5, 64, dtype=torch.float64).index_add(0, tokens.flatten(), grad.flatten(0, 1).double())

    def table_gradient(grad):
        table = torch.zeros(5, 64, dtype=torch.bfloat16, requires_grad=True)
        with cuda_numerics.emulated():
            torch.nn.functional.embedding(tokens, table).backward(grad)
        return table.grad

    assert error(table_gradient(merge_repeats(grad, tokens)), exact) < ONE_ROUNDING
    assert error(table_gradient(grad), exact) > 3 * ONE_ROUNDING


@pytest.mark.parametrize(
    ("family", "objective", "sections"),
    [
        ("llama", "dpo", {}),
        ("qwen2", "dpo", {"kernels": {"head": "reference"}}),
        ("qwen3_moe", "dpo", {}),
        ("qwen3_5", "dpo", {}),
        ("qwen2", "sft", {"parallel": {"offload": True}}),  # FSDP hands the embedding its table in bf16
        ("gpt2", "sft", {"parallel": {"offload": True}}),  # its positions have a table too
        ("llama", "grpo", {}),
    ],
)
def test_no_sum_in_a_bf16_step_is_rounded_at_each_addend(family, objective, sections, make_recipe, make_rl):
    # The CPU's own attention sums in fp32, and so would hide the gather that a GPU's needs.
    sections = sections | {"train": BF16, "kernels": {"attention": "reference", **sections.get("kernels", {})}}
    if objective == "grpo":
        recipe = make_rl(family, **sections)
    else:
        rows = PAIRS if objective == "dpo" else None
        recipe = make_recipe(family, rows, objective={"name": objective}, **sections)
    with cuda_numerics.emulated() as rounded_sums:
        (step,) = treadle.train(recipe).metrics
    assert step["grad_norm"] > 0
    assert not rounded_sums


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sharded_qlora_trains_on_the_right_weights(precision, make_recipe, tiny_model):
    model = tiny_model(hidden_size=128, intermediate_size=128)
    recipe = make_recipe(model, lora={"rank": 4, "quantize": "nf4"}, train={"precision": precision})
    steps = [tiny.token_rows(4)]
    on_a_cpu = own_loop.train(recipe, steps, processes=2)
    as_on_cuda = own_loop.train(recipe, steps, processes=2, wrapper=cuda_numerics.call)
    assert as_on_cuda.losses == on_a_cpu.losses
    plain.assert_close(as_on_cuda.grads[0], own_loop.train(recipe, steps).grads[0], 0.02)
