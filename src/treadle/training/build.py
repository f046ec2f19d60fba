"""Building a policy: everything but the weights' values, so that any refusal comes before they are read."""

from typing import Any

from treadle.data.packing.packer import Packer
from treadle.models.build import BuiltModel, ModelSpec, build_model
from treadle.models.objective_head import HEAD_PREFIX
from treadle.models.probe import ModelTraits, probe
from treadle.models.replacements import fp8
from treadle.models.rope_scaling import table_limits
from treadle.models.router_probe import with_routes
from treadle.models.sparse.modules import sparse_attention_of
from treadle.models.stock import Model
from treadle.objectives.build import initial_head
from treadle.objectives.moe_balance import MoeBalance
from treadle.objectives.objective import Needs
from treadle.optim.optimizer import MuonSplit, Optimizer
from treadle.optim.qk_clip import ShardedQKClip
from treadle.optim.updater import Updater
from treadle.parallel import devices
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import Mesh
from treadle.parallel.parallelize import parallelize
from treadle.planning.cluster import Cluster
from treadle.planning.memory_plan import plan
from treadle.planning.options import possible_recompute_modes
from treadle.planning.workload import Workload
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs.checkpoint.format import Checkpoint
from treadle.runtime.errors import InputError
from treadle.training import description
from treadle.training.compile_choice import choose_compilation
from treadle.training.inputs.row_stats import row_stats_of
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.learning_rates import lr_multipliers
from treadle.training.policy import Policy
from treadle.training.reference import ForwardScorer, build_reference
from treadle.training.retry.ladder import Ladder
from treadle.training.retry.memory_retry import MemoryRetry


def build_policy(
    recipe: Recipe, inputs: RunInputs, mesh: Mesh, memory: int, display: Display, trains: bool = True
) -> Policy:
    """Build this rank's model, reference, objective and optimizer. `memory` is the bytes that the rank may use."""
    objective = inputs.data.objective
    if inputs.other and not objective.needs.reference:
        raise InputError(
            "objective.reference: this objective uses no reference. Remove the key, or give its class "
            "needs = treadle.Needs(reference=True)"
        )

    # Build the whole model, on the meta device.
    positions = inputs.data.context_length(recipe)
    spec = _policy_spec(recipe, inputs, mesh, objective.needs, positions)
    lr_multiplier = lr_multipliers(recipe, spec.source.architecture)
    built = build_model(spec)
    network = built.network(inputs.data.loader)

    # These must see it whole, so that all ranks number its layers, heads and experts alike.
    model = built.model
    balance = MoeBalance(network.routing, recipe.moe, model.config.get_text_config(), objective.needs.balance)
    muon = MuonSplit.of(model, recipe, mesh, spec.dtype) if trains else None
    updater = Updater.of(recipe, mesh) if trains else Updater()
    qk_clip = None
    if recipe.optimizer.qk_clip:
        qk_clip = ShardedQKClip(model, spec.source, spec.traits, recipe, mesh, spec.dtype)
    if qk_clip and network.attend:
        network.attend = qk_clip.watching(network.attend)

    # Choose the micro-batch size, the activation checkpointing and the FSDP policy.
    unshared_reason = _prefix_sharing_unsupported_reason(built, mesh)
    workload = Workload(
        recipe=recipe,
        model=spec.source,
        other=inputs.other,
        traits=spec.traits,
        needs=objective.needs,
        rows=row_stats_of(inputs.data, recipe),
        device=mesh.device,
        dtype=spec.dtype,
        memory=min(mesh.gather(memory)),
        cluster=Cluster.of_run(recipe, mesh),
        shares=objective.needs.shares and not unshared_reason,
        trains=trains,
        steps=inputs.total,
    )
    memory_plan = mesh.on_rank0(lambda: plan(workload, mesh.sizes))
    compilation = choose_compilation(workload, memory_plan, mesh)

    description.describe_model(display, recipe, inputs, built)
    description.describe_compute(display, built, mesh, unshared_reason)
    description.describe_compilation(display, compilation)
    description.describe_memory(display, workload, memory_plan, mesh)
    description.describe_loss(display, workload, objective, balance)
    description.describe_optimizer(display, recipe, updater, muon, qk_clip)

    # Split the model over the mesh, and allocate this rank's shards.
    option = memory_plan.option
    compiled = compilation.enabled and recipe.train.compile  # false, true or auto
    parallel = parallelize(
        network, mesh, recipe.parallel, option.fsdp_policy, option.recompute, compiled, option.offload_activations
    )
    packer = _packer(built, workload, option.micro_tokens, mesh)
    scorer = ForwardScorer(parallel, build_reference(parallel, workload, positions), packer)
    selective = "selective" in possible_recompute_modes(workload)
    ladder = Ladder.of(recipe, parallel, selective, objective.needs.dropout)
    loss_per_source = len(recipe.data.train) > 1 and not recipe.objective.sampling
    return Policy(
        recipe=recipe,
        inputs=inputs,
        model=parallel,
        scorer=scorer,
        traits=spec.traits,
        retry=MemoryRetry(parallel, scorer, ladder, display),
        objective=objective,
        balance=balance,
        optimizer=Optimizer(parallel.shards if trains else [], recipe.optimizer, muon, mesh, updater, lr_multiplier),
        qk_clip=qk_clip,
        memory=memory,
        memory_plan=memory_plan,
        initial_head={} if spec.objective_head is None else spec.objective_head.state_dict(prefix=HEAD_PREFIX),
        source_names=list(inputs.data.train.sets) if loss_per_source else [],
    )


