"""The gold answers of `math` and `exact_match`, as data sets publish them."""

import json
from pathlib import Path

import pytest

import tiny
import treadle
from standin import Standin
from treadle.data.messages.literals import lookup
from treadle.rl.rewards import builtin_rewards, gold_answers

pytestmark = pytest.mark.llama_layers(1)

CASES = Path(__file__).parents[2] / "data" / "samples" / "cases"


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (1e-05, r"\boxed{0.00001}", r"\boxed{0.00002}"),
        ("1e-05", r"\boxed{1 \times 10^{-5}}", r"\boxed{1}"),
        ("0.00001", "It is 1e-05.", "It is 1e-04."),
        (1, "It is 1.", "It is 1e-05."),
        (1e-07, r"\boxed{10^{-7}}", r"\boxed{0.0000002}"),
        (6.02e23, r"\boxed{6.02 \times 10^{23}}", r"\boxed{6.02}"),
        ("2e - 1", r"\boxed{2e-1}", r"\boxed{0.2}"),
        (["4", "\\frac{1}{2}"], r"\boxed{0.5}", r"\boxed{3}"),
        ([3, 4], r"\boxed{3}", r"\boxed{7}"),
        ("['3', '4']", r"\boxed{3}", r"\boxed{7}"),
        ("[3, 4]", r"\boxed{[3, 4]}", r"\boxed{3}"),
        (r"\$18", r"\boxed{18}", r"\boxed{19}"),
        (r"\$1,800.50", r"\boxed{\$1800.5}", r"\boxed{1}"),
        ("-$3", r"\boxed{-3}", r"\boxed{3}"),
        ("€18", r"\boxed{€18}", r"\boxed{8}"),
        ("18 dollars", r"\boxed{18}", r"\boxed{8}"),
        (r"\[3\]", r"\boxed{3}", r"\boxed{2}"),
        (0, r"\boxed{0}", r"\boxed{1}"),
        ({"ground_truth": "4", "style": "rule"}, r"\boxed{4}", r"<think>\boxed{4}, or is it"),
    ],
    ids=str,
)
def test_math_reads_the_gold(gold, right, wrong):
    assert builtin_rewards.math([right, wrong], [gold, gold]) == [1, 0]


def test_exact_match_reads_a_gold_that_has_lost_its_spelling():
    golds = [1e-05, 4.0, True, '["Paris", "paris"]', {"ground_truth": "Rome"}]
    assert builtin_rewards.exact_match(["0.00001", "4", "true", "paris", "Rome"], golds) == [1] * 5
    assert builtin_rewards.exact_match(["0.0001", "four", "false", "Pari", "rule"], golds) == [0] * 5


@pytest.mark.parametrize("reward", [builtin_rewards.math, builtin_rewards.exact_match])
def test_a_row_without_a_gold_is_unscored(reward):
    assert reward([""] * 5, [None, " ", [], float("nan"), {"style": "rule"}]) == [None] * 5


def rewards_for(text, make_rl, rows, rewards):
    """The metrics of a step in which every completion is `text`."""
    tokens = [*tiny.tokenizer().encode(text), 2]
    with Standin(script=lambda *_: (tokens, [None] * len(tokens))) as server:
        sections = {"sampler": {"url": server.url}, "train": {"steps": 1}, "batch": {"rows": 1}}
        recipe = make_rl(rows=rows, rewards=rewards, objective={"max_completion_length": 20}, **sections)
        (row,) = treadle.train(recipe).metrics
    return [value for name, value in row.items() if name.startswith("rewards/") and name.endswith("/mean")]


@pytest.mark.parametrize(
    ("case", "text", "columns"),
    [
        ("verl.jsonl", r"\boxed{4}", ["reward_model.ground_truth", "reward_model"]),
        ("math_dollar_gold.jsonl", r"\boxed{18}", []),
    ],
)
def test_the_right_answer_to_a_published_row_scores_1(case, text, columns, make_rl):
    rows = [json.loads(line) for line in (CASES / case).read_text().splitlines()]
    rewards = [{"function": "math"}, *({"function": "math", "args": {"column": column}} for column in columns)]
    assert rewards_for(text, make_rl, rows, rewards) == [1] * len(rewards)


@pytest.mark.parametrize(
    ("reward", "answer", "message", "advised"),
    [
        ("exact_match", None, "column answer is empty.*are: info.gold", {"args": {"column": "info.gold"}}),
        ("exact_match", {"value": "New York"}, "such as {'value'.*answer.value", {"args": {"column": "answer.value"}}),
        ("math", "New York", "use exact_match", {"function": "exact_match"}),
    ],
)
def test_a_reward_that_can_read_no_gold_stops_the_run_at_the_start(reward, answer, message, advised, make_rl):
    rows = [{"prompt": "Where?", "answer": answer, "info": {"gold": "New York"}}]
    with pytest.raises(treadle.InputError, match=rf"^objective\.rewards: {reward} cannot read any gold.*{message}"):
        treadle.train(make_rl(rows=rows, rewards=[{"function": reward}]))
    assert rewards_for("New York", make_rl, rows, [{"function": reward} | advised]) == [1]


def test_a_gold_is_found_in_an_object_that_pandas_saved():
    row = {"reward_model": str({"ground_truth": "4", "style": "rule"})}
    assert lookup(row, gold_answers.find_column({}, [row], "math")) == "4"
