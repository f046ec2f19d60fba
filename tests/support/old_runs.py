"""The archives in `runs/samples/`, which hold run folders that earlier releases wrote."""

import json
import shutil
import zlib
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "runs" / "samples"


def unpack(name, folder):
    """Unpack the archive that was made in /tmp/NAME, and rewrite its paths as if it had been made in `folder`."""
    shutil.unpack_archive(SAMPLES / f"{name}.tar.gz", folder)
    for pattern in ("state.json", "recipe.yaml", "adapter_config.json"):
        for path in folder.rglob(pattern):
            path.write_text(path.read_text().replace(f"/tmp/{name}", str(folder)))
    for path in folder.rglob("rank-0.json"):
        sums = json.loads(path.read_text())
        sums["crc32"]["state.json"] = f"{zlib.crc32(path.with_name('state.json').read_bytes()):08x}"
        path.write_text(json.dumps(sums))
