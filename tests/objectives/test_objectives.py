"""The token and preference objectives: their vectors, and invariants 1-3 against a plain loop."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import plain
import plain_objectives
import ranks
import tiny
import treadle
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.chunked_head import ChunkedHead
from treadle.kernels.head import LogitTransform, ReferenceHead
from treadle.objectives.build import objective_of
from treadle.objectives.preference import kto_losses, pair_losses
from treadle.training.policy import Policy
from treadle.training.reference import ForwardScorer

EXAMPLES = Path(__file__).parents[2] / "examples/objectives"
TOKENIZER = tiny.tokenizer()


def settings(**objective):
    teacher = {"teacher": "t"} if objective["name"] == "distill" else {}
    return treadle.load_recipe(
        {"model": {"name": "m"}, "data": {"train": "d"}, "objective": objective | teacher}
    ).objective


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("objective", "weights", "expected"),
    [
        ({"name": "sft"}, [1, 1], 1.288726),
        ({"name": "sft"}, [1, 0.5], 0.746264),
        ({"name": "dft"}, [1, 1], 0.259471),
        ({"name": "asft"}, [1, 1], 0.321822),
        ({"name": "sft", "z_loss": 0.01}, [1, 1], 1.288726 + 0.07922245),
        ({"name": "distill"}, [1, 1], 0.623509),
        ({"name": "distill", "temperature": 2}, [1, 1], 0.155900),
        ({"name": "distill", "beta": 1}, [1, 1], 0.538685),
        ({"name": "distill", "beta": 0.5}, [1, 1], 0.134071),
        ({"name": "distill", "beta": 0.1}, [1, 1], 0.053336),
    ],
)
def test_the_vectors_of_the_token_objectives(objective, weights, expected, chunked):
    samples = [Sample.from_labels([2, 0, 1], [0, *weights])]
    pack, made = Pack.of([samples]), objective_of(settings(**objective))

    def head(logits):
        logits = torch.tensor(logits, dtype=torch.float32, requires_grad=True)
        return (
            ChunkedHead(logits, pack.targets, torch.eye(3), None, LogitTransform())
            if chunked
            else ReferenceHead(logits, pack.targets)
        )

    made._frozen = {pack.samples: head([[1, 1, 1], [0, 2, 1]]).detached(None)}
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            terms = made.terms(pack, head([[2, 1, 0], [0, 1, 3]]))
        assert sum(terms[name].item() / count for name, count in made.divisors(samples).items()) == pytest.approx(
            expected, abs=1e-6
        )


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"name": "dpo"}, 0.598139),
        ({"name": "dpo", "label_smoothing": 0.1}, 0.618139),
        ({"name": "ipo"}, 18.0625),
        ({"name": "simpo", "beta": 0.1}, 0.913015),
        ({"name": "simpo"}, 0.201413),
        ({"name": "orpo"}, 1.023818),
        ({"name": "kto"}, 0.475051),
    ],
)
def test_the_vectors_of_the_preferences(objective, expected):
    sums, lengths, ratios = torch.tensor([[[-2, -6]], [[2, 3]], [[0.5, -1.5]]], dtype=torch.float64)
    if objective["name"] == "kto":
        losses = kto_losses(settings(**objective), ratios[0], torch.tensor([True, False]), 0.2)
    else:
        losses = pair_losses(settings(**objective), sums, lengths, ratios)
    assert losses.mean().item() == pytest.approx(expected, abs=1e-6)


def test_orpo_survives_a_certain_answer():
    sums = torch.tensor([[0.0, -3]], requires_grad=True)
    assert (
        torch.autograd.grad(pair_losses(settings(name="orpo"), sums, torch.ones(1, 2), None).sum(), sums)[0]
        .isfinite()
        .all()
    )


def judged(name):
    """15 rows of text, and the samples that they stand for."""
    draw, rows, samples = random.Random(0), [], []
    for number in range(15):
        prompt, good, bad = ("".join(draw.choices("abc xyz", k=draw.randint(2, 12))) + "." for _ in range(3))
        answers = {"completion": good} if name == "kto" else {"chosen": good, "rejected": bad}
        rows.append({"prompt": prompt, **answers, **({"label": number % 3 > 0} if name == "kto" else {})})
        for text in answers.values():
            asked, answer = TOKENIZER.encode(prompt), [*TOKENIZER.encode(text), 2]
            samples.append(
                {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer, "good": number % 3 > 0}
            )
    return rows, samples


OBJECTIVES = [
    {"name": "sft", "z_loss": 0.01},
    {"name": "dft"},
    {"name": "asft", "alpha": 0.5},
    {"name": "distill", "beta": 0.3, "temperature": 2},
    {"name": "dpo", "beta": 0.5, "label_smoothing": 0.1},
    {"name": "ipo", "cache_reference": True},
    {"name": "simpo", "beta": 2, "cpo_alpha": 0.5},
    {"name": "orpo"},
    {"name": "kto", "desirable_weight": 2, "undesirable_weight": 0.2},
    {"name": "custom", "path": f"{EXAMPLES}/focal.py:Focal"},
]
BY_NAME = {objective["name"]: objective for objective in OBJECTIVES}


@pytest.fixture
def case(make_recipe, tiny_model):
    """A recipe, and what a plain loop makes of it."""

    def make(objective, family="qwen2", **sections):
        name, teacher = objective["name"], tiny_model("phi", hidden_size=32)
        rows, samples = judged(name) if name in ("dpo", "ipo", "simpo", "orpo", "kto") else [tiny.token_rows(15)] * 2
        objective = objective | ({"teacher": str(teacher)} if name == "distill" else {})
        recipe, model = make_recipe(family, rows, objective=objective, **sections), plain.load(tiny_model(family))
        frozen = plain.load(teacher) if name == "distill" else copy.deepcopy(model)
        if "lora" in sections:
            start = make_recipe(family, lora=sections["lora"], optimizer={"lr": 0}, train={"steps": 1})
            model = plain.with_adapter(tiny_model(family), treadle.train(start).model)
        size = len(samples) // 3
        return recipe, plain_objectives.train(model, frozen, [samples[i * size :][:size] for i in range(3)], objective)

    return make


@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
@pytest.mark.parametrize("name", BY_NAME)
def test_invariants_1_to_3(name, sections, case, tmp_path):
    recipe, expected = case(BY_NAME[name], **sections)
    result = treadle.train(recipe)
    plain.assert_same(plain.history(result.folder), expected)

    split = copy.deepcopy(recipe)
    split["output"]["dir"], split["batch"]["micro_tokens"] = str(tmp_path / "split"), 40
    ranks.train(2, split)
    plain.assert_same(plain.history(tmp_path / "split"), expected)

    again = shutil.copytree(result.folder, tmp_path / "again", ignore=shutil.ignore_patterns("step-[23]", "model"))
    plain.assert_identical(treadle.train(recipe, [f"output.dir={again}"]).folder, result.folder)
    if name == "kto":
        assert max(row["kl"] for row in result.metrics) > 0


@pytest.mark.parametrize(
    ("name", "family", "layout"),
    [
        ("dpo", "qwen2", {"sequence": 2}),
        ("kto", "llama", {"pipeline": 2}),
        ("distill", "qwen2", {"sequence": 2}),
        ("asft", "llama", {"tensor": 2}),
        ("dpo", "lfm2", {"shard": 2}),
        ("asft", "gemma2", {}),
    ],
    ids=str,
)
def test_other_layouts_and_models(name, family, layout, case):
    recipe, expected = case(BY_NAME[name], family, parallel=layout)
    ranks.train(max(layout.values(), default=1), recipe)
    plain.assert_same(plain.history(recipe["output"]["dir"]), expected)


@pytest.fixture(scope="module")
def first_stage(tiny_model, tmp_path_factory):
    """An adapter that also has a module of its own, and the `lora` section that goes on from it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", modules_to_save=["model.norm"])
    model = get_peft_model(plain.load(tiny_model("qwen2")), config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder := tmp_path_factory.mktemp("first-stage"))
    return {"rank": 4, "alpha": 8, "modules_to_save": ["model.norm"], "init": str(folder)}


