"""Checks an export in a program: its prompt tokens, stop tokens, weights and greedy answers."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import transformers
from torch import Tensor

from treadle.models.stock import Model
from treadle.objectives.objective import HEAD_FILE
from treadle.recipe.adapter_folder import is_adapter
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.stages import Begin, telling_if_slow
from treadle.verification.differences import Check
from treadle.verification.exports.answers import check_answers, compare_answers, report_cost
from treadle.verification.exports.cases import ANSWER_TOKENS, Cases, cases_of
from treadle.verification.exports.export import Export, Trained, open_export, open_trained
from treadle.verification.exports.programs.choice import LocalProgram, RemoteProgram
from treadle.verification.exports.programs.connection import ProgramFailed, Refused
from treadle.verification.exports.programs.program import Answer, Case, Program, SeenPrompt
from treadle.verification.exports.programs.stock import StockTransformers
from treadle.verification.exports.prompt_tokens import check_prompts, check_tools, is_same
from treadle.verification.exports.reference import Rounding, load_reference, memory_shortage
from treadle.verification.exports.stop_tokens import check_stops
from treadle.verification.exports.weights import (
    FLOAT_TYPES,
    TensorError,
    check_weights,
    loaded_errors,
    main_kind,
    projections_of,
)

ROWS = 6
SPARE_CONTEXT = 256  # tokens, for a program whose template makes a prompt longer than treadle's


@dataclass(frozen=True)
class Observed:
    """What is kept of a program's work once it has ended."""

    program: str
    rounding: float
    checks: list[Check]  # those that need no trained weights
    answers: dict[Case, Answer]  # to the prompts that it got right
    projections: dict[str, Tensor] | None  # of the weights that stock transformers loaded


def check_export(
    export: Path,
    program: str | None = None,
    url: str | None = None,
    run: Path | None = None,
    data: Path | None = None,
    rows: int = ROWS,
    served_name: str | None = None,
    trust_remote_code: bool = False,
) -> Iterator[Check]:
    """Yield each check of `treadle verify EXPORT`. The program and the trained model are never in memory together."""
    _check_options(program, url, served_name, rows)
    with (
        telling_if_slow("reading the export and its run") as begin,
        _quiet_transformers(),
        open_export(export, trust_remote_code) as files,
    ):
        if files.gguf:
            require("gguf", "Checking a GGUF export")
        launcher = RemoteProgram.at(url, served_name) if url else LocalProgram.of(files, program)
        with open_trained(files, run) as trained:
            begin("reading the prompts")
            cases = cases_of(files, trained, data, rows)
            context = max((len(case.ids) for case in cases.all), default=0) + ANSWER_TOKENS + SPARE_CONTEXT
            shortage = memory_shortage(trained.source)
            runs_model = not shortage and not trained.is_diffusion
            begin(f"waiting for {launcher.name} to load the model")
            try:
                with launcher.running(files, trained.encoder, context, runs_model) as running:
                    begin(f"sending {len(cases.all)} prompts to {running.name}")
                    observed = _observe(running, trained, cases)
            except ProgramFailed as error:
                yield Check("program", "fail", str(error))
                return
            del running
            gc.collect()
            yield from observed.checks
            yield from _check_against_reference(files, trained, cases, observed, shortage, begin)
            yield from _not_checked(files, trained)


def _check_options(program: str | None, url: str | None, served_name: str | None, rows: int) -> None:
    if program and url is not None:
        raise InputError("--in starts a program and --url asks one that is running; give only one of them")
    if url == "":
        raise InputError("--url is empty")
    if served_name and not url:
        raise InputError("--served-name names a model at --url; give that too")
    if rows < 0:
        raise InputError(f"--rows: {rows} is not a number of rows; 0 leaves only the built-in probes")


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Keep transformers' progress bars and its advice on generation settings out of the table."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _observe(program: Program, trained: Trained, cases: Cases) -> Observed:
    """Send each prompt, and have those that arrive as treadle's tokens answered."""
    seen: dict[Case, SeenPrompt | Refused] = {}
    answers = {}
    try:
        for case in cases.all:
            try:
                seen[case] = prompt = program.read(case)
            except Refused as refusal:
                seen[case] = refusal.with_traceback(None)
                continue
            if is_same(case, prompt) and not trained.is_diffusion and (answer := program.answer(case, prompt)):
                answers[case] = answer
        stops = check_stops(program, trained, answers)
    except (LookupError, TypeError, AttributeError) as error:
        if isinstance(program, StockTransformers):
            raise
        raise ProgramFailed(f"a reply of {program.name} lacks a part of the protocol: {first_line(error)}") from None

    checks = [check(program.name, trained, cases, seen) for check in (check_prompts, check_tools)]
    projections = None
    if isinstance(program, StockTransformers):
        projections = projections_of(program.model) if program.model else None
        if isinstance(trained.origin, str):  # the export's tokenizer would be compared with itself
            checks = [Check(c.name, "skipped", trained.origin) if c.status == "pass" else c for c in checks]
    return Observed(program.name, program.rounding, [*checks, stops], answers, projections)


def _check_against_reference(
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


def _not_checked(export: Export, trained: Trained) -> Iterator[Check]:
    """Name the parts of the model that no check has run."""
    if trained.encoder.processor.support.kinds:
        yield Check("media", "skipped", "only text prompts are compared")
    if (export.folder / HEAD_FILE).is_file():
        yield Check("head", "skipped", f"other programs do not run the objective's own head, {HEAD_FILE}")
