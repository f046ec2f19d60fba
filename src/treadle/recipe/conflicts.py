"""Keys of different sections that cannot stand together. Each rule raises a ValueError that names them."""

from treadle.recipe.objectives.section import ObjectiveSection
from treadle.recipe.sections.all_sections import RecipeSections
from treadle.recipe.sections.data import JUDGEMENTS, PROMPTS
from treadle.recipe.sections.rl import SamplerSettings

FUSED_BY_COMPILER = ("linear", "rms_norm", "swiglu", "rope")
JUDGEMENTS_READ = {"pairs": {"chosen", "rejected"}, "labelled": {"label"}}  # for each kind of rows


def check(recipe: RecipeSections, objective: ObjectiveSection) -> None:
    """Raise a ValueError at the first conflict. Those of a single objective are beside its settings."""
    _check_rows(recipe, objective)
    objective.check(recipe)
    _check_sampling(recipe, objective)
    _check_model(recipe)
    _check_speed(recipe)


def _check_rows(recipe: RecipeSections, objective: ObjectiveSection) -> None:
    name = objective.name
    reads = objective.reads
    data = recipe.data
    for columns in filter(None, [data.columns, *(file.columns for file in data.files)]):
        given = set(columns.named)
        unread = (given & JUDGEMENTS) - JUDGEMENTS_READ.get(reads, set())
        if unread:
            raise ValueError(f"data.columns.{min(unread)} has no effect with objective.name: {name}; remove it")
        if reads == "answers" and columns.core in PROMPTS:
            missing = "completion" if "prompt" in given else "assistant"
            raise ValueError(f"data.columns: names {', '.join(sorted(given))}; {name} needs {missing} too")
    if data.stream and (not recipe.train.steps or objective.sampling or objective.caches_reference):
        raise ValueError(
            "data.stream needs train.steps, and an objective that neither samples nor caches its reference"
        )
    supervise = {data.supervise, *(file.supervise or "answers" for file in data.files)}
    formats_prompts = any(file.prompt_format for file in data.files)
    if (supervise != {"answers"} or formats_prompts) and reads != "answers":
        raise ValueError(f"data.supervise and prompt_format have no effect with objective.name: {name}; remove them")
    if data.supervises_prompts and recipe.eval.generate:
        raise ValueError("data.supervise: all leaves no prompt for eval.generate; use answers")


def _check_sampling(recipe: RecipeSections, objective: ObjectiveSection) -> None:
    name = objective.name
    sampling = objective.sampling
    if not sampling:
        if recipe.sampler != SamplerSettings():
            raise ValueError(f"sampler has no effect with objective.name: {name}; remove it")
        if recipe.moe.routing_replay:
            raise ValueError(f"moe.routing_replay has no effect with {name}, which samples nothing; remove it")
        return
    if recipe.moe.routing_replay and recipe.sampler.url:
        raise ValueError(
            "moe.routing_replay cannot be used with sampler.url: treadle gets no routes from vLLM; remove either"
        )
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
    if (recipe.train.steps or 0) % sampling.num_iterations:
        raise ValueError("train.steps must be a multiple of objective.num_iterations")
    if recipe.eval.best and (recipe.train.eval_every or 0) % sampling.num_iterations:
        raise ValueError("train.eval_every must be a multiple of objective.num_iterations")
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


def _check_model(recipe: RecipeSections) -> None:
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
    if recipe.model.adapter and recipe.model.init_seed is not None:
        raise ValueError("model.init_seed cannot be used with an adapter, which needs its base model's weights")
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


def _check_speed(recipe: RecipeSections) -> None:
    if recipe.train.precision == "fp8" and recipe.lora:
        raise ValueError("train.precision: fp8 cannot be used with lora; use bf16")
    if recipe.train.compile is True and (reason := compile_unsupported_reason(recipe)):
        raise ValueError(f"train.compile cannot be used with {reason}; or set train.compile: false")


def compile_unsupported_reason(recipe: RecipeSections) -> str | None:
    """Return the setting that rules out `torch.compile`, or None if there is none."""
    for slot in FUSED_BY_COMPILER:
        backend = getattr(recipe.kernels, slot)
        if backend not in ("auto", "reference"):
            return f"kernels.{slot}: {backend}; the compiler makes its own"
    return None
