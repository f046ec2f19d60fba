"""`train.weights: bf16`: small updates and many gradients add up, replicas stay equal, and a resume is exact."""

import itertools
import json
import math
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import plain
import ranks
import tiny
import treadle
from standin import Standin
from treadle.kernels import rounding
from treadle.kernels.rounding_noise import RoundingNoise
from treadle.optim import accumulation
from treadle.optim.memory import update_bytes
from treadle.verification.compare import compare_devices

BF16 = {"weights": "bf16", "precision": "auto"}
USUAL = {"eps": 1e-8, "betas": [0.9, 0.999]}
OPTIMIZERS = {"adamw": USUAL, "8-bit": USUAL | {"bits": 8}, "muon": USUAL | {"name": "muon"}}
ROWS = tiny.token_rows(5)
WIDE = {"hidden_size": 128, "intermediate_size": 128}  # two blocks of 8-bit state in a row, for two ranks to split

extended = pytest.mark.extended


@pytest.fixture(scope="module")
def bf16_model(tmp_path_factory):
    """A Llama that is stored in bf16, as real ones are, so that runs in both dtypes start from the same weights."""
    model = tiny.build("llama", num_hidden_layers=2, intermediate_size=128)
    return tiny.save(model.bfloat16(), tmp_path_factory.mktemp("bf16"))


def to_nearest():
    """Plant rounding to nearest, as noise that is always half of the spacing."""

    def bits(self, rows, columns, device):
        return torch.full((rows.stop - rows.start, columns), 2**15, dtype=torch.int32)

    return mock.patch.object(RoundingNoise, "bits", bits)


def weights_of(trainer):
    return {shard.name: shard.local.detach().clone() for shard in trainer.policy.changing}


def fall_of_the_loss(recipe, steps):
    """Train on the same rows again and again. The loss is measured by stock transformers, in fp32."""
    model = plain.load(recipe["model"]["name"]).float()
    before = model(**plain.padded(ROWS)).loss.item()
    with treadle.Trainer(recipe) as trainer:
        for _ in range(steps):
            trainer.forward_backward(ROWS)
            trainer.optim_step()
        model.load_state_dict(weights_of(trainer), strict=False)
    return before - model(**plain.padded(ROWS)).loss.item()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_far_below_the_spacing_add_up(name, make_recipe, bf16_model):
    """The weights are about 0.1, where bf16's spacing is 5e-4: a hundred times the rate."""
    optimizer = OPTIMIZERS[name] | {"lr": 5e-6}
    expected = fall_of_the_loss(make_recipe(bf16_model, optimizer=optimizer), 12)
    recipe = make_recipe(bf16_model, optimizer=optimizer, train=BF16)
    assert expected > 0.01
    assert fall_of_the_loss(recipe, 12) == pytest.approx(expected, rel=0.05)
    with to_nearest():
        assert fall_of_the_loss(recipe, 3) < 0.1 * expected * 3 / 12


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_update_is_the_fp32_one_rounded_without_bias(name, make_recipe, bf16_model):
    """With the same clipped gradients, and a weight decay that is itself below the spacing."""
    optimizer = OPTIMIZERS[name] | {"lr": 1e-4, "weight_decay": 10, "clip": 0.5}
    if name == "muon":
        optimizer["muon"] = {"dtype": "fp32"}
    results = []
    for train in ({}, BF16):
        with treadle.Trainer(make_recipe(bf16_model, optimizer=optimizer, train=train)) as trainer:
            start = weights_of(trainer)
            torch.manual_seed(0)
            for shard in trainer.policy.changing:
                shard.tensor.grad = torch.randn(shard.global_shape).bfloat16().to(shard.tensor.dtype)
            trainer.policy.optimizer.step(1e-4, grad_norm=2 - 1e-6)
            results.append(weights_of(trainer))
    exact, rounded, start = (torch.cat([w.flatten() for w in weights.values()]) for weights in (*results, start))
    assert rounded.dtype == torch.bfloat16
    spacing = 2 ** exact.abs().log2().floor() / 128
    assert ((rounded - exact).abs() <= spacing + 1e-9).all()
    for direction in (exact - start, start):  # along the whole update, and along the decay
        errors = (rounded - exact) / spacing * direction.sign()
        assert errors.mean().abs() < 4 * 0.5 / len(errors) ** 0.5


