"""The results as a few lines for a terminal."""

SHOWN_FAILURES = 12


def describe(data, names):
    """Return a line for each of the named jobs and for each failed test of theirs, and then the targets."""
    lines = []
    for name in dict.fromkeys(names):
        job = data["jobs"][name]
        lines.append(job_line(name, job))
        lines += [f"    {test[-150:]}" for test in list(job.get("failures", ()))[:SHOWN_FAILURES]]
    lines.append("")
    for target in data["targets"]:
        measured = "" if target["measured"] is None else f"{target['measured']:,.6g}, "
        note = f" ({target['note']})" if target["note"] else ""
        lines.append(f"{target['verdict']:11}{target['target']}: {measured}goal {target['goal']:,.6g}{note}")
    return "\n".join(lines)


def job_line(name, job):
    """Return a job's status and main numbers."""
    facts = []
    if name == "machine" and job["device"]:
        facts.append(job["device"])
    if job.get("missing"):
        facts.append(f"without {', '.join(job['missing'])}")
    if job.get("tokens_per_second"):
        facts.append(f"{job['tokens_per_second']:,.0f} tokens/s")
    if job.get("mfu"):
        facts.append(f"{job['mfu']:.1%} of the peak")
    if job.get("peak_gib"):
        facts.append(f"{job['peak_gib']:.1f} GiB")
    if job.get("micro_batch"):
        facts.append(f"micro-batch {job['micro_batch']}, {'with' if job['had']['liger'] else 'WITHOUT'} Liger")
    if job.get("retries"):
        facts.append(f"{job['retries']} retries for memory")
    for key, label in (("memory_error", "memory"), ("time_error", "time")):
        if (error := job.get("plan", {}).get(key)) is not None:
            facts.append(f"planned {label} {error:+.0%}")
    facts += [f"{count} {outcome}" for outcome, count in job.get("counts", {}).items()]
    if job.get("error"):
        facts.append(job["error"].splitlines()[0][:160])
    seconds = f"{job['seconds']:.0f} s" if "seconds" in job else ""
    return f"{name:30}{job['status']:14}{seconds:>6}  {', '.join(facts)}".rstrip()
