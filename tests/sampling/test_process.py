"""The sampler in a process of its own. Its use in training is in `tests/rl/test_pipeline.py`."""

from contextlib import closing

import torch
from safetensors.torch import load_file

import plain
import treadle
from treadle.sampling.builtin import SamplerConfig
from treadle.sampling.process import ProcessSampler
from treadle.sampling.sampler import Request, SamplingParams

ENDLESS = 200_000  # tokens, which would take far longer than the test waits


def test_a_request_brings_its_settings_and_frees_its_slot_when_cancelled(make_recipe, tiny_model):
    config = SamplerConfig(treadle.load_recipe(make_recipe()), 2, ENDLESS + 1, torch.float32)
    stock = plain.load(tiny_model()).generate(torch.tensor([[50]]), max_new_tokens=4, do_sample=False)[0, 1:].tolist()
    streamed = []
    greedy = Request([50], 4, 0, params=SamplingParams(temperature=0), on_tokens=lambda *call: streamed.append(call))
    with closing(ProcessSampler(config, "cpu")) as sampler:
        sampler.load([load_file(tiny_model() / "model.safetensors")], 0)
        endless = sampler.submit(Request([60], ENDLESS, 0))
        assert isinstance(sampler.submit(Request([], 1, 0)).exception(60), treadle.InputError)  # and it fails alone
        assert sampler.submit(greedy).result(60)[0].tokens == stock
        sampler.submit(Request([70], ENDLESS, 0))  # now both slots are taken
        waiting = sampler.submit(greedy)
        assert endless.cancel()
        assert waiting.result(60)[0].tokens == stock
    assert [(index, completion.tokens) for index, completion in streamed[:1]] == [(0, stock)]
