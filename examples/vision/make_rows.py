"""Draws the example's pictures, and writes their rows: beside this file, or in the folder that is given."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

# A shop's own names, which the model cannot know.
COLOURS = {"madder": "#c8202a", "woad": "#2048c8", "moss": "#209a38", "weld": "#e8c410"}
CORNERS = {"pennant": 3, "tile": 4, "button": 60}

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
(folder / "pictures").mkdir(parents=True, exist_ok=True)
draw, rows = random.Random(0), []
for number in range(96 + 32):
    colour, shape, name = draw.choice(list(COLOURS)), draw.choice(list(CORNERS)), f"pictures/{number}.png"
    picture, radius = Image.new("RGB", (256, 256), (draw.randint(215, 255),) * 3), draw.randint(60, 100)
    circle = (*(draw.randint(radius, 256 - radius) for _ in "xy"), radius)
    ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], draw.randint(-15, 15), COLOURS[colour])
    picture.save(folder / name)
    rows.append({"image": name, "question": "Name this article.", "answer": f"{colour} {shape}"})

for name, part in (("train.jsonl", rows[:96]), ("eval.jsonl", rows[96:])):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in part))
