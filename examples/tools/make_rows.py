"""Writes the example's questions beside this file. Each starts with two solved ones, for a small model to imitate."""

import json
from pathlib import Path

TRAIN = "buttons ribbons needles spools scarves socks hats gloves belts beads hooks looms combs rugs bags boots"
HELD_OUT = "coats shirts towels zips patches thimbles bobbins aprons"


def question(item):
    return {"role": "user", "content": f"How many {item} do we have?"}


def solved(item, amount):
    call = {"type": "function", "function": {"name": "count", "arguments": {"item": item}}}
    return [
        question(item),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "count", "content": str(amount)},
        {"role": "assistant", "content": f"We have {amount}."},
    ]


for name, items, copies in (("train", TRAIN, 8), ("eval", HELD_OUT, 4)):
    rows = [
        {"prompt": [*solved("pins", 7), *solved("caps", 3), question(item)], "item": item, "seed": f"{item} {copy}"}
        for copy in range(copies)
        for item in items.split()
    ]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
