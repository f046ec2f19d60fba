"""The one JSON file. It is rewritten whole at each new number, so a run that is killed keeps all that it had."""

import dataclasses
import json
import math
from datetime import UTC, datetime

from gpu import targets

WRONG = ("failed", "crashed", "timed out", "out of memory", "not run")


class Results:
    """The latest result of each job, by name, and the targets as judged from those."""

    def __init__(self, path, rehearsal, others=()):
        """Go on from the file at `path`, if there is one, and take in the files of `others`."""
        self.path = path
        self.data = {"rehearsal": rehearsal, "targets": [], "jobs": {}}
        self._device = None  # of this command's jobs, once the machine has been described
        for file in [*others, *([path] if path.exists() else [])]:
            self._merge(file)
        self._write()

    @property
    def jobs(self):
        return self.data["jobs"]

    def begin(self, name, part, arguments):
        """Replace any earlier result of the job. One that stays `unfinished` was cut off with its runner."""
        settings = {key: dataclasses.asdict(value) if key == "workload" else value for key, value in arguments.items()}
        self.jobs[name] = self._entry(part, "unfinished") | settings
        self._write()

    def skip(self, name, part, reason):
        """Record that a job was not begun, unless an earlier command has run it."""
        self.jobs.setdefault(name, self._entry(part, "not run") | {"error": reason})
        self._write()

    def update(self, name, found):
        self._device = found.get("device", self._device)
        self.jobs[name] |= _finite(found)
        self._write()

    def went_wrong(self, name):
        """Return whether a job, or a test in it, failed. A target that is missed is only a finding."""
        job = self.jobs[name]
        return job["status"] in WRONG or bool(job.get("failures"))

    def _entry(self, part, status):
        began = datetime.now(UTC).isoformat(timespec="seconds")
        return {"status": status, "part": part, "began": began, "device": self._device}

    def _merge(self, file):
        try:
            other = json.loads(file.read_text())
            is_rehearsal = other["rehearsal"]
            later = {name: job for name, job in other["jobs"].items() if _rank(job) >= _rank(self.jobs.get(name))}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{file} is not a file of these results; name another with --out") from None
        if is_rehearsal != self.data["rehearsal"]:
            kind = "a rehearsal, so it needs --rehearse" if is_rehearsal else "a GPU, which a rehearsal would replace"
            raise ValueError(f"{file} has the results of {kind}; name another with --out")
        self.jobs.update(later)

    def _write(self):
        self.data["targets"] = targets.judged(self.jobs)
        staged = self.path.with_name(f"{self.path.name}.partial")
        staged.write_text(json.dumps(self.data, indent=1, allow_nan=False) + "\n")
        staged.replace(self.path)


def _rank(job):
    """Order two results of a job: one that was run stands over one that was not, and then the later one."""
    return (job["status"] != "not run", job["began"]) if job else (False, "")


def _finite(value):
    """Return the value with None for each NaN or infinity in it, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
