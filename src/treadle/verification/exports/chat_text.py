"""The check that llama-server's chat route gives a client the text of the tokens that the model wrote."""

import re
from collections.abc import Mapping

from treadle.sampling.detokenizer import BROKEN
from treadle.verification.differences import Check
from treadle.verification.exports.export import Trained
from treadle.verification.exports.programs.connection import Refused
from treadle.verification.exports.programs.llama_cpp import LlamaCpp
from treadle.verification.exports.programs.program import Answer, Case

CHATS = 2  # answers that are asked for again
HELD_BACK = 4  # tokens at the end of an answer that is cut short, which the server may take for the start of a tag
# The tags around reasoning and tool calls, which the server parses out.
TAG = re.compile(r"[<\[][^<>\[\]]*(think|reasoning|response|tool|function)[^<>\[\]]*[>\]]", re.IGNORECASE)


def check_chat(program: LlamaCpp, trained: Trained, answers: Mapping[Case, Answer]) -> Check:
    """Ask for a few answers again as a chat client does, first those with the most added tokens."""
    tokenizer = trained.encoder.tokenizer
    added = tokenizer.added_tokens_decoder
    # With tools, the server steers the model by a grammar.
    written = {
        case: [step.tokens[0] for step in answer.steps[: -1 if answer.stopped else None]]
        for case, answer in answers.items()
        if not isinstance(case.sent, str) and not case.has_tools
    }
    readable = [case for case, tokens in written.items() if tokens and BROKEN not in tokenizer.decode(tokens)]
    readable.sort(key=lambda case: -len(added.keys() & written[case]))

    compared = 0
    for case in readable[:CHATS]:
        text = tokenizer.decode(written[case])
        try:
            message = program.chat(case)
        except Refused as refusal:
            if refusal.status >= 500 and (TAG.search(text) or not answers[case].stopped):
                continue  # it cannot parse reasoning or a call that the model has left unfinished
            return Check("chat", "fail", f"{program.name} refuses {case.name} as a chat: {refusal}")
        if message.get("tool_calls"):
            continue
        shown = (message.get("reasoning_content") or "") + (message.get("content") or "")
        certain = text if answers[case].stopped else tokenizer.decode(written[case][:-HELD_BACK])
        found, least, most = (_bare(each, trained) for each in (shown, certain, text))
        if not (most.startswith(found) and len(found) >= len(least)):
            problem = f"on {case.name}, the model writes {text!r}, and {program.name}'s chat route gives {shown!r}"
            return Check("chat", "fail", f"{problem}. It drops each token that the GGUF file has as a control token")
        compared += 1
    if not compared:
        return Check("chat", "skipped", "no answer is plain text that could be compared")
    count = "1 answer" if compared == 1 else f"{compared} answers"
    return Check("chat", "pass", f"{program.name}'s chat route gives the text that the model wrote, in {count}")


def _bare(text: str, trained: Trained) -> str:
    """Return text without what a sound server may drop: whitespace, tags, and the special tokens that treadle drops."""
    for token in trained.encoder.tokenizer.added_tokens_decoder.values():
        if token.special:
            text = text.replace(token.content, "")
    return "".join(TAG.sub("", text).split())
