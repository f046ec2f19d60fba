"""Runs of a miniature, and how they are compared."""

import contextlib
import io
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.data.noise import Draw
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.lora import adapter_files
from treadle.models.stock import skeleton, towers_of
from treadle.models.weights.storage import read_whole
from treadle.recipe.sections.objectives import DiffusionSettings
from treadle.recipe.settings import Recipe
from treadle.runs.checkpoint import Checkpoint
from treadle.runs.export.writer import export_run
from treadle.runs.folder import RunFolder
from treadle.runtime.errors import InputError, TreadleError
from treadle.training.build import lone_policy
from treadle.training.inputs.run_data import RunData
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.policy import Policy
from treadle.training.start import start
from treadle.verification import media, muon, oracle
from treadle.verification.differences import GRADIENT, LOSS, Check, compared, judged, rounding_of, worst_of
from treadle.verification.miniature import Miniature
from treadle.verification.oracle import StepResult


@dataclass(frozen=True)
class Trial:
    small: Miniature
    folder: Path
    compares_loss: bool = True

    def train(self, name: str, **changes: dict[str, Any]) -> RunFolder:
        settings = self.small.recipe.model_dump()
        for section, values in {**changes, "output": {"dir": str(self.folder / name)}}.items():
            settings[section] |= values
        with _silence():
            start(Recipe.model_validate(settings))
        return RunFolder(self.folder / name)

    def same_run(self, name: str, what: str, base: RunFolder, **changes: dict[str, Any]) -> Check:
        try:
            run = self.train(name, **changes)
        except TreadleError as error:
            if isinstance(error, InputError) and not name.endswith("resume"):
                raise
            return Check(name, "fail", f"{what}: {error}")
        differences = compared(self._outcome(run), self._outcome(base))
        if not self.compares_loss:
            del differences["loss"]
        before = _tensors(base.open(1), "model/")
        found, expected = (
            {n: w - before[n] for n, w in _tensors(folder.open(2), "model/").items()} for folder in (run, base)
        )
        rounding = {name: rounding_of(weight) for name, weight in before.items()}
        differences["update"] = worst_of(found, expected, rounding)[0], GRADIENT
        return judged(name, what, differences)

    def resumed(self, name: str, how: str, saved: RunFolder, base: RunFolder) -> Check:
        shutil.copytree(saved.path, self.folder / name, ignore=shutil.ignore_patterns("step-2", "model", "exports"))
        return self.same_run(name, f"{how}, against the unbroken run", base)

    def draws(self, step: int) -> list[Draw]:
        """The noise of a step, counted from 0."""
        data = RunData.read(self.small.recipe)
        size = len(self.small.steps[0])
        assert data.noise
        rows = list(enumerate(data.train.samples))[step * size :][:size]
        return [draw for index, sample in rows for draw in data.noise.draws(sample, 0, index)]

    def clipping_some_heads(self) -> "Trial":
        """The same trial with QK-clip's threshold at the mean of the heads' maxima, where it has work to do."""
        recipe = self.small.recipe
        mean = self.train("pilot", train={"steps": 1}).metrics()[0]["qk/mean_max_logit"]
        optimizer = recipe.optimizer.model_copy(update={"qk_clip": max(mean or 0, 1e-3)})
        return replace(self, small=replace(self.small, recipe=recipe.model_copy(update={"optimizer": optimizer})))

    def against_formulas(self, run: RunFolder, own: RunData) -> Iterator[Check]:
        """`own` is the user's, for its media."""
        recipe = self.small.recipe
        inputs = RunInputs.read(recipe)
        inputs = replace(inputs, data=replace(inputs.data, loader=own.loader))
        policy = lone_policy(recipe, inputs)
        checks = [self._packing(policy, inputs), *([self._muon(policy, run)] if policy.optimizer.muon else ())]
        balance = policy.balance.weight
        seen = [
            s if s.trained else replace(Sample.from_labels([*s.tokens, 0], [0] * len(s) + [1]), media=s.media)
            for s in media.chosen(own.train.samples)
        ]
        packed = (
            _log_probs(policy, [Pack.of([[sample] for sample in seen], batch=policy.packer.batch)]) if seen else None
        )
        del policy  # before the stock model is loaded
        yield from checks
        if packed is not None:
            stock = oracle.load(Path(recipe.model.name), Path(recipe.model.name), recipe.model.trust_remote_code)
            alone = torch.cat([media.stock_log_probs(stock, sample, own.encoder.processor) for sample in seen])
            difference = {"log-probabilities": (((packed - alone).norm() / alone.norm()).item(), LOSS)}
            del stock
            yield judged("media", f"{len(seen)} rows in one pack against stock transformers on each", difference)
        yield from self._against_stock(run, balance)

    def _packing(self, policy: Policy, inputs: RunInputs) -> Check:
        first = next(inputs.data.source(self.small.recipe).steps(None))
        samples = sorted(filter(lambda sample: sample.trained, first.samples), key=len, reverse=True)
        packs = policy.pack(samples)
        packed = _log_probs(policy, packs)
        alone = _log_probs(policy, [Pack.of([[sample]]) for pack in packs for sample in pack.samples])
        difference = {"log-probabilities": (((packed - alone).norm() / alone.norm()).item(), LOSS)}
        what = f"{len(samples)} samples in {len(packs)} packs against each alone"
        return judged("packing", what.replace(" 1 packs", " one pack"), difference)

    def _muon(self, policy: Policy, run: RunFolder) -> Check:
        """Step 2 of one weight of each shape, from the saved momentum. QK-clip's weights have more done to them."""
        stepper = policy.optimizer.muon
        settings = self.small.recipe.optimizer
        assert stepper and settings.muon
        layers = policy.qk_clip.clip.layers if policy.qk_clip else []
        clipped = {f"{scaling.projection}.weight" for layer in layers for scaling in layer.scalings}
        kinds = {(m.shape, m.blocks): m for m in stepper.matrices.values() if m.name not in clipped}
        found = {}
        expected = {}
        rounding = {}
        decay = settings.muon.momentum
        for matrix in kinds.values():
            (old, new), (before, after) = (
                [_tensor(run.open(step), f"{kind}/{matrix.name}").double() for step in (1, 2)]
                for kind in ("model", "momentum_buffer")
            )
            direction = after - decay * before + decay * after if settings.muon.nesterov else after
            found[matrix.name] = (1 - settings.lr * settings.weight_decay) * old - new
            expected[matrix.name] = settings.lr * muon.update(direction, matrix.blocks, stepper.iteration.rounds)
            rounding[matrix.name] = rounding_of(old)
        if not kinds:
            return Check("muon", "skipped", "QK-clip scales every weight that gets Muon")
        what = f"{len(kinds)} kinds of weight against the formula on their singular values, for three rounds"
        return judged("muon", what, {"update": (worst_of(found, expected, rounding)[0], GRADIENT)})

    def _against_stock(self, run: RunFolder, balance: float) -> Iterator[Check]:
        """Step 2, from the export of step 1: by then both halves of an adapter have gradients."""
        recipe = self.small.recipe
        (first, second) = self.small.steps
        base = Path(recipe.model.name)
        trust = recipe.model.trust_remote_code
        model = oracle.load(export_run(run.path, self.folder / "export", 1, False, "fp32").path, base, trust)
        shares = None
        if balance:
            counted = (model, second) if recipe.moe.counts == "exact" else (oracle.load(base, base, trust), first)
            shares = oracle.expert_shares(*counted)
        if isinstance(recipe.objective, DiffusionSettings):
            expected = oracle.diffusion_step(model, self.draws(1), recipe.objective, run.tokenizer)
        else:
            expected = oracle.step(model, second, balance, shares)
        saved = _tensors(run.open(1), "model/")
        spelt = {
            key.removeprefix(adapter_files.PEFT): name
            for key, name in adapter_files.peft_names(
                skeleton(model.config, trust), {n: n for n in saved if "_lora_" in n}
            ).items()
        }

        def as_peft(ours: dict[str, Tensor]) -> dict[str, Tensor]:
            """It lays out the experts' adapters in its own way."""
            stacked = {key: adapter_files.to_peft(name, ours[name]) for key, name in spelt.items()}
            return {name: tensor for name, tensor in ours.items() if name not in spelt.values()} | stacked

        found = self._outcome(run)
        differences = compared(replace(found, grads=as_peft(found.grads)), expected)
        yield judged("parity", "; ".join([*self.small.notes, "against stock transformers"]), differences)
        if threshold := recipe.optimizer.qk_clip:
            peaks = muon.max_logits(model, second)
            (earlier, row) = run.metrics()
            pairs = {"largest logit": ("max_logit", peaks.max()), "mean": ("mean_max_logit", peaks.mean())}
            differences = {
                label: (abs((row[f"qk/{key}"] or 0) / value.item() - 1), GRADIENT)
                for label, (key, value) in pairs.items()
            }
            what = f"{earlier['qk/clipped_heads']} of {len(peaks)} heads clipped at {threshold:.3g} in step 1"
            yield judged("qk_clip", f"{what}; step 2 against stock attention", differences)

        towers = tuple(f"{name}." for name in towers_of(model))  # they are frozen here, and so not saved
        saved = as_peft(saved)
        loaded = {n: w for n, w in oracle.trained_weights(model).items() if not n.startswith(towers)}
        worst, _ = worst_of({name: saved[name] for name in loaded if name in saved}, loaded)
        yield judged(
            "export", f"{len(loaded)} tensors as stock code loads them, against the checkpoint", {"weights": (worst, 0)}
        )
        if recipe.lora:
            merged = oracle.load(export_run(run.path, self.folder / "merged", 1, True, "fp32").path, base, trust)
            worst, _ = worst_of({"": oracle.logits(merged, second[0])}, {"": oracle.logits(model, second[0])})
            yield judged("merge", "the merged model against the adapter model", {"logits": (worst, LOSS)})
        else:
            yield Check("merge", "skipped", "the recipe has no lora")

    def _outcome(self, run: RunFolder) -> StepResult:
        """Step 2 of a run. Its gradient is what that step added to the momentum, with the clipping undone."""
        settings = self.small.recipe.optimizer
        row = run.metrics()[1]
        norm = row["grad_norm"] or float("nan")
        grads: dict[str, Tensor] = {}
        scale = max(1, (norm + 1e-6) / settings.clip if settings.clip else 1)
        moments = [("exp_avg/", settings.betas[0], 1 - settings.betas[0])]
        moments += [("momentum_buffer/", settings.muon.momentum, 1)] if settings.muon else []
        for prefix, kept, added in moments:
            before, after = (_tensors(run.open(step), prefix) for step in (1, 2))
            grads |= {name: moment.sub_(before[name], alpha=kept).mul_(scale / added) for name, moment in after.items()}
        return StepResult(float("nan") if row["loss"] is None else row["loss"], norm, grads)


def _log_probs(policy: Policy, packs: list[Pack]) -> Tensor:
    found: list[Tensor] = []
    policy.scorer.visit(packs, lambda pack, head: found.append(head.scores().log_probs.cpu()), reference=False)
    return torch.cat(found)


def _tensors(checkpoint: Checkpoint | None, prefix: str) -> dict[str, Tensor]:
    assert checkpoint is not None
    tensors = checkpoint.tensors.items()
    return {name.removeprefix(prefix): read_whole(pieces) for name, pieces in tensors if name.startswith(prefix)}


def _tensor(checkpoint: Checkpoint | None, name: str) -> Tensor:
    assert checkpoint is not None
    return read_whole(checkpoint.tensors[name])


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The trial runs' progress, from this process and from the ranks that it starts."""
    sys.stdout.flush()
    kept = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)