def lone_policy(recipe: Recipe, inputs: RunInputs, checkpoint: Checkpoint | None = None) -> Policy:
    """Build a policy in this process, silently, with its first weights or those of a checkpoint."""
    device = devices.claim(recipe.train.device, 0)
    mesh = Mesh(recipe.parallel, device)
    memory = devices.memory(device, 1)
    policy = build_policy(recipe, inputs, mesh, memory, Display(speaks=False))
    policy.load(checkpoint)
    return policy


def _policy_spec(recipe: Recipe, inputs: RunInputs, mesh: Mesh, needs: Needs, positions: int) -> ModelSpec:
    """Describe the model to train, or refuse one that does not fit the mesh or the objective."""
    source = inputs.model
    dtype = mesh.on_rank0(lambda: devices.compute_dtype(recipe.train.compute_precision, mesh.device))
    traits = probe(source.config, source.trust_remote_code, positions, mesh.device)
    if recipe.moe.routing_replay:
        traits = with_routes(traits, source.config, source.trust_remote_code, mesh.device)
    check_fit(source.architecture, traits, mesh.sizes, source.packed)
    if needs.blocks:
        _check_block_attention(source.architecture, traits, positions)
    if recipe.objective.sampling:
        _check_rollout_length(source.config, min(positions, inputs.data.encoder.max_length))
    uses_fp8 = recipe.train.precision == "fp8"
    if uses_fp8:
        fp8.check_device(mesh.device)
    hidden_size = source.architecture.get_output_embeddings().in_features
    return ModelSpec(
        source,
        traits,
        mesh.device,
        dtype,
        kernels=recipe.kernels,
        weight_dtype=devices.DTYPES[recipe.train.weights],
        lora=recipe.lora,
        objective_head=initial_head(inputs.data.objective, hidden_size, recipe.train.seed),
        block_attention=needs.blocks,
        prune_last_layer=True,
        fp8=uses_fp8,
        tensor_parallel_size=mesh.sizes.tensor,
    )


def _check_rollout_length(config: Any, longest: int) -> None:
    """Refuse rollouts whose first tokens are sampled with one rotary table, and trained with another."""
    limit = table_limits(config).get("longrope", longest)
    if longest > limit:
        raise InputError(
            f"data.max_length: the model's longrope scaling changes its rotary table beyond {limit:,} tokens, so the "
            f"sampler and the trainer would disagree on a longer rollout; set data.max_length: {limit}"
        )


def _check_block_attention(model: Model, traits: ModelTraits, positions: int) -> None:
    """Refuse a model whose layers cannot attend both ways within a block."""
    if traits.mixers:
        raise InputError("objective.name: diffusion attends both ways, which this model's recurrent layers cannot")
    if sparse_attention_of(model):
        raise InputError("objective.name: diffusion attends both ways, which this model's sparse attention cannot")
    if traits.unpackable:
        raise InputError(f"objective.name: diffusion needs a model that can be packed, and {traits.unpackable}")
    window = min((call.rule.reach for call in traits.calls if call.rule.reach), default=positions)
    if window < positions:
        raise InputError(
            f"data.max_length: with diffusion it must not exceed the model's sliding window or chunk, {window:,}"
        )


def _prefix_sharing_unsupported_reason(built: BuiltModel, mesh: Mesh) -> str | None:
    """Return why some rank's attention cannot share a prefix between samples. All ranks must cut a step alike."""
    spec = built.spec
    reason = built.attention.forest_unsupported_reason(spec.device, spec.dtype)
    return next(filter(None, mesh.gather(reason)), None)


def _packer(built: BuiltModel, workload: Workload, micro_tokens: int, mesh: Mesh) -> Packer:
    stock_attention = built.kernels.attention == "stock"
    return Packer(
        capacity=1 if stock_attention else micro_tokens,
        rank=mesh.data.index,
        ranks=mesh.data.size,
        part=mesh.sequence.index,
        parts=mesh.sequence.size,
        min_packs=mesh.sizes.fewest_packs,
        share=workload.shares,
        samples_in_row=workload.recipe.objective.samples_in_row,
        batch=stock_attention,
    )
