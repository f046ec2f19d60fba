"""The built-in sampler against stock transformers."""

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, generation

import plain
import plain_grpo
import tiny
import treadle
from treadle.models.probe import probe
from treadle.models.replacements.kernel_slots import fill_slots
from treadle.recipe.sections.rl import SamplingSettings
from treadle.recipe.settings import KernelSettings
from treadle.sampling.engine.decoder import decoder_of
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.engine.token_sampling import draw
from treadle.sampling.sampler import Request, chunked

CPU, STOPS = torch.device("cpu"), range(2, 40)  # many stops, so that rows end at different times
REQUESTS = [Request(list(range(50, 50 + length)), 12, 100 * length, 3) for length in (1, 9, 4, 17)]


def engine_of(folder, slots):
    model = plain.load(folder)
    entry = fill_slots(model, probe(model.config, False, 30, CPU), KernelSettings(), CPU, torch.float32).attention
    return Engine(decoder_of(model, entry, torch.float32, slots, 30), slots, SamplingSettings(temperature=0.8), STOPS)


def sample(engine, requests=REQUESTS):
    found = [engine.add(request) for request in requests]
    while engine.busy:
        engine.step()
    return found


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_log_probabilities_are_the_stock_models(family, tiny_model):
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
        return [
            [completion.tokens for completion in group] for group in sample(engine_of(tiny_model(), slots), requests)
        ]

    together = tokens(12, REQUESTS)
    assert together == tokens(1, REQUESTS) == tokens(5, REQUESTS[::-1])[::-1]
    assert tokens(1, [Request(REQUESTS[1].prompt, 12, REQUESTS[1].seed + 2)]) == [together[1][2:]]
    assert len({tuple(completion) for group in together for completion in group}) == 12


def test_prompts_are_read_once_slots_stay_full_and_the_cache_stays_put(tiny_model):
    engine, passes, caches = engine_of(tiny_model(), 4), [], set()
    prefill, decode = engine.decoder.prefill, engine.decoder.decode

    def decoding(tokens, *rest):
        passes.append((len(tokens), len(engine._waiting)))
        caches.add(tuple(store.data_ptr() for store in engine.decoder.cache))
        return decode(tokens, *rest)

    read = []
    engine.decoder.prefill, engine.decoder.decode = (
        lambda prompts, *rest: read.extend(prompts) or prefill(prompts, *rest),
        decoding,
    )
    completions = [completion for group in sample(engine) for completion in group]
    assert read == [request.prompt for request in REQUESTS]
    assert {rows for rows, waiting in passes if waiting} == {4}
    assert sum(rows for rows, _ in passes) == sum(len(completion.tokens) - 1 for completion in completions)
    assert len(caches) == 1


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "lfm2"])
@torch.no_grad()
def test_a_later_turn_reads_only_what_is_new(family, tiny_model):
    engine, stock, read = engine_of(tiny_model(family), 4), plain.load(tiny_model(family)), []
    (group,) = sample(engine, [Request([50, 51, 52], 12, 7, 4, goes_on=True)])
    starts = [[50, 51, 52, *one.tokens] for one in group if len(one.tokens) > 1 and not one.truncated]
    requests = [Request([*start, 60, 61], 5, 0, known=len(start)) for start in starts] + [Request([70, 71], 5, 0)]
    engine.decoder.model.get_input_embeddings().register_forward_hook(lambda _, x, y: read.append(y.shape[1]))
    for request, (completion,) in zip(requests, sample(engine, requests[:4]), strict=False):
        expected = plain_grpo.log_probs(stock, request.prompt, completion.tokens, 0.8)
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert starts
    assert family == "lfm2" or read[0] == sum(3 if request.known else 2 for request in requests[:4])


def test_no_completion_starts_from_a_prompt_read_with_older_weights(tiny_model):
    engine = engine_of(tiny_model(), 1)
    completions = engine.add(Request([50, 51], 3, 0, 3))
    engine.step()
    with torch.no_grad():
        engine.decoder.model.model.norm.weight *= 3
    engine.forget_prompts()
    sample(engine, [])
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
    tokens, _ = draw(logits.expand(count, -1), SamplingSettings(**given), [stream] * count, [seen] * count)
    errors = torch.bincount(tokens, minlength=11) / count - expected
    assert (errors.abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_the_recorded_log_probability_is_after_the_temperature_and_before_filters():
    for given, expected in [({}, -1.407606), ({"temperature": 0.5}, -2.142932), ({"top_k": 2}, -1.407606)]:
        streams = [np.random.default_rng(seed) for seed in range(50)]
        tokens, log_probs = draw(torch.tensor([[2.0, 1, 0]] * 50), SamplingSettings(**given), streams)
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
