"""The built-in sampler against stock transformers."""

import concurrent.futures
import dataclasses
import functools

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, generation

import families
import plain
import plain_grpo
import tiny
import treadle
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.token_sampling import History, draw
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, SamplingParams, chunked, complete

CPU, STOPS = torch.device("cpu"), range(2, 40)  # many stops, so that rows end at different times
request_for = functools.partial(Request, params=SamplingParams(temperature=0.8), stop_ids=STOPS)
REQUESTS = [request_for(list(range(50, 50 + length)), 12, 100 * length, 3) for length in (1, 9, 4, 17)]


def engine_of(folder, slots):
    loaded = load_model(folder, False, CPU, "fp32")
    return build_engine(loaded.model, loaded.attend, torch.float32, slots, 30)


def sample(engine, requests=REQUESTS):
    return complete(engine, requests)


def tokens_of(groups):
    return [[completion.tokens for completion in group] for group in groups]


@pytest.mark.parametrize("family", ["llama", *(name for name in tiny.FAMILIES if name not in families.FAMILIES)])
@torch.no_grad()
def test_log_probabilities_are_the_stock_models(family, tiny_model):
    """`test_slots.py` has the listed families."""
    stock, groups = plain.load(tiny_model(family)), sample(engine_of(tiny_model(family), 5))
    for request, completion in ((r, c) for r, group in zip(REQUESTS, groups, strict=True) for c in group):
        expected = plain_grpo.log_probs(stock, request.prompt, completion.tokens, 0.8)
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        assert [token in STOPS for token in completion.tokens] == [False] * (len(expected) - 1) + [
            not completion.truncated
        ]
        assert len(expected) == 12 or not completion.truncated
    assert len({len(completion.tokens) for group in groups for completion in group}) > 3


def test_a_completion_depends_on_its_seed_alone(tiny_model):
    def tokens(slots, requests):
        return tokens_of(sample(engine_of(tiny_model(), slots), requests))

    together = tokens(12, REQUESTS)
    assert together == tokens(1, REQUESTS) == tokens(5, REQUESTS[::-1])[::-1]
    assert tokens(1, [request_for(REQUESTS[1].prompt, 12, REQUESTS[1].seed + 2)]) == [together[1][2:]]
    assert len({tuple(completion) for group in together for completion in group}) == 12


def test_each_request_in_a_batch_keeps_its_own_parameters_and_stop_tokens(tiny_model):
    settings = [
        (SamplingParams(temperature=0), ()),
        (SamplingParams(temperature=0, repetition_penalty=5), ()),
        (SamplingParams(temperature=0.5), ()),
        (SamplingParams(top_k=3), ()),
        (SamplingParams(top_p=0.5, repetition_penalty=2), ()),
        (SamplingParams(), ()),
        (SamplingParams(), range(100)),
    ]
    requests = [Request([50, 51, 52], 12, 7, 2, params, stop_ids) for params, stop_ids in settings]
    engine = engine_of(tiny_model(), 14)
    together = tokens_of(complete(engine, requests))
    assert together == [tokens_of(complete(engine, [request]))[0] for request in requests]
    assert len(set(map(str, together))) == len(requests)
    stock = plain.load(tiny_model())
    for group, penalty in zip(together, [1.0, 5.0], strict=False):
        options = {"max_new_tokens": 12, "do_sample": False, "repetition_penalty": penalty, "eos_token_id": None}
        assert group[0] == stock.generate(torch.tensor([[50, 51, 52]]), **options)[0, 3:].tolist()


def test_a_cancelled_request_frees_its_slots_and_disturbs_no_other(tiny_model):
    engine = engine_of(tiny_model(), 3)
    streamed = []
    requests = [
        Request([50, 51], 25, 0, 2, on_tokens=lambda index, part: streamed.append(len(part.tokens))),
        Request([60], 4, 1),
        Request([70], 25, 2),
        Request([80, 81], 3, 3, 2),
    ]
    running, kept, waiting, later = futures = [engine.submit(request) for request in requests]
    engine.step()
    assert (running.cancel(), waiting.cancel()) == (True, True)
    engine.step()
    engine.step()
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    assert (max(streamed), engine.step()) == (2, False)
    assert tokens_of([kept.result(), later.result()]) == tokens_of(complete(engine, requests[1::2]))


def test_a_request_streams_each_token_and_may_be_cancelled_meanwhile(tiny_model):
    engine = engine_of(tiny_model(), 2)
    streamed = [[], [], []]
    request = dataclasses.replace(REQUESTS[1], on_tokens=lambda index, part: streamed[index].append([*part.tokens]))
    (group,) = complete(engine, [request])
    assert streamed == [[one.tokens[: end + 1] for end in range(len(one.tokens))] for one in group]
    for max_tokens in (1, 9):  # with its last token, and before that
        future = engine.submit(Request([50], max_tokens, 0, on_tokens=lambda *_: future.cancel()))  # noqa: B023
        assert (engine.step(), engine.step(), future.cancelled()) == (True, False, True)


