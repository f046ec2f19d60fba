"""The block decoder against one that has no cache and no batch."""

import json

import numpy as np
import pytest
import torch

import forked
import plain
import plain_diffusion
import tiny
import treadle
from plain_diffusion import MASK
from treadle.cli import main
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder, BlockSequence
from treadle.sampling.engine.requests import PendingRequest
from treadle.sampling.engine.token_sampling import candidates
from treadle.sampling.sampler import Completion, Request, SamplingParams, complete

GREEDY = SamplingParams(temperature=0)
PROMPTS = [[5], [7, 2, 9, 10], list(range(20, 31)), [40, 41]]  # one has a stop token, and one ends with a block


def greedy(prompt, max_tokens, threshold, steps, stop_ids=(), **more):
    params = SamplingParams(temperature=0, threshold=threshold, block_passes=steps)
    return Request(prompt, max_tokens, 0, params=params, stop_ids=stop_ids, **more)


@pytest.mark.parametrize(
    ("threshold", "steps", "expected"), [(0.95, 4, [1, 0, 3, 2]), (0.99, 4, [1, 0, 3, 3]), (0.99, 2, [1, 0, 3, 2])]
)
def test_the_vector_of_a_step(threshold, steps, expected):
    logits = torch.tensor([[5.0, 0, 0, 9], [0, 3, 0, 9], [0, 0, 4, 9]])  # the mask is token 3, and never chosen
    assert candidates(logits, GREEDY, None, 3)[1] == pytest.approx([0.986703, 0.909443, 0.964663], abs=1e-6)
    pending = PendingRequest(greedy([1], 9, threshold, steps, [2]), None, [Completion()], 1, [])
    sequence = BlockSequence(pending, 0, BlockConfig(3, 4))
    sequence.fill(logits)
    assert (sequence.tokens, sequence.finished) == (expected, False)


def test_a_drawn_tokens_confidence_is_its_share_after_the_filters():
    logits = torch.tensor([[2.0, 1, 0, 9]] * 99)
    tokens, confidences = candidates(logits, SamplingParams(top_k=2), np.random.default_rng(0), 3)
    assert dict(zip(tokens, confidences, strict=True)) == pytest.approx({0: 0.731059, 1: 0.268941}, abs=1e-6)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    ("family", "size", "steps"), [("llada2", 4, 4), ("llama", 4, 3), ("gemma2", 8, 8), ("qwen2", None, 5)]
)
def test_cached_and_batched_equals_uncached_and_alone(family, size, steps, shift, llada2, tiny_model):
    def load():
        if family == "llada2":
            return plain_diffusion.load_llada2(llada2)
        return plain.load(tiny_model(family, vocab_size=264, **({"sliding_window": 99} if family == "gemma2" else {})))

    model, stops, threshold = load(), [2, *range(100, 112)], 0.03
    expected = [plain_diffusion.decode(model, prompt, 18, size, shift, threshold, steps, stops) for prompt in PROMPTS]
    decoder = BlockDecoder(load(), torch.float32, BlockConfig(MASK, size, shift), len(PROMPTS))
    groups = complete(decoder, [greedy(prompt, 18, threshold, steps, stops) for prompt in PROMPTS])
    assert [(completion.before_stop, completion.passes) for (completion,) in groups] == expected
    assert max(len(answer) for answer, _ in expected) > 8


def test_a_pass_reads_only_the_current_block_and_the_one_just_finished(tiny_model):
    model, lengths = plain.load(tiny_model(vocab_size=264)), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    complete(BlockDecoder(model, torch.float32, BlockConfig(MASK, 4), 1), [greedy([5] * 8, 12, 1, 2)])
    assert lengths == [12, 4, 8, 4, 8, 4]


def test_each_request_in_a_batch_keeps_its_own_parameters_and_stop_tokens(tiny_model):
    model = plain.load(tiny_model(vocab_size=264))
    settings = [(1, 4, []), (1, 2, []), (0, 4, []), (1, 4, range(200))]
    expected = [plain_diffusion.decode(model, [5, 6], 10, 4, False, *setting) for setting in settings]
    decoder = BlockDecoder(model, torch.float32, BlockConfig(MASK, 4), 4)
    groups = complete(decoder, [greedy([5, 6], 10, *setting) for setting in settings])
    assert [(completion.before_stop, completion.passes) for (completion,) in groups] == expected
    assert len({passes for _, passes in expected}) == 4


def test_a_cancelled_request_frees_its_slot(tiny_model):
    decoder = BlockDecoder(plain.load(tiny_model(vocab_size=264)), torch.float32, BlockConfig(MASK, 4), 1)
    masks = []
    running = decoder.submit(greedy([5], 99, 1, 4, on_tokens=lambda _, part: masks.append(part.tokens.count(MASK))))
    waiting = decoder.submit(greedy([5], 3, 0, 4))
    decoder.step()
    running.cancel()
    decoder.step()
    assert (masks, len(waiting.result(timeout=0)[0].tokens), decoder.step()) == ([2], 3, False)


def test_generate_reads_a_llada2_folder(llada2, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("Hi\r\n\r\nHello there\r\n", encoding="utf-16")
    options = ["--max-tokens", "40", "--steps", "4", "--threshold", "0.5", "--precision", "fp32"]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(llada2), "--file", str(file), *options])
    lines, tokenizer = list(map(json.loads, capsys.readouterr().out.splitlines())), tiny.tokenizer()
    assert [line["prompt"] for line in lines] == ["Hi", "Hello there"]
    for line in lines:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": line["prompt"]}], add_generation_prompt=True)
        answer, passes = plain_diffusion.decode(
            plain_diffusion.load_llada2(llada2), ids["input_ids"], 40, 32, False, 0.5, 4, [2]
        )
        assert (line["answer"], line["passes"]) == (tokenizer.decode(answer, skip_special_tokens=True), passes)


def test_a_terminal_shows_the_blocks_filling_in(llada2):
    _, shown, errors = forked.in_terminal("generate", llada2, "--prompt", "Hi", "--max-tokens", "8")
    assert "tokens for each forward pass" in errors
    masks = [frame.count("\N{LIGHT SHADE}") for frame in shown.decode().split("\r\x1b[2K")]
    assert (len(set(masks)) > 5, masks[-1]) == (True, 0)


def test_an_ordinary_model_takes_no_threshold(tiny_model):
    with pytest.raises(treadle.InputError, match="for diffusion models"):
        treadle.generate(tiny_model(), "Hi", threshold=0.9)


def test_a_request_that_fails_does_so_alone(tiny_model):
    decoder = BlockDecoder(plain.load(tiny_model("qwen2")), torch.float32, BlockConfig(3, 4), 4)
    raising = decoder.submit(greedy([5], 8, 0.9, 2, count=2, on_tokens=lambda *_: 1 / 0))
    unknown = decoder.submit(greedy([tiny.VOCABULARY], 8, 0.9, 2))
    ((completion,),) = complete(decoder, [greedy([5], 8, 0.9, 2)])
    assert (type(raising.exception(0)), type(unknown.exception(0))) == (ZeroDivisionError, treadle.InputError)
    assert len(completion.tokens) == 8
