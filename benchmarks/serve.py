"""`treadle serve` beside `transformers serve` and `llama-server`, and the paged KV cache beside dense slots.

Every server gets the same greedy text completions at once, through the `openai` client. No two prompts start alike, so
no prefix cache helps. A rate counts the tokens that the server reports, over the time until its last answer. The
servers take turns, round by round. Run it on an idle machine.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from job import MODEL
from servers import ServerFailed, llama_settings, running, transformers_settings, treadle_settings
from treadle.runtime.machine import cpu_info

PROMPT_ROOM = 128  # tokens; a prompt has about 64
LONG_PROMPT = 2000
GROUP = 8
WORDS = {
    "hero": ["baker", "sailor", "teacher", "miner", "painter", "doctor", "farmer", "weaver"],
    "place": ["harbour town", "mountain village", "desert city", "river valley", "northern island", "forest camp"],
    "thing": ["a sealed letter", "a broken clock", "an old map", "a silver key", "a wooden box", "a strange coin"],
    "season": ["spring", "summer", "autumn", "winter"],
}
STORY = (
    "{number}. The {hero} of the {place}\n\nThis is a long story in many chapters. It tells how a {hero} found {thing} "
    "one {season}, and of all that followed from it, day by day.\n\nChapter 1\n\nOn the first morning of {season}, the "
    "{hero} woke early and"
)


@dataclass(frozen=True)
class Round:
    """What a server made of one batch of requests."""

    texts: list[str]
    prompt_tokens: int
    tokens: int
    seconds: float
    cpu_seconds: float

    @property
    def rate(self):
        return self.tokens / self.seconds


def prompts_of(round_number, count):
    """Return a round's prompts. Each starts with a number of its own, whose first digits vary the most."""
    draw = random.Random(round_number)
    numbers = (f"{index:05}"[::-1] for index in range(round_number * count, (round_number + 1) * count))
    return [STORY.format(number=n, **{name: draw.choice(words) for name, words in WORDS.items()}) for n in numbers]


def play(server, args, round_number, tokens):
    """Send one round's requests at once, and wait for all the answers."""

    def ask(prompt):
        request = {"model": args.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        if not args.stream:
            answer = server.client.completions.create(**request)
            return answer.choices[0].text, answer.usage
        chunks = list(server.client.completions.create(**request, stream=True, stream_options={"include_usage": True}))
        return "".join(choice.text for chunk in chunks for choice in chunk.choices), chunks[-1].usage

    with server.turn(), ThreadPoolExecutor(args.requests) as pool:
        cpu_before = server.cpu_seconds()
        began = time.perf_counter()
        texts, usages = zip(*pool.map(ask, prompts_of(round_number, args.requests)), strict=True)
        seconds = time.perf_counter() - began
        cpu_seconds = server.cpu_seconds() - cpu_before
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    return Round(list(texts), prompt_tokens, sum(usage.completion_tokens for usage in usages), seconds, cpu_seconds)


def warm_up(server, args):
    play(server, args, 0, tokens=4)


def fastest(name, settings, args):
    """Try each setting for one round, and return the fastest."""
    rates = {}
    for index, setting in enumerate(settings):
        try:
            with running(setting, args.model) as server:
                warm_up(server, args)
                result = play(server, args, 1, args.tokens)
        except ServerFailed as error:
            print(f"{name}: {error}", flush=True)
            continue
        rates[index] = result.rate
        print(f"{name:20}{result.rate:7.1f} tokens/s, {result.cpu_seconds:6.1f} CPU s: {setting.label}", flush=True)
    if not rates:
        raise SystemExit(f"{name} starts with none of its settings")
    return settings[max(rates, key=rates.get)]


def against_servers(args):
    length = PROMPT_ROOM + args.tokens
    candidates = {"treadle serve": treadle_settings(args)}
    if "transformers" in args.only:
        candidates["transformers serve"] = transformers_settings(args, length)
    if "llama" in args.only:
        candidates["llama-server"] = llama_settings(args, length)
    chosen = {
        name: fastest(name, settings, args) if args.sweep and len(settings) > 1 else settings[0]
        for name, settings in candidates.items()
    }

    rounds = {name: [] for name in chosen}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(running(setting, args.model)) for name, setting in chosen.items()}
        for server in servers.values():
            warm_up(server, args)
        for number in range(1, args.rounds + 1):
            for name, server in servers.items():
                rounds[name].append(play(server, args, number, args.tokens))

    for name, results in rounds.items():
        report(name, chosen[name], results, rounds["treadle serve"])


