"""Tries a tiny model of every causal type in transformers against the stock model, and writes docs/models.md's tables.

Each type trains for a step on a pack that has a shared prefix, is exported, samples a few tokens, and trains again
under sequence parallelism. Types that are named are tried alone, and the table keeps the others' results.
"""

import argparse
import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections import ChainMap, Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import treadle
from treadle import hub
from treadle.models.network import Network
from treadle.models.probe import probe
from treadle.models.stock import skeleton
from treadle.sampling.engine.build import build_engine
from treadle.sampling.loading import load_model
from treadle.sampling.sampler import Request, complete

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import families
import own_loop
import plain
import ranks
import shortcuts
import tiny
import tiny_any

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADER = "| Training | Sampler | Sequence parallel | Count | `model_type` |\n|---|---|---|---|---|\n"
CPU = torch.device("cpu")
# In the order of the table.
PACKED, ALONE, REFUSED, UNTRIED, FAILED = STATUSES = "Packed", "One at a time", "Refused", "Not tried", "FAILED"


class Outcome(NamedTuple):
    """A type's cells in the table."""

    training: str  # one of `STATUSES`, with its reason after a colon
    sampler: str = ""
    sequence: str = ""

    @property
    def status(self):
        return self.training.partition(":")[0]


def rows():
    """Return rows of uneven length, most of them longer than a tiny model's windows. Three begin alike."""
    # No token comes twice in a sample, where it would tie with itself in a top-k over keys.
    unused = iter(random.Random(0).sample(range(3, tiny.VOCABULARY), 200))

    def tokens(count):
        return list(itertools.islice(unused, count))

    prefix = tokens(21)
    pairs = [(tokens(2), 4), (tokens(9), 34), (prefix, 3), (prefix, 18), (prefix + tokens(2), 9)]
    answered = [(prompt, tokens(length)) for prompt, length in pairs]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in answered]


def load_stock(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return hub.auto_class(config).from_pretrained(folder, **options)


def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def stock_step(folder):
    """Return the loss and the gradients of the stock model, on one row at a time."""
    model = load_stock(folder)
    for name, weight in skeleton(transformers.AutoConfig.from_pretrained(folder), False).named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad)  # loading thaws fixed sinusoidal tables
    targets = sum(label != -100 for row in rows() for label in row["labels"])
    loss = 0
    for row in rows():
        logits = logits_of(model, row["input_ids"])[:-1]
        loss += F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum") / targets
    loss.backward()
    assert loss.isfinite()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_equal(found, loss, grads):
    assert abs(found.losses[0] / loss - 1) <= 1e-5, "the loss differs"
    plain.assert_close(found.grads[0], grads, 1e-4)


def check_training(recipe, loss, grads):
    """Train and export. Return whether samples shared a forward pass, and else the reason."""
    spy = mock.patch.object(Network, "forward", autospec=True, side_effect=Network.forward)
    with contextlib.redirect_stdout(io.StringIO()) as printed, spy as forward:
        result = treadle.train(recipe)
    found = plain.history(result.folder)
    assert_equal(found, loss, grads)
    exported = load_stock(result.model)
    weights = exported.state_dict()
    if exported.config.model_type == "youtu":  # its class zeroes this row on loading
        found.weights["model.embed_tokens.weight"][exported.get_input_embeddings().padding_idx or []] = 0
    plain.assert_close(weights, found.weights, 0)

    if reason := re.search(r"one at a time, since (.*)", printed.getvalue()):
        return f"{ALONE}: {reason[1]}"
    pack = forward.call_args.args[1]  # the last call is the step's; the planner's come before it
    assert len(pack.samples) == len(rows()) and pack.rows == 1, f"a forward pass has {len(pack.samples)} samples"
    return PACKED if pack.layout.paths is not None else f"{PACKED}: without shared prefixes"


@torch.no_grad()
def check_sampler(folder):
    """Sample a few tokens for each of three prompts. Return whether they shared forward passes."""
    loaded = load_model(folder, False, CPU, "fp32")
    engine = build_engine(loaded.model, loaded.attend, torch.float32, slots=3, max_length=40)
    tokens = rows()[1]["input_ids"]
    requests = [Request(tokens[-length:], 4, length, 1) for length in (3, tiny_any.SPAN - 1, 30)]
    passes = []
    loaded.model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(None))
    groups = complete(engine, requests)
    stock = load_stock(folder)
    for request, (completion,) in zip(requests, groups, strict=True):
        for count, (token, found) in enumerate(zip(completion.tokens, completion.log_probs, strict=True)):
            logits = logits_of(stock, [*request.prompt, *completion.tokens[:count]])[-1]
            assert abs(logits.log_softmax(-1)[token] - found) <= 1e-4, "the sampler's log-probabilities differ"
    return "batched" if len(passes) < 3 * 4 else "one at a time"


