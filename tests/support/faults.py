"""Planting faults in a run, and looking at its folder afterwards."""

import math
from pathlib import Path

from treadle.objectives.sft import Sft


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def names(run):
    return listing(Path(run, "checkpoints"))


def folder_of(recipe):
    return Path(recipe["output"]["dir"])


def at_call(monkeypatch, numbers, action):
    """With one pack a step, the objective's n-th call is step n."""
    calls, terms = [], Sft.terms

    def hooked(self, pack, head):
        calls.append(None)
        sums = terms(self, pack, head)
        return {name: action(value) for name, value in sums.items()} if len(calls) in numbers else sums

    monkeypatch.setattr(Sft, "terms", hooked)


def poison(loss):
    """A finite loss with a gradient that is not."""
    loss.register_hook(lambda grad: grad * math.nan)
    return loss