@pytest.mark.parametrize(
    ("name", "reference", "layout"),
    [
        ("dpo", None, {}),
        ("dpo", "base", {}),
        ("dpo", "named", {}),
        ("ipo", None, {"shard": 2}),
        ("kto", None, {"pipeline": 2}),
        ("asft", None, {"tensor": 2}),
    ],
    ids=str,
)
def test_the_reference_after_a_first_stage(name, reference, layout, first_stage, make_recipe, tiny_model, tmp_path):
    base, other = tiny_model("qwen2"), tiny_model("phi", hidden_size=32)
    rows, samples = [tiny.token_rows(15)] * 2 if name == "asft" else judged(name)
    model = plain.with_adapter(base, first_stage["init"])
    frozen = copy.deepcopy(model) if reference is None else plain.load(other if reference == "named" else base)
    size = len(samples) // 3
    expected = plain_objectives.train(model, frozen, [samples[i * size :][:size] for i in range(3)], BY_NAME[name])

    given = {"reference": str(other) if reference == "named" else reference} if reference else {}
    recipe = make_recipe("qwen2", rows, objective=BY_NAME[name] | given, lora=first_stage, parallel=layout)
    if layout:
        ranks.train(2, recipe)
    else:
        treadle.train(recipe)
    found = plain.history(run := recipe["output"]["dir"])
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-4)
    if (name, reference) == ("dpo", None):
        assert found.losses[0] == pytest.approx(0.693147, abs=1e-5)
        again = shutil.copytree(run, tmp_path / "again", ignore=shutil.ignore_patterns("step-[23]", "model"))
        plain.assert_identical(treadle.train(recipe, [f"output.dir={again}"]).folder, run)