def check_sequence_parallel(recipe, loss, grads):
    """Take the same step on two ranks. Return whether the model allows that."""
    layout = {"sequence": 2, "reshard_after_forward": True, "reduce_every": "pack"}  # so the planner has no choices
    split = recipe | {"parallel": layout, "output": {"dir": f"{recipe['output']['dir']}-split"}}
    try:
        found = own_loop.train(split, [rows()], processes=2, wrapper=ranks.quietly)
    except treadle.InputError as error:
        if not str(error).startswith("parallel.sequence"):
            raise
        return "refused"
    assert_equal(found, loss, grads)
    return "yes"


def outcome_of(kind, folder, quick=False, two_ranks=True):
    """Try a type in an empty folder, and raise if it differs from the stock model. `quick` only runs `probe`."""
    if kind in tiny_any.IMPOSSIBLE:
        return Outcome(f"{UNTRIED}: {tiny_any.IMPOSSIBLE[kind]}")
    model = tiny_any.build(kind)
    try:
        if quick:
            reason = probe(model.config, False, 64, CPU).unpackable
            return Outcome(f"{ALONE}: {reason}" if reason else PACKED)
        source = tiny.save(model, folder / "model")
        recipe = {
            "model": {"name": str(source)},
            "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", rows())), "workers": 0, "max_length": 48},
            "moe": {"balance_loss": 0},
            "optimizer": plain.ADAM,
            "batch": {"micro_tokens": 512},
            "train": {"precision": "fp32", "device": "cpu", "steps": 1, "recompute": "none"},
            "output": {"dir": str(folder / "run")},
        }
        loss, grads = stock_step(source)
        training = check_training(recipe, loss, grads)
    except treadle.InputError as error:
        message = str(error).removeprefix("model.name: ").replace(str(folder / "model"), "its checkpoint")
        return Outcome(f"{REFUSED}: {re.split(r'[:;]', message)[0]}")
    sampler = check_sampler(source)
    if not training.startswith(PACKED):
        return Outcome(training, sampler, "refused")
    return Outcome(training, sampler, check_sequence_parallel(recipe, loss, grads) if two_ranks else "")


def report(kind, quick):
    """Try a type, print what happened, and return its outcome."""
    detail = ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = outcome_of(kind, Path(folder), quick)
        except Exception:
            outcome = Outcome(FAILED)
            detail = "\n" + traceback.format_exc()
    print(f"{kind:28}{'; '.join(filter(None, outcome))}{detail}", flush=True)
    return outcome


def report_each(kinds, quick):
    """Try these types in turn, and return the outcome of each."""
    try:
        return {kind: report(kind, quick) for kind in kinds}
    finally:
        ranks.kill_idle_ranks()


def table(outcomes):
    """Return the support table, with one row for all the types of an outcome."""
    groups = defaultdict(list)
    for kind, outcome in sorted(outcomes.items()):
        groups[outcome].append(f"`{kind}`")
    ordered = sorted(groups, key=lambda outcome: (STATUSES.index(outcome.status), -len(groups[outcome]), outcome))
    lines = ([*outcome, str(len(groups[outcome])), ", ".join(groups[outcome])] for outcome in ordered)
    return HEADER + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _table_pattern(text):
    """Return a pattern for the table that has the same first line as `text`."""
    return re.compile(re.escape(text.splitlines()[0]) + r"\n(\|.*\n)*")


def documented():
    """Return the outcome of each type in the page's support table."""
    outcomes = {}
    for line in _table_pattern(HEADER).search(PAGE.read_text())[0].splitlines()[2:]:
        *cells, _, kinds = (cell.strip() for cell in line.split("|")[1:-1])
        outcomes |= dict.fromkeys(re.findall(r"`(.+?)`", kinds), Outcome(*cells))
    return outcomes


def write_tables(outcomes):
    page = PAGE.read_text()
    for text in (families.table(), table(outcomes)):
        old = _table_pattern(text).search(page)[0]
        page = page.replace(old, text)
    PAGE.write_text(page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; the default is all")
    parser.add_argument("--quick", action="store_true", help="only probe whether each type packs, and write nothing")
    parser.add_argument("--jobs", type=int, default=1, help="types to try at once")
    parser.add_argument("--tables", action="store_true", help="try nothing, and only write the tables again")
    arguments = parser.parse_args()
    known = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [kind for kind in arguments.types if kind not in known]:
        parser.error(f"transformers has no causal model of type {', '.join(unknown)}")
    kinds = [] if arguments.tables else arguments.types or known

    warnings.simplefilter("ignore")
    os.environ["TRANSFORMERS_VERBOSITY"] = "critical"  # for the ranks
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    shortcuts.install()
    if arguments.jobs == 1:
        outcomes = report_each(kinds, arguments.quick)
    else:
        shares = [kinds[job :: arguments.jobs] for job in range(arguments.jobs)]
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
            outcomes = dict(ChainMap(*pool.map(functools.partial(report_each, quick=arguments.quick), shares)))
    failed = [kind for kind, outcome in outcomes.items() if outcome.status == FAILED]
    if not arguments.quick:
        outcomes = {kind: outcome for kind, outcome in documented().items() if kind in known} | outcomes
        write_tables(outcomes)
    print(dict(Counter(outcome.status for outcome in outcomes.values())))
    return f"These failed: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
