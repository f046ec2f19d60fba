"""The checks of an export that need the trained weights: `weights`, `answers` and `cost`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from treadle.models.stock import Model
from treadle.recipe.adapter_folder import is_adapter
from treadle.runtime.errors import InputError
from treadle.runtime.stages import Begin
from treadle.verification.differences import Check
from treadle.verification.exports.answers import check_answers, compare_answers, report_cost
from treadle.verification.exports.cases import Cases
from treadle.verification.exports.export import Export, Trained
from treadle.verification.exports.programs.program import Answer, Case
from treadle.verification.exports.reference import Rounding, load_reference
from treadle.verification.exports.weights import (
    FLOAT_TYPES,
    TensorError,
    check_weights,
    loaded_errors,
    main_kind,
)


@dataclass(frozen=True)
class Observed:
    """What is kept of a program's work once it has ended."""

    program: str
    rounding: float
    checks: list[Check]  # those that need no trained weights
    answers: dict[Case, Answer]  # to the prompts that it got right
    projections: dict[str, Tensor] | None  # of the weights that stock transformers loaded


def check_against_checkpoint(
    export: Export, trained: Trained, cases: Cases, observed: Observed, shortage: str | None, begin: Begin
) -> Iterator[Check]:
    """Yield the checks that need the trained weights."""
    begin("comparing it with the trained model")
    reference = _reference_of(trained, shortage)
    if isinstance(reference, str):
        yield from (Check(name, "skipped", reference) for name in ("weights", "answers", "cost"))
        return
    errors = _tensor_errors(export, observed, reference)
    weights = check_weights(errors) if errors else Check("weights", "skipped", "a server does not show its weights")
    yield weights

    rounding = _rounding_of(export, observed.rounding, errors)
    positions = compare_answers(reference, observed.answers, trained.encoder.stop_ids, rounding)
    if not positions:
        reason = "the tokens of its answers cannot be told" if observed.answers else "no prompt has treadle's tokens"
        yield from (Check(name, "skipped", reason) for name in ("answers", "cost"))
        return
    answers = check_answers(observed.program, trained, reference, positions)
    yield answers
    if "fail" in (weights.status, answers.status):
        yield Check("cost", "skipped", "the differences are not only those of rounding")
    else:
        yield report_cost(main_kind(errors) or observed.program, cases.rows_from, positions)


def _rounding_of(export: Export, of_program: float, errors: list[TensorError]) -> Rounding:
    """Return the rounding that may explain a difference in the answers."""
    relative: dict[str, float] = defaultdict(lambda: of_program)
    for tensor in errors:
        if tensor.error < math.inf:
            relative[tensor.parameter] = max(relative[tensor.parameter], math.hypot(of_program, tensor.rounding))
    if export.gguf_adapter or is_adapter(export.folder):  # its update is stored apart from the weights
        return Rounding(relative, {})
    rounded = [tensor for tensor in errors if tensor.kind in FLOAT_TYPES and tensor.error > 0]
    return Rounding(relative, {tensor.parameter: FLOAT_TYPES[tensor.kind] for tensor in rounded})


def _reference_of(trained: Trained, shortage: str | None) -> Model | str:
    """Return the trained model, or the reason why it cannot be had."""
    if isinstance(trained.origin, str):
        return trained.origin
    if trained.is_diffusion:
        return "only treadle decodes block diffusion"
    try:
        return shortage or load_reference(trained.origin)
    except InputError as error:
        return str(error)


def _tensor_errors(export: Export, observed: Observed, reference: Model) -> list[TensorError]:
    if export.gguf:
        from treadle.verification.exports.gguf_weights import gguf_errors  # it needs the gguf extra

        return gguf_errors(export.gguf, export.gguf_adapter, reference)
    return loaded_errors(export, observed.projections, reference) if observed.projections else []