def test_qk_clip_shrinks_a_head_by_less_than_the_spacing(make_recipe, bf16_model):
    name = "model.layers.0.self_attn.q_proj.weight"
    with treadle.Trainer(make_recipe(bf16_model, optimizer={"qk_clip": 999}, train=BF16)) as trainer:
        before = weights_of(trainer)[name].double()
        qk_clip = trainer.policy.qk_clip
        qk_clip.maxima[0, :2] = 1000
        qk_clip.apply(trainer.policy.optimizer, updated=True)
        after = weights_of(trainer)[name].double()
    assert 1 - after[:32].abs().sum() / before[:32].abs().sum() == pytest.approx(0.001, rel=0.25)
    assert after[32:].equal(before[32:])


def test_the_gradients_of_many_micro_batches_add_up(make_recipe, tiny_model):
    """Equal rows are the worst case for rounding to nearest, whose errors then repeat."""
    recipe = make_recipe(tiny_model(num_hidden_layers=1), train=BF16, batch={"micro_tokens": 1})
    with treadle.Trainer(recipe) as trainer:

        def gradient(packs):
            trainer.forward_backward(ROWS[:1] * packs)
            whole = torch.cat([shard.grad.flatten() for shard in trainer.policy.changing]).double()
            assert trainer.optim_step(lr=0)["grad_norm"] == pytest.approx(whole.norm().item(), rel=1e-5)
            return whole

        expected = gradient(1)
        assert (gradient(128) - expected).norm() < 0.025 * expected.norm()
        with mock.patch.object(accumulation, "PLAIN_ADDENDS", math.inf):
            assert (gradient(128) - expected).norm() > 0.04 * expected.norm()


def test_the_gradient_of_a_frequent_token_adds_up(make_recipe, bf16_model):
    """torch's own CPU kernel would stop at 256. Token 2 is the padding, which takes no gradient."""
    with treadle.Trainer(make_recipe(bf16_model, train=BF16)) as trainer:
        embedding = trainer.policy.model.network.model.get_input_embeddings()
        embedding(torch.tensor([[5] * 1000 + [2, 7]])).sum().backward()
        assert embedding.weight.grad[:8, 0].tolist() == [0, 0, 0, 0, 0, 1000, 0, 1]


def on_a_layout(recipe):
    """Take a step of many micro-batches, and then an update on gradients that are the same in every layout."""
    with treadle.Trainer(recipe) as trainer:
        shards = [shard for shard in trainer.policy.changing if shard.tensor.requires_grad]
        start = [shard.local.detach().clone() for shard in shards]

        def pieces():
            return [(shard.name, shard.offset, shard.local.detach().float().numpy()) for shard in shards]

        def gradient(shard):
            whole = torch.randn(shard.global_shape, generator=torch.Generator().manual_seed(len(shard.name)))
            return whole[tuple(slice(span.start, span.stop) for span in shard.box)]

        trainer.forward_backward(ROWS[:1])
        for shard in shards:
            shard.grad.copy_(gradient(shard))
        trainer.policy.optimizer.step(1e-4, grad_norm=1)
        trainer.policy.optimizer.clear_gradients()
        trainer.pending = None
        updated = pieces()
        for shard, value in zip(shards, start, strict=True):
            shard.local.detach().copy_(value)

        with (
            mock.patch.object(accumulation, "PLAIN_ADDENDS", 2),
            mock.patch("treadle.optim.optimizer.PLAIN_ADDENDS", 2),
        ):
            metrics = trainer.forward_backward(tiny.token_rows(12)) | trainer.optim_step()
        return updated, pieces(), metrics


def whole_weights(pieces_by_rank):
    """Join the ranks' pieces. Those that several ranks hold must be equal to the bit."""
    parts = {}
    for pieces in pieces_by_rank:
        for name, offset, values in pieces:
            if values.size:
                assert (parts.setdefault(name, {}).setdefault(offset, values) == values).all(), name
    return {
        name: plain.joined(name, [(0, offset, torch.from_numpy(values)) for offset, values in own.items()])
        for name, own in parts.items()
    }


