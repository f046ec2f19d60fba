import pytest
import torch
import transformers

import plain
import treadle
from treadle.optim.schedule import learning_rate
from treadle.recipe.sections.optimizer import OptimizerSettings


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "min_lr": 0.1}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"schedule": "wsd", "decay": 7}, "warmup_stable_decay", {"num_decay_steps": 7, "decay_type": "linear"}),
        ({"schedule": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 3, "decay_type": "linear"}),
    ],
)
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (1, 1), (4, 4), (0.1, 3)])
def test_the_curves_are_those_of_transformers(ours, name, theirs, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = transformers.get_scheduler(name, optimizer, steps, 30, theirs)
    for step in range(1, 31):
        rate = learning_rate(OptimizerSettings(lr=0.5, warmup=warmup, **ours), step, 30)
        assert rate == pytest.approx(scheduler.get_last_lr()[0]), step
        optimizer.step()
        scheduler.step()


def test_a_run_of_one_step_is_not_all_warm_up():
    assert learning_rate(OptimizerSettings(lr=0.5, schedule="cosine", warmup=0.03), 1, 1) == 0.5


def test_the_schedule_reaches_the_weights(make_recipe, tiny_model, steps):
    result = treadle.train(make_recipe(optimizer={"schedule": "linear", "warmup": 1}))
    assert [row["lr"] for row in result.metrics] == [0, 1e-2, 5e-3]
    expected = plain.train(
        plain.load(tiny_model()), steps, schedule=lambda o: transformers.get_linear_schedule_with_warmup(o, 1, 3)
    )
    plain.assert_same(plain.history(result.folder), expected)
