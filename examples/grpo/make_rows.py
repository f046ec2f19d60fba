"""Writes the example's questions beside this file. No held-out question is a training one."""

import json
import random
from pathlib import Path

COLOURS = ["red", "blue", "green", "white", "black", "grey", "pink", "brown"]
GOODS = ["buttons", "ribbons", "needles", "spools", "scarves", "socks"]

draw, rows = random.Random(0), {}
while len(rows) < 640:
    colours, counts, goods = draw.sample(COLOURS, 3), draw.sample(range(2, 100), 3), draw.choice(GOODS)
    first, second, third = (f"{count} {colour}" for count, colour in zip(counts, colours, strict=True))
    asked = draw.randrange(3)
    question = f"A shop has {first}, {second} and {third} {goods}. How many are {colours[asked]}?"
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    rows[question] = json.dumps({"prompt": prompt, "answer": counts[asked]}) + "\n"

lines = list(rows.values())
Path(__file__).with_name("train.jsonl").write_text("".join(lines[:512]))
Path(__file__).with_name("eval.jsonl").write_text("".join(lines[512:]))
