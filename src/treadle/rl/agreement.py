"""Checking that each vLLM server computes the trainer's model, by the log-probabilities of a few short completions."""

import math
from collections.abc import Sequence

import torch

from treadle.data.packing.pack import Pack
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.objective import Scorer
from treadle.objectives.rollout_values import SAMPLED
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl.episodes.episode import seed_of
from treadle.rl.replay import sample_of
from treadle.runtime.errors import InputError
from treadle.runtime.threads import in_thread
from treadle.sampling.sampler import Request, RequestFailed, SamplerLost, SamplingParams
from treadle.sampling.vllm.client import VllmSampler
from treadle.sampling.vllm.server import Server

PROMPTS = 4
COMPLETIONS = 2  # of each prompt
TOKENS = 32  # in a completion, at most
# The mean gap of a token that `sampler.max_logprob_gap: auto` allows. A 4-bit trainer rounds more than the server does.
GAP_LIMIT = 0.1
QUANTISED_GAP_LIMIT = 0.4


class AgreementCheck:
    """Refuses a server that has another model, or that does not take the weights which it is sent.

    It runs right after a transfer, when both sides should have the same weights whatever the staleness: after transfers
    1, 2, 4, 8 and so on, and after a server was lost or has restarted. All ranks make it and call it alike.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: RolloutSettings,
        prompts: Sequence[Sample],
        stop_ids: Sequence[int],
        sampler: VllmSampler | None,
        scorer: Scorer,
        packer: Packer,
        mesh: Mesh,
    ) -> None:
        """`sampler` is None on all ranks but the first."""
        self._recipe = recipe
        self._settings = settings
        self._prompts = [prompts[row * len(prompts) // PROMPTS].tokens.tolist() for row in range(PROMPTS)]
        self._stop_ids = stop_ids
        self._sampler = sampler
        self._scorer = scorer
        self._packer = packer
        self._mesh = mesh
        self._transfers = 0
        self._restarts = 0
        self._due: list[Server] = []  # on the first rank

    def after_transfer(self, was_lost: bool) -> None:
        """Run the check if it is due. Raises InputError if a server disagrees with the trainer."""
        self._transfers += 1
        limit = self._recipe.sampler.max_logprob_gap
        if limit == "auto":
            limit = QUANTISED_GAP_LIMIT if self._recipe.quantised else GAP_LIMIT
        for name, samples in self._mesh.on_rank0(lambda: self._sample_due_servers(was_lost)).items():
            gap = self._mean_gap(samples)
            if gap > limit:
                raise InputError(self._refusal(name, gap, limit))

    def _sample_due_servers(self, was_lost: bool) -> dict[str, list[Sample]]:
        """Return the completions of each server whose check is due, by its name. One that gives none stays due."""
        sampler = self._sampler
        assert sampler
        if was_lost or sampler.restarts != self._restarts or self._transfers.bit_count() == 1:
            self._due = list(sampler.servers)
        self._restarts = sampler.restarts
        futures = {server: in_thread(self._sample, server) for server in self._due}
        self._due = [server for server, future in futures.items() if not future.result()]
        return {server.name: future.result() for server, future in futures.items() if future.result()}

    def _sample(self, server: Server) -> list[Sample]:
        """Return the server's completions, or none if it fails or leaves values out."""
        assert self._sampler
        length = min(TOKENS, self._settings.max_completion_length)
        params = SamplingParams.from_settings(self._settings)
        requests = [
            Request(prompt, length, seed_of("agreement", self._transfers, index), COMPLETIONS, params, self._stop_ids)
            for index, prompt in enumerate(self._prompts)
        ]
        futures = [self._sampler.submit_check(request, server) for request in requests]
        samples = []
        try:
            for prompt, future in zip(self._prompts, futures, strict=True):
                for completion in future.result():
                    if not all(map(math.isfinite, completion.log_probs)):
                        return []
                    rollout = {
                        "context": prompt,
                        "tokens": completion.tokens,
                        "trained": [1] * len(completion.tokens),
                        "log_probs": completion.log_probs,
                        "advantage": 0.0,
                    }
                    samples.append(sample_of(rollout))
        except (RequestFailed, SamplerLost):  # the producer meets the same fault, and deals with it
            return []
        return samples

    def _mean_gap(self, samples: Sequence[Sample]) -> float:
        mesh = self._mesh
        total = torch.zeros(1, device=mesh.device)

        def add(pack: Pack, head: Head) -> None:
            log_probs = head.scores(self._settings.temperature).log_probs
            if pack.samples and mesh.tensor.index == mesh.sequence.index == 0:
                total.add_((log_probs - pack.values[SAMPLED]).abs().sum())

        self._scorer.visit(self._packer.in_parts(samples), add, reference=False)
        return mesh.sum(total).item() / sum(sample.trained for sample in samples)

    def _refusal(self, server: str, gap: float, limit: float) -> str:
        is_first = self._transfers == 1
        cause = "does not serve this recipe's model" if is_first else "does not follow the trainer's weights"
        overrides = ", and model.config as --hf-overrides" if self._recipe.model.config else ""
        return (
            f"sampler.url: {server} {cause}: its log-probabilities differ from the trainer's by {gap:.2f} "
            f"on average, and the limit is {limit:g}. "
            f"Start it again with `vllm serve {self._recipe.model.name}`{overrides}. "
            "If it has this model in a coarser quantisation, raise sampler.max_logprob_gap."
        )
