"""Writes the example's rows beside this file. The held-out ones share no thing, container or room with the others."""

import json
import random
from pathlib import Path

THINGS = {
    "train": "key ring map coin watch book knife lamp letter photo ticket spoon hat glove brush clock",
    "eval": "passport whistle compass needle marble ribbon battery stamp torch comb doll flute cable apple shell rope",
}
CONTAINERS = {
    "train": "box jar crate drawer basket chest sack tin trunk pouch bucket cabinet",
    "eval": "backpack cupboard purse bin pot case folder tub closet bottle bowl safe",
}

draw = random.Random(0)
numbers = draw.sample(range(15, 100), 85)
ROOMS = {"train": numbers[:37], "eval": numbers[37:]}

for split, count in (("train", 192), ("eval", 48)):
    things = THINGS[split].split()
    rows = [
        {
            "thing": things[number % len(things)],
            "containers": draw.sample(CONTAINERS[split].split(), draw.choice([1, 2, 3])),
            "room": ROOMS[split][number % len(ROOMS[split])],
        }
        for number in range(count)
    ]
    Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
