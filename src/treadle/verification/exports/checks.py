"""Checks an export in a program: its prompt tokens, stop tokens, weights and greedy answers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import transformers

from treadle.objectives.objective import HEAD_FILE
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.extras import require
from treadle.runtime.stages import telling_if_slow
from treadle.verification.differences import Check
from treadle.verification.exports.against_checkpoint import Observed, check_against_checkpoint
from treadle.verification.exports.cases import Cases, cases_of
from treadle.verification.exports.chat_text import check_chat
from treadle.verification.exports.context import check_context, context_for
from treadle.verification.exports.export import Export, Trained, open_export, open_trained
from treadle.verification.exports.programs.choice import LocalProgram, RemoteProgram
from treadle.verification.exports.programs.connection import ProgramFailed, Refused
from treadle.verification.exports.programs.llama_cpp import LlamaCpp
from treadle.verification.exports.programs.program import Case, Program, SeenPrompt
from treadle.verification.exports.programs.stock import StockTransformers
from treadle.verification.exports.prompt_tokens import check_prompts, check_tools, is_same
from treadle.verification.exports.reference import memory_shortage
from treadle.verification.exports.stop_tokens import check_stops
from treadle.verification.exports.weights import projections_of

ROWS = 6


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
            context = context_for(files, trained, cases.all)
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
            observed = replace(observed, at_url=bool(url))
            gc.collect()
            yield from observed.checks
            yield from check_context(files, trained, cases.all, reads_modelfile=launcher.name == "ollama")
            yield from check_against_checkpoint(files, trained, cases, observed, shortage, begin)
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
        on_answers = [check_stops(program, trained, cases, answers)]
        if isinstance(program, LlamaCpp):
            on_answers.append(check_chat(program, trained, answers))
    except (LookupError, TypeError, AttributeError) as error:
        if isinstance(program, StockTransformers):
            raise
        raise ProgramFailed(f"a reply of {program.name} lacks a part of the protocol: {first_line(error)}") from None

    checks = [check(program, trained, cases, seen) for check in (check_prompts, check_tools)]
    projections = None
    if isinstance(program, StockTransformers):
        projections = projections_of(program.model) if program.model else None
        if isinstance(trained.origin, str):  # the export's tokenizer would be compared with itself
            checks = [Check(c.name, "skipped", trained.origin) if c.status == "pass" else c for c in checks]
    return Observed(program.name, program.rounding, [*checks, *on_answers], answers, projections)


def _not_checked(export: Export, trained: Trained) -> Iterator[Check]:
    """Name the parts of the model that no check has run."""
    if trained.encoder.processor.support.kinds:
        yield Check("media", "skipped", "only text prompts are compared")
    if (export.folder / HEAD_FILE).is_file():
        yield Check("head", "skipped", f"other programs do not run the objective's own head, {HEAD_FILE}")
