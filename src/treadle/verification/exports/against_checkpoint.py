"""The checks of an export that need the trained weights: `weights`, `answers` and `cost`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from treadle.recipe.adapter_folder import is_adapter
from treadle.runs.export.exportable import Exportable
from treadle.runtime.errors import InputError
from treadle.runtime.stages import Begin
from treadle.verification.differences import Check
from treadle.verification.exports.answers import check_answers, compare_answers, report_cost
from treadle.verification.exports.cases import Cases
from treadle.verification.exports.export import Export, Trained
from treadle.verification.exports.programs.program import Answer, Case
from treadle.verification.exports.reference import Rounding, WeightReader, load_reference
from treadle.verification.exports.weights import (
    FLOAT_TYPES,
    NF4_ROUNDING,
    TensorError,
    check_weights,
    is_on_unquantised_base,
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
    at_url: bool = False  # the user started it, perhaps on other files than the export's


def check_against_checkpoint(
    export: Export, trained: Trained, cases: Cases, observed: Observed, shortage: str | None, begin: Begin
) -> Iterator[Check]:
    """Yield the checks that need the trained weights."""
    begin("comparing it with the trained model")
    origin = "only treadle decodes block diffusion" if trained.is_diffusion else trained.origin
    if isinstance(origin, str):
        yield from _skipped(origin, "weights", "answers", "cost")
        return
    try:
        errors = _tensor_errors(export, observed, origin, shortage)
        reference = None if shortage else load_reference(origin)
    except InputError as error:
        yield from _skipped(str(error), "weights", "answers", "cost")
        return
    unseen = shortage or "a server does not show its weights"
    weights = check_weights(errors) if errors else Check("weights", "skipped", unseen)
    if errors and observed.at_url:
        weights = replace(weights, detail=f"in the file on disk, {weights.detail}")
    yield weights
    if reference is None:
        yield from _skipped(unseen, "answers", "cost")
        return

    rounding = _rounding_of(export, observed.rounding, errors)
    positions = compare_answers(reference, observed.answers, trained.encoder.stop_ids, rounding)
    if not positions:
        reason = "the tokens of its answers cannot be told" if observed.answers else "no prompt has treadle's tokens"
        yield from _skipped(reason, "answers", "cost")
        return
    answers = check_answers(observed.program, trained, reference, positions)
    if answers.status == "fail" and observed.at_url and export.gguf_adapter:
        answers = replace(
            answers, detail=f"{answers.detail}. Check that the server has --lora {export.gguf_adapter.name}"
        )
    yield answers
    if "fail" in (weights.status, answers.status):
        yield Check("cost", "skipped", "the differences are not only those of rounding")
    else:
        base = ", on a base that is not in NF4," if is_on_unquantised_base(export) else ""
        what = observed.program if observed.at_url else main_kind(errors) + base
        yield report_cost(what, cases.rows_from, positions)


def _skipped(reason: str, *names: str) -> list[Check]:
    return [Check(name, "skipped", reason) for name in names]


def _rounding_of(export: Export, of_program: float, errors: list[TensorError]) -> Rounding:
    """Return the rounding that may explain a difference in the answers."""
    least = NF4_ROUNDING if is_on_unquantised_base(export) else of_program
    relative: dict[str, float] = defaultdict(lambda: least)
    for tensor in errors:
        if tensor.error < math.inf:
            relative[tensor.parameter] = max(relative[tensor.parameter], math.hypot(of_program, tensor.rounding))
    if export.gguf_adapter or is_adapter(export.folder):  # its update is stored apart from the weights
        return Rounding(relative, {})
    rounded = [tensor for tensor in errors if tensor.kind in FLOAT_TYPES and tensor.error > 0]
    return Rounding(relative, {tensor.parameter: FLOAT_TYPES[tensor.kind] for tensor in rounded})


def _tensor_errors(export: Export, observed: Observed, origin: Exportable, shortage: str | None) -> list[TensorError]:
    """Return the error of each of the export's tensors, or none if they cannot be read."""
    if shortage and origin.source.pieces is None:  # transformers rearranges its tensors, so it is read whole
        return []
    if export.gguf:
        from treadle.verification.exports.gguf_weights import gguf_errors  # it needs the gguf extra

        return gguf_errors(export.gguf, export.gguf_adapter, WeightReader(origin))
    return loaded_errors(export, observed.projections, WeightReader(origin)) if observed.projections else []
