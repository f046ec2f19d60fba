"""`Trainer.sample` against stock transformers' `generate`."""

import pytest
import torch
from peft import PeftModel

import plain
import plain_diffusion
import plain_media
import ranks
import tiny
import tiny_media
import treadle
from treadle.sampling.engine.scheduler import Engine

pytestmark = pytest.mark.llama_layers(2)

ROWS = [tiny_media.row(f"Name fibre {number}.", fibre) for number, fibre in enumerate(["Flax.", "Wool.", "Hemp."])]
QUESTIONS = ["Name fibre 0.", "Hi", "What is the weather like?"]


@pytest.fixture
def recipe_for(tiny_model, tmp_path):
    def make(family="llama", folder="run", **sections):
        return {
            "model": {"name": str(tiny_model(family))},
            "optimizer": {"lr": 0.01},
            "train": {"precision": "fp32", "device": "cpu"},
            "output": {"dir": str(tmp_path / folder)},
            **sections,
        }

    return make


@pytest.fixture
def prompts_seen(monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen = []
    submit = Engine.submit

    def recording(engine, request):
        seen.append(tiny.tokenizer().decode(request.prompt))
        return submit(engine, request)

    monkeypatch.setattr(Engine, "submit", recording)
    return seen


def on_ranks(count, name, *arguments):
    if count == 1:
        return [globals()[name](*arguments)]
    return ranks.run(count, ranks.call, __file__, name, *arguments, reuse=True)


def chatml(*messages):
    return tiny.tokenizer().apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)


def user(text):
    return {"role": "user", "content": text}


