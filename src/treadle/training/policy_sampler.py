"""Sampling from the weights that are being trained, on any parallel layout."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from torch import Tensor

from treadle import hub
from treadle.runtime.errors import TreadleError
from treadle.sampling.builtin import BuiltinSampler, SamplerConfig
from treadle.sampling.engine.block_decoder import BlockConfig
from treadle.sampling.sampler import Completion, Request, complete
from treadle.sampling.weight_gather import WeightGatherer, drain
from treadle.training.policy import Policy


class PolicySampler:
    """Answers requests with the policy's current weights. All ranks make it and call it alike.

    Rank 0 gathers the weights into a copy of the model and decodes. The copy exists only during a call.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.dtype = policy.model.network.dtype
        self.blocks: BlockConfig | None = None
        self.max_length = policy.inputs.data.encoder.positions  # of a prompt with its answer, if there is a limit
        # The policy is decoded as its export would be.
        data = policy.inputs.data
        if decoding := data.objective.export_files(data.encoder).get(hub.DIFFUSION):
            size = decoding["block_size"]
            self.blocks = BlockConfig(decoding["mask_token_id"], size, decoding["shift"])
            if not size:
                self.max_length = decoding["max_length"]
            elif self.max_length:
                self.max_length -= self.max_length % size  # the last block is decoded at its full width
        chunk_bytes = policy.recipe.sampler.chunk_mb * 2**20
        self._weights = WeightGatherer(policy.changing, policy.mesh, self.dtype, chunk_bytes)

    def room_after(self, prompt: Sequence[int], max_tokens: int) -> int:
        """Return `max_tokens`, or fewer if the model's length leaves less after the prompt, but at least 1."""
        if self.max_length is None:
            return max_tokens
        return max(1, min(max_tokens, self.max_length - len(prompt)))

    def complete(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return each request's completions, on every rank."""
        if not requests:
            return []
        mesh = self.policy.mesh
        chunks = self._weights.chunks()
        if mesh.rank:
            drain(chunks)

        def decode() -> list[list[Completion]]:
            try:
                return self._decode(requests, chunks)
            except TreadleError:
                drain(chunks)  # the other ranks hear of the error only once they have sent everything
                raise

        return mesh.on_rank0(decode)

    def _decode(self, requests: Sequence[Request], chunks: Iterable[Mapping[str, Tensor]]) -> list[list[Completion]]:
        policy = self.policy
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        wanted = sum(request.count for request in requests)
        slots = min(wanted, policy.memory_plan.sampler_slots, policy.traits.slots_in(policy.memory, length, self.dtype))
        config = SamplerConfig(policy.recipe, slots, length, self.dtype, blocks=self.blocks)
        inputs = policy.inputs
        frozen = policy.frozen_wholes()
        sampler = BuiltinSampler(config, inputs.model, policy.traits, policy.mesh.device, frozen, inputs.data.loader)
        with closing(sampler):
            sampler.load(chunks, 0)
            return complete(sampler, requests)
