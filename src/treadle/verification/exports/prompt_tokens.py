"""The checks that a program makes the same prompt tokens as treadle, without tools and with them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from treadle.verification.differences import Check
from treadle.verification.exports.cases import Cases
from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.connection import Refused
from treadle.verification.exports.programs.program import Case, SeenPrompt

Seen = Mapping[Case, SeenPrompt | Refused]
CONTEXT = 30  # characters shown on each side of a difference


def is_same(case: Case, seen: SeenPrompt) -> bool:
    """Return whether the program's prompt is treadle's, as far as the program shows it."""
    return seen.count == len(case.ids) if seen.ids is None else seen.ids == case.ids


def check_prompts(program: str, trained: Trained, cases: Cases, seen: Seen) -> Check:
    """Check the prompts that have no tools."""
    plain = {case: prompt for case, prompt in seen.items() if not case.has_tools}
    if not plain:
        return Check("prompts", "skipped", "; ".join(["no prompt fits the model", *cases.remarks]))
    if failure := _first_failure(program, trained, plain):
        return Check("prompts", "fail", failure)
    rows = sum(not case.is_probe for case in plain)
    rows_from = cases.rows_from.replace("prompts", "prompt", 1) if rows == 1 else cases.rows_from
    what = f"{rows} {rows_from} and " if rows else ""
    detail = f"{program} gives {_strength(plain)} on {what}{len(plain) - rows} probes"
    return Check("prompts", "pass", "; ".join([detail, *cases.remarks]))


def check_tools(program: str, trained: Trained, cases: Cases, seen: Seen) -> Check:
    """Check the prompts that have tools. Programs parse a tool's schema and write it again in their own way."""
    with_tools = {case: prompt for case, prompt in seen.items() if case.has_tools}
    if not with_tools:
        reason = (
            "no prompt with tools fits" if trained.encoder.prints_calls else "the chat template prints no tool calls"
        )
        return Check("tools", "skipped", reason)
    refusals = [prompt for prompt in with_tools.values() if isinstance(prompt, Refused)]
    if len(refusals) == len(with_tools) and all(case.is_probe for case in with_tools):
        return Check("tools", "skipped", f"{program} takes no tools for this model: {refusals[0]}")

    rewritten = {
        case: prompt.text
        for case, prompt in with_tools.items()
        if isinstance(prompt, SeenPrompt) and prompt.text and _differs_only_in_json(prompt.text, case.text, trained)
    }
    others = {case: prompt for case, prompt in with_tools.items() if case not in rewritten}
    if failure := _first_failure(program, trained, others):
        return Check("tools", "fail", failure)
    if rewritten:
        case, text = next(iter(rewritten.items()))
        difference = _text_difference(_without_bos(text, trained), _without_bos(case.text, trained))
        detail = f"{program} gives the same text, but for the order of JSON keys or the spaces in JSON: {difference}"
        return Check("tools", "pass", detail)
    return Check("tools", "pass", f"{program} gives {_strength(others)} on {len(others)} prompts with tools")


def _strength(seen: Seen) -> str:
    """Say what was compared, for prompts that all passed."""
    if all(isinstance(prompt, SeenPrompt) and prompt.ids is not None for prompt in seen.values()):
        return f"treadle's {sum(len(case.ids) for case in seen):,} tokens"
    return "treadle's number of tokens (it does not show which)"


def _first_failure(program: str, trained: Trained, seen: Seen) -> str | None:
    wrong = [
        (case, prompt) for case, prompt in seen.items() if isinstance(prompt, Refused) or not is_same(case, prompt)
    ]
    if not wrong:
        return None
    case, prompt = wrong[0]
    cause = f"it is refused: {prompt}" if isinstance(prompt, Refused) else _cause(case, prompt, trained)
    return f"{len(wrong)} of {len(seen)} prompts differ in {program}. On {case.name}, {cause}"


def _cause(case: Case, seen: SeenPrompt, trained: Trained) -> str:
    """Say how a prompt differs, and whether BOS, the template or the tokenizer is to blame."""
    if seen.ids is None:
        likely = "a doubled BOS" if seen.count == len(case.ids) + 1 else "another chat template or tokenizer"
        return f"it counts {seen.count:,} tokens where treadle has {len(case.ids):,}, which suggests {likely}"
    first = trained.spelt(case.ids[0])
    if seen.ids[1:] == case.ids and seen.ids[0] == case.ids[0]:
        return f"BOS is doubled: it begins with {first} twice. The template has it, and it is added once more"
    if seen.ids[1:] == case.ids and seen.ids[0] == trained.encoder.tokenizer.bos_token_id:
        return f"it begins with a BOS, {trained.spelt(seen.ids[0])}, that training did not have"
    if seen.ids == case.ids[1:] and case.ids[0] == trained.encoder.tokenizer.bos_token_id:
        return f"BOS is missing: treadle begins with {first}"
    if seen.ids[1:] == case.ids[1:] and case.ids[0] == trained.encoder.tokenizer.bos_token_id:
        return f"BOS is another token: it begins with {trained.spelt(seen.ids[0])}, and treadle with {first}"

    decode = trained.encoder.tokenizer.decode
    texts = (decode(seen.ids), decode(case.ids)) if seen.text is None else (seen.text, case.text)
    found, expected = (_without_bos(text, trained) for text in texts)
    if found != expected:
        return f"the chat template differs: {_text_difference(found, expected)}"
    index = len(os.path.commonprefix([seen.ids, case.ids]))  # noqa: RUF071
    theirs, ours = (" ".join(map(trained.spelt, ids[index : index + 4])) or "nothing" for ids in (seen.ids, case.ids))
    return (
        f"the text is the same, but the tokenizer differs: from token {index + 1} it has {theirs}, and treadle {ours}"
    )


def _without_bos(text: str, trained: Trained) -> str:
    """Return a prompt's text without BOS, which one program leaves in the text and another adds as a token."""
    return text.removeprefix(trained.encoder.tokenizer.bos_token or "")


def _text_difference(found: str, expected: str) -> str:
    index = len(os.path.commonprefix([found, expected]))  # noqa: RUF071
    theirs, ours = (repr(text[index : index + CONTEXT]) if text[index:] else "nothing" for text in (found, expected))
    place = f"after {found[max(0, index - CONTEXT) : index]!r}" if index else "at the start"
    return f"{place} it has {theirs}, and treadle {ours}"


def _differs_only_in_json(found: str, expected: str, trained: Trained) -> bool:
    found = _without_bos(found, trained)
    expected = _without_bos(expected, trained)
    return found != expected and _with_json_parsed(found) == _with_json_parsed(expected)


def _with_json_parsed(text: str) -> list[object]:
    """Return a text's characters, with each JSON object or list in it as one parsed value."""
    decoder = json.JSONDecoder()
    parts: list[object] = []
    index = 0
    while index < len(text):
        part, end = text[index], index + 1
        if part in "{[":
            with suppress(ValueError, RecursionError):
                part, end = decoder.raw_decode(text, index)
        parts.append(part)
        index = end
    return parts