def stock_answer(model, question):
    inputs = tiny.tokenizer()(chatml(user(question)), return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    return tiny.tokenizer().decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def answers_around_an_update(recipe, out):
    with treadle.Trainer(recipe) as trainer:
        before = trainer.sample(QUESTIONS, max_tokens=12, temperature=0)
        trainer.forward_backward(ROWS)
        trainer.optim_step()
        after = trainer.sample(QUESTIONS, max_tokens=12, temperature=0)
        trainer.export(out)
    return before, after


@pytest.mark.parametrize(
    ("layout", "lora"),
    [({}, False), ({}, True), ({"shard": 2}, False), ({"tensor": 2}, True), ({"pipeline": 2}, False)],
    ids=str,
)
def test_greedy_answers_are_the_stock_models_before_and_after_an_update(layout, lora, recipe_for, tiny_model, tmp_path):
    recipe = recipe_for(parallel=layout, **({"lora": {"rank": 4}} if lora else {}))
    results = on_ranks(2 if layout else 1, "answers_around_an_update", recipe, tmp_path / "out")
    base = plain.load(tiny_model())
    before = [stock_answer(base, question) for question in QUESTIONS]
    trained = PeftModel.from_pretrained(base, tmp_path / "out") if lora else plain.load(tmp_path / "out")
    after = [stock_answer(trained, question) for question in QUESTIONS]
    assert results == [(before, after)] * len(results)
    assert before != after


def draws_of_each_step(recipe, steps):
    draws = []
    with treadle.Trainer(recipe) as trainer:
        trainer.sample(["A baseline, which a resumed script asks again."], max_tokens=2)
        while trainer.step < steps:
            draws.append(trainer.sample(["Hi", "Hi"], max_tokens=12) + trainer.sample(["Hi"], max_tokens=12))
            trainer.forward_backward(ROWS)
            trainer.optim_step(lr=0)
            trainer.save()
    return draws


def test_every_draw_differs_and_a_resumed_loop_repeats_them_on_other_ranks(recipe_for):
    first, second = draws_of_each_step(recipe_for(folder="unbroken"), 2)
    assert len({*first, *second}) == 6
    assert draws_of_each_step(recipe_for(), 1) == [first]
    assert on_ranks(2, "draws_of_each_step", recipe_for(), 2) == [[second]] * 2
    reseeded = recipe_for(folder="reseeded")
    reseeded["train"]["seed"] = 1
    assert draws_of_each_step(reseeded, 1) != [first]


def test_a_seed_repeats_the_draws_and_the_filters_apply(recipe_for):
    with treadle.Trainer(recipe_for()) as trainer:
        state = torch.get_rng_state()
        first, again, other = (trainer.sample(["Hi", "Hi"], max_tokens=12, seed=seed) for seed in (0, 0, 1))
        assert (first, len({*first, *other})) == (again, 4)
        greedy = trainer.sample(["Hi"], max_tokens=12, temperature=0)
        assert (
            trainer.sample(["Hi"], max_tokens=12, top_k=1) == trainer.sample(["Hi"], max_tokens=12, top_p=0) == greedy
        )
        assert trainer.sample([]) == []
        assert torch.equal(torch.get_rng_state(), state)


def test_prompts_of_any_format_are_rendered_as_in_training(recipe_for, prompts_seen):
    prompts = [
        "Hi",
        [user("Hi")],
        {"prompt": [user("Hi")]},
        tiny_media.row("Hi", "An answer, which is left out."),
        {"instruction": "Hi"},
        {"prompt": "Once upon"},
    ]
    with treadle.Trainer(recipe_for("qwen2", data={"system": "Be brief."})) as trainer:
        assert len(trainer.sample(prompts, max_tokens=1)) == 6
    assert prompts_seen == [chatml({"role": "system", "content": "Be brief."}, user("Hi"))] * 5 + ["Once upon"]

    prompts_seen.clear()
    with treadle.Trainer(recipe_for("qwen2", data={"columns": {"user": "ticket", "assistant": "triage"}})) as trainer:
        trainer.sample([{"ticket": "Hi"}, {"ticket": "Hi", "triage": "Later."}, "Hi"], max_tokens=1)
    assert prompts_seen == [chatml(user("Hi"))] * 3


def test_a_prompt_may_hold_an_image(recipe_for, tiny_model, media):
    folder = tiny_model("idefics3")
    rows = [tiny_media.row("<image>What?", images=[name]) for name in ("wide.png", "other.png")]
    with treadle.Trainer(recipe_for("idefics3", data={"workers": 0}, media={"dir": str(media)})) as trainer:
        answers = trainer.sample(rows, max_tokens=8, temperature=0)
        tokenizer = trainer.policy.inputs.data.encoder.tokenizer
    for row, answer in zip(rows, answers, strict=True):
        inputs = plain_media.encoded(folder, row, prompt=True)
        inputs.pop("labels", None)
        output = plain.load(folder).generate(**inputs, max_new_tokens=8, do_sample=False)
        assert answer == tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answers[0] != answers[1]


def test_a_diffusion_model_answers_block_by_block(recipe_for, llada2):
    recipe = recipe_for(objective={"name": "diffusion", "block_size": 4, "shift": False}, model={"name": str(llada2)})
    with treadle.Trainer(recipe) as trainer:
        (answer,) = trainer.sample(["Hi"], max_tokens=10, temperature=0)
    ids = tiny.tokenizer().encode(chatml(user("Hi")))
    expected, _ = plain_diffusion.decode(plain_diffusion.load_llada2(llada2), ids, 10, 4, False, 0.95, 4, [2])
    assert answer == tiny.tokenizer().decode(expected, skip_special_tokens=True)


def test_bad_arguments_are_named(recipe_for):
    cases = [
        ("Hi", {}, "prompts: give a list"),
        ({"prompt": "Hi"}, {}, "prompts: give a list"),
        ([user("Hi")], {}, r"prompts: these are messages.*\[messages\]"),
        (["Hi", 7], {}, "prompts, row 2: a prompt is a string"),
        (["Hi", []], {}, "prompts, row 2: "),
        ([[{"role": "assistant", "content": "Hi"}]], {}, "prompts, row 1: it has only the assistant's turns"),
        ([{"colour": "red"}], {}, "prompts, row 1: the rows have no column named prompt"),
        (["Hi" * 99], {}, r"prompts, row 1: its \d+ tokens leave no room"),
        (["Hi"], {"max_tokens": 0}, "max_tokens: "),
        (["Hi"], {"max_tokens": 2.5}, "max_tokens: "),
        (["Hi"], {"temperature": -1}, "temperature: "),
        (["Hi"], {"temperature": float("nan")}, "temperature: "),
        (["Hi"], {"top_k": True}, "top_k: "),
        (["Hi"], {"top_p": 1.5}, "top_p: "),
        (["Hi"], {"seed": "one"}, "seed: "),
    ]
    with treadle.Trainer(recipe_for(data={"max_length": 64})) as trainer:
        for prompts, options, message in cases:
            with pytest.raises(treadle.InputError, match=f"^{message}"):
                trainer.sample(prompts, **options)
    with pytest.raises(treadle.InputError, match="closed"):
        trainer.sample(["Hi"])


def sample_own_share(recipe):
    with treadle.Trainer(recipe) as trainer:
        return trainer.sample([QUESTIONS[trainer.rank]])


def test_ranks_with_different_prompts_are_refused(recipe_for):
    errors = on_ranks(2, "sample_own_share", recipe_for())
    assert [str(error).startswith("prompts: the ranks were given different ones") for error in errors] == [True] * 2
