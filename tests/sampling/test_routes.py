"""The routes that the built-in sampler records, against the choices of stock transformers' routers."""

import dataclasses

import pytest
import torch

import plain
import plain_routes
from treadle.models.probe import probe
from treadle.models.router_probe import with_routes
from treadle.sampling.engine import scheduler
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.decoders import cuda_graphs
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, complete

CPU = torch.device("cpu")
LENGTH = 80
STOPS = range(2, 40)  # many, so that completions end at different times, and some on their first token
REQUESTS = [Request(list(range(50, 50 + length)), 12, 100 * length, 3, stop_ids=STOPS) for length in (1, 9, 40, 17)]


def traits_of(folder):
    config = load_model(folder, False, CPU, "fp32").model.config
    return with_routes(probe(config, False, LENGTH, CPU), config, False, CPU)


def engine_of(folder, slots=5, packed=True, **options):
    loaded = load_model(folder, False, CPU, "fp32")
    routes = traits_of(folder).routes
    attend = loaded.attend if packed else None
    return build_engine(loaded.model, attend, torch.float32, slots, LENGTH, routes=routes, **options)


def assert_stock(folder, requests, groups):
    stock = plain.load(folder)
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = plain_routes.own_routes(stock, [*request.prompt, *completion.tokens[:-1]])
            assert completion.routes.tolist() == expected[request.routes_from :]
            assert completion.routes.itemsize == 1


def assert_two_turns_are_stock(folder, engine):
    """Return the second turns' completions."""
    groups = complete(engine, REQUESTS)
    assert 1 in {len(completion.tokens) for group in groups for completion in group}
    ends = [[*request.prompt, *group[0].tokens] for request, group in zip(REQUESTS, groups, strict=True)]
    turns = [Request([*end, 60, 61], 4, 0, routes_from=start) for end in ends for start in (0, len(end) - 1)]
    later = complete(engine, turns)
    assert_stock(folder, REQUESTS + turns, groups + later)
    return [completion for (completion,) in later]


@pytest.mark.parametrize("family", plain_routes.FAMILIES)
def test_each_family_has_its_routes_through_chunks_and_cached_prefixes(family, tiny_model, monkeypatch):
    monkeypatch.setitem(scheduler.PREFILL_TOKENS, "cpu", 13)
    later = assert_two_turns_are_stock(tiny_model(family), engine_of(tiny_model(family)))
    assert any(completion.cached_tokens > 16 for completion in later)


def test_a_model_that_is_decoded_one_slot_at_a_time_has_them_too(tiny_model):
    assert_two_turns_are_stock(tiny_model("mixtral"), engine_of(tiny_model("mixtral"), packed=False))


def test_the_spare_slots_of_a_graph_change_no_route(tiny_model, monkeypatch):
    captured = []
    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: lambda work: captured.append(work) or work)
    assert_two_turns_are_stock(tiny_model("mixtral"), engine_of(tiny_model("mixtral"), slots=7))
    assert len(captured) > 1


@pytest.mark.parametrize("packed", [True, False], ids=["paged", "stock"])
def test_a_preempted_completion_keeps_the_routes_that_it_was_drawn_with(packed, tiny_model):
    """The routers change while it waits, so that it reads its tokens again by other routes."""
    folder = tiny_model("mixtral")
    engine = engine_of(folder, packed=packed, cache_bytes=traits_of(folder).slot_bytes(LENGTH + 16, torch.float32))
    lengths = [0, 0]
    requests = [Request([50 + number] * 4, 70, number) for number in range(2)]
    watched = dataclasses.replace(requests[1], on_tokens=lambda _, part: lengths.append(len(part.tokens)))
    futures = [engine.submit(requests[0]), engine.submit(watched)]
    while not engine.stats().preemptions:
        assert engine.step()
    read = 4 + lengths[-1] - 1

    before = plain.load(folder)
    after = plain.load(folder)
    for model in (after, engine.decoder.model):
        for router in plain_routes.routers(model):
            router.weight.data.neg_()
    engine.clear_prefix_cache()
    while engine.step():
        pass
    (completion,) = futures[1].result()
    tokens = [*watched.prompt, *completion.tokens[:-1]]
    expected = plain_routes.own_routes(before, tokens)[:read] + plain_routes.own_routes(after, tokens)[read:]
    assert 20 < read < 60
    assert completion.routes.tolist() == expected


def test_the_planned_cache_counts_the_routes(tiny_model):
    needs = engine_of(tiny_model("qwen3_moe")).cache.needs
    assert traits_of(tiny_model("qwen3_moe")).slot_bytes(needs.page_size, torch.float32) == sum(
        needs.page_bytes.values()
    )
