"""The CUDA path against the same oracle as the CPU's."""

import gc
import re

import pytest
import torch

import plain
import plain_muon
import tiny
import treadle
from treadle.kernels import attention
from treadle.kernels.layout import AttentionLayout
from treadle.verification.compare import compare_devices

# A back end that fails its self-test is passed over with a warning, and a run goes on. A test must not.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(is passed over|without CUDA graphs)")]

FP32, BF16 = {"device": "cuda"}, {"device": "cuda", "precision": "auto"}
ALONE = {"processes": 1}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fp32_equals_stock_transformers_on_the_cpu(family, make_recipe, tiny_model, steps):
    result = treadle.train(make_recipe(family, train=FP32, parallel=ALONE, moe={"counts": "exact"}))
    expected = plain.train(plain.load(tiny_model(family)), steps, balance=family in tiny.BALANCED)
    plain.assert_same(plain.history(result.folder), expected)


@pytest.mark.parametrize(
    "more",
    [{}, {"lora": {"rank": 4}}, {"train": {"recompute": "selective"}}, {"parallel": {"offload": True}}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_bf16_with_the_flash_kernel_is_close_to_fp32(family, more, make_recipe, tiny_model, capsys):
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {}))

    def first_step(train):
        sections = {**more, "train": more.get("train", {}) | train | {"steps": 1}}
        sections["parallel"] = more.get("parallel", {}) | ALONE
        return treadle.train(make_recipe(model, tiny.token_rows(40), batch={"rows": 40}, **sections)).metrics[0]

    low = first_step(BF16)
    printed = capsys.readouterr().out
    assert re.search(r"attention (flash\d|cudnn|varlen)", printed)
    assert "head triton" in printed
    assert "bfloat16 compute" in printed
    high = first_step({"device": "cpu"})
    assert low["loss"] == pytest.approx(high["loss"], rel=0.01)
    assert low["grad_norm"] == pytest.approx(high["grad_norm"], rel=0.03)


@pytest.mark.parametrize("sampler", [{}, {"device": "cuda:0"}], ids=["builtin", "process"])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_the_sampler_agrees_with_the_trainer(precision, limit, sampler, make_rl, capsys):
    recipe = make_rl(objective={"beta": 0.1}, train={"device": "cuda", "precision": precision}, sampler=sampler)
    assert max(row["sampling/sampling_logp_difference/mean"] for row in treadle.train(recipe).metrics) < limit
    assert "its own prompt" not in capsys.readouterr().out


@pytest.mark.filterwarnings("error:The sampler decodes one completion at a time")
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "falcon_h1", "jamba"])
def test_a_hybrid_decodes_in_batches_and_graphs(family, make_rl):
    recipe = make_rl(family, train={"device": "cuda", "precision": "bf16"}, sampler={"rows": 5})
    assert max(row["sampling/sampling_logp_difference/mean"] for row in treadle.train(recipe).metrics) < 0.1


def test_qlora_and_8_bit_optimizer_state_with_a_reference(make_recipe):
    pytest.importorskip("bitsandbytes")
    sections = {"objective": {"name": "asft"}, "lora": {"quantize": "nf4"}, "optimizer": {"bits": 8}}
    found, expected = (
        treadle.train(make_recipe(train={"device": kind}, **sections)).metrics for kind in ("cuda", "cpu")
    )
    assert [row["grad_norm"] for row in found] == pytest.approx([row["grad_norm"] for row in expected], rel=0.03)


def test_diffusion_is_as_on_the_cpu(make_recipe, llada2):
    recipe = make_recipe(llada2, objective={"name": "diffusion", "block_size": 4, "confidence_loss": 2})
    assert {check.status for check in compare_devices(treadle.load_recipe(recipe), "cuda", "fp32")} == {"pass"}
    result = treadle.train(recipe, ["train.device=cuda", "train.precision=bf16"])
    assert isinstance(treadle.generate(result.folder, "Hi", max_tokens=9), str)


