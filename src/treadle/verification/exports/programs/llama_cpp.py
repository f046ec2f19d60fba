"""llama-server, through its own routes, which give token ids."""

from collections import deque
from typing import Any

from treadle.verification.exports.programs.connection import Connection
from treadle.verification.exports.programs.program import TOP_TOKENS, Answer, Case, SeenPrompt, Step, chat_body

GGML_ROUNDING = 1e-3  # it holds keys, values and the inputs of matmuls in f16, and sums attention in f16 too
GREEDY = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True, "cache_prompt": False}


class LlamaCpp:
    name = "llama.cpp"
    rounding = GGML_ROUNDING
    stop_advice = "it stops on the GGUF's eos, eot and eom tokens, and on some well-known names"
    stop_evidence = "forced to write it"

    def __init__(self, server: Connection, model: str | None = None) -> None:
        self._server = server
        self._model = {"model": model} if model else {}  # for a server that has several

    def read(self, case: Case) -> SeenPrompt:
        text = (
            case.sent if isinstance(case.sent, str) else self._call("/apply-template", chat_body(case.sent))["prompt"]
        )
        ids = self._call("/tokenize", {"content": text, "add_special": True})["tokens"]  # as its chat route does
        return SeenPrompt(len(ids), ids, text)

    def answer(self, case: Case, seen: SeenPrompt) -> Answer:
        body = {"prompt": seen.ids, "n_predict": case.answer_tokens, "n_probs": TOP_TOKENS}
        reply = self._call("/completion", GREEDY | body)
        scored = deque(reply.get("completion_probabilities", ()))
        steps = []
        for token in reply["tokens"]:
            # A token that leaves a character unfinished has no entry.
            entries = scored.popleft()["top_logprobs"] if scored and scored[0]["id"] == token else ()
            steps.append(Step((token,), {entry["id"]: entry["logprob"] for entry in entries}))
        return Answer(steps, reply["stop_type"] == "eos")

    def stops_on(self, token: int) -> bool | None:
        body = {"prompt": "Hello", "n_predict": 2, "logit_bias": [[token, 1e4]]}
        reply = self._call("/completion", GREEDY | body)
        return reply["stop_type"] == "eos" if reply["tokens"][:1] == [token] else None

    def stop_strings(self) -> list[str]:
        return []

    def _call(self, route: str, body: dict[str, Any]) -> Any:
        return self._server.call(route, self._model | body)
