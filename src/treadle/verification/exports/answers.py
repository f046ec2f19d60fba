"""The checks of a program's greedy answers against the trained model, and of what rounding the weights costs.

Two right implementations part ways at the first near-tie, so answers are not compared as texts. The trained model is
given the program's own answer (teacher forcing), and says at each position what it would have written. How far the two
may differ is measured on the model itself, by adding to its weights the noise that the export's rounding would.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.models.moe import experts_of
from treadle.models.stock import Model
from treadle.verification.differences import Check
from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, Step
from treadle.verification.exports.reference import Rounding, add_rounding_noise, log_probs_along

MARGIN = 3  # a program may be this many times as far from the model as the noisy copy is
ROUTING_FLIPS = 0.02  # the share of an MoE's tokens that may change more, when a near-tie of its router flips
COARSE = 1.0  # nats. A wrong RoPE base moves a small model's logits by about this much, so a wider limit may miss it


@dataclass(frozen=True)
class Position:
    """One token of a program's answer, beside what the trained model makes of the same text so far."""

    case: Case
    index: int
    chosen: int  # by the program
    best: int  # by the trained model
    is_stop: bool  # the program ended its answer here
    is_greedy: bool  # it chose the token that it found likeliest
    gap: float  # log p(best) - log p(chosen), under the trained model
    error: float | None  # of the program's logits; None if it shows none
    kl: float | None
    noise_error: float  # the same as `error`, for the noisy copy
    noise_gap: float  # the largest change that the noise makes to the gap between `best` and another likely token


def compare_answers(
    reference: Model, answers: Mapping[Case, Answer], stop_ids: list[int], rounding: Rounding
) -> list[Position]:
    """Return each position of the answers. This leaves the reference with noise in its weights."""
    given = {case: [step.tokens[0] for step in answer.steps] for case, answer in answers.items() if answer.steps}
    exact = {case: log_probs_along(reference, case.ids, tokens) for case, tokens in given.items()}
    add_rounding_noise(reference, rounding)
    positions = []
    for case, tokens in given.items():
        answer = answers[case]
        noisy = log_probs_along(reference, case.ids, tokens)
        for index, step in enumerate(answer.steps):
            is_stop = answer.stopped and index == len(tokens) - 1
            positions.append(_position(case, index, step, is_stop, exact[case][index], noisy[index]))
            # Past a stop token there is no answer, and past a wrongly guessed token the two have read different texts.
            if positions[-1].chosen in stop_ids or positions[-1].chosen != tokens[index]:
                break
    return positions


def _position(case: Case, index: int, step: Step, is_stop: bool, exact: Tensor, noisy: Tensor) -> Position:
    candidates = torch.tensor(step.tokens)
    chosen = int(candidates[exact[candidates].argmax()])
    best = int(exact.argmax())
    top = {token: log_prob for token, log_prob in step.top.items() if log_prob is not None and log_prob > -1e3}
    likely = torch.tensor(list(top)) if len(top) > 1 else exact.topk(TOP_TOKENS).indices
    error = None
    kl = None
    if len(top) > 1:
        shown = torch.tensor(list(top.values()))
        error = _logit_error(shown, exact[likely])
        kl = _kl(exact[likely], shown)
    change = noisy - exact
    return Position(
        case=case,
        index=index,
        chosen=chosen,
        best=best,
        is_stop=is_stop,
        is_greedy=chosen not in top or top[chosen] == max(top.values()),
        gap=float(exact[best] - exact[chosen]),
        error=error,
        kl=kl,
        noise_error=_logit_error(noisy[likely], exact[likely]),
        noise_gap=float((change[exact.topk(TOP_TOKENS).indices] - change[best]).abs().max()),
    )


def _logit_error(found: Tensor, expected: Tensor) -> float:
    """Return the standard deviation of the differences. A shift of all logits changes nothing, so it is left out."""
    return float((found - expected).std())


