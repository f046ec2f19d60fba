"""Write `release_runs.tar.gz`: runs that release d267f52 stopped halfway, and what it reached when left unbroken.

    mkdir /tmp/release /tmp/release_runs
    git archive d267f52 src tests | tar -x -C /tmp/release
    cd /tmp/release_runs
    PYTHONPATH=/tmp/release/src:/tmp/release/tests python CHECKOUT/tests/runs/samples/make_release_runs.py

The runs record absolute paths, so the folder must be that one. The rows are model-written.
"""

import json
import shutil
import tarfile
from pathlib import Path

import tiny
import treadle

STOP_AT = 2
DEFAULTS = {
    "model": {"name": "./source"},
    "data": {"train": "chats.jsonl"},
    # With the usual eps, Adam would turn the rounding noise of another processor into whole steps.
    "optimizer": {"lr": 1e-2, "eps": 1e-3, "schedule": "linear", "weight_decay": 0.1},
    "batch": {"rows": 3},
    "train": {"steps": 4, "precision": "fp32", "device": "cpu"},
}
REWARD = """import zlib


def checksum(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
"""
STREAM_ENCODINGS = {
    "utf8.jsonl": "utf-8",
    "utf8_bom.jsonl": "utf-8",
    "utf16_le.jsonl": "utf-16-le",
    "utf16_be.json": "utf-16-be",
    "utf16_le.csv": "utf-16-le",
    "utf32_le.jsonl": "utf-32-le",
}
RECIPES = {
    "full": {},
    "qlora": {
        "model": {"name": "./wide"},
        "lora": {"rank": 64, "alpha": 64, "targets": ["q_proj"], "quantize": "nf4"},
        "optimizer": {"bits": 8},
    },
    "muon": {"optimizer": {"name": "muon", "qk_clip": 0.2, "muon": {"dtype": "fp32"}}},
    "grpo": {
        "data": {"train": "prompts.jsonl"},
        "objective": {
            "name": "grpo",
            "rewards": ["reward.py:checksum"],
            "num_generations": 3,
            "max_completion_length": 4,
            "max_staleness": 0,
        },
    },
    # A step takes two rows of each file, so each stops inside its second buffer, at a place other than its start.
    "stream": {
        "data": {"train": [{"path": name, "weight": 1} for name in STREAM_ENCODINGS], "stream": True, "buffer": 3},
        "batch": {"rows": 2 * len(STREAM_ENCODINGS)},
    },
}


def exchanges(topic):
    """Return questions and answers whose characters take one to four bytes in UTF-8."""
    return [{"prompt": f"{topic} {n}: é毛🧶", "completion": f" {'ß' * n}{n * n}"} for n in range(10)]


def write_stream(name, encoding):
    """Write rows in the layout of the file's suffix. All files but the first have a byte-order mark and CRLF."""
    rows = exchanges(name)
    if name.endswith(".csv"):
        text = "prompt,completion\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in rows)
    elif name.endswith(".json"):
        text = json.dumps(rows, ensure_ascii=False, indent=1)
    else:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if name != "utf8.jsonl":
        text = "\ufeff" + text.replace("\n", "\r\n")
    Path(name).write_bytes(text.encode(encoding))


def write_inputs():
    small = {"intermediate_size": 8, "num_hidden_layers": 1}
    tiny.save(tiny.build("llama", hidden_size=8, **small), Path("source"))
    tiny.save(tiny.build("llama", hidden_size=64, **small).bfloat16(), Path("wide"))
    chats = []
    for row in exchanges("Chat"):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        chats.append({"messages": turns})
    tiny.write_rows(Path("chats.jsonl"), chats)
    tiny.write_rows(Path("prompts.jsonl"), [{"prompt": chat["messages"][:1]} for chat in chats])
    for name, encoding in STREAM_ENCODINGS.items():
        write_stream(name, encoding)
    Path("reward.py").write_text(REWARD)


def write_run(name, sections):
    """Write the recipe, the stopped run, and the unbroken run's metrics and final weights."""
    recipe = {key: DEFAULTS.get(key, {}) | sections.get(key, {}) for key in DEFAULTS | sections}
    recipe["output"] = {"dir": f"runs/{name}"}
    Path(f"{name}.yaml").write_text(json.dumps(recipe))
    treadle.train(recipe, callbacks=[lambda row: "stop" if row["step"] == STOP_AT else None])

    unbroken = treadle.train(recipe, [f"output.dir=spare/{name}"])
    expected = Path("unbroken", name)
    expected.mkdir(parents=True)
    shutil.copy(unbroken.folder / "metrics.jsonl", expected)
    [weights] = unbroken.model.glob("*.safetensors")
    shutil.copy(weights, expected)


def main():
    write_inputs()
    for name, sections in RECIPES.items():
        write_run(name, sections)
    shutil.rmtree("spare")
    paths = sorted(path for path in Path().iterdir() if path.name != "__pycache__")
    with tarfile.open("release_runs.tar.gz", "w:gz") as archive:
        for path in paths:
            archive.add(path)


if __name__ == "__main__":
    main()
