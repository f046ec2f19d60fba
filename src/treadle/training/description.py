"""The lines that describe a run before its first step: its model, kernels, memory, loss and optimizer."""

from treadle.models.build import BuiltModel
from treadle.models.rope_scaling import misplaced_start
from treadle.models.stock import tower_weights, towers_of
from treadle.objectives.moe_balance import MoeBalance
from treadle.objectives.objective import Objective
from treadle.optim.optimizer import MuonSplit
from treadle.optim.qk_clip import ShardedQKClip
from treadle.optim.updater import Updater
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.planning.card_support import EMULATED_BF16
from treadle.planning.memory_plan import MemoryPlan
from treadle.planning.workload import Workload
from treadle.recipe.objectives.section import REFERENCE
from treadle.recipe.sections.model import ModelSettings
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.training.compile_choice import CompileChoice
from treadle.training.inputs.run_inputs import RunInputs

SHOWN_TOKENS = 8


def describe_model(display: Display, recipe: Recipe, inputs: RunInputs, built: BuiltModel) -> None:
    """Show the model, and which of its weights are trained."""
    model = built.model
    source = inputs.model
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    adapter = f" with the adapter {recipe.model.adapter}" if recipe.model.adapter else ""
    display.fact("model", f"{recipe.model.name}{adapter} ({type(model).__name__}), training {trained:,} weights")
    if "max_position_embeddings" in recipe.model.config and (warning := misplaced_start(source.config)):
        display.warn(warning)
    if recipe.train.recompute == "tiled" and not built.tiler.has_mlp:
        display.warn("train.recompute: this model has no MLP module that goes token by token, so tiled saves little")
    if built.spec.objective_head is not None:
        count = sum(weight.numel() for weight in built.spec.objective_head.parameters() if weight.requires_grad)
        display.fact("model", f"the objective's own head, training {count:,} weights")
    if towers_of(model):
        present = {part for _, _, parts in tower_weights(model) for part in parts}
        frozen = dict.fromkeys(part.removeprefix("all ") for part in source.frozen if part in present)
        display.fact("model", f"towers that are frozen, or that no row uses: {', '.join(frozen) or 'none'}")
    if source.new_tokens:
        display.fact("model", f"new tokens, which start as the mean of the others: {len(source.new_tokens)}")
    if built.lora_summary:
        display.fact("lora", built.lora_summary)
    if tokens := source.adaptation.token_rows:
        names = ", ".join(inputs.data.encoder.tokenizer.convert_ids_to_tokens(list(tokens[:SHOWN_TOKENS])))
        if len(tokens) > SHOWN_TOKENS:
            names += f" and {len(tokens) - SHOWN_TOKENS:,} more"
        display.fact("lora", f"tokens that the base model never learned, or whose rows the first adapter has: {names}")
    if change := source.adaptation.base_change:
        display.fact("lora", f"the adapted weights are {change.method}'s residuals, as when PEFT loads the adapter")


def describe_compute(display: Display, built: BuiltModel, mesh: Mesh, unshared_reason: str | None) -> None:
    """Show the device and the kernels. `unshared_reason` says why samples cannot share a prefix, if they cannot."""
    spec = built.spec
    dtype = str(spec.dtype).removeprefix("torch.")
    display.fact("device", f"{devices.describe(mesh.device)}; {dtype} compute; {mesh.sizes}")
    display.fact("kernels", ", ".join(f"{slot} {backend}" for slot, backend in vars(built.kernels).items()))
    if len(built.attention.calls) > 1:
        display.fact("kernels", f"attention is {built.attention.describe()}")
    if built.mixers_summary:
        display.fact("kernels", built.mixers_summary)
    if built.fp8_summary:
        display.fact("kernels", built.fp8_summary)
    if spec.traits.unpackable:
        display.fact("kernels", f"samples go through the model one at a time, since {spec.traits.unpackable}")
    elif unshared_reason and built.kernels.attention != "stock":
        display.fact("kernels", f"each sample computes its own prompt, since with shared ones {unshared_reason}")


def describe_compilation(display: Display, choice: CompileChoice) -> None:
    if choice.enabled:
        display.fact("kernels", "blocks are compiled with their norms, SwiGLU and RoPE, which the first step waits for")
    elif choice.reason:
        display.fact("kernels", f"blocks are not compiled, since {choice.reason}")


def describe_memory(display: Display, workload: Workload, memory_plan: MemoryPlan, mesh: Mesh) -> None:
    """Show the settings that save memory, the estimate, and what the hardware lacks."""
    display.fact("memory", memory_plan.describe(sharded=mesh.dense is not None))
    if workload.emulates_bf16:
        display.warn(EMULATED_BF16)
    if _weights_force_bf16(workload):
        display.warn("this CPU emulates the bf16 that train.weights needs; train.weights=fp32 is several times as fast")
    if warning := memory_plan.slow_saves():
        display.warn(warning)
    if workload.model.pieces is None and mesh.world > 1:
        display.fact("memory", "transformers must rearrange this model's tensors, so each rank reads it whole")


def describe_loss(display: Display, workload: Workload, objective: Objective, balance: MoeBalance) -> None:
    """Show the loss's terms, and the reference model if there is one."""
    display.fact("loss", f"{objective} + {balance}" if balance.weight else str(objective))
    if routes := workload.traits.routes:
        display.fact("loss", f"the sampler's routing is replayed, from {routes.token_bytes:,} bytes a token")
    if objective.needs.reference and workload.recipe.objective.frozen_role == REFERENCE:
        display.fact("loss", f"the reference is {_reference_name(workload)}")


def describe_optimizer(
    display: Display, recipe: Recipe, updater: Updater, muon: MuonSplit | None, qk_clip: ShardedQKClip | None
) -> None:
    """Show how weights and state are held, which weights get Muon, and what QK-clip does. Plain AdamW has no line."""
    narrow = []
    if recipe.train.weights == "bf16":
        narrow.append("bf16 weights and gradients with stochastic rounding")
    if recipe.optimizer.bits == 8:
        narrow.append("8-bit state for AdamW")
    if narrow:
        display.fact("optimizer", f"{', '.join(narrow)}; kernel {updater.backend}")
    if muon:
        for line in muon.describe():
            display.fact("optimizer", line)
    if qk_clip:
        display.fact("optimizer", qk_clip.describe())


def _weights_force_bf16(workload: Workload) -> bool:
    """Return whether bf16 weights make a CPU compute in bf16 although it has no instructions for that."""
    if workload.device.type != "cpu" or workload.recipe.train.weights != "bf16":
        return False
    return devices.compute_dtype("auto", workload.device) != workload.dtype


def _reference_name(workload: Workload) -> str:
    reference = workload.recipe.objective.reference_model
    if isinstance(reference, ModelSettings):
        return reference.name
    if workload.reference_is_init:
        return "the model with the adapter that it starts from"
    return "the model without any adapter" if workload.recipe.lora else "the model as this run begins"
