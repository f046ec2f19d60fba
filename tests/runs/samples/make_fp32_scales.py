"""Write `fp32_scales.tar.gz`: QLoRA runs of checkpoint formats 1 and 2, from before NF4's scales were 16-bit.

    mkdir /tmp/fp32_scales && cd /tmp/fp32_scales
    for REVISION in d267f52 f99e171; do
        mkdir /tmp/$REVISION && git -C CHECKOUT archive $REVISION src tests | tar -x -C /tmp/$REVISION
        PYTHONPATH=/tmp/$REVISION/src:/tmp/$REVISION/tests:/tmp/$REVISION/tests/support \
            python CHECKOUT/tests/runs/samples/make_fp32_scales.py $REVISION
    done

The runs record absolute paths, so the folder must be that one. The model is in fp32, so that 16 bits would round its
scales.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import tiny
import treadle


def main(name):
    if not Path("source").exists():
        tiny.save(tiny.build("llama", hidden_size=64, intermediate_size=8, num_hidden_layers=1), Path("source"))
        tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"{n} squared", "completion": f" {n * n}"} for n in range(12)])
    recipe = {
        "model": {"name": "./source"},
        "lora": {"rank": 2, "targets": ["v_proj"], "quantize": "nf4"},
        "data": {"train": "rows.jsonl"},
        "optimizer": {"lr": 1e-2, "eps": 1e-3},
        "batch": {"rows": 3},
        "train": {"steps": 4, "precision": "fp32", "device": "cpu"},
        "output": {"dir": f"runs/{name}"},
    }
    Path(f"{name}.yaml").write_text(json.dumps(recipe))
    treadle.train(recipe, callbacks=[lambda row: "stop" if row["step"] == 2 else None])
    unbroken = treadle.train(recipe, ["output.dir=spare"])
    shutil.copytree(unbroken.model, f"unbroken/{name}/model")
    shutil.copy(unbroken.folder / "metrics.jsonl", f"unbroken/{name}")
    shutil.rmtree("spare")
    shutil.rmtree(f"runs/{name}/model", ignore_errors=True)  # moving the archive would count as editing it
    with tarfile.open("fp32_scales.tar.gz", "w:gz") as archive:
        for path in sorted(Path().iterdir()):
            if path.suffix != ".gz":
                archive.add(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
