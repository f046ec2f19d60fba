"""Kill a rank or a whole run with SIGKILL, give the same command again, and compare all that it wrote, bit for bit.

The processes are forked from one that has imported torch, which makes a round take seconds.
"""

import argparse
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import transformers

import forked
import plain
import ranks
import tiny

STEPS = 8
# What is on the disk only in the middle of each.
SIGNS = {
    "a save": ["checkpoints/step-*.partial"],
    "an export": ["exports/.treadle-step-*.partial"],
    "the last export": [".treadle-model.partial"],
}
MOMENTS = ["any moment", "a save", "any moment", "an export", "the last export"]
VICTIMS = ["the whole run", "a rank", "a rank, with restarts"]


def write_recipe(folder, name, processes, restarts=0):
    recipe = {
        "model": {"name": str(folder / "source")},
        "data": {"train": str(folder / "rows.jsonl"), "held_out": 3},
        "optimizer": {**plain.ADAM, "schedule": "cosine", "warmup": 2},
        "batch": {"rows": 4},
        "train": {"steps": STEPS, "precision": "fp32", "device": "cpu", "eval_every": 3},
        "parallel": {"processes": processes},
        "output": {"dir": str(folder / name), "save_every": 2, "keep": 1, "export_every_save": True},
        "recovery": {"restarts": restarts},
    }
    (path := folder / f"{name}.yaml").write_text(json.dumps(recipe))
    return path


def to_the_end(command):
    out, errors = command.communicate(300)
    assert command.returncode == 0, out + errors
    return errors


def logged(run):
    try:
        return (run / "metrics.jsonl").read_text().count("\n")
    except FileNotFoundError:
        return 0


def strike(command, run, victim, moment, draw, seconds):
    """Returns when it was and the run's processes, unless it ended first. All are frozen, to be sure of the moment."""
    step, began = draw.randrange(STEPS if moment == "any moment" else STEPS - 1), time.monotonic()
    delay = draw.uniform(0, seconds / (STEPS if step else 2))

    def signs():
        return [path for pattern in SIGNS[moment] for path in run.glob(pattern)]

    while command.returncode is None:
        if logged(run) < step:
            began = time.monotonic()
        elif signs() if moment in SIGNS else time.monotonic() > began + delay:
            everyone = forked.family(command.process)
            forked.send(signal.SIGSTOP, everyone)
            started = everyone[1:] or everyone * ("restarts" not in victim)
            hit = started and (moment not in SIGNS or signs()) and not (run / "model").exists()
            when = f"after {logged(run)} steps"
            if hit:
                forked.send(signal.SIGKILL, everyone if victim == "the whole run" else [draw.choice(started)])
            forked.send(signal.SIGCONT, everyone)
            if hit:
                return when, everyone
        time.sleep(0.001)
    return None


def one_round(folder, name, processes, victim, moment, draw, seconds):
    for attempt in range(20):
        recipe = write_recipe(folder, f"{name}-{attempt}", processes, restarts=int("restarts" in victim))
        command, run = forked.Command("train", recipe), recipe.with_suffix("")
        try:
            if not (struck := strike(command, run, victim, moment, draw, seconds)):
                to_the_end(command)
                continue
            if "restarts" in victim:
                assert "restart 1 of 1" in to_the_end(command)
            else:
                command.communicate(60)
                assert command.returncode != 0
                forked.wait_until_gone(struck[1])
                to_the_end(command := forked.Command("train", recipe))
            return run, struck[0]
        finally:
            command.kill()
    raise AssertionError(f"no run could be caught in {moment}")


def compare(run, unbroken):
    def weights(folder):
        files = [*folder.glob("model/*.safetensors"), *folder.glob("exports/step-*/*.safetensors")]
        return {path.relative_to(folder): path.read_bytes() for path in files}

    assert len(weights(unbroken)) == 1 + STEPS // 2
    assert weights(run) == weights(unbroken), "the exports differ"
    plain.assert_identical(run, unbroken)
    assert not (left := [*run.rglob("*.partial"), *run.rglob("*.damaged")]), left


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    draw, failed = random.Random(options.seed), 0
    kinds = list(itertools.product((1, 2), VICTIMS, MOMENTS))
    draw.shuffle(kinds)
    print(f"seed {options.seed}", flush=True)
    ranks.CONTEXT.set_forkserver_preload(["ranks", "warm", "forked", "plain", "tiny"])
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), {}
        tiny.save(tiny.build("qwen3_moe", num_hidden_layers=2, attention_dropout=0.1), folder / "source")
        tiny.write_rows(folder / "rows.jsonl", tiny.token_rows(13))
        for processes in (1, 2):
            command = forked.Command("train", write_recipe(folder, f"unbroken-{processes}", processes))
            began = time.monotonic()
            to_the_end(command)
            seconds[processes] = time.monotonic() - began
        for number, (processes, victim, moment) in zip(range(1, options.rounds + 1), itertools.cycle(kinds)):
            try:
                run, when = one_round(folder, f"round-{number}", processes, victim, moment, draw, seconds[processes])
                compare(run, folder / f"unbroken-{processes}")
                result = f"{when}: the same bits"
            except AssertionError as error:
                failed, result = failed + 1, f"FAILED: {error}"
            print(f"{number:2}  ranks {processes}  {victim:<22} {moment:<16} {result}", flush=True)
    print(f"{options.rounds - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
