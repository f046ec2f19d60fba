"""Reward workers that are lost while they import the rewards."""

import asyncio
from contextlib import closing

import pytest

from treadle import InputError
from treadle.rl.rewards import workers
from treadle.rl.rewards.functions import RewardCall

# The first call ends its process, and from then on the import fails.
REWARD = """
import os, pathlib, time

called = pathlib.Path(__file__).with_name("called")
if called.exists():
    {on_import}

{define} reward(completions, **_):
    called.touch()
    os._exit(1)
"""


@pytest.mark.parametrize(
    ("kind", "define", "on_import", "cause"),
    [
        (lambda config: workers.PlainRewardWorkers(config, 1), "def", "os._exit(3)", "status 3"),
        (workers.AsyncRewardWorkers, "async def", "os._exit(3)", "status 3"),
        (workers.AsyncRewardWorkers, "async def", "time.sleep(600)", "no result after"),
    ],
    ids=["plain", "async", "hung"],
)
def test_a_replacement_that_cannot_import_the_rewards_stops_the_run(tmp_path, kind, define, on_import, cause):
    (path := tmp_path / "rewards.py").write_text(REWARD.format(define=define, on_import=on_import))
    call = RewardCall(1, {"completions": ["a"]}, {})
    with closing(kind(workers.RewardWorkerConfig({0: (f"{path}:reward", {})}, [], timeout=30))) as pool:
        assert pool.start() == [0]
        assert "status 1" in asyncio.run(pool.score(call)).error
        if "sleep" in on_import:
            pool._start_worker.keywords["start_timeout"] = 0.2
        with pytest.raises(InputError, match=f"importing them failed: .*{cause}"):
            asyncio.run(pool.score(call))