def report(name, setting, results, ours):
    """Print a server's rates, and for a rival how its work and its speed compare with treadle's."""
    tokens = sum(result.tokens for result in results)
    prompt_tokens = sum(result.prompt_tokens for result in results)
    cpu_seconds = sum(result.cpu_seconds for result in results)
    print(f"{name} ({setting.label})")
    print(f"  {spread([result.rate for result in results], 1)} tokens/s")
    print(f"  {tokens} tokens after {prompt_tokens} of prompts, in {cpu_seconds:.1f} CPU seconds")
    if results is ours:
        return
    pairs = list(zip(ours, results, strict=True))
    same = [a == b for mine, theirs in pairs for a, b in zip(mine.texts, theirs.texts, strict=True)]
    print(f"  {sum(same)} of {len(same)} answers are treadle's, to the letter")
    print(f"  treadle is {spread([mine.rate / theirs.rate for mine, theirs in pairs], 2)} times as fast")
    if any(mine.prompt_tokens != theirs.prompt_tokens for mine, theirs in pairs):
        raise SystemExit(f"{name} read other prompts than treadle did")


def spread(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def against_dense_slots(args):
    """Sample a group after a long prompt. Dense slots hold the prompt and the longest answer once for each member."""
    from treadle.sampling.engine.build import build_engine
    from treadle.sampling.prompted_model import PromptedModel
    from treadle.sampling.sampler import Request, complete

    loaded = PromptedModel(args.model, False, device=args.device, precision=args.precision)
    prompt = loaded.encoder.tokenizer("\n\n".join(prompts_of(0, LONG_PROMPT // 20)))["input_ids"][:LONG_PROMPT]
    length = len(prompt) + args.tokens
    engine = build_engine(loaded.model, loaded.attend, loaded.dtype, GROUP, length)
    (completions,) = complete(engine, [Request(prompt, args.tokens, seed=0, count=GROUP)])
    tokens = sum(len(completion.tokens) for completion in completions)

    config = loaded.model.config.get_text_config()
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * loaded.dtype.itemsize
    dense = GROUP * length * token_bytes
    paged = engine.stats().allocated_bytes
    print(f"{GROUP} completions of a {len(prompt)}-token prompt, {tokens} tokens in all")
    print(f"  the pages take {paged / 2**20:.0f} MB, and dense slots {dense / 2**20:.0f} MB: {paged / dense:.1%}")


def main():
    parts = ["treadle", "transformers", "llama", "cache"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts, help="treadle runs with any rival")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--sweep", action="store_true", help="first try each rival's settings, and race its fastest")
    parser.add_argument("--transformers-python", default=sys.executable, help="a Python with transformers[serving]")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--gguf", help="the model from `treadle export --format gguf`, in the same precision")
    args = parser.parse_args()
    if "llama" in args.only and not args.gguf:
        parser.error("llama-server needs --gguf; --only leaves it out")

    warnings.filterwarnings("ignore", "deprecated")  # says the client of text completions, which need no chat template
    print(f"{cpu_info('model name')}, {len(os.sched_getaffinity(0))} cores; {args.device}, {args.precision}")
    print(f"{args.model}: {args.requests} requests at once, of up to {args.tokens} tokens", flush=True)
    if set(args.only) != {"cache"}:
        against_servers(args)
    if "cache" in args.only:
        against_dense_slots(args)


if __name__ == "__main__":
    try:
        main()
    except ServerFailed as error:
        raise SystemExit(str(error)) from None
