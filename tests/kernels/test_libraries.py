"""The calls into the accelerators' libraries, against strict stand-ins, and which of them `auto` picks."""

import functools
import importlib.util
import inspect
import itertools
import random
from unittest import mock

import pytest
import torch

import fake_gpu
import gpu_libraries
import treadle
from treadle.kernels import attention, attention_choice, backends, head, slots
from treadle.kernels.attention import AttentionCall, AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.libraries import cudnn
from treadle.kernels.self_test import disagreement
from treadle.models.replacements import fp8
from treadle.runtime.errors import InputError

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
BF16 = torch.bfloat16
# Long samples, alone and side by side; short ones between them; and long branches of a long prefix.
MIXED = AttentionLayout.of((5, 9, 130, 256, 1, 140, 150, 3, 129), (None,) * 6 + (5, 5, None))


@pytest.fixture
def libraries():
    with gpu_libraries.installed() as kernels:
        yield kernels


def differs(attend, layout, rule, device, heads=4, size=16):
    shapes = [(sum(layout.lengths), count, size) for count in (heads, 2, 2)]
    pair = (functools.partial(f, layout=layout.to(device), rule=rule) for f in (attend, attention.reference))
    return disagreement(*pair, shapes, device, BF16)


@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash2", "cudnn", "varlen", "ascend"])
def test_variable_length_kernels_are_called_rightly(backend, libraries):
    features = attention_choice.FEATURES[backend]
    special = AttentionRule(1, 99, 30.0 if "cap" in features else None, torch.ones(4) if "sinks" in features else None)
    for forest, rule, value_size in itertools.product([False, True], [AttentionRule(1), special], [16, 8]):
        call = AttentionCall(rule, 4, 16, value_size, 2)
        assert (
            attention_choice.disagreement.__wrapped__(attention_choice.SELF_TESTED[backend], call, CPU, BF16, forest)
            is None
        )
    assert bool(libraries.cudnn_calls) == (backend == "cudnn")


@pytest.mark.parametrize("slot", ["rms_norm", "swiglu", "rope"])
def test_ascends_operators_are_called_rightly(slot, libraries):
    assert backends.self_test(slot, "ascend", [16], CPU, BF16) is None


def test_the_stand_ins_refuse_what_the_libraries_do(libraries):
    x = torch.ones(4, 2, 16, dtype=BF16)
    ends = torch.tensor([0, 4], dtype=torch.int32)
    sizes = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 4, "max_seqlen_k": 4}
    right = {"q": x, "k": x, "v": x, "softmax_scale": 1.0, **sizes}
    faults = [{"cu_seqlens_q": ends.long()}, {"max_seqlen_k": 3}, {"q": x.float()}, {"v": x[..., :8]}, {"scale": 1}]
    for function in (gpu_libraries.flash2, gpu_libraries.flash3, gpu_libraries.flash4):
        function(**right)
        for fault in faults:
            with pytest.raises((AssertionError, TypeError)):
                function(**right | fault)
    with pytest.raises(RuntimeError, match="eps"):
        torch.ops.npu_stand_in.npu_rms_norm(x, x[0, 0], eps=1.0)
    with pytest.raises(AssertionError, match="a group is not"):
        gpu_libraries.CudaGroupedMatmuls().check(x.view(8, 16), x.view(16, 8), torch.tensor([3, 16], dtype=torch.int32))


@pytest.mark.parametrize(
    ("window", "cudnn_lengths", "flash_tokens"),
    [(None, [256] * 4, [14, 1, 153]), (130, [256] * 2, [14, 550]), (5, [], [823])],
)
def test_cudnn_gets_the_long_samples_that_it_can_run(window, cudnn_lengths, flash_tokens, libraries):
    assert differs(attention_choice.SELF_TESTED["cudnn"], MIXED, AttentionRule(0.3, window), CPU) is None
    assert [query_shape[2] for (query_shape, _), *_ in libraries.cudnn_calls] == cudnn_lengths
    assert libraries.flash_calls == flash_tokens
    assert len(set(libraries.cudnn_calls)) <= 1  # whatever a sample's place and padding, one kernel serves


def test_cudnn_builds_few_kernels_and_pads_little():
    lengths = random.Random(0).sample(range(cudnn.MIN_TOKENS, 2**17), 5000)
    assert len(set(map(cudnn.padded_length, lengths))) <= 45
    assert all(length <= cudnn.padded_length(length) <= 1.125 * length for length in lengths)


