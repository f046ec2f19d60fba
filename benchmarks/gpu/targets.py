"""The targets for an H100, each judged from the jobs' results: `met`, `missed`, `undecided` or `unmeasured`."""

from dataclasses import asdict, dataclass, field

from gpu.parts import LORA_16K_GIB, QWEN3_8K_GIB, SMALL_CARD_GIB

# prime-rl's published tokens a second on one H100.
PUBLISHED_QWEN3_8K = 26_000
PUBLISHED_LORA_16K = 6_230


@dataclass(frozen=True)
class Verdict:
    target: str
    goal: float
    measured: float | None = None
    verdict: str = "unmeasured"
    jobs: list = field(default_factory=list)  # whose results it rests on
    note: str = ""


def judged(jobs):
    """Return each target's verdict, as JSON."""
    verdicts = [
        _tests(jobs),
        _best("dense 1B at 4,096 tokens: share of the bf16 peak", jobs, "dense-1b", "mfu", 0.5),
        _ratio("dense 1B at 4,096 tokens: times the stock loop", jobs, "dense-1b", 1.3, needs_liger=True),
        _published("Qwen3-0.6B's shape at 8k", jobs, "qwen3-8k", 2 * PUBLISHED_QWEN3_8K, QWEN3_8K_GIB),
        _published("Qwen3-4B's shape with LoRA at 16k", jobs, "lora-16k", 2 * PUBLISHED_LORA_16K, LORA_16K_GIB),
        _ratio("an MoE: times stock transformers' best", jobs, "moe", 2),
        _ratio("a GRPO step: times a loop on generate", jobs, "grpo", 4),
        _ratio("a Gated DeltaNet hybrid: times stock transformers' best", jobs, "deltanet", 1.5),
        _ratio("a Mamba-2 hybrid: times stock transformers' best", jobs, "mamba2", 1.5),
        _ratio("an RL step of the Gated DeltaNet hybrid: times a loop on generate", jobs, "deltanet-grpo", 1.5),
        _ratio("an RL step of the Mamba-2 hybrid: times a loop on generate", jobs, "mamba2-grpo", 1.5),
        _plan(jobs),
        _fits("an 8B in full with bf16 weights: peak GiB", jobs, "full-8b/treadle", 79),
        _fits("8B QLoRA at 128k tokens on 24 GB: peak GiB", jobs, "qlora-128k/treadle", SMALL_CARD_GIB),
    ]
    return list(map(asdict, verdicts))


def _decided(target, goal, measured, met, names, jobs, doubt=""):
    """Return a verdict. On another card, or with a `doubt`, the number stands but decides nothing."""
    devices = {str(jobs[name]["device"]) for name in names}
    if len(devices) > 1 or not any("H100" in device for device in devices):
        doubt = f"measured on {' and '.join(sorted(devices))}"
    verdict = "undecided" if doubt else "met" if met else "missed"
    return Verdict(target, goal, round(measured, 4), verdict, names, doubt)


def _fastest(jobs, prefix, key="tokens_per_second", allowed=lambda job: True):
    """Return the name of the best job among those that start with `prefix`, or None.

    One that was cut off counts with the steps that it has timed.
    """
    names = [name for name, job in jobs.items() if name.startswith(prefix) and job.get(key) and allowed(job)]
    names = [name for name in names if jobs[name]["status"] in ("ok", "timed out", "unfinished")]
    return max(names, key=lambda name: jobs[name][key], default=None)


def _best(target, jobs, workload, key, goal):
    name = _fastest(jobs, f"{workload}/treadle", key)
    if not name:
        return Verdict(target, goal)
    return _decided(target, goal, jobs[name][key], jobs[name][key] >= goal, [name], jobs)


def _ratio(target, jobs, workload, goal, needs_liger=False):
    ours = _fastest(jobs, f"{workload}/treadle")
    theirs = _fastest(jobs, f"{workload}/stock")
    if not ours or not theirs:
        return Verdict(target, goal)
    ratio = jobs[ours]["tokens_per_second"] / jobs[theirs]["tokens_per_second"]
    # A stronger rival could only lower the ratio, so a miss stands.
    doubt = ""
    if ratio >= goal and needs_liger and not jobs[theirs]["had"]["liger"]:
        doubt = "the stock loop had no Liger"
    elif ratio >= goal and jobs[theirs]["status"] != "ok":
        doubt = "the stock loop was cut off before it had tried every micro-batch"
    return _decided(target, goal, ratio, ratio >= goal, [ours, theirs], jobs, doubt)


def _published(what, jobs, workload, goal, gib):
    target = f"{what}: tokens a second within {gib} GiB"
    prefix = f"{workload}/treadle"
    name = _fastest(jobs, prefix, allowed=lambda job: job["peak_gib"] <= gib) or _fastest(jobs, prefix)
    if not name:
        return Verdict(target, goal)
    job = jobs[name]
    met = job["tokens_per_second"] >= goal and job["peak_gib"] <= gib
    return _decided(target, goal, job["tokens_per_second"], met, [name], jobs)


def _plan(jobs):
    target = "plan against the measured peak: the largest error"
    errors = {name: job["plan"].get("memory_error") for name, job in jobs.items() if "plan" in job}
    errors = {name: abs(error) for name, error in errors.items() if error is not None}
    if not errors:
        return Verdict(target, 0.1)
    worst = max(errors, key=errors.get)
    return _decided(target, 0.1, errors[worst], errors[worst] <= 0.1, [worst], jobs)


def _fits(target, jobs, name, gib):
    job = jobs.get(name, {})
    if job.get("status") == "out of memory":
        return Verdict(target, gib, None, "missed", [name], "it ran out of memory")
    if "peak_gib" not in job:
        return Verdict(target, gib)
    return _decided(target, gib, job["peak_gib"], job["peak_gib"] <= gib, [name], jobs)


def _tests(jobs):
    target = "the GPU tests: failures"
    names = [name for name in ("tests", "remaining-tests") if "counts" in jobs.get(name, {})]
    if not names:
        return Verdict(target, 0)
    failures = sum(len(jobs[name]["failures"]) for name in names)
    outcomes = {test: outcome for name in names for test, outcome in jobs[name]["outcomes"].items()}
    unfinished = {test for name in names for test in jobs[name]["unfinished"]} - set(outcomes)
    if failures:
        return Verdict(target, 0, failures, "missed", names)
    passed = list(outcomes.values()).count("passed")
    doubt = f"{passed} have passed, and {len(unfinished)} have not finished" if unfinished or not passed else ""
    return _decided(target, 0, 0, True, names, jobs, doubt)
