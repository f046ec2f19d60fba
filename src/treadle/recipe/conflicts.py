"""Keys of different sections that cannot stand together. Each rule raises a ValueError that names them."""

from typing import TYPE_CHECKING

from treadle.recipe.sections.data import JUDGEMENTS, PROMPTS
from treadle.recipe.sections.objectives import DiffusionSettings
from treadle.recipe.sections.rl import SamplerSettings

if TYPE_CHECKING:
    from treadle.recipe.settings import Recipe

FUSED_BY_COMPILER = ("linear", "rms_norm", "swiglu", "rope")


def check(recipe: "Recipe") -> None:
    for rule in (_fits_diffusion, _fits_rows, _fits_sampling, _fits_model, _fits_speed):
        rule(recipe)


def _fits_diffusion(recipe: "Recipe") -> None:
    if not isinstance(recipe.objective, DiffusionSettings):
        return
    if recipe.data.max_length != "auto" and recipe.data.max_length % (recipe.objective.block_size or 1):
        raise ValueError("data.max_length must be a multiple of objective.block_size")
    if recipe.kernels.attention not in ("auto", "flex", "sdpa", "reference"):
        raise ValueError(f"kernels.attention: {recipe.kernels.attention} cannot express diffusion's mask; use auto")
    if recipe.optimizer.qk_clip:
        raise ValueError("optimizer.qk_clip cannot be used with diffusion: it sees only causal logits; remove it")


def _fits_rows(recipe: "Recipe") -> None:
    name = recipe.objective.name
    reads = recipe.objective.reads
    files = [*recipe.data.train, *(recipe.data.eval or ())]
    for columns in filter(None, [recipe.data.columns, *(file.columns for file in files)]):
        given = set(columns.named)
        if odd := given & JUDGEMENTS - {"pairs": {"chosen", "rejected"}, "labelled": {"label"}}.get(reads, set()):
            raise ValueError(f"data.columns.{min(odd)} has no effect with objective.name: {name}; remove it")
        if reads == "answers" and columns.core in PROMPTS:
            missing = "completion" if "prompt" in given else "assistant"
            raise ValueError(f"data.columns: names {', '.join(sorted(given))}; {name} needs {missing} too")
    if recipe.data.stream and (
        not recipe.train.steps or recipe.objective.sampling or getattr(recipe.objective, "cache_reference", False)
    ):
        raise ValueError(
            "data.stream needs train.steps, and an objective that neither samples nor caches its reference"
        )
    supervise = {recipe.data.supervise, *(file.supervise or "answers" for file in files)} - {"answers"}
    if (supervise or any(file.prompt_format for file in files)) and reads != "answers":
        raise ValueError(f"data.supervise and prompt_format have no effect with objective.name: {name}; remove them")
    if "all" in supervise and (name == "diffusion" or recipe.eval.generate):
        raise ValueError("data.supervise: all leaves no prompt for diffusion or eval.generate; use answers")
    if name == "kto" and recipe.batch.rows == 1:
        raise ValueError("batch.rows must be at least 2 with kto, whose baseline mismatches prompts and answers")
    if recipe.lora and recipe.lora.dropout and name in ("dpo", "ipo", "simpo", "orpo", "kto"):
        raise ValueError(f"lora.dropout cannot be used with {name}, which runs without dropout; set it to 0")


def _fits_sampling(recipe: "Recipe") -> None:
    name = recipe.objective.name
    sampling = recipe.objective.sampling
    if not sampling:
        if recipe.sampler != SamplerSettings():
            raise ValueError(f"sampler has no effect with objective.name: {name}; remove it")
        return
    if recipe.batch.tokens:
        raise ValueError(f"batch.tokens cannot be used with {name}, whose lengths are not known; use batch.rows")
    if recipe.lora and recipe.lora.dropout:
        raise ValueError(
            f"lora.dropout cannot be used with {name}: the sampler and the trainer would disagree; set it to 0"
        )
    if recipe.eval.generate:
        raise ValueError(
            f"eval.generate cannot be used with {name}, which samples its held-out prompts anyway; remove it"
        )
    for key, steps in (("steps", recipe.train.steps), ("eval_every", recipe.eval.best and recipe.train.eval_every)):
        if int(steps or 0) % sampling.num_iterations:
            raise ValueError(f"train.{key} must be a multiple of objective.num_iterations")
    if recipe.sampler.url and recipe.data.add_tokens:
        raise ValueError(
            "data.add_tokens cannot be used with sampler.url: the server's model lacks them; remove either"
        )
    if (
        recipe.sampler.url
        and recipe.sampler.adapters
        and recipe.lora
        and (recipe.lora.dora or recipe.lora.modules_to_save or "experts" in recipe.lora.targets)
    ):
        raise ValueError(
            "vLLM takes only plain adapters; with lora.dora, modules_to_save or experts, set sampler.adapters: false"
        )


def _fits_model(recipe: "Recipe") -> None:
    if recipe.train.eval_every and not recipe.data.evaluates:
        raise ValueError("train.eval_every needs data.eval")
    if (recipe.eval.generate or recipe.eval.best) and not recipe.data.evaluates:
        raise ValueError("eval.generate and eval.best need data.eval")
    if recipe.towers.lr is not None and not recipe.optimizer.lr:
        raise ValueError(
            "towers.lr follows the schedule of optimizer.lr, which must not be 0; use lora.targets: towers"
        )
    if recipe.lora and recipe.model.init_seed is not None:
        raise ValueError("lora cannot be used with model.init_seed: an adapter needs its base model; remove either")
    if recipe.lora and recipe.lora.dora and recipe.parallel.tensor > 1:
        raise ValueError(
            "lora.dora cannot be used with parallel.tensor, which splits the rows that it measures; use parallel.shard"
        )
    if recipe.lora and recipe.moe.bias_rate:
        raise ValueError(
            "moe.bias_rate cannot be used with lora: an adapter cannot hold the router's bias; remove either"
        )
    if recipe.kernels.attention == "stock" and recipe.parallel.sequence > 1:
        raise ValueError("parallel.sequence cannot be used with kernels.attention: stock; use auto")
    if recipe.optimizer.qk_clip and recipe.kernels.attention == "stock":
        raise ValueError("optimizer.qk_clip cannot be used with kernels.attention: stock; use auto")
    if recipe.optimizer.qk_clip and recipe.lora:
        raise ValueError(
            "optimizer.qk_clip cannot be used with lora: scaling an adapter does not scale the head; remove either"
        )
    if recipe.lora and recipe.optimizer.muon and not recipe.optimizer.muon.include:
        raise ValueError("With lora nothing would get Muon; use AdamW, or set optimizer.muon.include: lora")


def _fits_speed(recipe: "Recipe") -> None:
    if recipe.train.precision == "fp8" and recipe.lora:
        raise ValueError("train.precision: fp8 cannot be used with lora; use bf16")
    if recipe.train.compile is True and (reason := compile_unsupported_reason(recipe)):
        raise ValueError(f"train.compile cannot be used with {reason}; or set train.compile: false")


def compile_unsupported_reason(recipe: "Recipe") -> str | None:
    if recipe.train.recompute == "selective":
        return "train.recompute: selective, which cannot see into compiled code; use none or full"
    if recipe.quantised:
        return "lora.quantize"
    for slot in FUSED_BY_COMPILER:
        if (entry := getattr(recipe.kernels, slot)) not in ("auto", "reference"):
            return f"kernels.{slot}: {entry}; the compiler makes its own"
    return None
