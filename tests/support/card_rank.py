"""One rank of a run whose ranks may share a card. It is a new process, since a forked one may be unable to use CUDA.

python card_rank.py RECIPE BACKEND
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import treadle
from treadle.kernels.four_bit import matmul
from treadle.parallel import devices
from treadle.parallel.launch.cluster import on_loopback
from treadle.parallel.mesh import Mesh


def force_fsdp(backend):
    """Give a lone rank the process group and the mesh that it has only with `parallel.offload`."""
    os.environ.update(on_loopback())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    build = Mesh.__init__
    Mesh.__init__ = lambda mesh, settings, device: build(mesh, settings.model_copy(update={"offload": True}), device)


def record_nf4_bytes():
    """Return a set that gets the digest of each packed matrix that the model computes with."""
    digests = set()
    multiply = matmul.PACKED_MATMUL

    def recording(rows, packed, *arguments):
        if not packed.is_meta and type(packed).__name__ != "FakeTensor":
            copy = packed.detach().to("cpu", copy=True)  # FSDP could not free a tensor that NumPy has seen
            digests.add(hashlib.sha256(copy.numpy().tobytes()).hexdigest())
        return multiply(rows, packed, *arguments)

    matmul.PACKED_MATMUL = recording
    return digests


def main(recipe, backend):
    devices.BACKENDS["cuda"] = backend  # NCCL refuses two ranks on one card
    if os.environ["WORLD_SIZE"] == "1":
        force_fsdp(backend)
    digests = record_nf4_bytes()
    treadle.train(recipe)
    Path(f"{recipe}.nf4-{os.environ['RANK']}").write_text(json.dumps(sorted(digests)))


if __name__ == "__main__":
    main(*sys.argv[1:])
