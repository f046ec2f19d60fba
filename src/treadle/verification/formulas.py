"""The checks of one run against oracles: each sample alone, Muon's formula, and stock transformers and PEFT."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.models.lora import adapter_files, merging
from treadle.models.stock import skeleton, towers_of
from treadle.models.weights.storage import read_whole
from treadle.recipe.settings import Recipe
from treadle.runs.export.writer import export_run
from treadle.runs.folder import RunFolder
from treadle.training.build import lone_policy
from treadle.training.inputs.run_data import RunData
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.policy import Policy
from treadle.verification import media, muon, oracle
from treadle.verification.differences import (
    GRADIENT,
    LOSS,
    Check,
    check_limits,
    compared,
    relative_error,
    rounding_of,
    worst_of,
)
from treadle.verification.trial import Trial, tensors_in


def check_formulas(trial: Trial, run: RunFolder, user_data: RunData) -> Iterator[Check]:
    """Yield the checks of the trial's base run. `user_data` is the user's own, for its media."""
    recipe = trial.small.recipe
    inputs = RunInputs.read(recipe)
    inputs = replace(inputs, data=replace(inputs.data, loader=user_data.loader))
    policy = lone_policy(recipe, inputs)
    checks = [_check_packing(policy)]
    if policy.optimizer.muon:
        checks.append(_check_muon(policy, run))
    balance = policy.balance.weight
    picked = media.pick_samples(user_data.train.samples, inputs.model.config.model_type)
    with_media = [_with_a_target(sample) for sample in picked]
    packed = None
    if with_media:
        packed = _log_probs(policy, [Pack.of([[sample] for sample in with_media], batch=policy.packer.batch)])
    del policy  # before the stock model is loaded
    yield from checks
    if packed is not None:
        yield _check_media(recipe, with_media, packed, user_data)
    yield from _check_against_stock(trial, run, balance)


def _with_a_target(sample: Sample) -> Sample:
    """Return the sample or, for a prompt, the prompt with one token to predict after it."""
    if sample.trained:
        return sample
    return replace(Sample.from_labels([*sample.tokens, 0], [0] * len(sample) + [1]), media=sample.media)


def _check_packing(policy: Policy) -> Check:
    first = next(policy.inputs.data.source(policy.recipe).steps(None))
    samples = sorted((sample for sample in first.samples if sample.trained), key=len, reverse=True)
    packs = policy.pack(samples)
    packed = _log_probs(policy, packs)
    alone = _log_probs(policy, [Pack.of([[sample]]) for pack in packs for sample in pack.samples])
    where = "one pack" if len(packs) == 1 else f"{len(packs)} packs"
    what = f"{len(samples)} samples in {where} against each alone"
    return check_limits("packing", what, {"log-probabilities": (relative_error(packed, alone), LOSS)})


def _check_media(recipe: Recipe, samples: list[Sample], packed: Tensor, user_data: RunData) -> Check:
    base = Path(recipe.model.name)
    stock = oracle.load(base, base, recipe.model.trust_remote_code)
    media.avoid_inverted_audio_mask(stock)
    alone = torch.cat([media.stock_log_probs(stock, sample, user_data.encoder.processor) for sample in samples])
    what = f"{len(samples)} rows in one pack against stock transformers on each"
    return check_limits("media", what, {"log-probabilities": (relative_error(packed, alone), LOSS)})


def _check_muon(policy: Policy, run: RunFolder) -> Check:
    """Check step 2 of one weight of each shape, from the saved momentum. Those that QK-clip scales are left out."""
    stepper = policy.optimizer.muon
    settings = policy.recipe.optimizer
    assert stepper and settings.muon
    layers = policy.qk_clip.clip.layers if policy.qk_clip else []
    clipped = {f"{scaling.projection}.weight" for layer in layers for scaling in layer.scalings}
    unclipped = [matrix for matrix in stepper.matrices.values() if matrix.name not in clipped]
    kinds = {(matrix.shape, matrix.blocks): matrix for matrix in unclipped}
    if not kinds:
        return Check("muon", "skipped", "QK-clip scales every weight that gets Muon")
    found = {}
    expected = {}
    rounding = {}
    decay = settings.muon.momentum
    for matrix in kinds.values():
        old_weight, new_weight = _at_both_steps(run, f"model/{matrix.name}")
        old_momentum, momentum = _at_both_steps(run, f"momentum_buffer/{matrix.name}")
        direction = momentum - decay * old_momentum + decay * momentum if settings.muon.nesterov else momentum
        found[matrix.name] = (1 - settings.lr * settings.weight_decay) * old_weight - new_weight
        expected[matrix.name] = settings.lr * muon.update(direction, matrix.blocks, stepper.iteration.rounds)
        rounding[matrix.name] = rounding_of(old_weight)
    what = f"{len(kinds)} kinds of weight against the formula on their singular values, for three rounds"
    return check_limits("muon", what, {"update": (worst_of(found, expected, rounding)[0], GRADIENT)})


def _check_against_stock(trial: Trial, run: RunFolder, balance: float) -> Iterator[Check]:
    """Check step 2, from the export of step 1: by then both halves of an adapter have gradients."""
    small = trial.small
    recipe = small.recipe
    rows = small.steps[1]
    base = Path(recipe.model.name)
    trust = recipe.model.trust_remote_code
    model = oracle.load(export_run(run.path, trial.folder / "export", 1, False, "fp32").path, base, trust)
    for tower in towers_of(model).values():
        tower.requires_grad_(False)  # as in the miniature's run. Gemma 3n's embed some tokens of any row
    expected = small.oracle.second_step(model, recipe, small.steps, run, balance)
    saved = tensors_in(run.open(1), "model/")
    adapters = {name: name for name in saved if "_lora_" in name}
    peft_names = adapter_files.peft_names(skeleton(model.config, trust), adapters)

    def as_peft(ours: dict[str, Tensor]) -> dict[str, Tensor]:
        """Lay out the experts' adapters in PEFT's way."""
        tensors = {name: tensor for name, tensor in ours.items() if name not in peft_names.values()}
        for key, name in peft_names.items():
            tensors[key.removeprefix(adapter_files.PEFT)] = adapter_files.to_peft(name, ours[name])
        return tensors

    found = trial.second_step(run)
    differences = compared(replace(found, grads=as_peft(found.grads)), expected)
    yield check_limits("parity", "; ".join([*small.notes, "against stock transformers"]), differences)
    if recipe.optimizer.qk_clip:
        yield _check_qk_clip(muon.max_logits(model, rows), run, recipe.optimizer.qk_clip)

    towers = tuple(f"{name}." for name in towers_of(model))  # they are frozen here, and so not saved
    saved = as_peft(saved)
    loaded = {name: weight for name, weight in oracle.trained_weights(model).items() if not name.startswith(towers)}
    worst, _ = worst_of({name: saved[name] for name in loaded if name in saved}, loaded)
    what = f"{len(loaded)} tensors as stock code loads them, against the checkpoint"
    yield check_limits("export", what, {"weights": (worst, 0)})
    if not recipe.lora:
        yield Check("merge", "skipped", "the recipe has no lora")
    elif reason := merging.unmergeable_reason(skeleton(model.config, trust), loaded):
        yield Check("merge", "skipped", reason)
    else:
        merged = oracle.load(export_run(run.path, trial.folder / "merged", 1, True, "fp32").path, base, trust)
        worst, _ = worst_of({"": oracle.logits(merged, rows[0])}, {"": oracle.logits(model, rows[0])})
        yield check_limits("merge", "the merged model against the adapter model", {"logits": (worst, LOSS)})


def _check_qk_clip(peaks: Tensor, run: RunFolder, threshold: float) -> Check:
    """Compare the maxima that step 2 logged with `peaks`, each head's under stock attention."""
    first, second = run.metrics()
    differences = {
        "largest logit": (abs((second["qk/max_logit"] or 0) / peaks.max().item() - 1), GRADIENT),
        "mean": (abs((second["qk/mean_max_logit"] or 0) / peaks.mean().item() - 1), GRADIENT),
    }
    what = f"{first['qk/clipped_heads']} of {len(peaks)} heads clipped at {threshold:.3g} in step 1"
    return check_limits("qk_clip", f"{what}; step 2 against stock attention", differences)


def _log_probs(policy: Policy, packs: list[Pack]) -> Tensor:
    found: list[Tensor] = []
    policy.scorer.visit(packs, lambda pack, head: found.append(head.scores().log_probs.cpu()), reference=False)
    return torch.cat(found)


def _at_both_steps(run: RunFolder, name: str) -> list[Tensor]:
    """Read a tensor from the checkpoints of steps 1 and 2, in float64."""
    tensors = []
    for step in (1, 2):
        checkpoint = run.open(step)
        assert checkpoint is not None
        tensors.append(read_whole(checkpoint.tensors[name]).double())
    return tensors
