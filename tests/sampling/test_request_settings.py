"""Stop strings, penalties and the likeliest tokens, each of which belongs to one request."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import plain
import tiny
from treadle.sampling.detokenizer import MAX_WINDOW, Detokenizer, StopStrings
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, SamplingParams, complete

BYTES = tiny.tokenizer()
PROMPT = [50, 51, 52]


def sentencepiece():
    """A tokenizer like Llama 2's, which drops a first space and spells rare characters in bytes."""
    pieces = ["▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


PIECES = sentencepiece()


def streamed(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.rest()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 262), st.sampled_from([1, 1, 1, 2, 40]))), st.text())
def test_streamed_text_is_the_whole_text_for_any_bytes(runs, text):
    tokens = [token for token, count in runs for _ in range(count)] + BYTES.encode(text)
    assert streamed(BYTES, tokens) == BYTES.decode(tokens)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(*[st.lists(st.sampled_from([" ", " a", "b", "é", "語", "😀"]), max_size=30)] * 2)
def test_streamed_text_keeps_spaces_and_characters_that_span_tokens(prompt, answer):
    def encode(words):
        known = {" ": [0], " a": [1], "b": [2]}
        return [token for word in words for token in known.get(word) or [3 + byte for byte in word.encode()]]

    assert streamed(PIECES, encode(answer), encode(["b", *prompt])) == "".join(answer)


@pytest.mark.parametrize("token", [BYTES.encode("é")[1], 70], ids=["broken", "letter"])
def test_a_token_costs_the_same_at_any_length(token, monkeypatch):
    lengths = []
    decode = BYTES.decode
    monkeypatch.setattr(BYTES, "decode", lambda tokens, **options: lengths.append(len(tokens)) or decode(tokens))
    streamed(BYTES, [token] * 500)
    assert max(lengths) <= MAX_WINDOW + 1


def test_a_stop_string_may_span_tokens_and_is_never_found_in_the_prompt():
    def first_stop(strings, prompt, text):
        watcher = StopStrings(strings, BYTES, BYTES.encode(prompt))
        found = [watcher.add(token) for token in BYTES.encode(text)]
        return next(((place, string) for place, string in enumerate(found) if string), None)

    assert first_stop(["語!", "zz"], "", "a語!zz") == (4, "語!")
    assert first_stop(["ab"], "ab a", "b a") is None
    assert first_stop(["c", "abc"], "", "abc") == (2, "abc")


@pytest.fixture
def engine(tiny_model):
    loaded = load_model(tiny_model(), False, torch.device("cpu"), "fp32")
    return build_engine(loaded.model, loaded.attend, torch.float32, 8, 60, tokenizer=BYTES)


@pytest.mark.parametrize("diffusion", [False, True])
def test_a_stop_string_ends_only_its_own_completion(diffusion, engine, tiny_model):
    if diffusion:
        engine = BlockDecoder(plain.load(tiny_model(vocab_size=264)), torch.float32, BlockConfig(263, 4), 4, BYTES)
    free = Request(PROMPT, 40, seed=1)
    ((whole,),) = complete(engine, [free])
    pairs = {end: BYTES.decode(whole.tokens[end - 2 : end]) for end in range(5, 40)}
    end, string = next((end, pair) for end, pair in pairs.items() if pair.isascii() and len(pair) == 2)
    stopping = dataclasses.replace(free, stop_strings=("never", string))
    (stopped,), (other,), (last,) = complete(engine, [stopping, free, dataclasses.replace(stopping, max_tokens=end)])
    assert (stopped.before_stop, stopped.stop_string, stopped.truncated) == (whole.tokens[:end], string, False)
    assert (other.tokens, other.stop_string, other.truncated) == (whole.tokens, None, True)
    assert (last.stop_string, last.truncated) == (string, False)


@torch.no_grad()
def test_openais_penalties_and_bias_follow_its_formula(engine, tiny_model):
    stock = plain.load(tiny_model())
    cases = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0, presence_penalty=-1),
        SamplingParams(temperature=0, frequency_penalty=-0.5, logit_bias=((50, 1.0),)),
        SamplingParams(temperature=0, presence_penalty=1, frequency_penalty=1, logit_bias=((60, 9.0), (61, 7.0))),
    ]
    results = complete(engine, [Request(PROMPT, 20, 0, params=params) for params in cases])
    for params, (completion,) in zip(cases, results, strict=True):
        tokens = []
        for log_prob in completion.log_probs:
            logits = stock(torch.tensor([PROMPT + tokens])).logits[0, -1]
            changed = logits.clone()
            for token, bias in params.logit_bias:
                changed[token] += bias
            for token in set(tokens):
                changed[token] -= params.presence_penalty + tokens.count(token) * params.frequency_penalty
            tokens.append(int(changed.argmax()))
            assert log_prob == pytest.approx(logits.log_softmax(-1)[tokens[-1]].item(), abs=1e-4)
        assert completion.tokens == tokens
    assert len({tuple(completion.tokens) for (completion,) in results}) == len(cases)


@torch.no_grad()
def test_the_likeliest_tokens_are_the_stock_models(engine, tiny_model):
    stock = plain.load(tiny_model())
    requests = [Request(PROMPT, 6, 3, params=SamplingParams(0.5), top_log_probs=count) for count in (3, 0, 1)]
    for request, (completion,) in zip(requests, complete(engine, requests), strict=True):
        logits = stock(torch.tensor([PROMPT + completion.tokens])).logits[0, 2:-1]
        expected = (logits / 0.5).log_softmax(-1).topk(request.top_log_probs)
        assert len(completion.top_log_probs) == (6 if request.top_log_probs else 0)
        for top, tokens, values in zip(completion.top_log_probs, expected.indices, expected.values, strict=False):
            assert list(top) == tokens.tolist()
            assert list(top.values()) == pytest.approx(values.tolist(), abs=1e-4)


def test_a_vanishing_temperature_is_greedy(engine):
    requests = [Request(PROMPT, 8, 0, params=SamplingParams(temperature)) for temperature in (0, 1e-300)]
    (greedy,), (cold,) = complete(engine, requests)
    assert cold.tokens == greedy.tokens
