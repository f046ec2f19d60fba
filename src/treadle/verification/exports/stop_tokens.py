"""The check that a program ends an answer on treadle's stop tokens, and on nothing that belongs in an answer."""

import importlib.util
import itertools
from collections.abc import Mapping

from treadle.data.chat.template import CALL, QUESTION, THINKING, ChatTemplate
from treadle.verification.differences import Check
from treadle.verification.exports.cases import Cases
from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.llama_cpp import LlamaCpp
from treadle.verification.exports.programs.program import Answer, Case, Program


def check_stops(program: Program, trained: Trained, cases: Cases, answers: Mapping[Case, Answer]) -> Check:
    """Ask the program about each token that matters, and see what it did in its answers."""
    stop_ids = trained.encoder.stop_ids
    stops = {token: program.stops_on(token) for token in stop_ids}
    for case, answer in answers.items():
        if passed := [step.tokens[0] for step in answer.steps[:-1] if step.tokens[0] in stop_ids]:
            problem = f"writes {trained.spelt(passed[0])} in its answer to {case.name}, and goes on"
            return _failure(program, problem)
    if missed := [token for token, stopped in stops.items() if stopped is False]:
        return _failure(program, f"does not stop on {_listed(missed, trained)}, so answers would run on")

    inner = _inner_tokens(trained)
    stopping = [token for token in inner if program.stops_on(token)]
    written = cases.answer_tokens.union(step.tokens[0] for answer in answers.values() for step in answer.steps)
    by_name = [token for token in stopping if token in trained.added_tokens and _stops_by_name(program, trained, token)]
    if cutting := [token for token in by_name if token in written]:
        problem = f"stops on {_listed(cutting, trained)}, which the model writes inside its answers"
        return Check("stops", "fail", f"{program.name} {problem}. It goes by the name, so train with another one")
    if cutting := [token for token in stopping if token not in by_name]:
        return _failure(program, f"stops on {_listed(cutting, trained)}, which the model writes inside its answers")
    tokenizer = trained.encoder.tokenizer
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    harmless = {*map(tokenizer.decode, stop_ids), *special}
    if texts := [text for text in program.stop_strings() if text not in harmless]:
        return _failure(program, f"stops on the text {texts[0]!r}, which training did not")

    ended = sum(answer.stopped for answer in answers.values())
    evidence = f"; {ended} of {len(answers)} answers end by themselves" if answers else ""
    if by_name:
        evidence += f"; it also stops on {_listed(by_name, trained)} because of the name, but no answer here holds that"
    if not stops or None in stops.values():
        reason = f"{program.name} cannot be made to write a token" if stops else "the model has no stop token"
        return Check("stops", "pass" if ended else "skipped", f"{reason}{evidence}")
    others = ", and on none of the added tokens that belong in answers" if inner else ""
    detail = f"{program.name} stops on {_listed(stop_ids, trained)} ({program.stop_evidence}){others}{evidence}"
    return Check("stops", "pass", detail)


def _stops_by_name(program: Program, trained: Trained, token: int) -> bool:
    """Return whether the program takes this token for a stop because of its text, such as [PAD]."""
    if not isinstance(program, LlamaCpp) or not importlib.util.find_spec("gguf"):
        return False
    from treadle.models.export.gguf.stop_tokens import SPARE_KEYS, STOPS_BY_TEXT  # it needs the gguf extra

    return trained.encoder.tokenizer.convert_ids_to_tokens(token) in STOPS_BY_TEXT.union(*SPARE_KEYS.values())


def _failure(program: Program, problem: str) -> Check:
    return Check("stops", "fail", f"{program.name} {problem}; {program.stop_advice}")


def _listed(tokens: list[int], trained: Trained) -> str:
    return ", ".join(map(trained.spelt, tokens))


def _inner_tokens(trained: Trained) -> list[int]:
    """Return the added tokens that the model was taught to write before the end of an answer.

    A stop on any other added token does no harm, and llama.cpp has several, such as <|endoftext|>.
    """
    encoder = trained.encoder
    tokens = trained.added_tokens
    if isinstance(encoder.template, ChatTemplate):
        for answer in (THINKING, CALL):
            prompt = encoder.template.try_render(QUESTION, answer, upto=1)
            whole = encoder.template.try_render(QUESTION, answer)
            if prompt and whole.startswith(prompt):
                written = encoder.text_tokenizer.ids(whole.removeprefix(prompt))
                tokens += itertools.takewhile(lambda token: token not in encoder.stop_ids, written)
    added = encoder.tokenizer.added_tokens_decoder
    return [token for token in dict.fromkeys(tokens) if token in added and token not in encoder.stop_ids]
