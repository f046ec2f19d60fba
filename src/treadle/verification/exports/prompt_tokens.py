"""The checks that a program makes the same prompt tokens as treadle, without tools and with them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from treadle.data.rows import BadRow
from treadle.verification.differences import Check
from treadle.verification.exports.cases import ADDED_TOKENS_PROBE, Cases
from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.connection import Refused
from treadle.verification.exports.programs.program import Case, Program, SeenPrompt
from treadle.verification.exports.programs.rebuilt_tools import changes_between
from treadle.verification.exports.tokenizer_limits import known_limit

Seen = Mapping[Case, SeenPrompt | Refused]
REMARKS = 3  # shown on a program's rewriting of tools
CONTEXT = 30  # characters shown on each side of a difference
NO_FILE_MENDS = "No export can mend that; check it on other prompts with --data, and push it with --no-verify"


def is_same(case: Case, seen: SeenPrompt) -> bool:
    """Return whether the program's prompt is treadle's, as far as the program shows it."""
    return seen.count == len(case.ids) if seen.ids is None else seen.ids == case.ids


def check_prompts(program: Program, trained: Trained, cases: Cases, seen: Seen) -> Check:
    """Check the prompts that have no tools."""
    plain = {case: prompt for case, prompt in seen.items() if not case.has_tools}
    remarks = list(cases.remarks)
    for case, prompt in list(plain.items()):
        # The other probes show whether the file has the right whitespace around the template's own tokens.
        if case.name == ADDED_TOKENS_PROBE and (limit := known_limit(program, trained, case, prompt)):
            remarks.append(f"it finds the added tokens, but {limit}")
            del plain[case]
    if not plain:
        return Check("prompts", "skipped", "; ".join(["no prompt fits the model", *remarks]))
    if failure := _first_failure(program, trained, plain):
        return Check("prompts", "fail", failure)
    rows = sum(not case.is_probe for case in plain)
    rows_from = cases.rows_from.replace("prompts", "prompt", 1) if rows == 1 else cases.rows_from
    what = f"{rows} {rows_from} and " if rows else ""
    detail = f"{program.name} gives {_strength(plain)} on {what}{len(plain) - rows} probes"
    return Check("prompts", "pass", "; ".join([detail, *remarks]))


def check_tools(program: Program, trained: Trained, cases: Cases, seen: Seen) -> Check:
    """Check the prompts that have tools. Programs parse a tool's schema and write it again in their own way."""
    with_tools = {case: prompt for case, prompt in seen.items() if case.has_tools}
    if not with_tools:
        reason = (
            "no prompt with tools fits" if trained.encoder.prints_calls else "the chat template prints no tool calls"
        )
        return Check("tools", "skipped", reason)
    refusals = [each for each in with_tools.values() if isinstance(each, Refused) and program.lacks_tools(each)]
    if len(refusals) == len(with_tools) and all(case.is_probe for case in with_tools):
        return Check("tools", "skipped", f"{program.name} takes no tools for this model: {refusals[0]}")

    rewritten = {
        case: remark
        for case, prompt in with_tools.items()
        if isinstance(prompt, SeenPrompt) and (remark := _rewriting(case, prompt, trained))
    }
    others = {case: prompt for case, prompt in with_tools.items() if case not in rewritten}
    if failure := _first_failure(program, trained, others):
        return Check("tools", "fail", failure)
    if rewritten:
        remarks = dict.fromkeys(rewritten.values())
        return Check("tools", "pass", f"{program.name} gives the same text, but {'; '.join(list(remarks)[:REMARKS])}")
    return Check("tools", "pass", f"{program.name} gives {_strength(others)} on {len(others)} prompts with tools")


def _rewriting(case: Case, seen: SeenPrompt, trained: Trained) -> str | None:
    """Say how the program has rewritten the JSON of a prompt's tools, if its text differs by that alone."""
    if not seen.text:
        return None
    found = _without_bos(seen.text, trained)
    expected = _without_bos(case.text, trained)
    if found == expected:
        return None
    if _with_json_parsed(found) == _with_json_parsed(expected):
        return f"its JSON has other spaces or another order of keys: {_text_difference(found, expected)}"
    if not seen.tools or isinstance(case.prompt, str):
        return None
    try:
        rebuilt = trained.encoder.prompt_passage(replace(case.prompt, tools=seen.tools)).text
    except BadRow:
        return None
    if _with_json_parsed(found) != _with_json_parsed(_without_bos(rebuilt, trained)):
        return None
    return f"in the tools it {changes_between(case.tools, seen.tools)}"


def _strength(seen: Seen) -> str:
    """Say what was compared, for prompts that all passed."""
    if all(isinstance(prompt, SeenPrompt) and prompt.ids is not None for prompt in seen.values()):
        return f"treadle's {sum(len(case.ids) for case in seen):,} tokens"
    return "treadle's number of tokens (it does not show which)"


def _first_failure(program: Program, trained: Trained, seen: Seen) -> str | None:
    wrong = [
        (case, prompt) for case, prompt in seen.items() if isinstance(prompt, Refused) or not is_same(case, prompt)
    ]
    if not wrong:
        return None
    # A probe that differs points to a fault of the files, which is named before any limit of the program.
    limits = {case: known_limit(program, trained, case, prompt) for case, prompt in wrong if not case.is_probe}
    case, prompt = min(wrong, key=lambda pair: bool(limits.get(pair[0])))
    if limit := limits.get(case):
        cause = f"{limit}. {NO_FILE_MENDS}"
    else:
        cause = f"it is refused: {prompt}" if isinstance(prompt, Refused) else _cause(case, prompt, trained)
    return f"{len(wrong)} of {len(seen)} prompts differ in {program.name}. On {case.name}, {cause}"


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
    system = trained.prompting.system
    if system and system in expected and system not in found:
        return (
            f"the run's system message is missing: {_text_difference(found, expected)}. Use the export's own template, "
            "and in a Modelfile its SYSTEM line"
        )
    if found != expected:
        if seen.ids[:1] != case.ids[:1]:  # BOS is part of the difference, so it is shown
            found, expected = decode(seen.ids), decode(case.ids)
        return f"the chat template differs: {_text_difference(found, expected)}. Use the export's own template"
    index = len(os.path.commonprefix([seen.ids, case.ids]))  # noqa: RUF071
    theirs, ours = (" ".join(map(trained.spelt, ids[index : index + 4])) or "nothing" for ids in (seen.ids, case.ids))
    difference = f"from token {index + 1} it has {theirs}, and treadle {ours}"
    return f"the text is the same, but the tokenizer differs: {difference}"


def _without_bos(text: str, trained: Trained) -> str:
    """Return a prompt's text without BOS, which one program leaves in the text and another adds as a token."""
    return text.removeprefix(trained.encoder.tokenizer.bos_token or "")


def _text_difference(found: str, expected: str) -> str:
    index = len(os.path.commonprefix([found, expected]))  # noqa: RUF071
    theirs, ours = (repr(text[index : index + CONTEXT]) if text[index:] else "nothing" for text in (found, expected))
    place = f"after {found[max(0, index - CONTEXT) : index]!r}" if index else "at the start"
    return f"{place} it has {theirs}, and treadle {ours}"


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
