"""Settings that change only speed or memory, through whole runs."""

import contextlib
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import plain
import plain_grpo
import tiny
import treadle
from treadle.kernels import attention, linear
from treadle.parallel import activation_offload
from treadle.sampling.engine.build import build_engine
from treadle.sampling.engine.decoders import cuda_graphs
from treadle.sampling.sampler import Request, complete
from treadle.training.loss import StepLoss

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.compile=true", "kernels.swiglu=fused"], "train.compile cannot be used with kernels.swiglu"),
        (["train.precision=fp8", "lora.rank=4"], "fp8 cannot be used with lora"),
        (["kernels.attention=flash2"], "flash2 cannot run here, because it needs train.device: cuda"),
        (["kernels.rope=ascend"], "ascend cannot run here, because it needs train.device: npu"),
    ],
)
def test_refusals(overrides, message, make_recipe):
    with pytest.raises(treadle.TreadleError, match=message):
        treadle.train(make_recipe(), overrides)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_offloaded_activations_change_no_bit(recompute, make_recipe, monkeypatch):
    monkeypatch.setattr(activation_offload, "BLOCK", 4096)
    monkeypatch.setattr(activation_offload, "SMALLEST", 1)
    runs = [
        treadle.train(make_recipe(train={"recompute": recompute, "steps": 1}, parallel={"offload_activations": on}))
        for on in (False, True)
    ]
    plain.assert_identical(*(run.folder for run in runs))


def test_offload_frees_activations_leaves_weights_and_fetches_one_block_ahead(monkeypatch):
    monkeypatch.setattr(activation_offload, "SMALLEST", 1)
    monkeypatch.setattr(activation_offload, "BLOCK", 512)
    model, made, sent, fetched = tiny.build("llama"), [], [], []
    send = activation_offload._HostStore.send
    monkeypatch.setattr(activation_offload._HostStore, "send", lambda store: [sent.append(store), send(store)])
    activation_offload.offload_activations(model, CPU)
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, x, y: made.append(weakref.ref(y.untyped_storage())))
    model.model.layers[3].mlp.up_proj.weight.register_hook(lambda _: fetched.extend(store.fetched for store in sent))
    loss = model(torch.arange(5)[None], use_cache=False).logits.sum()
    assert [storage() for storage in made] == [None] * 4
    sizes = [list(map(len, blocks)) for store in sent for blocks in store.blocks.values()]
    assert max(sizes, key=sum) == [512, 512, 512, 384]  # an MLP's 5 x 96 floats, and no weight
    loss.backward()
    assert fetched == [False, False, True, True]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masks = "index" in function.__name__ and isinstance(args[1], list | tuple)
        masks = masks and any(torch.is_tensor(index) and index.dtype == torch.bool for index in args[1])
        self.seen.append("nonzero" if masks else function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


class Methods(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "tolist", "numpy", "cpu"}


@pytest.mark.parametrize(
    ("family", "sections", "waits"),
    [
        ("llama", {}, False),
        ("qwen3", {"lora": {"rank": 4}, "train": {"precision": "bf16", "recompute": "selective"}}, False),
        ("gemma2", {"objective": {"name": "asft"}, "optimizer": {"name": "muon", "qk_clip": 9}}, False),
        ("mixtral", {"kernels": {"experts": "reference"}}, True),
    ],
)
def test_no_pack_of_a_dense_model_waits_for_the_device(family, sections, waits, make_recipe, monkeypatch):
    operators, score = Operators(), StepLoss.accumulate

    def watched(*args, **kwargs):
        with operators, Methods(operators.seen):
            return score(*args, **kwargs)

    monkeypatch.setattr(StepLoss, "accumulate", watched)
    monkeypatch.setattr(
        "treadle.parallel.parallelize.add_rows_in_place", lambda embedding: None
    )  # only a CPU does that
    treadle.train(
        make_recipe(family, batch={"micro_tokens": 40}, **sections), ["train.steps=1", "kernels.linear=reference"]
    )
    assert "mm" in operators.seen
    assert bool(WAITS & set(operators.seen)) == waits, WAITS & set(operators.seen)


def test_selective_recomputation_keeps_an_adapted_product(make_recipe, monkeypatch):
    def products(recompute):
        shapes = []

        def product(left, right, total=None):
            shapes.append(right.shape)
            return linear.reference(left, right, total)

        monkeypatch.setitem(linear.BACKENDS, "reference", product)
        train = {"recompute": recompute, "steps": 1}
        treadle.train(make_recipe(lora={"rank": 4}, train=train, kernels={"linear": "reference"}))
        return sum(4 not in shape for shape in shapes)

    assert 4 * 7 < products("none") == products("selective") == products("full") - 4 * 7


@pytest.mark.parametrize("fault", [None, "stale", "refused"])
@torch.no_grad()
def test_decoding_in_graphs_of_a_few_shapes(fault, tiny_model, monkeypatch):
    """The stand-in for a graph repeats the call that was captured, with the same tensors."""
    captured = []

    def capture(work):
        captured.append(work)
        if fault == "refused":
            raise RuntimeError("the model waits for the device")
        return (lambda: None) if fault else work

    monkeypatch.setattr(cuda_graphs, "capture_on", lambda device: capture)
    stock, model = (plain.load(tiny_model("mistral")) for _ in range(2))
    engine = build_engine(model, attention.sdpa, torch.float32, 7, 280)
    requests = [
        Request([50 + i % 99 for i in range(length)], 12, length, 3, stop_ids=range(2, 40))
        for length in (1, 9, 252, 17)
    ]
    with pytest.warns(UserWarning, match="without CUDA graphs") if fault else contextlib.nullcontext():
        groups = complete(engine, requests)
    assert len(captured) == 1 if fault else 2 < len(captured) <= 6
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = plain_grpo.log_probs(stock, request.prompt, completion.tokens, 1.0)
            assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