def test_grpos_first_kl_is_zero_after_a_first_stage(first_stage, make_rl):
    def kl(**objective):
        recipe = make_rl("qwen2", objective={"beta": 0.1, **objective}, lora=first_stage, train={"steps": 2})
        return [row["kl"] for row in treadle.train(recipe).metrics]

    first, second = kl()
    assert first < 1e-9 < 1e-4 < second
    assert kl(reference="base")[0] > 0.01


def test_the_base_under_a_pissa_adapter_is_the_whole_model(make_recipe, tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights="pissa")
    get_peft_model(plain.load(tiny_model("qwen2")), config).save_pretrained(tmp_path / "untrained")
    lora = {"rank": 4, "alpha": 8, "init": str(tmp_path / "untrained")}
    objective = {"name": "dpo", "reference": "base"}
    recipe = make_recipe("qwen2", judged("dpo")[0], objective=objective, lora=lora, train={"steps": 1})
    assert treadle.train(recipe).metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


def test_a_pairs_prompt_is_computed_once_and_a_cached_reference_is_freed(make_recipe, monkeypatch):
    (rows, samples), seen, visit = judged("dpo"), [], ForwardScorer.visit
    monkeypatch.setattr(
        ForwardScorer, "visit", lambda self, packs, *a, **k: seen.append((self, packs)) or visit(self, packs, *a, **k)
    )
    recipe = make_recipe("qwen2", rows, objective={"name": "dpo", "cache_reference": True}, train={"steps": 6})
    first = treadle.train(recipe).metrics[0]
    assert (len(seen), seen[0][0].reference) == (3, None)  # the second epoch needs no more
    starts = {tuple(ids[: n + 1]) for sample in samples[:10] for ids in [sample["input_ids"]] for n in range(len(ids))}
    assert sum(len(pack.tokens) for pack in seen[0][1]) == len(starts)
    assert len(starts) <= first["tokens"] - sum(len(row["prompt"]) for row in rows[:5])
    assert (first["loss"], first["rewards/margins"]) == pytest.approx((0.693147, 0), abs=1e-5)


