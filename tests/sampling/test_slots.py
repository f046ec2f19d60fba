"""Batched decoding of every family against stock transformers, and the check that guards it."""

import contextlib

import pytest
import torch

import families
import plain
import plain_grpo
import tiny
import tiny_media
import treadle
from treadle.kernels import recurrence
from treadle.models.probe import probe
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.decoders import cuda_graphs, decoding_check
from treadle.sampling.engine.decoders.paged_decoder import PagedDecoder
from treadle.sampling.engine.decoders.stock_decoder import StockDecoder
from treadle.sampling.engine.layers import scan_mixer
from treadle.sampling.engine.layers.passes import Step
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, complete

CPU = torch.device("cpu")
STOPS = range(2, 40)  # many, so that completions end at different times
LENGTH = 40
GAP = "sampling/sampling_logp_difference/max"
# More completions than slots, so that slots are reused, and moved when the last ones end.
REQUESTS = [Request(list(range(50, 50 + length)), 12, 100 * length, 3, stop_ids=STOPS) for length in (1, 9, 4, 17)]


def engine_of(folder, slots=5):
    loaded = load_model(folder, False, CPU, "fp32")
    return build_engine(loaded.model, loaded.attend, torch.float32, slots, LENGTH)


@torch.no_grad()
def assert_stock(folder, requests, groups):
    stock = plain.load(folder)
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = plain_grpo.log_probs(stock, list(request.prompt), completion.tokens, 1.0)
            assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def later_turns(groups):
    """Continue each completion that stopped twice over, with one and with three new tokens. Add a new prompt."""
    starts = [
        [*request.prompt, *one.tokens]
        for request, group in zip(REQUESTS, groups, strict=True)
        for one in group
        if len(one.tokens) > 1 and not one.truncated
    ]
    turns = [Request([*start, *new], 4, 0) for start in starts for new in ([], [60, 61])]
    return [*turns, Request([70, 71], 4, 0)]


def tokens_of_each_pass(engine):
    passes = []
    engine.decoder.model.get_output_embeddings().register_forward_hook(lambda _, x, y: passes.append(y.shape[1]))
    return passes


def bytes_of_a_slot(needs):
    return sum(needs.page_bytes.values()) * LENGTH / needs.page_size + needs.fixed_bytes


def assert_batched_as_stock(folder, keeps_prefixes=True):
    engine = engine_of(folder)
    passes = tokens_of_each_pass(engine)
    groups = complete(engine, REQUESTS)
    lengths = [len(completion.tokens) for group in groups for completion in group]
    assert isinstance(engine.decoder, PagedDecoder)
    assert len(set(lengths)) > 2
    assert passes.count(5) > 1
    assert len(passes) < sum(lengths) / 2

    turns = later_turns(groups)
    later = complete(engine, turns)
    assert (
        any(0 < one.cached_tokens < len(turn.prompt) for turn, (one,) in zip(turns, later, strict=True))
        == keeps_prefixes
    )
    assert_stock(folder, REQUESTS + turns, groups + later)
    return engine.cache.needs


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_decodes_in_batches_as_the_stock_model_does(family, tiny_model):
    needs = assert_batched_as_stock(tiny_model(family), keeps_prefixes=family != "jamba")  # Mamba-1 takes no state
    traits = probe(plain.load(tiny_model(family)).config, False, LENGTH, CPU)
    if family not in families.SPARSE:  # an indexer's keys are small beside the rest only at real sizes
        assert traits.slot_bytes(LENGTH, torch.float32) == pytest.approx(bytes_of_a_slot(needs), rel=0.05)


@pytest.mark.parametrize("fault", [None, "stale", "refused"])
def test_capturing_a_graph_advances_a_recurrent_state_only_once(fault, tiny_model, monkeypatch):
    """The stand-in warms up as a capture does, and replays by calling again. Spare slots fill its batches up."""
    captured = []

    def capture(work):
        captured.append(work)
        work()
        if fault == "refused":
            raise RuntimeError("the model waits for the device")
        return (lambda: None) if fault else work

    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: capture)
    with pytest.warns(UserWarning, match="without CUDA graphs") if fault else contextlib.nullcontext():
        groups = complete(engine_of(tiny_model("qwen3_5"), slots=7), REQUESTS)
    assert len(captured) == 1 if fault else len(captured) > 1
    assert_stock(tiny_model("qwen3_5"), REQUESTS, groups)


