"""What `train.recompute: tiled` does to the memory of a long sample."""

import itertools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treadle
from treadle.models.tiling import tiler

TOKENS = 1024
HIDDEN = 64
ROW = {"input_ids": [3 + index % 250 for index in range(TOKENS)]}
# The MLP has Llama-8B's proportions.
SHAPE = {"intermediate_size": 224, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}


@pytest.fixture(autouse=True)
def _in_proportion(monkeypatch):
    """Cut the sample into as many tiles as one of 16k tokens, and its logits into chunks."""
    monkeypatch.setattr(tiler, "TILE_TOKENS", TOKENS // 16)
    monkeypatch.setattr("treadle.kernels.chunked_head.chunk_logits", lambda device: 1)


@pytest.fixture
def trainer_for(make_recipe, tiny_model):
    def make(family, changes, precision="fp32", **sections):
        model = tiny_model(family, **SHAPE | {"num_hidden_layers": 2, "max_position_embeddings": TOKENS} | changes)
        train = {"recompute": "tiled", "precision": precision}
        return treadle.Trainer(make_recipe(model, train=train, data={"max_length": TOKENS}, **sections))

    return make


def test_it_cuts_the_allocators_peak_by_40_percent(trainer_for, monkeypatch):
    monkeypatch.setattr("treadle.kernels.cpu.buffers.LARGE", math.inf)  # torch's record lacks what NumPy allocates
    peaks = {}
    with trainer_for("qwen2", {}) as trainer:
        for mode in ("full", "tiled"):
            trainer.policy.model.checkpointing.mode = mode
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
                trainer.forward_backward([ROW])
            events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            peaks[mode] = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
            trainer.optim_step()
    assert peaks["tiled"] < 0.6 * peaks["full"], peaks


class LargestTensor(TorchDispatchMode):
    """Records the bytes of the largest tensor that an operation returns, except those with a row for each word."""

    def __init__(self):
        super().__init__()
        self.largest = (0, "")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and 259 not in tensor.shape:
                self.largest = max(self.largest, (tensor.untyped_storage().nbytes(), str(func)))
        return result


@pytest.mark.parametrize(
    ("family", "changes", "lora"),
    [
        ("qwen3", {"intermediate_size": 256}, {"quantize": "nf4", "dropout": 0.1}),
        pytest.param("qwen3_moe", {"num_experts_per_tok": 4}, {}, marks=pytest.mark.extended),
        pytest.param("gemma3_text", {"intermediate_size": 176}, {"dora": True}, marks=pytest.mark.extended),
    ],
    ids=["qlora", "moe", "dora"],
)
def test_no_tensor_is_larger_than_the_hidden_states(family, changes, lora, trainer_for):
    """In bf16, so that an fp32 copy of them would show."""
    largest = {}
    with trainer_for(family, changes, "bf16", lora={"rank": 4} | lora) as trainer:
        for mode in ("full", "tiled"):
            trainer.policy.model.checkpointing.mode = mode
            with LargestTensor() as watch:
                trainer.forward_backward([ROW])
            largest[mode] = watch.largest
            trainer.optim_step()
    hidden_states = TOKENS * HIDDEN * torch.bfloat16.itemsize
    assert largest["tiled"][0] == hidden_states, largest
    assert largest["full"][0] >= 3 * hidden_states
