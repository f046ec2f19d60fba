"""Writes the example's stock beside this file."""

import json
import random
from pathlib import Path

TRAIN = "buttons ribbons needles spools scarves socks hats gloves belts beads hooks looms combs rugs bags boots"
HELD_OUT = "coats shirts towels zips patches thimbles bobbins aprons"

draw = random.Random(0)
for split, items in (("train", TRAIN), ("eval", HELD_OUT)):
    rows = [{"item": item, "amount": draw.randrange(10, 1000)} for item in 2 * items.split()]
    Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
