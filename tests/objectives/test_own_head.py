"""An objective with its own row format and head, from one file outside the package, against a plain loop."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import plain
import ranks
import tiny
import treadle
from treadle.cli import main
from treadle.data.sources import prepare

SOURCE = """
import torch

import treadle


class Rater(treadle.Objective):
    def __init__(self, language=0.0, scale=1.0):
        self.language = language
        self.scale = scale

    def read_row(self, row):
        labels = [-100] * len(row["before"]) + row["after"]
        return {"input_ids": row["before"] + row["after"], "labels": labels}, {"stars": self.scale * row["stars"]}

    def build_head(self, hidden_size):
        return torch.nn.Sequential(torch.nn.Linear(hidden_size, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))

    def divisors(self, samples):
        return {"rating": len(samples), "language": sum(sample.trained for sample in samples)}

    def terms(self, pack, head):
        errors = pack.sums(head.outputs[:, 0]) / pack.sums(pack.weights) - pack.values["stars"]
        terms = {"rating": errors.square().sum(), "stars": treadle.Measure(pack.values["stars"])}
        if self.language:
            terms["language"] = self.language * head.cross_entropy(pack.weights)
        return terms
"""
MARGIN = """
import torch

import treadle


class Margin(treadle.Objective):
    needs = treadle.Needs(reference=True)

    def read_row(self, row):
        return {"prompt": row["ask"], "chosen": row["better"], "rejected": row["worse"]}, {"margin": row["by"]}

    def build_head(self, hidden_size):
        head = torch.nn.Linear(hidden_size, 1, bias=False)
        torch.nn.init.zeros_(head.weight)
        return head

    def divisors(self, samples):
        return {"ranking": len(samples) // 2}

    def terms(self, pack, head):
        chosen, rejected = pack.sums(head.outputs[:, 0]).view(-1, 2).unbind(1)
        losses = -torch.nn.functional.logsigmoid(chosen - rejected - pack.values["margin"].view(-1, 2).mean(1))
        drift = head.scores().log_probs - self.reference(pack).scores().log_probs
        return {"ranking": losses.sum(), "drift": treadle.Measure(drift.abs(), "max")}
"""
HEAD = "objective_head."
SEED = 7


def rated_rows(count=15):
    rows = []
    for number, row in enumerate(tiny.token_rows(count)):
        start = max(1, row["labels"].count(-100))
        rows.append({"before": row["input_ids"][:start], "after": row["input_ids"][start:], "stars": number % 4 / 2})
    return rows


ROWS = rated_rows()
STEPS = [ROWS[:5], ROWS[5:10], ROWS[10:]]


@pytest.fixture
def rater(make_recipe, tmp_path):
    """Makes a recipe that trains the objective of `SOURCE`, which is in `rater.py`."""
    (tmp_path / "rater.py").write_text(SOURCE)

    def make(model="llama", rows=ROWS, args=None, **sections):
        objective = {"name": "custom", "path": f"{tmp_path}/rater.py:Rater", "args": args or {}}
        train = {"seed": SEED, **sections.pop("train", {})}
        return make_recipe(model, rows, objective=objective, train=train, **sections)

    return make


def new_head(model):
    torch.manual_seed(SEED)
    return torch.nn.Sequential(torch.nn.Linear(model.config.hidden_size, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def plain_loss(model, head, rows, language=0.0):
    """Each row by itself, through stock transformers."""
    loss = 0
    targets = sum(len(row["after"]) for row in rows)
    for row in rows:
        output = model(input_ids=torch.tensor([row["before"] + row["after"]]), output_hidden_states=True)
        scored = slice(len(row["before"]) - 1, -1)
        loss = loss + (head(output.hidden_states[-1][0, scored]).mean() - row["stars"]) ** 2 / len(rows)
        if language:
            summed = F.cross_entropy(output.logits[0, scored], torch.tensor(row["after"]), reduction="sum")
            loss = loss + language * summed / targets
    return loss


def plain_run(model, head, steps, language=0.0):
    model.objective_head = head
    weights, optimizer = plain.optimizer_for(model)
    history = plain.History()
    for rows in steps:
        plain.update(plain_loss(model, head, rows, language), weights, optimizer, history)
    return history


def train(count, recipe):
    if count == 1:
        treadle.train(recipe)
    else:
        results = ranks.run(count, ranks.train_each, [recipe])
        assert not any(isinstance(result, Exception) for result in results), results
    return Path(recipe["output"]["dir"])


def exported_head(model, export):
    head = new_head(model)
    head.load_state_dict(load_file(export / "head/model.safetensors"))
    return head


@pytest.mark.parametrize(
    ("count", "tied", "language", "sections"),
    [
        (1, False, 0, {"batch": {"micro_tokens": 40}}),
        (1, True, 0.5, {}),
        (1, False, 0.5, {"kernels": {"head": "reference", "attention": "stock"}}),
        (2, False, 0, {"parallel": {"shard": 2}, "batch": {"micro_tokens": 1}}),  # five rows leave one pack empty
        (2, True, 0.5, {"parallel": {"replicate": 2}}),
        (2, False, 0.5, {"parallel": {"tensor": 2}}),
        (2, True, 0.5, {"parallel": {"sequence": 2}}),
        (2, True, 0, {"parallel": {"pipeline": 2}}),
    ],
    ids=str,
)
def test_it_equals_a_plain_loop_and_its_export_has_the_head(count, tied, language, sections, rater, tiny_model):
    folder = tiny_model("llama", tie_word_embeddings=tied)
    run = train(count, rater(folder, args={"language": language}, **sections))
    model = plain.load(folder)
    head = new_head(model)
    expected = plain_run(model, head, STEPS, language)
    assert any(name.startswith(HEAD) for name in expected.grads[0])
    plain.assert_same(plain.history(run), expected)
    assert [row["stars"] for row in plain.metrics(run)] == pytest.approx([0.6, 0.7, 0.8])

    exported = plain.load(run / "model")
    found = plain_loss(exported, exported_head(exported, run / "model"), STEPS[0])
    assert found.item() == pytest.approx(plain_loss(model, head, STEPS[0]).item(), rel=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_the_head_is_trained_under_lora(count, rater, tiny_model, tmp_path):
    start = train(1, rater(lora={"rank": 4}, optimizer={"lr": 0}, train={"steps": 1}))
    run = train(count, rater(lora={"rank": 4}))
    model = plain.with_adapter(tiny_model(), start / "model")
    head = new_head(model)
    plain.assert_same(plain.history(run), plain_run(model, head, STEPS))

    expected = plain_loss(model, head, STEPS[0]).item()
    (tmp_path / "rater.py").unlink()  # an export runs none of the user's code
    treadle.export(run, tmp_path / "merged", merge=True)
    treadle.export(tmp_path / "merged", tmp_path / "converted")
    adapted = plain.with_adapter(tiny_model(), run / "model")
    for exported, folder in ((adapted, run / "model"), (plain.load(tmp_path / "merged"), tmp_path / "converted")):
        found = plain_loss(exported, exported_head(exported, folder), STEPS[0])
        assert found.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "sections",
    [{}, {"lora": {"rank": 4}}, {"optimizer": {"name": "muon"}}, {"data": {"stream": True, "buffer": 4}}],
    ids=str,
)
def test_it_resumes_to_the_bit(sections, rater, tmp_path):
    recipe = rater(**sections)
    run = train(1, recipe)
    shutil.copytree(run, tmp_path / "broken", ignore=shutil.ignore_patterns("step-2", "step-3", "model"))
    recipe["output"]["dir"] = str(tmp_path / "broken")
    resumed = train(1, recipe)
    plain.assert_identical(resumed, run)
    torch.testing.assert_close(*(load_file(r / "model/head/model.safetensors") for r in (resumed, run)), rtol=0, atol=0)


@pytest.mark.parametrize("data", [{}, {"stream": True}], ids=str)
def test_a_resume_refuses_other_numbers_from_the_same_rows(data, rater, tmp_path):
    recipe = rater(data=data, train={"steps": 1})
    treadle.train(recipe)
    (tmp_path / "rater.py").write_text(SOURCE.replace('row["stars"]', '(1 - row["stars"])'))
    with pytest.raises(treadle.InputError, match="cannot be resumed"):
        treadle.train(recipe, ["train.steps=2"])


def test_a_trainer_takes_its_rows_and_still_samples(rater, tiny_model):
    recipe = rater()
    del recipe["data"], recipe["batch"], recipe["output"]["save_every"]
    with treadle.Trainer(recipe) as trainer:
        history = [trainer.forward_backward(rows) | trainer.optim_step() for rows in STEPS]
        assert len(trainer.sample(["Flax"], max_tokens=2)) == 1
    model = plain.load(tiny_model())
    expected = plain_run(model, new_head(model), STEPS)
    assert [row["loss"] for row in history] == pytest.approx(expected.losses, rel=1e-5)
    assert [row["grad_norm"] for row in history] == pytest.approx(expected.norms, rel=1e-4)


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"precision": "bf16"}},
        {"train": {"precision": "bf16", "weights": "bf16"}},
        {"lora": {"quantize": "nf4"}},
    ],
    ids=str,
)
def test_the_head_is_trained_and_exported_in_fp32_at_lower_precision(sections, rater, tiny_model):
    run = train(1, rater(**sections))
    first = new_head(plain.load(tiny_model())).state_dict()
    trained = load_file(run / "model/head/model.safetensors")
    torch.testing.assert_close(trained, plain.saved(run, 3, f"model/{HEAD}"), rtol=0, atol=0)
    assert all(trained[name].dtype == torch.float32 and not trained[name].equal(first[name]) for name in first)


def test_both_samples_of_a_pair_get_its_numbers_beside_a_reference(make_recipe, tmp_path):
    (tmp_path / "margin.py").write_text(MARGIN)
    rows = [{"ask": f"Fibre {number}?", "better": " Flax.", "worse": " Door.", "by": number} for number in range(5)]
    objective = {"name": "custom", "path": f"{tmp_path}/margin.py:Margin", "rows": "pairs"}
    first, second, _ = plain.metrics(train(1, make_recipe(rows=rows, objective=objective, lora={"rank": 4})))
    assert first["loss"] == pytest.approx(F.softplus(torch.arange(5.0)).mean().item(), rel=1e-5)  # all scores are 0
    assert second["loss"] < first["loss"]
    assert first["drift"] == pytest.approx(0, abs=1e-5)


def test_held_out_rows_are_scored_with_the_head(rater, tmp_path):
    held_out = rated_rows(19)[15:]
    run = train(1, rater(data={"eval": str(tiny.write_rows(tmp_path / "held-out.jsonl", held_out))}))
    model = plain.load(run / "model")
    expected = plain_loss(model, exported_head(model, run / "model"), held_out)
    assert plain.metrics(run)[-1]["eval/loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.fixture
def previewed(tmp_path, capsys):
    def preview(recipe):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["preview", str(tmp_path / "recipe.json"), "--json"])
        out, err = capsys.readouterr()
        return err if stop.value.code else json.loads(out)

    return preview


def test_the_token_cache_follows_its_source_and_its_arguments(rater, previewed, tmp_path, monkeypatch):
    def stars(**args):
        shown = previewed(rater(args=args, data={"cache": str(tmp_path / "cache")}))
        stores = [folder for folder in (tmp_path / "cache/tokens").iterdir() if folder.is_dir()]
        return [sample["values"]["stars"] for sample in shown["samples"][:3]], len(stores)

    monkeypatch.setattr(prepare, "SMALL", 0)
    assert stars() == stars() == ([0, 0.5, 1], 1)
    assert stars(scale=2) == ([0, 1, 2], 2)
    (tmp_path / "rater.py").write_text(SOURCE.replace('row["stars"]', '(1 - row["stars"])'))
    assert stars() == ([1, 0.5, 0], 3)


def test_data_workers_give_the_same_samples(rater, previewed):
    samples = previewed(rater(data={"workers": 1}))["samples"]
    assert samples == previewed(rater(data={"workers": 0}))["samples"]
    assert [sample["values"] for sample in samples] == [{"stars": row["stars"]} for row in ROWS]


@pytest.mark.parametrize(
    ("edit", "change", "message"),
    [
        ((), {"stars": None}, "row 3: the objective's read_row raised TypeError"),
        (("self.scale * ", ""), {"stars": "five"}, 'row 3: the objective\'s read_row gave "five" for stars'),
        ((), {"stars": 1e300}, "which is not a finite number"),
        (('{"stars": s', '{row.get("name", "stars"): s'), {"name": "x"}, 'gave the numbers ["x"] for this row'),
        ((', {"stars": self.scale * row["stars"]}', ""), {}, "row 1: the objective's read_row should return a row and"),
    ],
)
def test_a_row_that_it_cannot_read_is_named(edit, change, message, rater, previewed, tmp_path):
    (tmp_path / "rater.py").write_text(SOURCE.replace(*edit) if edit else SOURCE)
    rows = [*ROWS[:2], ROWS[2] | change, *ROWS[3:]]
    assert message in previewed(rater(rows=rows))
    if change:
        assert previewed(rater(rows=rows, data={"bad_rows": "drop"}))["kept"] == len(ROWS) - 1


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("lambda hidden: hidden", "should return a torch.nn.Module, not function"),
        ("torch.nn.ParameterList([torch.ones(())])", "is a scalar, which cannot be sharded"),
        ("torch.nn.Flatten(0)", "must give one row for each target"),
    ],
)
def test_a_head_that_cannot_be_trained_is_refused(head, message, rater, tmp_path):
    (tmp_path / "rater.py").write_text(SOURCE.replace("return torch.nn.Sequential(", f"return {head}  # "))
    with pytest.raises(treadle.TreadleError, match=message):
        treadle.train(rater())


def test_verify_checks_it_on_its_own_rows(rater):
    statuses = {check["name"]: check["status"] for check in treadle.verify(rater())}
    assert statuses["own packs"] == statuses["own resume"] == "pass"
    assert "fail" not in statuses.values()


def test_the_example_is_in_the_docs_and_learns_its_grades(make_recipe):
    rows = [{"question": "Which fibre?", "reply": reply, "grade": grade} for reply, grade in (("Flax", 1), ("Door", 0))]
    path = Path(__file__).parents[2] / "examples/objectives/grader.py"
    assert path.read_text() in (path.parents[2] / "docs/objectives.md").read_text()
    objective = {"name": "custom", "path": f"{path}:Grader"}
    run = train(1, make_recipe(rows=rows, objective=objective, train={"steps": 10}, output={"save_every": 10}))
    first, *_, last = plain.metrics(run)
    assert first["accuracy"] == 0.5
    assert last["accuracy"] == 1