def test_dpo_equals_trls_trainer(make_recipe, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    rows, folder = judged("dpo")[0][:5], tiny_model("qwen2")
    result = treadle.train(make_recipe("qwen2", rows, objective={"name": "dpo"}, train={"steps": 2}))
    model = plain.load(treadle.export(result.folder, tmp_path / "first", step=1))
    config = DPOConfig(
        tmp_path, use_cpu=True, bf16=False, per_device_train_batch_size=5, gradient_checkpointing=False, report_to=[]
    )
    trainer = DPOTrainer(
        model, plain.load(folder), config, train_dataset=Dataset.from_list(rows), processing_class=tiny.tokenizer()
    )
    loss = trainer.compute_loss(model.train(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    ours = plain.history(result.folder)
    assert ours.losses[1] == pytest.approx(loss.item(), rel=1e-5)
    plain.assert_close(ours.grads[1], {name: weight.grad for name, weight in model.named_parameters()}, 1e-4)


def test_distillation_on_the_students_own_samples(make_recipe, tiny_model, tmp_path):
    teacher, rows = tiny_model("phi", hidden_size=32), [{"prompt": f"Question {number}"} for number in range(4)]
    objective = {
        "name": "distill",
        "teacher": str(teacher),
        "on_policy": True,
        "num_generations": 2,
        "max_completion_length": 5,
    }
    recipe = make_recipe("qwen2", rows, objective=objective, batch={"rows": 2})
    recipe["data"]["eval"] = str(shutil.copyfile(recipe["data"]["train"], tmp_path / "eval.jsonl"))
    steps, pack = [], Policy.pack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Policy, "pack", lambda self, samples: steps.append(samples) or pack(self, samples))
        result = treadle.train(recipe)
    steps = [[{"input_ids": sample.tokens.tolist(), "labels": sample.labels} for sample in step] for step in steps]
    expected = plain_objectives.train(
        plain.load(tiny_model("qwen2")), plain.load(teacher), steps, {"name": "distill", "beta": 1}
    )
    plain.assert_same(plain.history(result.folder), expected)
    assert max(row["sampling/sampling_logp_difference/max"] for row in result.metrics) < 1e-4
    assert (len(steps[0]), result.metrics[-1]["eval/loss"] > 0, "reward" in result.metrics[0]) == (4, True, False)


def test_training_from_random_weights_needs_only_a_config(make_recipe, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bare = shutil.copytree(tiny_model("qwen2"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    runs, text = [], [{"text": "Wool and flax. " * 9}] * 15
    for seed in (0, 0, 1):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        recipe = make_recipe(bare, text, data={"max_length": 50})
        runs.append(treadle.train(recipe, [f"model.init_seed={seed}"]))
    plain.assert_identical(runs[0].folder, runs[1].folder)
    assert runs[0].metrics[-1]["loss"] < runs[0].metrics[0]["loss"] != runs[2].metrics[0]["loss"]
    plain.assert_close(plain.saved(runs[2].folder, 3, "model/"), dict(plain.load(runs[2].model).named_parameters()), 0)
    assert treadle.generate(runs[2].folder, "Wool", max_tokens=3)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"name": "dpo"}, "row 1: the objective needs a column chosen"),
        ({"name": "kto"}, "needs a column label"),
        ({"name": "ipo", "label_smoothing": 0.1}, "no effect with ipo"),
        ({"name": "dpo", "gamma": 1}, r"objective\.gamma: unknown key; objective\.name: dpo does not have it"),
        ({"name": "distill"}, r"objective\.teacher: is required"),
        ({"name": "distill", "teacher": "./nowhere"}, r"objective\.teacher: there is no folder"),
        ({"name": "custom", "path": "json:loads"}, r"not a subclass of treadle\.Objective"),
        ({"name": "custom", "path": f"{EXAMPLES}/focal.py:Focal", "args": {"gama": 1}}, r"objective\.args: .*gama"),
    ],
)
def test_what_cannot_work_is_refused(objective, message, make_recipe):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make_recipe(objective=objective))


def test_a_teacher_must_have_the_students_tokens(make_recipe, tiny_model, tmp_path):
    teacher = shutil.copytree(tiny_model("phi"), tmp_path / "teacher")
    words = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(words))
    with pytest.raises(treadle.InputError, match=r"objective\.teacher: its tokenizer is not the student's: 'a'"):
        treadle.train(make_recipe(objective={"name": "distill", "teacher": str(teacher)}))
    with pytest.raises(treadle.InputError, match=r"objective\.reference: its tokenizer is not the policy's: 'a'"):
        treadle.train(make_recipe(objective={"name": "asft", "reference": str(teacher)}))
    recipe = make_recipe(objective=BY_NAME["custom"] | {"reference": str(tiny_model())}, train={"steps": 1})
    with pytest.raises(treadle.InputError, match=r"objective\.reference: this objective uses no reference"):
        treadle.train(recipe)
    assert treadle.train(recipe, ["objective.reference=null"]).metrics
    wider = tiny_model("phi", hidden_size=32, vocab_size=264)  # the same tokenizer, and a padded head
    assert treadle.train(make_recipe(objective={"name": "asft", "reference": str(wider)}, train={"steps": 1})).metrics


def test_the_docs_show_the_example_as_it_is_and_every_example_is_a_recipe():
    assert (EXAMPLES / "focal.py").read_text() in (EXAMPLES.parents[1] / "docs/objectives.md").read_text()
    names = {treadle.load_recipe(path).objective.name for path in EXAMPLES.parent.rglob("*.yaml")}
    assert names == {*BY_NAME, "grpo", "diffusion"}
