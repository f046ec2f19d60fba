"""This processor's best matrix-multiply rate in the dtype that treadle picks on it. Prints one JSON line."""

import json
import time

import torch

from treadle.parallel import devices
from treadle.parallel.heap import tuned_heap


def peak(dtype):
    best = 0.0
    for size in (1024, 2048, 3072):
        a, b = (torch.randn(size, size).to(dtype) for _ in range(2))
        for _ in range(8):
            start = time.perf_counter()
            a @ b.T
            best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


if __name__ == "__main__":
    cpu = torch.device("cpu")
    dtype = devices.compute_dtype("auto", cpu)
    with tuned_heap(2**30):
        print(json.dumps({"processor": devices.describe(cpu), "bf16": dtype == torch.bfloat16, "flops": peak(dtype)}))
