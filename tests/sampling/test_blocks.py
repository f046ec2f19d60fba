"""The block decoder against one that has no cache and no batch."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch

import plain
import plain_diffusion
import tiny
import treadle
from plain_diffusion import MASK
from treadle.cli import main
from treadle.sampling.chat import GenerationOptions
from treadle.sampling.engine.block_decoder import BlockConfig, BlockDecoder, Row
from treadle.sampling.engine.token_sampling import candidates

GREEDY = GenerationOptions().sampling
PROMPTS = [[5], [7, 2, 9, 10], list(range(20, 31)), [40, 41]]  # one has a stop token, and one ends with a block


@pytest.mark.parametrize(
    ("threshold", "steps", "expected"), [(0.95, 4, [1, 0, 3, 2]), (0.99, 4, [1, 0, 3, 3]), (0.99, 2, [1, 0, 3, 2])]
)
def test_the_vector_of_a_step(threshold, steps, expected):
    logits = torch.tensor([[5.0, 0, 0, 9], [0, 3, 0, 9], [0, 0, 4, 9]])  # the mask is token 3, and never chosen
    assert candidates(logits, GREEDY, None, 3)[1] == pytest.approx([0.986703, 0.909443, 0.964663], abs=1e-6)
    row = Row([1, 3, 3, 3], 1, 9, None)
    BlockDecoder(None, torch.float32, BlockConfig(3, 4), [2], GREEDY, threshold, steps)._fill(row, logits)
    assert (row.tokens, row.answer) == (expected, None)


def test_a_drawn_tokens_confidence_is_its_share_after_the_filters():
    logits = torch.tensor([[2.0, 1, 0, 9]] * 99)
    tokens, confidences = candidates(
        logits, GenerationOptions(temperature=1, top_k=2).sampling, np.random.default_rng(0), 3
    )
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
    decoder = BlockDecoder(load(), torch.float32, BlockConfig(MASK, size, shift), stops, GREEDY, threshold, steps)
    assert [(row.answer, row.passes) for row in decoder.decode(PROMPTS, [18] * 4, 0)] == expected
    assert max(len(answer) for answer, _ in expected) > 8


def test_a_pass_reads_only_the_current_block_and_the_one_just_finished(tiny_model):
    model, lengths = plain.load(tiny_model(vocab_size=264)), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    BlockDecoder(model, torch.float32, BlockConfig(MASK, 4), [], GREEDY, 1, 2).decode([[5] * 8], [12], 0)
    assert lengths == [12, 4, 8, 4, 8, 4]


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
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "treadle", "generate", llada2, "--prompt", "Hi", "--max-tokens", "8"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=subprocess.PIPE, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += terminal.read(4096)
        assert b"tokens for each forward pass" in process.stderr.read()
    masks = [frame.count("\N{LIGHT SHADE}") for frame in shown.decode().split("\r\x1b[2K")]
    assert (len(set(masks)) > 5, masks[-1]) == (True, 0)


def test_an_ordinary_model_takes_no_threshold(tiny_model):
    with pytest.raises(treadle.InputError, match="for diffusion models"):
        treadle.generate(tiny_model(), "Hi", threshold=0.9)
