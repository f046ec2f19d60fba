"""A function that runs in tiles, and the probe that finds which modules can."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig

import tiny
from treadle.models.probe import probe
from treadle.models.tiling.tiles import TiledFunction, TokenDims


def tiled(module, tiles):
    function = TiledFunction(lambda inputs: [module(*inputs)], module, TokenDims((0,), (0,)), tiles)
    return lambda x: function([x])[0]


@pytest.mark.parametrize("tokens", [1, 3, 37])
def test_each_pass_makes_as_many_calls_and_one_gradient(tokens):
    module = nn.Sequential(nn.Linear(8, 24), nn.SiLU(), nn.Linear(24, 8))
    x = torch.randn(tokens, 8, requires_grad=True)
    sources = [x, *module.parameters()]
    expected = torch.autograd.grad(module(x).square().sum(), sources)
    calls = []
    hooks = []
    module.register_forward_hook(lambda *_: calls.append(None))
    module[0].weight.register_hook(hooks.append)
    module[0].weight.register_post_accumulate_grad_hook(hooks.append)
    tiled(module, 4)(x).square().sum().backward()
    torch.testing.assert_close([source.grad for source in sources], list(expected))
    assert len(calls) == 2 * 4
    assert len(hooks) == 2


def test_later_tiles_are_not_swamped_in_a_bf16_gradient():
    """In bf16, 256 + 1 is 256."""
    module = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    x = torch.tensor([256.0, *[1.0] * 16], dtype=torch.bfloat16)[:, None]
    tiled(module, len(x))(x).sum().backward()
    assert module.weight.grad.item() == 272


def traits_of(family, **changes):
    config = AutoConfig.for_model(family, **tiny.COMMON | tiny.FAMILIES[family] | changes)
    return probe(config, False, 8, torch.device("cpu"))


def token_wise(family, **changes):
    return {role.name.rpartition("*.")[2] for role in traits_of(family, **changes).token_wise}


def test_the_probe_leaves_out_what_mixes_tokens():
    found = token_wise("lfm2")
    assert {"feed_forward", "operator_norm", "self_attn.q_layernorm", "model.embedding_norm"} <= found
    assert not {"conv", "conv.conv", "self_attn"} & found
    assert "conv.in_proj" in found


def test_the_probe_takes_an_moe_block_in_parts():
    assert {"mlp.gate", "mlp.experts", "mlp.shared_experts"} <= token_wise("deepseek_v3", first_k_dense_replace=0)
    assert "mlp" not in token_wise("deepseek_v3", first_k_dense_replace=0)


def test_a_shallow_copy_of_a_model_tells_of_all_its_layers():
    """`treadle plan` probes such a copy."""
    assert traits_of("qwen2", num_hidden_layers=1).token_wise == traits_of("qwen2", num_hidden_layers=3).token_wise
