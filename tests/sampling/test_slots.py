"""Batched decoding of every family against stock transformers, and the check that guards it."""

import contextlib

import pytest
import torch

import families
import plain
import plain_grpo
from treadle.kernels import recurrent_step
from treadle.sampling.engine import cuda_graphs, decoding_check, mixer_steps
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.slot_decoder import SlotDecoder
from treadle.sampling.engine.stock_decoder import StockDecoder
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, complete

CPU = torch.device("cpu")
STOPS = range(2, 40)  # many, so that completions end at different times
LENGTH = 40
# More completions than slots, so that slots are reused, and moved when the last ones end.
REQUESTS = [
    Request(list(range(50, 50 + length)), 12, 100 * length, 3, stop_ids=STOPS, keep_cache=True)
    for length in (1, 9, 4, 17)
]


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
    turns = [Request([*start, *new], 4, 0, cached_prefix=len(start)) for start in starts for new in ([], [60, 61])]
    return [*turns, Request([70, 71], 4, 0)]


def tokens_of_each_pass(engine):
    passes = []
    engine.decoder.model.get_output_embeddings().register_forward_hook(lambda _, x, y: passes.append(y.shape[1]))
    return passes


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_decodes_in_batches_as_the_stock_model_does(family, tiny_model):
    engine = engine_of(tiny_model(family))
    passes = tokens_of_each_pass(engine)
    groups = complete(engine, REQUESTS)
    lengths = [len(completion.tokens) for group in groups for completion in group]
    assert isinstance(engine.decoder, SlotDecoder)
    assert len(set(lengths)) > 2
    assert passes.count(5) > 5
    assert len(passes) < sum(lengths) / 2

    turns = later_turns(groups)
    assert any(engine._prefixes.values()) or family == "jamba"  # Mamba-1's scan cannot start from a state
    assert_stock(tiny_model(family), REQUESTS + turns, groups + complete(engine, turns))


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
    delta_rule = mixer_steps._delta_rule

    def forgetful(*args, initial_state, **kwargs):
        if fault == "fails":
            raise TypeError("no batches")
        return delta_rule(*args, initial_state=initial_state.clone(), **kwargs)[0], initial_state

    monkeypatch.setattr(mixer_steps, "_delta_rule", forgetful)
    monkeypatch.setattr(decoding_check, "_slot_support", decoding_check._slot_support.__wrapped__)
    with pytest.warns(UserWarning, match=f"one completion at a time.*{fault}"):
        engine = engine_of(tiny_model("qwen3_5"))
    assert isinstance(engine.decoder, StockDecoder)
    assert_stock(tiny_model("qwen3_5"), REQUESTS[1:2], complete(engine, REQUESTS[1:2]))


def test_the_native_steps_pass_their_self_test_and_a_wrong_one_does_not(monkeypatch):
    if reason := recurrent_step.missing_requirement("native", CPU):
        pytest.skip(reason)
    assert recurrent_step.self_test("native", CPU) is None
    right = recurrent_step.native.state_space
    monkeypatch.setattr(recurrent_step.native, "state_space", lambda state, *rest: right(state.clone(), *rest))
    assert "differs" in recurrent_step.self_test("native", CPU)
