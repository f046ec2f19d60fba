"""Writes the example's orders beside this file. No held-out order is a training one."""

import itertools
import json
import random
from pathlib import Path

COLOURS = "red blue green white black grey pink brown yellow orange purple gold"
GOODS = "buttons ribbons needles socks hats gloves belts beads hooks bags boots coats shirts towels"
WORDINGS = ["I need {}.", "Send {}, please.", "Can I get {}?", "{}"]

draw, rows = random.Random(0), []
for count, colour, item in draw.sample(list(itertools.product(range(2, 100), COLOURS.split(), GOODS.split())), 1100):
    order = draw.choice(WORDINGS).format(f"{count} {colour} {item}")
    rows.append(
        {"system": "Write JSON.", "order": order, "json": json.dumps({"item": item, "colour": colour, "count": count})}
    )

for name, part in (("train.jsonl", rows[:1000]), ("eval.jsonl", rows[1000:])):
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in part))
