"""Each bad recipe or override, what is said of it, and what a user who follows that writes next."""

import re

import pytest

from treadle import InputError, load_recipe

BASE = "model: {name: owner/model}\ndata: {train: rows.jsonl}\n"
RATE = "optimizer: {lr: 1}"


def chain(link):
    """Each line holds the one before it."""
    return "a0: &a0 {b: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.format(f'a{n}')}\n" for n in range(60))


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=()):
        (tmp_path / "recipe.yaml").write_text(BASE + text, encoding="utf-8")
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "message", "mended"),
    [
        ("learning_rte: 1", "learning_rte: unknown key; did you mean optimizer.lr?", RATE),
        ("optimizer: {learning_rte: 1}", "optimizer.learning_rte: unknown key; did you mean optimizer.lr?", RATE),
        ("optimiser: {lr: 1}", "optimiser: unknown key; did you mean optimizer?", RATE),
        ("optimizer: {shedule: cosine}", "did you mean optimizer.schedule?", "optimizer: {schedule: cosine}"),
        ("optimizer: {shedule: null}", "did you mean optimizer.schedule?", "optimizer: {schedule: null}"),
        ("train: {lr: 1}", "train.lr: unknown key; did you mean optimizer.lr?", RATE),
        (
            "optimizer: {warmup: 5, warmup_ratio: 0.1}",
            "optimizer.warmup_ratio: unknown key; did you mean optimizer.warmup?",
            "optimizer: {warmup: 0.1}",
        ),
        ("optimizer.lr: 1", "write it nested", RATE),
        ("optimizer:\u00a0\n  lr: 1", "line 3 has U+00A0, not a plain space", "optimizer: \n  lr: 1"),
        ("optimizer:\n  lr: 1\n  lr: 2", "line 5: lr is given twice", RATE),
        ("data: {train: other.jsonl}", "line 3: data is given twice", ""),
        (
            "train: {steps: 5, epochs: 2}",
            "train.epochs and train.steps contradict each other",
            "train: {steps: 5, epochs: null}",
        ),
        (
            "batch: {rows: 5, tokens: 200}",
            "batch.rows and batch.tokens contradict each other",
            "batch: {rows: 5, tokens: null}",
        ),
        ("optimizer: {decay: 5}", "optimizer.decay has no effect", "optimizer: {decay: 5, schedule: wsd}"),
        (
            "objective: {name: dpo}\noptimizer: {schedule: cosine, min_lr: 1e-6}",
            "optimizer.min_lr is above optimizer.lr, which is 5e-07",
            "objective: {name: dpo}\noptimizer: {schedule: cosine, min_lr: 1e-7}",
        ),
        ("optimizer: {warmup: 2.5}", "optimizer.warmup: should be a whole number", "optimizer: {warmup: 2}"),
        ("optimizer: {lr: .nan}", "optimizer.lr: should be a finite number", RATE),
        ("optimizer: {lr: -1}", "optimizer.lr: should be greater than or equal to 0", RATE),
        (
            "optimizer: {schedule: cos}",
            "optimizer.schedule: should be 'constant', 'linear', 'cosine' or 'wsd', not 'cos'",
            "optimizer: {schedule: cosine}",
        ),
        (
            "objective: {name: dpo, reference: Base}",
            "objective.reference: write base, not 'Base'; a folder of that name is ./Base",
            "objective: {name: dpo, reference: ./Base}",
        ),
        (
            "objective: {name: grpo, rewards: math, reference: a/b}",
            "objective.reference has no effect with objective.beta: 0; set a beta, such as 0.04",
            "objective: {name: grpo, rewards: math, reference: a/b, beta: 0.04}",
        ),
        ("train: {steps: yes}", "train.steps: should be a number, not true", "train: {steps: 1}"),
        ("train: {steps: 1:30}", "train.steps: should be a valid integer", "train: {steps: 90}"),
        ("lora:", "lora: is empty", "lora: {}"),
        ("lora: {}\nmoe: {bias_rate: 0.1}", "moe.bias_rate cannot be used with lora", "moe: {bias_rate: 0.1}"),
        ("parallel: {processes: 6, tensor: 4}", "parallel.processes is 6", "parallel: {processes: 8, tensor: 4}"),
        ("parallel: {shard: 2, expert: 4}", "parallel.expert is 4", "parallel: {shard: 2, expert: 2}"),
        ("version: 99", "version: should be 1", "version: 1"),
        ("train:\n\tseed: 1", "use spaces, not tabs", "train:\n  seed: 1"),
        ("---\ntrain: {}", "line 3: expected a single document", "train: {}"),
        ('output: {dir: "\\ud83d"}', "line 3: holds half of a character", 'output: {dir: "\\ud83e\\uddf6"}'),
    ],
)
def test_a_bad_recipe_is_refused_by_name_with_advice_that_works(load, text, message, mended):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)
    assert load(mended).model.name == "owner/model"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: [", "recipe.yaml, line"),
        ("train: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("train: &a [*a]", "aliases expand"),
        pytest.param("train: " + "[" * 100_000, "line 3: nested more than 32 levels deep", id="deep"),
        pytest.param(chain("[*{0}]"), "nested more than 32 levels deep", id="deep by aliases"),
        pytest.param(chain("[*{0}, *{0}]"), "more than 50,000 values", id="wide by aliases"),
        pytest.param(chain("{{<<: [*{0}, *{0}, *{0}]}}"), "more than 50,000 values", id="wide by merges"),
        pytest.param("#" * 2**20, "too large to be a recipe", id="large"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("overrides", "message", "mended"),
    [
        (["optimizer.lr"], "write key=value", ["optimizer.lr=1e-4"]),
        (["optimizer.lr=1", "optimizer.lr=2"], "optimizer.lr is given twice", ["optimizer.lr=2"]),
        (["optimizer.lrr=1"], "did you mean optimizer.lr?", ["optimizer.lr=1"]),
        (["lora.rnak=null"], "did you mean lora.rank?", ["lora.rank=null"]),
        (["model.name.x=1"], "model.name has no keys inside it", ["model.name=a/x"]),
        (
            ["optimizer.warmup="],
            "optimizer.warmup has no value; write optimizer.warmup=null",
            ["optimizer.warmup=null"],
        ),
        (["train.eval_every=5"], "train.eval_every needs data.eval", ["train.eval_every=5", "data.eval=a.jsonl"]),
        (["data.columns={user: q}"], "data.columns: names user", ["data.columns={user: q, assistant: a}"]),
        (
            ["data.train=[{path: a, colums: {}}]"],
            "did you mean data.train.columns?",
            ["data.train=[{path: a, columns: {text: t}}]"],
        ),
        (["model={}"], "model.name: is required", ["model={name: a/b}"]),
        (["model.name=null"], "model.name: is required", ["model.name=a/b"]),
    ],
)
def test_a_bad_override_is_refused_by_name_with_advice_that_works(load, overrides, message, mended):
    with pytest.raises(InputError, match=re.escape(message)):
        load("", overrides)
    assert load("", mended).data.train


@pytest.mark.parametrize(
    ("overrides", "message", "advised"),
    [
        (["data.stream=true"], "data.stream needs train.steps", "train.steps=9"),
        (["objective.name=dpo", "data.supervise=last"], "have no effect .* remove them", "data.supervise=null"),
        (["objective.name=diffusion", "data.supervise=all"], "no prompt .* use answers", "data.supervise=answers"),
        (["objective.name=diffusion", "data.max_length=33"], "a multiple of", "data.max_length=64"),
        (["objective.name=kto", "batch.rows=1"], "must be at least 2", "batch.rows=2"),
        (["eval.best=loss"], "need data.eval", "data.eval=a.jsonl"),
        (
            ["objective.name=dpo", "data.columns={user: q, assistant: a, label: l}"],
            r"data\.columns\.label has no effect .* remove it",
            "data.columns.label=null",
        ),
    ],
)
def test_data_keys_that_conflict_with_another_section_load_once_the_advice_is_taken(load, overrides, message, advised):
    with pytest.raises(InputError, match=message):
        load("", overrides)
    others = [override for override in overrides if override.partition("=")[0] != advised.partition("=")[0]]
    assert load("", [*others, advised]).data.train