@pytest.mark.parametrize("fault", ["differ", "fails"])
def test_a_mixer_whose_step_is_wrong_is_decoded_one_slot_at_a_time(fault, tiny_model, monkeypatch):
    def forgetful(step):
        if fault == "fails":
            raise TypeError("no batches")
        state = fixed_state(step)
        return state | {"state": state["state"].clone()} if "state" in state else state

    fixed_state = Step.fixed_state
    monkeypatch.setattr(Step, "fixed_state", forgetful)
    monkeypatch.setattr(decoding_check, "_slot_support", decoding_check._slot_support.__wrapped__)
    with pytest.warns(UserWarning, match=f"one completion at a time.*{fault}"):
        engine = engine_of(tiny_model("qwen3_5"))
    assert isinstance(engine.decoder, StockDecoder)
    assert_stock(tiny_model("qwen3_5"), REQUESTS[1:2], complete(engine, REQUESTS[1:2]))


@pytest.mark.parametrize("way", ["the reference recurrence", "the stock cache"])
@pytest.mark.parametrize("family", ["kimi_linear", "falcon_h1"])
def test_a_mixer_also_decodes_in_batches_on(way, family, tiny_model, monkeypatch):
    monkeypatch.setattr(decoding_check, "_slot_support", decoding_check._slot_support.__wrapped__)
    if way == "the stock cache":
        monkeypatch.setattr(scan_mixer, "CONTINUED", {})
    else:
        monkeypatch.setattr(recurrence, "fastest_backend", lambda device: "reference")
    assert_batched_as_stock(tiny_model(family))


def test_a_limit_on_the_time_step_holds_in_decoding_as_in_training(tiny_model):
    """transformers' own one-token step leaves it out."""
    assert_batched_as_stock(tiny_model("falcon_h1", time_step_limit=(0.3, 0.6)))


def test_the_native_recurrence_passes_its_self_test_and_a_wrong_one_does_not(monkeypatch):
    if reason := recurrence.missing_requirement("native", CPU):
        pytest.skip(reason)
    assert recurrence.self_test("native", CPU) is None
    monkeypatch.setitem(recurrence.BACKENDS, "native", lambda states, *rest: recurrence.native(states.clone(), *rest))
    assert "differs" in recurrence.self_test("native", CPU)


@pytest.mark.parametrize(
    ("family", "sections", "limit"),
    [
        ("qwen3_next", {}, 1e-4),
        ("granitemoehybrid", {"lora": {"rank": 4}, "sampler": {"rows": 2}}, 1e-4),
        ("falcon_h1", {"train": {"precision": "bf16"}}, 0.1),
    ],
    ids=["full", "lora", "bf16"],
)
@pytest.mark.filterwarnings("error:The sampler decodes one completion at a time")
def test_grpo_on_a_hybrid_samples_with_the_trainers_probabilities(family, sections, limit, make_rl):
    """The weights change between its steps, so each step's sampler must have the new ones and no old state."""
    metrics = treadle.train(make_rl(family, **sections)).metrics
    assert all(row[GAP] < limit and row["grad_norm"] > 0 for row in metrics)


UNLISTED = {
    "bamba": tiny.MAMBA2 | {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    "mamba": {},
}


@pytest.mark.parametrize("family", UNLISTED)
def test_a_family_that_treadle_does_not_list_decodes_in_batches(family, tmp_path):
    assert_batched_as_stock(
        tiny.save(tiny.build(family, **UNLISTED[family]), tmp_path), keeps_prefixes=family != "mamba"
    )


def test_one_slot_at_a_time_a_model_is_told_each_tokens_position(tmp_path):
    folder = tiny.save(tiny.build("bamba", **UNLISTED["bamba"]), tmp_path)
    engine = build_engine(plain.load(folder), None, torch.float32, 2, LENGTH)
    assert_stock(folder, REQUESTS[1:2], complete(engine, REQUESTS[1:2]))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_tokens_of_a_prompts_image_attend_both_ways_as_in_training(family, make_rl, media):
    rows = [one | {"prompt": one["messages"][:-1], "messages": None} for one in tiny_media.rows(family)]
    recipe = make_rl(family, rows=rows, data={"workers": 0}, media={"dir": str(media)}, train={"steps": 2})
    assert all(row[GAP] < 1e-4 and row["grad_norm"] > 0 for row in treadle.train(recipe).metrics)