@pytest.mark.parametrize("parents", [(), (None, None, 1)])
@pytest.mark.parametrize(("window", "value_size"), [(None, 64), (5, 64), (None, 32)])
def test_varlen_equals_the_reference_and_keeps_samples_apart(window, value_size, parents):
    torch.manual_seed(0)
    layout = AttentionLayout.of((130, 1, 69), parents).to(torch.device("cuda"))
    rule = attention.AttentionRule(0.2, window)
    low = [torch.randn(200, *shape, device="cuda").bfloat16() for shape in ((8, 64), (2, 64), (2, value_size))]
    outer = torch.randn(200, 8, value_size, device="cuda")

    def results(attend, inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        output = attend(*inputs, layout, rule).float()
        return dict(enumerate([output, *(grad.float() for grad in torch.autograd.grad(output, inputs, outer))]))

    found = results(attention.varlen, low)
    plain.assert_close(found, results(attention.reference, [tensor.float() for tensor in low]), 0.01)
    for tensor in low:
        tensor[:130] += 1
    assert torch.equal(results(attention.varlen, low)[0][130:], found[0][130:])


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_deterministic_run_resumes_bit_for_bit(family, offload, make_recipe):
    rows = [{"input_ids": [3 + (i * n) % 250 for i in range(400)]} for n in range(1, 21)]
    sections = {"lora": {"rank": 4, "dropout": 0.1}} if offload else {}

    def recipe(steps):
        train = BF16 | {"steps": steps, "deterministic": True}
        return make_recipe(family, rows, train=train, parallel=ALONE | {"offload": offload}, **sections)

    unbroken, broken = recipe(4), recipe(2)
    treadle.train(broken)
    plain.assert_identical(treadle.train(broken | {"train": unbroken["train"]}).folder, treadle.train(unbroken).folder)


def test_offload_in_fp32_equals_the_plain_loop(make_recipe, tiny_model, steps):
    recipe = make_recipe(train=FP32, parallel=ALONE | {"offload": True}, batch={"micro_tokens": 40})
    plain.assert_same(plain.history(treadle.train(recipe).folder), plain.train(plain.load(tiny_model()), steps))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_idle_experts_get_a_zero_gradient(precision, make_recipe, tmp_path):
    model = tiny.build("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    recipe = make_recipe(tiny.save(model, tmp_path / "m"), train=FP32 | {"precision": precision}, parallel=ALONE)
    grad = plain.history(treadle.train(recipe).folder).grads[2]["model.layers.1.mlp.experts.gate_up_proj"]
    assert [bool(expert.any()) for expert in grad] == [True, True] + [False] * 6


def test_verify_and_generate(make_recipe):
    recipe = make_recipe(train=BF16, parallel=ALONE, lora={"rank": 4})
    assert [check for check in treadle.verify(recipe) if check["status"] == "fail"] == []
    assert 0 < len(treadle.generate(treadle.train(recipe).folder, "hello", max_tokens=8)) <= 8


@pytest.mark.parametrize("offload", [False, True])
def test_a_step_that_runs_out_of_memory_is_done_again_or_names_what_to_change(offload, make_recipe):
    def recipe(**more):
        rows = [{"input_ids": [3 + (row * i * i + row) % 250 for i in range(500)]} for row in range(400)]
        sections = {"batch": {"rows": 400, "micro_tokens": 200_000}, "parallel": ALONE | {"offload": offload}}
        return make_recipe(rows=rows, train=FP32 | {"steps": 1, "recompute": "none"}, **sections, **more)

    expected = plain.history(treadle.train(recipe()).folder)
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        result = treadle.train(recipe())
        with pytest.raises(treadle.TreadleError, match=r"out of memory.*batch\.micro_tokens"):
            treadle.train(recipe(recovery={"out_of_memory": "stop"}))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.metrics[0]["memory/retries"] > 0
    plain.assert_same(plain.history(result.folder), expected)


@pytest.mark.parametrize("offload", [False, True])
def test_muon_and_qk_clip_in_fp32_equal_the_plain_loop(offload, make_recipe, tiny_model, steps):
    optimizer = {"name": "muon", "qk_clip": 2.5}
    result = treadle.train(make_recipe(train=FP32, parallel=ALONE | {"offload": offload}, optimizer=optimizer))
    oracle = plain_muon.Muon(stock := plain.load(tiny_model()), 2.5)
    plain.assert_same(plain.history(result.folder), plain.train(stock, steps, optimizer=oracle))
    assert result.metrics[0]["qk/clipped_heads"] > 0


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_muon_and_qk_clip_in_bf16_use_triton_and_stay_close(family, make_recipe, tiny_model, capsys):
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {}))
    sections = {"parallel": ALONE, "optimizer": {"name": "muon", "qk_clip": 2.5, "lr": 1e-3}}
    low = treadle.train(make_recipe(model, train=BF16 | {"recompute": "selective"}, **sections)).metrics
    assert {"symmetric triton", "max_logits triton"} <= set(re.findall(r"\w+ triton", capsys.readouterr().out))
    for ours, theirs in zip(low, treadle.train(make_recipe(model, **sections)).metrics, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["qk/mean_max_logit"] == pytest.approx(theirs["qk/mean_max_logit"], rel=0.01)


@pytest.mark.parametrize("shape", [(2048, 2048), (6144, 2048), (4, 100, 300)])
def test_muons_update_in_bf16(shape):
    weight = torch.nn.Parameter(torch.zeros(shape, device="cuda"))
    weight.grad = torch.randn(shape, device="cuda")
    treadle.Muon([weight], lr=1).step()
    expected = torch.stack([plain_muon.orth(grad) for grad in weight.grad.view(-1, *shape[-2:])]).view(shape)
    plain.assert_close({"": -weight.detach() / (0.2 * max(shape) ** 0.5)}, {"": expected}, 0.03)
