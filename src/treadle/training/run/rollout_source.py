"""Handing a policy and its data to `rl/`, for an objective that trains on the model's own samples."""

from contextlib import ExitStack

from treadle.reporting.display import Display
from treadle.rl.build import RlSourceBuilder, RolloutData, RolloutModel
from treadle.runs.folder import RunFolder
from treadle.training.policy import Policy


def start_rollouts(policy: Policy, display: Display, stack: ExitStack) -> RlSourceBuilder:
    """Start the rewards and the sampler. The result builds the source, once the policy has its weights."""
    policy.memory_plan.check_sampler()
    inputs = policy.inputs
    data = RolloutData(
        train=inputs.data.train,
        held_out=inputs.data.held_out,
        encoder=inputs.data.encoder,
        loader=inputs.data.loader,
        has_media=inputs.data.may_have_media,
        max_length=inputs.longest,
        total_steps=inputs.total,
    )
    model = RolloutModel(
        source=inputs.model,
        traits=policy.traits,
        mesh=policy.mesh,
        dtype=policy.model.network.dtype,
        memory=policy.memory,
        changing=policy.changing,
        frozen=policy.frozen_wholes,
        scorer=policy.scorer,
        packer=policy.packer,
    )
    builder = RlSourceBuilder(policy.recipe, data, model, RunFolder.of(policy.recipe).path, stack)
    for topic, line in builder.describe():
        display.fact(topic, line)
    return builder
