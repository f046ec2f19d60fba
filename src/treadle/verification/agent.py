"""The agent of `verify`'s trial runs. It extends turns and starts branches, with no client but the standard library."""

import json
import urllib.error
import urllib.request
import zlib
from typing import Any


def play(base_url: str, prompt: str, **_: Any) -> float:
    """Play a text and a chat. The reward is a hash of the answers, so that a random model's groups have advantages."""
    answers = _play_text(base_url, prompt)
    try:
        answers += _play_chat(base_url, prompt)
    except urllib.error.HTTPError as error:
        if error.code != 400:  # the model may have no chat template
            raise
    return zlib.crc32(ascii(answers).encode()) / 2**32


def _play_text(base_url: str, prompt: str) -> list[str]:
    answers = [choice["text"] for choice in _post(f"{base_url}/completions", prompt=prompt, n=2)]
    (last,) = _post(f"{base_url}/completions", prompt=f"{prompt}{answers[1]} And then")
    return [*answers, last["text"]]


def _play_chat(base_url: str, prompt: str) -> list[str]:
    url = f"{base_url}/chat/completions"
    question = {"role": "user", "content": prompt}
    (first,) = _post(url, messages=[question])
    answers = [first["message"]["content"]]
    for turn in (first["message"], {"role": "assistant", "content": "An edited turn."}):
        (choice,) = _post(url, messages=[question, turn, {"role": "user", "content": "Go on."}])
        answers.append(choice["message"]["content"])
    return answers


def _post(url: str, **body: Any) -> Any:
    data = json.dumps({"model": "policy", **body}).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as response:
        return json.load(response)["choices"]
