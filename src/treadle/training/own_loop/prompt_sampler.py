"""`Trainer.sample`: from a user's prompts to the policy's answers, as text."""

import math
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from treadle.data.sample import Sample
from treadle.rl.episodes.episode import seed_of
from treadle.runtime.errors import InputError
from treadle.sampling.sampler import Completion, Request, SamplingParams
from treadle.training.own_loop.given_prompts import Prompts, encode_prompts
from treadle.training.policy import Policy
from treadle.training.policy_sampler import PolicySampler


class Answer(str):
    """The text of a sampled answer, with the tokens that it was decoded from."""

    prompt_ids: list[int]
    token_ids: list[int]  # as they were sampled, with the stop token if there was one
    truncated: bool  # it reached `max_tokens` without a stop token


class PromptSampler:
    """Encodes prompts, seeds them, and decodes the policy's answers. All ranks make it and call it alike."""

    def __init__(self, policy: Policy) -> None:
        self._recipe = policy.recipe
        self._mesh = policy.mesh
        self._encoder = policy.inputs.data.encoder
        self._sampler = PolicySampler(policy)
        self._step = 0
        self._draws = Counter[int]()  # how often each prompt has been answered at that step, by its hash

    def sample(
        self,
        prompts: Prompts,
        step: int,
        max_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
    ) -> list[Answer]:
        """Return an answer for each prompt, after `step` optimizer steps."""
        self._mesh.on_all_ranks(lambda: _check_arguments(max_tokens, temperature, top_k, top_p, seed))
        samples = self._mesh.on_all_ranks(lambda: encode_prompts(prompts, self._encoder, self._recipe.data))
        hashes = list(map(_hash_of, samples))
        if len(set(self._mesh.gather(seed_of(hashes)))) > 1:
            raise InputError("prompts: the ranks were given different ones. Give every rank all of them, in one order.")
        if seed is None:
            seeds = self._next_seeds(hashes, step)
        else:
            seeds = [seed_of("sample", int(seed), index) for index in range(len(samples))]

        params = SamplingParams(temperature=float(temperature), top_k=int(top_k), top_p=float(top_p))
        requests = []
        for sample, request_seed in zip(samples, seeds, strict=True):
            ids = sample.tokens.tolist()
            room = self._sampler.room_after(ids, int(max_tokens))
            requests.append(
                Request(ids, room, request_seed, params=params, stop_ids=self._encoder.stop_ids, media=sample.media)
            )
        results = self._sampler.complete(requests)
        return [self._answer(request, completion) for request, (completion,) in zip(requests, results, strict=True)]

    def _answer(self, request: Request, completion: Completion) -> Answer:
        reasoning = self._encoder.reasoning
        # With the think block that the prompt opened, an answer can be trained on as it is.
        answer = Answer(reasoning.prefill(request.prompt) + reasoning.decode(completion.before_stop))
        answer.prompt_ids = list(request.prompt)
        answer.token_ids = list(completion.tokens)
        answer.truncated = completion.truncated
        return answer

    def _next_seeds(self, hashes: Sequence[int], step: int) -> list[int]:
        """Return a seed for each prompt, from the run's seed, the step, the prompt and how often the step has had it.

        So there is no random state to save, and a call with other prompts changes nothing.
        """
        if step != self._step:
            self._step = step
            self._draws.clear()
        seeds = []
        for prompt_hash in hashes:
            seeds.append(seed_of(self._recipe.train.seed, "sample", step, prompt_hash, self._draws[prompt_hash]))
            self._draws[prompt_hash] += 1
        return seeds


def _hash_of(prompt: Sample) -> int:
    return seed_of(prompt.tokens.tolist(), [media.digest for media in prompt.media])


def _check_arguments(max_tokens: object, temperature: object, top_k: object, top_p: object, seed: object) -> None:
    _check_number("max_tokens", max_tokens, Integral, 1, math.inf, "a whole number above 0")
    _check_number("temperature", temperature, Real, 0, math.inf, "a number that is not below 0")
    _check_number("top_k", top_k, Integral, 0, math.inf, "a whole number that is not below 0")
    _check_number("top_p", top_p, Real, 0, 1, "a number from 0 to 1")
    if seed is not None:
        _check_number("seed", seed, Integral, -math.inf, math.inf, "a whole number or None")


def _check_number(name: str, value: Any, kind: type, low: float, high: float, expected: str) -> None:
    has_type = issubclass(type(value), kind) and type(value) is not bool
    if not has_type or not low <= value <= high or value == math.inf:
        raise InputError(f"{name}: should be {expected}, not {value!r:.60}")
