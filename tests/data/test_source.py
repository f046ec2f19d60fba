import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import load_recipe
from treadle.data.pack import Packer
from treadle.data.sample import Sample
from treadle.data.source import DataSource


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


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=4
    ),
    st.integers(1, 200),
    st.integers(1, 4),
)
def test_a_shared_prefix_stands_for_each_of_its_samples(groups, capacity, ranks):
    step = [
        replace(Sample.from_labels([group] * prompt + [50 + i] * own, [0] * prompt + [1] * own), prefix=prompt - 1)
        for group, (prompt, owns) in enumerate(groups)
        for i, own in enumerate(owns)
    ]
    shares = [Packer(capacity, rank, ranks, share=True)(step) for rank in range(ranks)]
    packs = list(itertools.chain(*shares))
    assert sorted(id(sample) for pack in packs for sample in pack.samples) == sorted(map(id, step))
    assert sum(pack.copies.sum() for pack in packs) == sum(map(len, step))
    assert sum(any(pack.samples for pack in share) for share in shares) >= min(ranks, len(groups))
    for pack in (pack for pack in packs if pack.samples):
        assert len(pack.tokens) <= capacity or len(pack.samples) == 1
        seen = [path.tolist() for path in pack.layout.along_paths(pack.tokens).split(pack.layout.key_lengths)]
        assert all(sample.tokens.tolist() in seen for sample in pack.samples)
        assert pack.sums(pack.weights).tolist() == [sample.trained for sample in pack.samples]
    if capacity == 200 and ranks == 1:
        assert sum(len(pack.tokens) for pack in packs) == sum(p - 1 + sum(owns) + len(owns) for p, owns in groups)
