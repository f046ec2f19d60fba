"""Putting a policy together: all but the weights' values, so that any refusal comes before they are read."""

from collections.abc import Callable

import torch

from treadle.data.packing.packer import Packer
from treadle.kernels import attention
from treadle.models.families.gated_deltanet import recurrent_of
from treadle.models.last_layer import prune_last_layer
from treadle.models.lora.adapters import add_adapters, is_b
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import ModelTraits, probe
from treadle.models.replacements import fp8
from treadle.models.replacements.block_compile import for_compiler
from treadle.models.replacements.kernel_slots import fill_slots
from treadle.models.stock import Model, lower_frozen, tower_weights, towers_of
from treadle.objectives.build import objective_of
from treadle.objectives.moe_balance import MoeBalance
from treadle.optim.optimizer import MuonSplit, Optimizer
from treadle.optim.qk_clip import ShardedQKClip
from treadle.parallel import devices
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import Mesh
from treadle.parallel.model import ParallelModel
from treadle.planning.memory_plan import plan
from treadle.planning.workload import RowStats, Workload
from treadle.recipe.conflicts import compile_unsupported_reason
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import KernelSettings, Recipe
from treadle.reporting.display import Display
from treadle.runs.checkpoint import Checkpoint
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_inputs import RunInputs, reference_key
from treadle.training.policy import Policy
from treadle.training.reference import ForwardScorer, FrozenModel, StartingValues, frozen_like


def build_policy(
    recipe: Recipe, inputs: RunInputs, mesh: Mesh, memory: int, display: Display, trains: bool = True
) -> Policy:
    device = mesh.device
    source = inputs.model
    lora = recipe.lora
    dtype = mesh.gather(devices.compute_dtype(recipe.train.precision, device))[0]
    model = source.skeleton()
    objective = objective_of(recipe.objective, inputs.data.encoder.max_length)
    if inputs.other and not objective.needs.reference:
        raise InputError(
            "objective.reference: this objective uses no reference. Remove the key, or give its class "
            "needs = treadle.Needs(reference=True)"
        )
    reach = inputs.data.positions if inputs.data.noise else inputs.longest  # two copies share their positions
    traits = probe(source.config, source.trust_remote_code, reach, device)
    check_fit(model, traits, mesh.sizes)
    if objective.needs.blocks:
        _check_blocks(model, traits, reach)
    ratio = _rates(recipe, model)
    products = fp8.lower_products(model, device, mesh.sizes.tensor) if recipe.train.precision == "fp8" else None
    compiled = all(mesh.gather(_compiles(recipe, device)))
    slots = for_compiler(recipe.kernels, device) if compiled else recipe.kernels
    kernels = fill_slots(model, traits, slots, device, dtype, objective.needs.blocks)
    routing = Routing(model, device)
    balance = MoeBalance(routing, recipe.moe, model.config.get_text_config(), objective.needs.balance)
    adapters = add_adapters(model, lora, source, dtype) if lora else None
    lower_frozen(model, dtype)
    muon = MuonSplit.of(model, recipe, mesh, dtype) if trains else None
    qk_clip = ShardedQKClip(model, source, traits, recipe, mesh, dtype) if recipe.optimizer.qk_clip else None

    together = recipe.objective.samples_in_row
    unshared = attention.forest_unsupported_reason(kernels.attention, traits.calls, device, dtype)
    unshared = next(filter(None, mesh.gather(unshared)), None)  # all ranks must cut a step alike
    share = objective.needs.shares and not unshared

    rows = RowStats.of(inputs.data, recipe)
    least = min(mesh.gather(memory))
    work = Workload(recipe, source, inputs.other, traits, objective.needs, rows, device, dtype, least, share, compiled)
    chosen = mesh.on_rank0(lambda: plan(work, mesh.sizes))

    _describe_model(recipe, model, inputs, adapters, display)
    display.fact("device", f"{devices.describe(device)}; {str(dtype).removeprefix('torch.')} compute; {mesh.sizes}")
    display.fact("kernels", ", ".join(f"{slot} {entry}" for slot, entry in vars(kernels).items()))
    if products:
        display.fact("kernels", products)
    if compiled:
        display.fact("kernels", "each block is compiled, which the first step waits for")
    if traits.unpackable:
        display.fact("kernels", f"samples go through the model one at a time, since {traits.unpackable}")
    elif unshared and kernels.attention != "stock":
        display.fact("kernels", f"each sample computes its own prompt, since with shared ones {unshared}")
    display.fact("memory", chosen.describe(sharded=mesh.dense is not None))
    if source.pieces is None and mesh.world > 1:
        display.fact("memory", "transformers must rearrange this model's tensors, so each rank reads it whole")
    display.fact("loss", str(objective) + (f" + {balance}" if balance.weight else ""))
    if objective.needs.reference and reference_key(recipe) == "objective.reference":
        display.fact("loss", f"the reference is {_describe_reference(work)}")
    for line in [*(muon.describe() if muon else ()), *([qk_clip.describe()] if qk_clip else ())]:
        display.fact("optimizer", line)

    logit_transform = None if kernels.head == "reference" else traits.logit_transform
    attend = attention.BACKENDS.get(kernels.attention)
    network = Network(
        model, qk_clip.watching(attend) if qk_clip and attend else attend, logit_transform, dtype, inputs.data.loader
    )
    if traits.prunable and not compiled and not products:  # those want one shape for all layers
        prune_last_layer(model)
    parallel = ParallelModel(
        network, routing, mesh, recipe.parallel, chosen.fsdp_policy, chosen.recompute, kernels.head, compiled
    )
    packer = Packer(
        capacity=1 if kernels.attention == "stock" else chosen.micro_tokens,
        rank=mesh.data.index,
        ranks=mesh.data.size,
        part=mesh.sequence.index,
        parts=mesh.sequence.size,
        at_least=mesh.sizes.fewest_packs,
        share=share,
        together=together,
        batch=kernels.attention == "stock",
    )
    scoring = ForwardScorer(parallel, _reference_of(parallel, work, packer, reach), packer)
    sources = list(inputs.data.train.sets) if recipe.data.train[1:] and not recipe.objective.sampling else []
    optimizer = Optimizer(parallel.shards if trains else [], recipe.optimizer, muon, mesh, ratio)
    return Policy(
        recipe=recipe,
        inputs=inputs,
        model=parallel,
        scorer=scoring,
        traits=traits,
        packer=packer,
        objective=objective,
        balance=balance,
        optimizer=optimizer,
        qk_clip=qk_clip,
        memory=memory,
        source_names=sources,
    )


