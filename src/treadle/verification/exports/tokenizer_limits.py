"""Recognises the differences in a prompt's tokens that come from llama.cpp's or Ollama's tokenizer, not from a file."""

import unicodedata
from itertools import groupby

from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.connection import Refused
from treadle.verification.exports.programs.llama_cpp import LlamaCpp
from treadle.verification.exports.programs.ollama import Ollama
from treadle.verification.exports.programs.program import Case, Program, SeenPrompt


def known_limit(program: Program, trained: Trained, case: Case, seen: SeenPrompt | Refused) -> str | None:
    """Return what the program does that alone explains the difference, with any remedy, or None."""
    if not isinstance(program, LlamaCpp | Ollama) or isinstance(seen, Refused) or not seen.ids:
        return None
    found, expected = map(trained.encoder.tokenizer.decode, (seen.ids, case.ids))
    if found != expected and unicodedata.normalize("NFC", found) == expected:
        return f"{program.name} does not normalise text to NFC as training did, so do that before you send it"
    token = _respaced_token(seen.ids, case.ids, trained)
    if token is None:
        return None
    if len(found) < len(expected):
        return f"{program.name} strips the whitespace next to {trained.spelt(token)}, so write none there"
    return f"{program.name} has whitespace next to {trained.spelt(token)} that training did not"


def _respaced_token(found: list[int], expected: list[int], trained: Trained) -> int | None:
    """Return an added token, if two prompts differ only in the whitespace next to such tokens."""
    tokenizer = trained.encoder.tokenizer
    is_added = tokenizer.added_tokens_decoder.__contains__
    their_runs, our_runs = ([list(run) for _, run in groupby(ids, is_added)] for ids in (found, expected))
    if len(their_runs) != len(our_runs) or len(our_runs) == 1:
        return None
    start = tokenizer.decode(expected[:1])  # it goes before each run, since decoding may drop a first space
    respaced = None
    for index, runs in enumerate(zip(their_runs, our_runs, strict=True)):
        if runs[0] == runs[1]:
            continue
        theirs, ours = (tokenizer.decode([expected[0], *run]).removeprefix(start) for run in runs)
        if theirs == ours or theirs.strip() != ours.strip():
            return None
        differs_at_start = theirs.rstrip() != ours.rstrip()
        follows_token = index == len(our_runs) - 1 or (differs_at_start and index > 0)
        respaced = our_runs[index - 1][-1] if follows_token else our_runs[index + 1][0]
    return respaced
