import itertools
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import load_recipe
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.data.sources.source import DataSource


def samples(lengths):
    """Each sample's tokens are its number."""
    return [Sample.from_labels(np.full(length, number), np.ones(length)) for number, length in enumerate(lengths, 1)]


def source(lengths, *overrides):
    return DataSource(
        samples(lengths), lengths, load_recipe({"model": {"name": "m"}, "data": {"train": "d"}}, overrides)
    )


def numbers(steps, count):
    return [[int(sample.tokens[0]) for sample in step.samples] for step in itertools.islice(steps, count)]


@pytest.mark.parametrize("batch", ["batch.rows=8", "batch.tokens=100"])
def test_each_epoch_trains_each_row_once_in_its_own_order(batch):
    data = source([2 + n * 7 % 40 for n in range(101)], batch, "train.epochs=2")
    order = list(itertools.chain(*numbers(data.steps(None), data.total)))
    assert sorted(order[:101]) == sorted(order[101:]) == list(range(1, 102))
    assert order[:101] not in (order[101:], sorted(order[:101]))


def test_the_order_is_fixed_by_the_seed_for_all_time():
    """A saved position means nothing if a later release shuffles otherwise."""
    assert numbers(source([2] * 8).steps(None), 1) == [[4, 3, 2, 7, 1, 8, 5, 6]]
    assert numbers(source([2] * 8, "train.seed=1").steps(None), 1) != [[4, 3, 2, 7, 1, 8, 5, 6]]


def test_a_token_budget_is_filled_and_a_longer_sample_goes_alone():
    data = source([4, 6, 3, 20, 5, 5], "batch.tokens=10", "data.shuffle=false")
    assert numbers(data.steps(None), data.total) == [[1, 2], [3], [4], [5, 6]]


@pytest.mark.parametrize(("epochs", "total"), [(1, 10), (0.3, 3), (1.1, 11), (0.01, 1)])
def test_part_of_an_epoch(epochs, total):
    assert source([2] * 19, "batch.rows=2", f"train.epochs={epochs}").total == total


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 50), min_size=1, max_size=40), st.integers(1, 120), st.integers(1, 4), st.integers(1, 4))
def test_packs_hold_each_target_once_and_every_rank_has_as_many(lengths, capacity, ranks, parts):
    step = samples(lengths)
    shares = [Packer(capacity, rank, ranks, part, parts)(step) for rank in range(ranks) for part in range(parts)]
    packs = list(itertools.chain(*shares))
    assert len({len(share) for share in shares}) == 1
    assert sum(pack.copies.sum() for pack in packs) == sum(lengths)
    found = sorted((int(p.targets[i]), int(p.positions[at])) for p in packs for i, at in enumerate(p.scored))
    assert found == [(number, place) for number, length in enumerate(lengths, 1) for place in range(length - 1)]
    for pack in packs:
        assert sum(pack.layout.lengths) == parts * len(pack.tokens) < max(capacity, *lengths) + parts
        assert pack.copies.sum() in (0, len(pack.tokens)) or parts > 1
    loads = [
        sum(pack.copies.sum() for share in shares[rank * parts :][:parts] for pack in share) for rank in range(ranks)
    ]
    assert max(loads) - min(loads) <= max(lengths)


def test_a_rank_does_little_for_the_rows_of_other_ranks():
    def calls(ranks):
        """Count the function calls that pack one rank's 32 rows, of a step that grows with the ranks."""
        step = samples([20 + number * 7 % 40 for number in range(32 * ranks)])
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            Packer(200, 0, ranks, share=True)(step)
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    assert (calls(64) - calls(1)) / (63 * 32) < 40


PIECES = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 40]), st.booleans()), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(PIECES, min_size=2, max_size=12), st.integers(1, 400), st.integers(1, 4), st.integers(1, 2), st.booleans()
)
def test_with_shared_prefixes_each_target_sees_just_its_own_sample(rows, capacity, ranks, parts, pairs):
    step = [
        Sample.from_labels(*([piece[at] for piece in row for _ in range(piece[1])] + [1] for at in (0, 2)))
        for row in rows[: len(rows) // 2 * 2]
    ]
    packers = [[Packer(capacity, r, ranks, p, parts, 1, True, 1 + pairs) for p in range(parts)] for r in range(ranks)]
    packs = [slices for rank in packers for slices in zip(*(packer(step) for packer in rank), strict=True)]
    assert sorted(id(sample) for pack, *_ in packs for sample in pack.samples) == sorted(map(id, step))
    assert sum(pack.copies.sum() for slices in packs for pack in slices) == sum(map(len, step))
    for slices in packs:
        whole, tokens = slices[0], torch.cat([pack.tokens for pack in slices])
        assert len(tokens) < capacity + parts or len(whole.samples) <= 1 + pairs
        assert not pairs or all(step[step.index(a) + 1] is b for a, b in zip(*[iter(whole.samples)] * 2, strict=True))
        paths = whole.layout.along_paths(torch.arange(len(tokens))).split(whole.layout.key_lengths)
        seen = {int(path[at]): tokens[path[: at + 1]].tolist() for path in paths for at in range(len(path))}
        found = [seen[place + pack.offset] for pack in slices for place in pack.scored.tolist()]
        assert found == [s.tokens[: at + 1].tolist() for s in whole.samples for at in np.flatnonzero(s.weights)]


def test_each_level_of_prefix_is_computed_once_and_kin_stay_together():
    step = [
        Sample.from_labels([9] * 50 + [group] * 40 + [20 + own] * 10, [0] * 90 + [1] * 10)
        for own in range(4)
        for group in range(6)
    ]
    assert [len(pack.tokens) for pack in Packer(999, share=True)(step)] == [50 + 6 * (40 + 4 * 10)]
    assert [len(pack.tokens) for pack in Packer(400, share=True)(step)] == [50 + 3 * (40 + 4 * 10)] * 2
    assert [len(pack.tokens) for pack in Packer(999, 1, 3, share=True)(step)] == [50 + 2 * (40 + 4 * 10)]
