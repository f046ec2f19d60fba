"""Writes the rows of the recipes in this folder: a shop's answers, which should give the count that was asked for."""

import json
import random
from pathlib import Path

COLOURS = ["red", "blue", "green", "white", "black", "grey", "pink", "brown"]
VAGUE = ["Some hats.", "A few hats.", "Enough hats."]  # replies that give no count

draw, pairs = random.Random(0), {}
while len(pairs) < 320:
    (asked, other), (right, wrong) = draw.sample(COLOURS, 2), draw.sample(range(2, 100), 2)
    stock = " and ".join(draw.sample([f"{right} {asked}", f"{wrong} {other}"], 2))
    question = f"We had {stock} hats, and sold the {other} ones. How many are left?"
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    pairs[question] = prompt, *([{"role": "assistant", "content": f"{count} hats."}] for count in (right, wrong))

for name, part in (("train", list(pairs.values())[:256]), ("eval", list(pairs.values())[256:])):
    kinds = {
        "answers": [{"messages": prompt + good} for prompt, good, _ in part],
        "pairs": [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in part],
        "labelled": [
            {"prompt": p, "completion": [bad, good][i % 2], "label": bool(i % 2)}
            for i, (p, good, bad) in enumerate(part)
        ],
        "graded": [
            {"question": p[-1]["content"], "reply": good[0]["content"] if i % 2 else VAGUE[i % 3], "grade": i % 2}
            for i, (p, good, _) in enumerate(part)
        ],
    }
    for kind, rows in kinds.items():
        Path(__file__).with_name(f"{kind}-{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