@pytest.mark.parametrize(
    ("family", "name", "layout"),
    [
        ("llama", "8-bit", {"tensor": 2, "pipeline": 2}),
        ("qwen3_moe", "muon", {"replicate": 2, "shard": 2, "expert": 2, "reduce_every": "pack"}),
        pytest.param("llama", "adamw", {"shard": 3, "reduce_every": "pack", "offload": True}, marks=extended),
        pytest.param("llama", "muon", {"sequence": 2, "tensor": 2, "reduce_dtype": "bf16"}, marks=extended),
        pytest.param("llama", "muon", {"shard": 2, "pipeline": 2, "offload": True}, marks=extended),
        pytest.param("qwen3_moe", "8-bit", {"shard": 3, "reduce_every": "pack"}, marks=extended),
        pytest.param("deepseek_v3", "adamw", {"tensor": 4}, marks=extended),
        pytest.param("qwen3_moe", "adamw", {"shard": 2, "tensor": 2, "expert": 2}, marks=extended),
    ],
    ids=str,
)
def test_every_layout_rounds_as_one_process_does(family, name, layout, make_recipe, tiny_model):
    model = tiny_model(family, num_hidden_layers=2, **WIDE, **tiny.EVERY_EXPERT.get(family, {}))
    optimizer = OPTIMIZERS[name] | {"lr": 1e-4, "qk_clip": 2}
    sections = {"optimizer": optimizer, "train": BF16, "batch": {"micro_tokens": 1}}
    alone, _, expected = on_a_layout(make_recipe(model, **sections))
    count = math.prod(layout.get(kind, 1) for kind in ("replicate", "shard", "tensor", "sequence", "pipeline"))
    recipe = make_recipe(model, parallel=layout, **sections)
    results = ranks.run(count, ranks.call, __file__, "on_a_layout", recipe, reuse=True)
    updated, trained, metrics = zip(*results, strict=True)

    found = whole_weights(updated)
    for weight_name, weight in whole_weights([alone]).items():
        # The last bit of fp32, or of Muon's iteration, decides a few roundings. Other noise would change a fifth.
        assert (found[weight_name] != weight).float().mean() < 0.01, weight_name
    assert whole_weights(trained).keys() == found.keys()
    assert metrics[0]["loss"] == pytest.approx(expected["loss"], rel=0.01)
    assert metrics[0]["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("gemma2", {"train": {"recompute": "selective"}}),
        pytest.param("gpt_oss", {"train": {"recompute": "full"}}, marks=extended),
        pytest.param("qwen3", {"train": {"recompute": "tiled"}}, marks=extended),
        *(
            pytest.param(family, {}, marks=extended)
            for family in ("gpt2", "bloom", "lfm2", "phi", "deepseek_v3", "qwen3_5", "qwen3_vl")
        ),
        pytest.param("qwen3_moe", {"lora": {"rank": 4, "targets": ["all-linear", "experts"]}}, marks=extended),
        pytest.param("llama", {"lora": {"dora": True, "modules_to_save": ["embed_tokens"]}}, marks=extended),
        pytest.param("qwen2", {"lora": {"quantize": "nf4"}}, marks=extended),
        pytest.param("qwen2", {"train": {"precision": "fp8"}}, marks=extended),
    ],
    ids=str,
)
def test_a_step_is_close_to_one_on_fp32_weights(family, sections, make_recipe, tiny_model):
    if sections.get("train", {}).get("precision") == "fp8":
        pytest.importorskip("torchao")
    model = tiny_model(family, **tiny.EVERY_EXPERT.get(family, {}))
    metrics = []
    for weights in ("fp32", "bf16"):
        train = {"precision": "bf16", "weights": weights} | sections.get("train", {})
        with treadle.Trainer(make_recipe(model, **sections | {"train": train})) as trainer:
            metrics.append(trainer.forward_backward(ROWS) | trainer.optim_step())
            dtypes = {shard.tensor.dtype for shard in trainer.policy.optimizer.shards}
    assert dtypes == {torch.bfloat16}
    assert metrics[1]["loss"] == pytest.approx(metrics[0]["loss"], rel=0.01)
    assert metrics[1]["grad_norm"] == pytest.approx(metrics[0]["grad_norm"], rel=0.03)