def _kl(expected: Tensor, found: Tensor) -> float:
    """Return KL(expected || found) from some tokens' log-probabilities, with all the other tokens as one."""
    p, q = (log_probs.double().exp() for log_probs in (expected, found))
    p, q = (torch.cat([probs, (1 - probs.sum(0, keepdim=True)).clamp(min=1e-6)]) for probs in (p, q))
    return max(0.0, float(torch.xlogy(p, p / q).sum()))


def check_answers(program: str, trained: Trained, reference: Model, positions: list[Position]) -> Check:
    """Check that each changed token is a near-tie, and that the logits are as close as rounding allows."""
    tie = MARGIN * max(position.noise_gap for position in positions)
    wrong = [position for position in positions if not position.gap <= tie]
    allowed = math.ceil(ROUTING_FLIPS * len(positions)) if experts_of(reference) else 0
    if len(wrong) > allowed:
        return Check("answers", "fail", _wrong_token(program, trained, wrong, len(positions), tie))

    scored = [(position.error, position.noise_error) for position in positions if position.error is not None]
    closeness = "it shows no log-probabilities, so only its text was compared"
    if scored:
        error = statistics.median(error for error, _ in scored)
        limit = MARGIN * statistics.median(noise for _, noise in scored)
        closeness = f"its logits are off by {error:.1e}, where rounding allows {limit:.1e}"
        if not error <= limit:
            cause = "other weights, or a wrong setting of the architecture, such as RoPE's"
            return Check("answers", "fail", f"in {program}, {closeness}. The likely cause is {cause}")
        if limit > COARSE:
            closeness += ". Rounding this coarse can hide a wrong setting, so check an f16 export too"

    cases = {position.case for position in positions}
    changed = {position.case for position in positions if position.gap}
    same = f"{len(cases) - len(changed)} of {len(cases)} greedy answers in {program} are treadle's"
    if changed:
        widest = max(positions, key=lambda position: position.gap)
        same += (
            f", and the rest take a token that is less likely by at most {widest.gap:.2g} nats "
            f"(on {widest.case.name}; rounding allows {tie:.2g})"
        )
    return Check("answers", "pass", f"{same}; over {len(positions):,} tokens {closeness}")


def _wrong_token(program: str, trained: Trained, wrong: list[Position], total: int, tie: float) -> str:
    first = wrong[0]
    does = "stops" if first.is_stop else f"writes {trained.spelt(first.chosen)}"
    if not first.is_greedy:
        cause = "its sampler, since it found another token likelier; turn off its repetition penalty"
    elif first.is_stop:
        cause = "a stop that training did not have, or other weights"
    else:
        cause = "other weights, or a wrong setting of the architecture"
    return (
        f"{len(wrong)} of {total} tokens are not treadle's. At token {first.index + 1} of the answer to "
        f"{first.case.name}, {program} {does} where treadle writes {trained.spelt(first.best)}, which is likelier by "
        f"{first.gap:.2g} nats (rounding allows {tie:.2g}). The likely cause is {cause}"
    )


def report_cost(kind: str, rows_from: str, positions: list[Position]) -> Check:
    """Report what the export's rounding changes on the user's rows, or without any on the probes."""
    on_rows = [position for position in positions if not position.case.is_probe]
    positions = on_rows or positions
    cases = {position.case for position in positions}
    changed = {position.case for position in positions if position.gap}
    figures = [
        f"top-1 agreement {statistics.mean(not position.gap for position in positions):.1%}",
        f"{len(cases) - len(changed)} of {len(cases)} answers unchanged",
    ]
    if kls := [position.kl for position in positions if position.kl is not None]:
        figures.insert(0, f"KL {statistics.mean(kls):.1e} nats a token")
    where = f"{len(positions):,} tokens of answers to the {rows_from if on_rows else 'probes'}"
    return Check("cost", "pass", f"{kind} against fp32, on {where}: {', '.join(figures)}")
