"""`treadle.Muon` in one process, against published values, torch's Muon and the formulas."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import plain
import plain_muon
import tiny
import treadle
from treadle.optim.muon import roles
from treadle.optim.muon.clip import QKClip
from treadle.optim.muon.iteration import SCHEDULES, NewtonSchulz

LLAMA4 = {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 96, "use_qk_norm": False}


def orth(matrix, coefficients="tuned", dtype=torch.float64, **options):
    """What one step takes from a weight of zeros, over its scale."""
    weight = nn.Parameter(torch.zeros_like(matrix, dtype=torch.promote_types(dtype, torch.float32)))
    weight.grad = matrix.to(weight.dtype)
    treadle.Muon([weight], lr=1, momentum=0, coefficients=coefficients, dtype=dtype, **options).step()
    return -weight.detach().double() / (0.2 * max(matrix.shape[-2:]) ** 0.5)


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def give_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    ("name", "diagonal", "near", "far", "in_bf16"),
    [
        ("classic", [0.722876, 1.119204], [0.682, 1.134], [0.471, 1.202], 0.03),
        ("tuned", [1.018629, 1.005632], [0.978, 1.032], [0.475, 1.145], 0.03),
        ("polar", [0.946787, 0.878286], [0.859, 1.141], [0.847, 1.141], 0.08),
    ],
)
def test_each_schedules_values(name, diagonal, near, far, in_bf16):
    matrix = torch.diag(torch.tensor([3.0, 4.0]))
    assert orth(matrix, name).diagonal().tolist() == pytest.approx(diagonal, abs=1e-6)
    assert orth(matrix, name, torch.bfloat16).diagonal().tolist() == pytest.approx(diagonal, abs=in_bf16)
    for low, expected in ((-2, near), (-3, far)):
        values = torch.logspace(low, 0, 20_000, dtype=torch.float64)
        found = orth(torch.diag_embed(torch.stack([values, (1 - values**2).sqrt()], 1)), name)[:, 0, 0]
        assert [found.min().item(), found.max().item()] == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize(("dtype", "on_orth", "on_weight"), [(torch.float64, 1e-6, 1e-6), (torch.bfloat16, 0.03, 1e-3)])
def test_two_worked_steps(dtype, on_orth, on_weight):
    def check(found, expected, tolerance):
        torch.testing.assert_close(found.float(), torch.tensor(expected), atol=tolerance, rtol=0)

    first, second = torch.tensor([[[1.0, 2, 3], [4, 5, 6]], [[1, 0, -1], [2, -3, 1]]])
    check(orth(first, dtype=dtype), [[-0.591518, 0.110997, 0.813512], [0.707256, 0.560562, 0.413868]], on_orth)
    weight = nn.Parameter(torch.ones(2, 3))
    optimizer = treadle.Muon([weight], lr=0.1, dtype=dtype)
    weight.grad = first
    optimizer.step()
    check(weight, [[1.010491, 0.986155, 0.961819], [0.965500, 0.970582, 0.975663]], on_weight)
    weight.grad = second
    optimizer.step()
    check(weight, [[0.979771, 0.948634, 0.959616], [0.934611, 0.970209, 0.940187]], on_weight)
    check(optimizer.state[weight]["momentum_buffer"], [[1.95, 1.9, 1.85], [5.8, 1.75, 6.7]], 1e-6)
    assert second.tolist() == [[1, 0, -1], [2, -3, 1]]


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(("shape", "limit"), [((64, 256), 0.012), ((96, 64), 0.03), ((64, 64), 0.03)])
def test_it_agrees_with_torchs_muon(shape, limit, nesterov):
    """Its momentum has another scale, and so other bf16 roundings, which weigh more in a nearly square matrix."""
    ours, theirs = (nn.Linear(*shape, bias=False) for _ in range(2))
    theirs.load_state_dict(start := copy.deepcopy(ours.state_dict()))
    mine = treadle.Muon(ours, lr=0.02, nesterov=nesterov, coefficients="classic", dtype=torch.bfloat16)
    other = torch.optim.Muon(theirs.parameters(), lr=0.02, nesterov=nesterov, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        for model, optimizer in ((ours, mine), (theirs, other)):
            give_gradients(model, step)
            optimizer.step()
    assert gap(ours.weight - start["weight"], theirs.weight - start["weight"]) < limit
    torch.testing.assert_close(
        0.05 * mine.state[ours.weight]["momentum_buffer"], other.state[theirs.weight]["momentum_buffer"]
    )


@pytest.mark.parametrize("shape", [(300, 310), (300, 700), (700, 450), (3, 40, 17)])
@pytest.mark.parametrize("options", [{}, {"gram": False}, {"kernel": "reference"}], ids=str)
def test_every_way_of_iterating_gives_the_formula(shape, options):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([plain_muon.orth(each) for each in matrix.view(-1, *shape[-2:])]).view(shape)
    assert gap(orth(matrix, dtype=torch.float32, **options), expected) < 2e-5
    assert not orth(0 * matrix, dtype=torch.float32, **options).any()


@pytest.mark.parametrize("kernel", ["reference", "strips"])
def test_the_gram_iteration_in_fp16_is_closer_than_the_plain_one_in_bf16(kernel, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("treadle.kernels.symmetric.MIN_STRIP_ROWS", 16)
    left, _, right = torch.linalg.svd(torch.randn(64, 256), full_matrices=False)
    matrix = (left * torch.logspace(0, -4, 64) @ right).bfloat16()
    gram, whole = (NewtonSchulz(*SCHEDULES["tuned"], torch.bfloat16, d, kernel) for d in (torch.float16, None))
    errors = [gap(each(matrix[None])[0].double(), plain_muon.orth(matrix)) for each in (gram, whole)]
    assert errors[0] < 0.03 < errors[1]


@pytest.mark.parametrize("family", ["phi3", "gpt_neox", "gpt2", "mixtral", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_a_model_steps_block_by_block(family):
    ours = tiny.build(family, **(LLAMA4 if family == "llama4_text" else {}))
    theirs = copy.deepcopy(ours)
    settings = {key: value for key, value in plain.ADAM.items() if key != "clip"}
    optimizers = treadle.Muon(ours, **settings, dtype=torch.float32), plain_muon.Muon(theirs)
    for step in range(2):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            give_gradients(model, step)
            optimizer.step()
    plain.assert_close(ours.state_dict(), theirs.state_dict(), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("blocks", [{"sizes": [48, 16, 16]}, {"sizes": [12, 4, 4]}, {"sizes": [1, 1], "columns": True}])
def test_a_fused_weight_steps_exactly_like_its_unfused_twin(blocks, dtype):
    def apart(tensor):
        dim = -1 if blocks.get("columns") else -2
        parts = tensor.unflatten(dim, (-1, sum(blocks["sizes"]))).split(blocks["sizes"], dim)
        return [part.flatten(dim - 1, dim).contiguous() for part in parts]

    torch.manual_seed(0)
    start, grad = torch.randn(2, 80, 32)
    fused, whole, twins = (
        nn.Parameter(start.clone()),
        nn.Parameter(start.clone()),
        list(map(nn.Parameter, apart(start))),
    )
    for weight, given in zip([fused, whole, *twins], [grad, grad, *apart(grad)], strict=True):
        weight.grad = given
    treadle.Muon([{"params": [fused], "blocks": blocks}, {"params": [whole, *twins]}], lr=0.1, dtype=dtype).step()
    assert all(map(torch.equal, apart(fused), twins))
    assert gap(fused - start, whole - start) > 0.1


def test_a_weight_without_a_gradient_is_left_alone_and_a_zero_gradient_only_decays():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    before, optimizer = copy.deepcopy(model), treadle.Muon(model, lr=0.5)
    for weight in model[1].parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert torch.equal(model[0].weight, before[0].weight)
    assert torch.equal(model[1].weight, 0.95 * before[1].weight)
    assert torch.equal(model[1].bias, before[1].bias)
    assert [optimizer.state[layer.bias]["step"].item() for layer in model] == [0, 1]


def split(model, **options):
    return {name: f"{role.kind}: {role}" for name, role in roles.assign(model, **options).items()}


@pytest.mark.parametrize(
    ("family", "name", "role"),
    [
        ("llama", "model.embed_tokens.weight", "embeddings: adamw"),
        ("llama", "model.layers.0.self_attn.q_proj.bias", "vectors: adamw"),
        ("qwen2", "lm_head.weight", "heads: adamw"),
        ("gpt2", "transformer.wpe.weight", "embeddings: adamw"),
        ("gpt2", "transformer.h.0.attn.c_attn.weight", "projections: muon, columns of 64 + 64 + 64"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight", "projections: muon, rows of 64 + 32 + 32"),
        ("qwen3_moe", "model.layers.0.mlp.gate.weight", "routers: adamw"),
        ("qwen3_moe", "model.layers.0.mlp.experts.gate_up_proj", "experts: muon, rows of 32 + 32"),
        ("qwen2_moe", "model.layers.0.mlp.shared_expert_gate.weight", "vectors: adamw"),
        ("deepseek_v3", "model.layers.1.mlp.shared_experts.gate_proj.weight", "projections: muon, whole"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight", "projections: muon, whole"),
        ("gpt_oss", "model.layers.0.mlp.router.weight", "routers: adamw"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_bias", "vectors: adamw"),
        ("gpt_oss", "model.layers.0.self_attn.sinks", "vectors: adamw"),
        ("lfm2", "model.layers.0.conv.conv.weight", "convolutions: adamw"),
    ],
)
def test_the_owning_module_decides(family, name, role):
    assert split(tiny.build(family))[name] == role


def test_overrides_by_kind_and_name():
    found = split(tiny.build("mixtral"), include=["routers"], exclude=["layers.1", "v_proj"], split_fused=False)
    assert {name.removeprefix("model.layers.0.") for name, role in found.items() if role.endswith("muon, whole")} == {
        *(f"self_attn.{kind}_proj.weight" for kind in "qko"),
        *("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    }
    with pytest.raises(ValueError, match="include: norm matches no trained matrix"):
        split(tiny.build("llama"), include=["norm"])
    with pytest.raises(ValueError, match="no trained weight would get Muon"):
        split(tiny.build("llama"), exclude=["projections"])


def test_a_convolution_is_one_matrix_and_no_stack():
    conv = nn.Conv1d(4, 8, 3, bias=False)
    nn.init.zeros_(conv.weight)
    give_gradients(conv, 0)
    treadle.Muon(conv, lr=1, include="convolutions", dtype=torch.float32).step()
    assert gap(conv.weight.flatten(1), -0.2 * 12**0.5 * plain_muon.orth(conv.weight.grad.flatten(1))) < 1e-5


def test_a_saved_state_goes_on_exactly_and_is_refused_under_other_rules():
    models = [tiny.build("phi3") for _ in range(2)]
    unbroken, resumed, file = treadle.Muon(models[0]), treadle.Muon(models[1]), io.BytesIO()
    give_gradients(models[0], 0)
    unbroken.step()
    torch.save([models[0].state_dict(), unbroken.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    models[1].load_state_dict(weights)
    resumed.load_state_dict(state)
    resumed.load_state_dict(resumed.state_dict())
    for model, optimizer in zip(models, (unbroken, resumed), strict=True):
        give_gradients(model, 1)
        optimizer.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    for change in ({"coefficients": "polar"}, {"split_fused": False}, {"exclude": "layers.1.mlp.down_proj"}):
        with pytest.raises(ValueError, match=r"weight was saved with \(muon"):
            treadle.Muon(models[1], **change).load_state_dict(state)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (lambda: nn.Linear(2, 2).parameters(), {}, "no matrix"),
        (lambda: nn.Linear(2, 2).bfloat16(), {}, "weight is torch.bfloat16"),
        (lambda: nn.Linear(2, 2), {"momentum": 1}, "momentum"),
        (lambda: nn.Linear(2, 2), {"coefficients": "best"}, "tuned, polar, classic"),
        (lambda: nn.Linear(2, 2), {"qk_clip": 100}, "no query projections"),
        (lambda: [nn.Linear(2, 2).weight], {"qk_clip": 100}, "need the model"),
        (lambda: [{"params": nn.Linear(2, 3).weight, "blocks": {"sizes": [1, 1]}}], {}, "does not split"),
    ],
)
def test_bad_arguments(params, options, message):
    with pytest.raises(ValueError, match=message):
        treadle.Muon(params(), **options)


def test_it_needs_neither_transformers_nor_recipes():
    code = "import sys, treadle; treadle.Muon; print({'transformers', 'pydantic', 'peft'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_heads_up_to_the_threshold_are_left_exactly_alone():
    model = tiny.build("qwen2", num_key_value_heads=4)
    for threshold in range(1, 200):  # 49 * (1 / 49) is less than 1
        assert (QKClip(model, threshold).gammas(torch.tensor([[0.5] * 4, [threshold] * 4])) == 1).all()


def test_the_clips_factors():
    clip = QKClip(tiny.build("qwen2", num_key_value_heads=4), 100)
    gammas = clip.gammas(torch.tensor([[50, 100, 200, 400], [torch.nan, torch.inf, -torch.inf, -400]]))
    assert gammas.tolist() == [[1, 1, 0.5, 0.25], [1, 1, 1, 1]]
    for scaling in clip.layers[0].scalings:
        assert scaling.factors(gammas[0])[::16].tolist() == pytest.approx([1, 1, 0.707107, 0.5], abs=1e-6)


@pytest.mark.parametrize(
    ("family", "changes", "scaled"),
    [
        ("llama", {"num_key_value_heads": 4}, {"q_proj", "k_proj"}),
        ("llama", {}, {"q_proj"}),
        ("llama", {"num_key_value_heads": 1}, {"q_proj"}),
        ("deepseek_v3", {}, {"q_b_proj", "kv_b_proj"}),
        ("deepseek_v3", {"q_lora_rank": None}, {"q_proj", "kv_b_proj"}),
        ("phi3", {}, {"qkv_proj"}),
        ("phi3", {"num_key_value_heads": 4}, {"qkv_proj"}),
        ("gpt_neox", {}, {"query_key_value"}),
        ("gpt2", {}, {"c_attn"}),
        ("qwen3", {}, set()),
    ],
)
def test_after_a_clip_the_same_input_gives_no_logit_above_the_threshold(family, changes, scaled):
    model, calls = tiny.build(family, **changes).eval(), {}
    peaks = plain_muon.watch(model)
    hooks = [
        module.register_forward_pre_hook(lambda m, *given: calls.update({m: given}), with_kwargs=True)
        for module in model.modules()
        if type(module).__name__.endswith("Attention")
    ]
    model(torch.arange(3, 40)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    before, weights = torch.stack(list(peaks.values())), copy.deepcopy(model.state_dict())
    threshold = before.median().item()
    optimizer = treadle.Muon(model, qk_clip=threshold)
    optimizer.step(max_logits=before)
    for module, (args, kwargs) in calls.items():
        module(*args, **kwargs)
    torch.testing.assert_close(torch.stack(list(peaks.values())), before.clamp(max=threshold) if scaled else before)
    assert optimizer.clipped_heads == (before.numel() // 2 if scaled else 0)
    assert {name.split(".")[-2] for name, now in model.state_dict().items() if not now.equal(weights[name])} == scaled


def test_frozen_projections_cannot_be_clipped():
    model = tiny.build("llama")
    model.model.layers[2].self_attn.q_proj.requires_grad_(False)
    with pytest.raises(ValueError, match=r"layers\.2\.self_attn\.q_proj is frozen"):
        treadle.Muon(model, qk_clip=100)
