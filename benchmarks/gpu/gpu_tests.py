"""The tests that are marked `gpu`, several at a time on the one card, with each outcome reported as it comes."""

import importlib.util
import os
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIRST = "tests/gpu/test_ranks.py"  # the only check of FSDP and the collectives on real hardware
MOST_WORKERS = 12
# A rehearsal runs a check that has a form for the CPU, and one that is skipped there.
REHEARSED = "shared_prefix_is_summed"


class Outcomes:
    """A pytest plugin that reports the tests' outcomes, and those tests that have none yet."""

    def __init__(self, bench):
        self.bench = bench
        self.collected = []
        self.outcomes = {}
        self.failures = {}
        self.skipped = {}

    def pytest_collection_finish(self, session):
        self._collect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._collect(ids)

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-3000:]
        elif report.skipped:
            self.skipped[report.nodeid] = report.longreprtext[-200:]
        elif report.when != "call":
            return
        self.outcomes[report.nodeid] = report.outcome
        self._report()

    def _collect(self, ids):
        self.collected = list(ids) or self.collected
        self._report()

    def _report(self):
        unfinished = [test for test in self.collected if test not in self.outcomes]
        counts = Counter(self.outcomes.values()) + Counter(unfinished=len(unfinished))
        self.bench.report(
            counts=counts, failures=self.failures, skipped=self.skipped, unfinished=unfinished, outcomes=self.outcomes
        )


def run_all(bench):
    """Run every GPU test. Only their own files are collected, since the others need packages that these do not."""
    paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    files = [str(path.relative_to(ROOT)) for path in paths]
    _run(bench, sorted(files, key=lambda file: file != FIRST))


def run_remaining(bench):
    """Run the tests that the job `tests` had no time for."""
    if unfinished := bench.earlier.get("tests", {}).get("unfinished"):
        _run(bench, unfinished)


def _run(bench, targets):
    os.chdir(ROOT)
    os.environ["OMP_NUM_THREADS"] = "1"
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    options += ["-k", REHEARSED] if bench.rehearsal else ["-m", "gpu"]
    if importlib.util.find_spec("xdist"):
        workers = 1 if bench.rehearsal else min(MOST_WORKERS, os.cpu_count())
        # One test at a time, or the first worker would get all the slow ones at the start.
        options += ["--numprocesses", str(workers), "--maxschedchunk", "1"]
    status = pytest.main([*options, *targets], plugins=[Outcomes(bench)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(status).name}")