@pytest.fixture
def choose_on(monkeypatch, libraries):
    """Choose as on a card with these packages. The self-tests run on the stand-ins."""
    self_test = attention_choice.disagreement.__wrapped__
    monkeypatch.setattr(attention_choice, "disagreement", lambda f, call, device, *rest: self_test(f, call, CPU, *rest))

    def choose(capability, packages="", wanted="auto", size=16, other_calls=(), **rule):
        modules = {"torch", *(slots.PLATFORMS[name].module for name in packages.split())}
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
        monkeypatch.setattr(slots, "_is_installed", modules.__contains__)
        calls = [AttentionCall(AttentionRule(1, **rule), 4, size, size, 2), *other_calls]
        return attention_choice.choose_attention(wanted, calls, CUDA, BF16).name

    return choose


def test_auto_picks_the_newest_kernel_for_the_card(choose_on):
    everything = "flash2 flash3 flash4"
    assert [choose_on(capability, everything) for capability in (8, 9, 10, 12)] == [
        "flash2",
        "flash3",
        "flash4",
        "flash2",
    ]
    assert [choose_on(capability) for capability in (7, 8, 9, 10)] == ["sdpa", "varlen", "cudnn", "cudnn"]
    assert choose_on(9, size=256) == "varlen"
    assert choose_on(9, "flash2", cap=30.0) == "flash2"
    assert choose_on(9, everything, sinks=torch.ones(4)) == "flash4"


def test_each_kind_of_layer_gets_its_own_back_end(choose_on, libraries):
    wide = AttentionCall(AttentionRule(1), 4, 512, 512, 1)
    narrow = AttentionCall(AttentionRule(1), 4, 16, 16, 2)
    choice = attention_choice.AttentionChoice({"varlen": [narrow, narrow], "sdpa": [wide]})
    assert choice.describe() == "varlen in 2 layers with heads of 16, sdpa in 1 layer with heads of 512"
    for size, flash_calls in ((512, []), (16, [9])):
        assert differs(choice.attend, AttentionLayout.of((5, 4)), AttentionRule(0.1), CPU, size=size) is None
        assert libraries.flash_calls == flash_calls

    assert choose_on(8, "flash2", size=256, window=9, two_way=True, other_calls=[wide]) == "flash2+sdpa"
    with pytest.raises(InputError, match=r"flash2 cannot run here, because it needs a head size .* These can: sdpa"):
        choose_on(8, "flash2", "flash2", size=256, other_calls=[wide])


@pytest.mark.parametrize("rule", [{"two_way": True}, {"chunk": 8192}])
def test_the_self_test_has_spans_and_chunks_if_the_model_does(rule, choose_on, monkeypatch):
    def causal_on_whole_samples(query, key, value, layout, own):
        return attention.sdpa(query, key, value, layout, AttentionRule(own.scale))

    monkeypatch.setitem(attention_choice.SELF_TESTED, "varlen", causal_on_whole_samples)
    assert choose_on(8, wanted="varlen") == "varlen"
    with pytest.raises(InputError, match="differs from the reference"):
        choose_on(8, wanted="varlen", **rule)


@pytest.mark.parametrize("window", [None, 4096])
def test_a_failing_cudnn_is_passed_over_unless_it_is_named(window, choose_on, libraries, monkeypatch):
    """It gets the samples that fit a layer's window, so it needs the self-test even if every layer has one."""
    right = libraries._cudnn
    monkeypatch.setattr(libraries, "_cudnn", lambda q, k, v, causal, scale: right(q, k, v, False, scale))
    with pytest.warns(UserWarning, match="cudnn is passed over, because it differs"):
        assert choose_on(9, window=window) == "varlen"
    with pytest.raises(InputError, match=r"cudnn cannot run here, because it differs.*These can: varlen"):
        choose_on(9, wanted="cudnn", window=window)


