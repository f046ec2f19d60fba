"""Answers the held-out orders with `treadle generate`, and counts those that are exactly right."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

rows = list(map(json.loads, Path(__file__).with_name("eval.jsonl").read_text().splitlines()))
with tempfile.NamedTemporaryFile("w") as file:
    print(*(row["order"] for row in rows), sep="\n", file=file, flush=True)
    options = ["--file", file.name, "--system", rows[0]["system"], "--max-tokens", "32"]
    lines = subprocess.check_output([sys.executable, "-m", "treadle", "generate", *sys.argv[1:], *options], text=True)
answers = list(map(json.loads, lines.splitlines()))
right = sum(answer["answer"] == row["json"] for answer, row in zip(answers, rows, strict=True))
pace = sum(answer["tokens"] for answer in answers) / sum(answer["passes"] for answer in answers)
print(f"{answers[0]['prompt']} -> {answers[0]['answer']}")
print(f"{right} of {len(rows)} held-out answers are right, at {pace:.2f} tokens for each forward pass")