def lone_policy(recipe: Recipe, inputs: RunInputs, checkpoint: Checkpoint | None = None) -> Policy:
    """Build a policy in this process, silently, with its first weights or those of a checkpoint."""
    device = devices.claim(recipe.train.device, 0)
    mesh = Mesh(recipe.parallel, device)
    memory = devices.memory(device, 1)
    policy = build_policy(recipe, inputs, mesh, memory, Display(speaks=False))
    policy.load(checkpoint)
    return policy


def _reference_of(
    policy: ParallelModel, work: Workload, packer: Packer, reach: int
) -> FrozenModel | StartingValues | None:
    if work.reference_is_init:
        return StartingValues(policy)
    if not (source := work.reference):
        return None
    # Another model chooses its own kernels, except for an attention that needs its samples apart.
    own_kernels = KernelSettings(attention="stock" if packer.batch else "auto")
    return frozen_like(policy, source, work.recipe, own_kernels if work.other else work.recipe.kernels, reach)


def _describe_reference(work: Workload) -> str:
    reference = work.recipe.objective.reference_model
    if isinstance(reference, ModelSettings):
        return reference.name
    if work.reference_is_init:
        return "the model with the adapter of lora.init"
    return "the model without any adapter" if work.recipe.lora else "the model as this run begins"


def _compiles(recipe: Recipe, device: torch.device) -> bool:
    """Uncompiled, fp8's casts cost more than its products save."""
    if recipe.train.compile != "auto":
        return recipe.train.compile
    if recipe.train.precision != "fp8" or device.type != "cuda" or compile_unsupported_reason(recipe):
        return False
    return not fp8.unsupported_reason(device, compiled=True)


def _describe_model(recipe: Recipe, model: Model, inputs: RunInputs, adapters: str | None, display: Display) -> None:
    source = inputs.model
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    display.fact("model", f"{recipe.model.name} ({type(model).__name__}), training {trained:,} weights")
    if towers_of(model):
        frozen = [
            part.removeprefix("all ") for part in source.frozen if any(part in p for _, _, p in tower_weights(model))
        ]
        display.fact(
            "model", f"towers that are frozen, or that no row uses: {', '.join(dict.fromkeys(frozen)) or 'none'}"
        )
    if source.new_tokens:
        display.fact("model", f"new tokens, which start as the mean of the others: {len(source.new_tokens)}")
    if adapters:
        display.fact("lora", adapters)
    if rows := source.adaptation.token_rows:
        names = ", ".join(inputs.data.encoder.tokenizer.convert_ids_to_tokens(list(rows[:8])))
        more = f" and {len(rows) - 8:,} more" if rows[8:] else ""
        display.fact("lora", f"tokens that the base model never learned, or whose rows lora.init has: {names}{more}")
    if change := source.adaptation.base_change:
        display.fact("lora", f"the adapted weights are {change.method}'s residuals, as when PEFT loads lora.init")


def _rates(recipe: Recipe, model: Model) -> Callable[[str], float]:
    """From a weight's name to its share of the learning rate."""
    towers = tuple(f"{name}." for name in towers_of(model))
    own = recipe.towers.lr
    if not towers and (given := recipe.towers.changed("freeze", "lr")):
        raise InputError(f"towers.{given[0]}: this model has no towers")
    if own is not None and not any(weight.requires_grad for _, weight, _ in tower_weights(model)):
        raise InputError("towers.lr has no effect: the towers are frozen, or no row has media for them")

    def ratio(name: str) -> float:
        tower = own / recipe.optimizer.lr if own is not None and name.startswith(towers) else 1
        return tower * (recipe.lora.lr_ratio if recipe.lora and is_b(name) else 1)

    return ratio


def _check_blocks(model: Model, traits: ModelTraits, longest: int) -> None:
    if recurrent_of(model):
        raise InputError("objective.name: diffusion attends both ways, which this model's recurrent layers cannot")
    if traits.unpackable:
        raise InputError(f"objective.name: diffusion needs a model that can be packed, and {traits.unpackable}")
    if (window := min((call.rule.window for call in traits.calls if call.rule.window), default=longest)) < longest:
        raise InputError(f"data.max_length: with diffusion it must not exceed the model's sliding window, {window:,}")
