"""Python values from rank 0 to the other ranks."""

import tracemalloc

import numpy as np
import torch

import ranks
from treadle.parallel.launch.cluster import find_place, process_group
from treadle.parallel.mesh import Mesh
from treadle.recipe.sections.hardware import ParallelSettings


def arrays():
    random = np.random.default_rng(0)
    routes = [np.frombuffer(random.bytes(2**18), np.uint8).reshape(-1, 4, 2) for _ in range(16)]
    wide = random.random((200, 300))
    return {"routes": routes, "others": [wide.T, wide[::2, ::2], np.arange(3), np.zeros(0), "text"]}


def peak_in_values():
    """Return this rank's peak memory during a broadcast, as a multiple of the value's size."""
    with process_group(find_place(), "gloo", ParallelSettings()):
        mesh = Mesh(ParallelSettings(), torch.device("cpu"))
        expected = arrays()
        tracemalloc.start()
        found = mesh.broadcast(expected if mesh.rank == 0 else None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    np.testing.assert_equal(found, expected)
    return peak / sum(np.asarray(array).nbytes for group in expected.values() for array in group)


def test_large_arrays_arrive_whole_and_are_held_once():
    sender, receiver = ranks.run(2, ranks.call, __file__, "peak_in_values", reuse=True)
    assert sender < 0.3
    assert receiver < 1.2
