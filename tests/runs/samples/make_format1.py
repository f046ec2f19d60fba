"""Write `format1.tar.gz`: runs that the last release of format 1 stopped halfway, and their unbroken metrics.

Run it from an empty folder, with that release's `src/` and `tests/` on PYTHONPATH. The rows are model-written.
"""

import json
import shutil
import tarfile
from pathlib import Path

import tiny
import treadle

SHARED = {
    "model": {"name": "./source"},
    "batch": {"rows": 2},
    "train": {"steps": 4, "precision": "fp32", "device": "cpu"},
}


def chat(question, answer, **keys):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **keys}]}


def recipe(name, **sections):
    merged = {key: SHARED.get(key, {}) | sections.get(key, {}) for key in SHARED | sections}
    return merged | {"output": {"dir": f"runs/{name}"}}


FILES = {
    "chats": [chat("Hi", "Hello"), chat("Count", "one two three " * 9), chat("Bye", "Bye <|im_end|> now")],
    "held": [chat("Hey", "Hello")],
    "pairs": [{"prompt": f"Pick {n}", "chosen": f" yes {n}", "rejected": " no"} for n in range(4)],
    "swift": [{"messages": [*chat("A", "a", loss=False)["messages"], *chat("B", "b")["messages"]]}],
}
RECIPES = {
    "sft": recipe(
        "sft",
        lora={"rank": 2},
        data={"train": "chats.jsonl", "eval": "held.jsonl", "max_length": 48},
        eval={"generate": True, "max_tokens": 2, "best": "loss"},
        train={"eval_every": 2},
    ),
    "dpo": recipe("dpo", lora={"rank": 2, "init": "adapter"}, data={"train": "pairs.jsonl"}, objective={"name": "dpo"}),
    "stream": recipe("stream", data={"train": "held.jsonl", "stream": True}),
    "swift": recipe("swift", data={"train": "swift.jsonl"}),
}

if __name__ == "__main__":
    tiny.save(tiny.build("llama", hidden_size=8, intermediate_size=8, num_hidden_layers=1), Path("source"))
    for name, rows in FILES.items():
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    shutil.copytree(treadle.train(RECIPES["sft"], ["output.dir=spare/first", "optimizer.lr=0.1"]).model, "adapter")
    for name, settings in RECIPES.items():
        Path(f"{name}.yaml").write_text(json.dumps(settings))
        Path(f"{name}.json").write_text(json.dumps(treadle.train(settings, [f"output.dir=spare/{name}"]).metrics))
        treadle.train(settings, callbacks=[lambda row: "stop" if row["step"] == 2 else None])
    shutil.rmtree("spare")
    paths = sorted(Path().iterdir())
    with tarfile.open("format1.tar.gz", "w:gz") as archive:
        for path in paths:
            archive.add(path)