@pytest.mark.parametrize(
    "sections",
    [
        {"optimizer": OPTIMIZERS["8-bit"] | {"lr": 1e-4}},
        {"optimizer": OPTIMIZERS["muon"] | {"lr": 1e-4, "qk_clip": 2}},
        {"optimizer": USUAL | {"lr": 1e-3}, "lora": {"rank": 4}},
    ],
    ids=["8-bit", "muon", "lora"],
)
def test_a_resume_is_exact_and_the_export_is_the_trained_model(sections, make_recipe, bf16_model, tmp_path):
    recipe = make_recipe(bf16_model, train=BF16, **sections)
    run = treadle.train(recipe).folder
    again = shutil.copytree(run, tmp_path / "again", ignore=shutil.ignore_patterns("step-[23]", "model"))
    plain.assert_identical(run, treadle.train(recipe, [f"output.dir={again}"]).folder)

    assert {part.dtype for parts in plain.pieces(run, 3, "model/").values() for *_, part in parts} == {torch.bfloat16}
    trained = plain.saved(run, 3, "model/")
    if "lora" in sections:
        exported = load_file(run / "model/adapter_model.safetensors")
        exported = {name.removeprefix("base_model.model."): tensor for name, tensor in exported.items()}
    else:
        exported = load_file(run / "model/model.safetensors")
        assert json.loads((run / "model/config.json").read_text())["dtype"] == "bfloat16"
    torch.testing.assert_close(exported, trained, rtol=0, atol=0, check_dtype=False)

    with pytest.raises(treadle.InputError, match=r"train\.weights was bf16 and is now fp32"):
        treadle.train(recipe, ["train.weights=fp32", "train.steps=4"])


def test_the_reference_and_the_sampler_are_the_policy(make_rl, tiny_model):
    """The source is in fp32, so the reference is equal only if it is rounded as the policy is."""
    recipe = make_rl(tiny_model(num_hidden_layers=2), objective={"beta": 0.1}, train=BF16, optimizer={"lr": 0.03})
    rows = treadle.train(recipe).metrics
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]
    assert max(row["sampling/sampling_logp_difference/mean"] for row in rows) < 0.05


@extended
def test_verify_and_compare_try_the_bf16_weights(make_recipe, bf16_model, monkeypatch):
    recipe = make_recipe(bf16_model, train=BF16, optimizer={"bits": 8})
    checks = {check["name"]: check for check in treadle.verify(recipe)}
    assert checks["weights"]["status"] == "pass"
    assert not [check for check in checks.values() if check["status"] == "fail"]
    loss, gradient = compare_devices(treadle.load_recipe(recipe), "cpu", "bf16")
    assert (loss.status, gradient.status, "with bf16 weights" in loss.detail) == ("pass", "pass", True)

    draws = itertools.count()  # noise that a resume does not repeat
    monkeypatch.setattr(rounding, "zlib", mock.Mock(crc32=lambda label: next(draws)))
    assert [check["name"] for check in treadle.verify(recipe) if check["status"] == "fail"] == ["weights"]


@pytest.mark.parametrize("name", ["adamw", "8-bit"])
def test_the_update_takes_no_more_memory_than_planned(name, make_recipe, tiny_model, monkeypatch):
    monkeypatch.setattr(rounding, "SLICE_ON_CPU", 1024)
    recipe = make_recipe(tiny_model(num_hidden_layers=1), optimizer=OPTIMIZERS[name], train=BF16)
    with treadle.Trainer(recipe) as trainer:
        trainer.forward_backward(ROWS)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.policy.optimizer.step(1e-3, grad_norm=0)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    planned = update_bytes(tiny.VOCABULARY * 64, 2, OPTIMIZERS[name].get("bits", 32), torch.device("cpu"))
    assert 0.5 * planned < peak <= planned < 4 * tiny.VOCABULARY * 64


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_precision_that_cannot_compute_on_bf16_weights_is_refused(precision, make_recipe):
    with pytest.raises(treadle.InputError, match=rf"train\.weights: bf16 cannot be used with .*: {precision}"):
        treadle.load_recipe(make_recipe(train={"weights": "bf16", "precision": precision}))


@extended
@pytest.mark.parametrize("mode", ["full", "adapter", "merged"])
def test_a_vllm_server_follows_bf16_weights(mode, make_rl, bf16_model):
    """The rate is so high that stale weights would be off by far more than bf16's rounding."""
    lora = {} if mode == "full" else {"lora": {"rank": 4}}
    with Standin(bf16_model) as server:
        sampler = {"url": server.url, "adapters": mode != "merged"}
        rows = treadle.train(make_rl(bf16_model, sampler=sampler, train=BF16, optimizer={"lr": 0.03}, **lora)).metrics
    assert all(row["grad_norm"] > 0 for row in rows)
    assert max(row["sampling/sampling_logp_difference/mean"] for row in rows) < 0.05


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_that_only_emulates_bf16_says_so(has_bf16, make_recipe, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    with treadle.Trainer(make_recipe(train=BF16)):
        assert ("train.weights=fp32 is several times as fast" in capsys.readouterr().out) != has_bf16