def test_prompts_are_read_once_slots_stay_full_and_the_cache_stays_put(tiny_model):
    engine, passes, caches = engine_of(tiny_model(), 4), [], set()
    prefill, decode = engine.decoder.prefill, engine.decoder.decode

    def decoding(contexts):
        passes.append((len(contexts), len(engine._waiting)))
        caches.add(tuple(stream.pages.data_ptr() for stream in engine.decoder.storage.streams))
        return decode(contexts)

    def reading(chunks):
        read.extend(token for chunk in chunks for token in chunk.context.tokens[chunk.start : chunk.stop])
        return prefill(chunks)

    read = []
    engine.decoder.prefill = reading
    engine.decoder.decode = decoding
    completions = [completion for group in sample(engine) for completion in group]
    assert len(read) <= sum(len(request.prompt) for request in REQUESTS)
    assert {rows for rows, waiting in passes if waiting} == {4}
    assert sum(rows for rows, _ in passes) == sum(len(completion.tokens) - 1 for completion in completions)
    assert len(caches) == 1


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "lfm2"])
@torch.no_grad()
def test_a_later_turn_reads_only_what_is_new(family, tiny_model):
    engine, stock, read = engine_of(tiny_model(family), 4), plain.load(tiny_model(family)), []
    (group,) = sample(engine, [request_for([50, 51, 52], 12, 7, 4)])
    starts = [[50, 51, 52, *one.tokens] for one in group if len(one.tokens) > 1 and not one.truncated]
    requests = [request_for([*start, 60, 61], 5, 0) for start in starts] + [request_for([70, 71], 5, 0)]
    engine.decoder.model.get_input_embeddings().register_forward_hook(lambda _, x, y: read.append(y.shape[1]))
    for request, (completion,) in zip(requests, sample(engine, requests[:4]), strict=False):
        expected = plain_grpo.log_probs(stock, request.prompt, completion.tokens, 0.8)
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert starts
    assert read[0] == sum(3 if len(request.prompt) > 2 else 2 for request in requests[:4])


def test_no_completion_starts_from_a_prompt_read_with_older_weights(tiny_model):
    engine = engine_of(tiny_model(), 1)
    future = engine.submit(request_for([50, 51], 3, 0, 3))
    engine.step()
    with torch.no_grad():
        engine.decoder.model.model.norm.weight *= 3
    engine.clear_prefix_cache()
    sample(engine, [])
    completions = future.result()
    stock = plain.load(tiny_model())
    stock.model.norm.weight.data *= 3
    expected = plain_grpo.log_probs(stock, [50, 51], completions[-1].tokens, 0.8)
    assert completions[-1].log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("given", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [generation.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4, "top_p": 0.7}, [generation.TopKLogitsWarper(4), generation.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [generation.MinPLogitsWarper(0.3)]),
        ({"repetition_penalty": 2}, [generation.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(given, processors):
    logits, seen, count = torch.linspace(-1, 2, 11)[torch.arange(11) * 4 % 11], [0, 8], 20_000
    expected = LogitsProcessorList(processors)(torch.tensor([seen]), logits[None].clone()).softmax(-1)[0]
    stream = np.random.default_rng(0)
    tokens, _ = draw(logits.expand(count, -1), SamplingParams(**given), [stream] * count, [History(seen, [])] * count)
    errors = torch.bincount(tokens, minlength=11) / count - expected
    assert (errors.abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_the_recorded_log_probability_is_after_the_temperature_and_before_filters():
    for given, expected in [({}, -1.407606), ({"temperature": 0.5}, -2.142932), ({"top_k": 2}, -1.407606)]:
        streams = [np.random.default_rng(seed) for seed in range(50)]
        tokens, log_probs = draw(torch.tensor([[2.0, 1, 0]] * 50), SamplingParams(**given), streams)
        assert log_probs[tokens == 1][0].item() == pytest.approx(expected, abs=1e-6)


def test_chunks():
    sizes = [(name, 100) for name in "abc"]
    assert [len(list(chunked(sizes, limit))) for limit in (float("inf"), 150, 200, 50)] == [1, 3, 2, 3]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_generate_is_greedy_as_transformers_is(family, tiny_model):
    tokenizer = tiny.tokenizer()
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = plain.load(tiny_model(family)).generate(**ids, max_new_tokens=20, do_sample=False)
    expected = tokenizer.decode(output[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
    assert treadle.generate(tiny_model(family), "Hi", max_tokens=20, precision="fp32") == expected
