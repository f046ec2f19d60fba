"""Expert iteration: sample answers, keep the right ones, train on those, and go round again.

    python examples/expert_iteration/train.py
    torchrun --standalone --nproc-per-node 2 examples/expert_iteration/train.py

Arguments override the recipe, as in `optimizer.lr=1e-4`. The same command again resumes.
"""

import random
import re
import sys

import treadle

RECIPE = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"system": "Be brief.", "max_length": 128},
    "lora": {"rank": 16},
    "optimizer": {"lr": 5e-4},
    "output": {"dir": "runs/expert-iteration"},
}
ROUNDS = 8
QUESTIONS = 12  # in a round
ATTEMPTS = 8  # at each question
COLOURS = ["red", "blue", "green", "white", "black", "grey", "pink", "brown"]


def make_questions(count, seed):
    """Return (question, number) pairs. The seed makes them the same on every rank."""
    rng = random.Random(seed)
    questions = []
    for _ in range(count):
        stock = dict(zip(rng.sample(COLOURS, 3), rng.sample(range(2, 100), 3), strict=True))
        listed = ", ".join(f"{number} {colour}" for colour, number in stock.items())
        asked = rng.choice(list(stock))
        questions.append((f"A shop has {listed} socks. How many are {asked}?", stock[asked]))
    return questions


def right_answers(trainer, questions, temperature):
    """Answer each question, and return as rows the whole answers whose only number is the right one."""
    answers = trainer.sample([question for question, _ in questions], max_tokens=12, temperature=temperature)
    return [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for (question, number), answer in zip(questions, answers, strict=True)
        if not answer.truncated and re.findall(r"\d+", answer) == [str(number)]
    ]


def report(trainer, text):
    if trainer.rank == 0:
        print(text, flush=True)


def report_accuracy(trainer):
    held_out = make_questions(64, seed="held out")
    report(trainer, f"held out: {len(right_answers(trainer, held_out, temperature=0))} of {len(held_out)} right")


def main():
    with treadle.Trainer(RECIPE, sys.argv[1:]) as trainer:
        report_accuracy(trainer)
        for _ in range(trainer.step, ROUNDS):
            rows = right_answers(trainer, make_questions(QUESTIONS, seed=trainer.step) * ATTEMPTS, temperature=1)
            report(trainer, f"step {trainer.step + 1}: {len(rows)} of {QUESTIONS * ATTEMPTS} samples are right")
            if rows:  # or else the next round asks the same questions again
                trainer.forward_backward(rows)
                trainer.optim_step()
                trainer.save()
        report_accuracy(trainer)


if __name__ == "__main__":
    main()