def test_deterministic_runs_do_without_cudnn(choose_on, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choose_on(9) == "varlen"
    with pytest.raises(InputError, match=r"train\.deterministic"):
        choose_on(9, wanted="cudnn")


@pytest.mark.skipif(importlib.util.find_spec("flash_attn"), reason="a real one is installed")
def test_flash_attention_4_alone_is_not_taken_for_2(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    assert "flash-attn-4" in slots.missing_requirement("flash4", CUDA)
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    (tmp_path / "flash_attn/cute/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert slots.missing_requirement("flash4", CUDA) is None
    assert "pip install flash-attn " in slots.missing_requirement("flash2", CUDA)


def test_ligers_positional_arguments_land_on_the_parameters_meant():
    pytest.importorskip("liger_kernel")
    from treadle.kernels.libraries import liger

    def bound(function, call):
        with (
            mock.patch.object(function, "apply", side_effect=InterruptedError) as apply,
            pytest.raises(InterruptedError),
        ):
            call()
        arguments = inspect.signature(function.forward).bind(None, *apply.call_args.args).arguments
        return {name: value for name, value in arguments.items() if value is not None and not torch.is_tensor(value)}

    x = torch.ones(3, 2, 8)
    assert bound(liger.LigerSiLUMulFunction, lambda: liger.swiglu(x, x)) == {}
    assert bound(liger.LigerStridedRopeFunction, lambda: liger.rope(x, x, x[:, 0], x[:, 0])) == {"rotary_dim": 8}
    norm = bound(liger.LigerRMSNormFunction, lambda: liger.rms_norm(x, x[0, 0], 0.1))
    assert norm == {"eps": 0.1, "offset": 0.0, "casting_mode": "gemma", "in_place": False}
    fused = liger.LigerHead(x[:, 0], torch.arange(3), x[:, 0], None, head.LogitTransform(0.5, 3.0))
    assert bound(liger.LigerFusedLinearCrossEntropyFunction, lambda: fused.cross_entropy(x[:, 0, 0])) == {
        "ignore_index": -100,
        "lse_square_scale": 0.0,
        "label_smoothing": 0.0,
        "reduction": "none",
        "softcap": 3.0,
        "return_z_loss": False,
        "accum_dtype": torch.float32,
    }


@pytest.mark.parametrize(
    ("family", "sections"), [("gpt_oss", {}), ("qwen3_moe", {"lora": {"rank": 4, "targets": ["experts"]}})]
)
def test_grouped_matmuls_are_aligned_as_cuda_needs(family, sections, make_recipe):
    recipe = make_recipe(family, train={"steps": 1, "precision": "bf16", "recompute": "none"}, **sections)
    with gpu_libraries.CudaGroupedMatmuls() as matmuls:
        treadle.train(recipe)
    assert any(size % 8 for size in matmuls.group_sizes)


def test_fp8_matmuls_are_aligned_as_cuda_needs(monkeypatch):
    """The real torchao, without its emulation, on a pack whose length is no multiple of 16."""
    pytest.importorskip("torchao")
    matmul = mock.Mock(side_effect=gpu_libraries.scaled_mm)
    monkeypatch.setattr(torch, "_scaled_mm", matmul)
    convert = fp8._convert
    monkeypatch.setattr(fp8, "_convert", lambda model, eligible, device: convert(model, eligible, CUDA))
    assert fp8.unsupported_reason(CPU) is None
    assert matmul.call_count == 3


def cudnn_step(recipe, lengths):
    with fake_gpu.training.open_trainer(recipe) as trainer, mock.patch.object(cudnn, "keep", wraps=cudnn.keep) as calls:
        record = fake_gpu.training.take_step(trainer, fake_gpu.token_rows(lengths))
        return [call.args[1].shape[2] for call in calls.call_args_list], record.read_backs


def test_an_h100_gives_long_samples_to_cudnn_without_waiting_for_the_device(tmp_path):
    model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=1)
    recipe = {"model": {"name": model}, "data": {"max_length": 8192}, "batch": {"micro_tokens": 16384}}
    padded, read_backs = fake_gpu.call(cudnn_step, recipe | {"train": {"recompute": "none"}}, [4000, 50, 5000, 900])
    assert sorted(padded) == [4096, 5120]
    assert not any("kernels" in site for site in read_backs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash2", "cudnn", "varlen"])
@pytest.mark.parametrize(("window", "size"), [(None, 64), (None, 128), (1000, 128)])
def test_long_packs_on_a_gpu(backend, window, size):
    if reason := slots.missing_requirement(backend, CUDA):
        pytest.skip(reason)
    layout = AttentionLayout.of((7, 4096, 300, 1, 3100, 500, 90), (None,) * 5 + (4, 4))
    assert differs(attention.BACKENDS[backend], layout, AttentionRule(size**-0.5, window), CUDA, 8, size) is None
