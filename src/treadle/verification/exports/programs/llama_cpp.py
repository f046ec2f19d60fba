"""llama-server, through its own routes, which give token ids."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from treadle.data.chat.encoder import Encoder
from treadle.verification.exports.programs.connection import Connection, Refused
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, SeenPrompt, Step, chat_body
from treadle.verification.exports.programs.rebuilt_tools import llama_cpp_tool

GGML_ROUNDING = 1e-3  # it holds keys, values and the inputs of matmuls in f16, and may sum attention in f16 too
FORCE = 1e4  # a logit bias that no other token can beat
GREEDY = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True, "cache_prompt": False}


class LlamaCpp:
    name = "llama.cpp"
    rounding = GGML_ROUNDING
    stop_advice = "it stops on the GGUF's eos, eot and eom tokens, and on some well-known names"
    stop_evidence = "forced to write it"

    def __init__(self, server: Connection, encoder: Encoder, model: str | None = None) -> None:
        self._server = server
        self._encoder = encoder
        self._model = {"model": model} if model else {}  # for a server that has several

    def read(self, case: Case) -> SeenPrompt:
        text = (
            case.sent if isinstance(case.sent, str) else self._call("/apply-template", chat_body(case.sent))["prompt"]
        )
        ids = self._call("/tokenize", {"content": text, "add_special": True})["tokens"]  # as its chat route does
        return SeenPrompt(len(ids), ids, text, tuple(map(llama_cpp_tool, case.tools)))

    def answer(self, case: Case, seen: SeenPrompt) -> Answer:
        body = {"prompt": seen.ids, "n_predict": case.answer_tokens, "n_probs": TOP_TOKENS}
        try:
            reply = self._call("/completion", GREEDY | body)
        except Refused:
            return self._answer_token_by_token(case)
        scored = deque(reply.get("completion_probabilities", ()))
        steps = []
        for token in reply["tokens"]:
            # A token that leaves a character unfinished has no entry.
            entries = scored.popleft()["top_logprobs"] if scored and scored[0]["id"] == token else ()
            steps.append(Step((token,), _by_id(entries)))
        return Answer(steps, reply["stop_type"] == "eos")

    def stops_on(self, token: int) -> bool | None:
        body = {"prompt": "Hello", "n_predict": 2, "logit_bias": [[token, FORCE]]}
        reply = self._call("/completion", GREEDY | body)
        return reply["stop_type"] == "eos" if reply["tokens"][:1] == [token] else None

    def stop_strings(self) -> list[str]:
        return []

    def lacks_tools(self, refusal: Refused) -> bool:
        return False

    def chat(self, case: Case) -> dict[str, Any]:
        """Return the message that a client gets as the greedy answer, once the server has parsed it."""
        assert not isinstance(case.sent, str)
        reply = self._call("/v1/chat/completions", GREEDY | chat_body(case.sent) | {"max_tokens": case.answer_tokens})
        return dict(reply["choices"][0]["message"])

    def _answer_token_by_token(self, case: Case) -> Answer:
        """Return an answer that is not valid UTF-8, as a model in early training writes, and the server will not send.

        It is made to write a letter each time. The log-probabilities, which come before that bias, give its own choice.
        """
        letter = self._encoder.tokenizer.encode("z", add_special_tokens=False)[-1]
        body = {"n_predict": 1, "n_probs": TOP_TOKENS, "logit_bias": [[letter, FORCE]], "cache_prompt": True}
        ids = list(case.ids)
        steps: list[Step] = []
        while len(steps) < case.answer_tokens:
            reply = self._call("/completion", GREEDY | body | {"prompt": ids})
            top = _by_id(reply["completion_probabilities"][0]["top_logprobs"])
            ids.append(max(top, key=top.__getitem__))
            steps.append(Step((ids[-1],), top))
            if ids[-1] in self._encoder.stop_ids:
                break
        return Answer(steps, stopped=False)

    def _call(self, route: str, body: dict[str, Any]) -> Any:
        return self._server.call(route, self._model | body)


def _by_id(entries: Sequence[dict[str, Any]]) -> dict[int, float]:
    return {entry["id"]: entry["logprob"] for entry in entries}
