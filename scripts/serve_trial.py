"""Many clients at once against `treadle serve`, a quarter of them leaving early.

It fails if an answer differs from stock transformers' greedy one or is lost, if a request is left behind, or if the
server's memory grows after the first third of the time, in which the KV cache fills.
"""

import argparse
import asyncio
import statistics
import sys
import time

import psutil
from served_command import treadle_serve

import load_trial

GROWTH = 0.03  # of the resident size, between the middle third and the last


async def watched(work, pid):
    """Return the work's result, and the server's resident size in MB at each second."""
    task = asyncio.ensure_future(work)
    sizes = []
    while not task.done():
        sizes.append(psutil.Process(pid).memory_info().rss / 2**20)
        await asyncio.wait([task], timeout=1)
    return task.result(), sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=24, help="different chats")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--slots", type=int, default=48, help="fewer than the clients, so that some leave the queue")
    parser.add_argument("--cache-mb", type=int, default=192)
    args = parser.parse_args()

    cases = load_trial.stock_cases(args.model, args.cases, args.max_tokens)
    with treadle_serve(args.model, "--slots", str(args.slots), "--cache-mb", str(args.cache_mb)) as (process, url):
        end = time.monotonic() + args.seconds
        clients = load_trial.run_clients(url, cases, args.clients, more=lambda _: time.monotonic() < end)
        outcome, sizes = asyncio.run(watched(clients, process.pid))
        time.sleep(1)
        left_behind = load_trial.left_behind(url)

    third = max(len(sizes) // 3, 1)
    first, middle, last = map(statistics.median, (sizes[:third], sizes[third:-third] or sizes, sizes[-third:]))
    print(f"{outcome.right} right, {len(outcome.wrong)} wrong, {len(outcome.lost)} lost, {outcome.left} left early")
    print(f"Left behind in the server: {left_behind or 'nothing'}")
    print(f"Median resident size in each third: {first:.0f}, {middle:.0f} and {last:.0f} MB; peak {max(sizes):.0f} MB")
    for problem in [*outcome.wrong, *outcome.lost][:5]:
        print(problem)
    sys.exit(bool(outcome.wrong or outcome.lost or left_behind or not outcome.right or last > (1 + GROWTH) * middle))


if __name__ == "__main__":
    main()
