"""Compiled blocks, through whole runs."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import plain
import ranks
import treadle
from treadle.kernels import compiler
from treadle.models.replacements import block_compile
from treadle.models.tiling import tiler
from treadle.training import build, loop
from treadle.training.compile_choice import CompileChoice

# Generating code takes a minute, so unless this is set the traced graphs run on torch's own kernels.
SLOW = bool(os.environ.get("TREADLE_SLOW_TESTS"))
LORA = {"lora": {"rank": 4}}
QLORA = {"lora": {"rank": 4, "quantize": "nf4"}}
MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


@dataclass
class CompiledRun:
    folder: Path | None = None
    graphs: list[int] = field(default_factory=list)  # how many there were after each step
    saved: list[tuple[int, ...]] = field(default_factory=list)  # the shapes that the backward graphs take in
    backward_matmuls: int = 0

    def note_backward(self, graph, inputs):
        self.backward_matmuls += sum(node.target in MATMULS for node in graph.graph.nodes)
        for node in graph.graph.find_nodes(op="placeholder"):
            if torch.is_tensor(value := node.meta["val"]) and not node.name.startswith(("primals", "tangents")):
                # A pack's length is symbolic, and is noted as 0.
                self.saved.append(
                    tuple(size if isinstance(size, int) else size.node.maybe_as_int() or 0 for size in value.shape)
                )
        return make_boxed_func(graph)


def train_compiled(recipe, generate_code=SLOW):
    torch.compiler.reset()
    counters.clear()
    run = CompiledRun()
    step = loop._train_step

    def counting_step(*arguments):
        result = step(*arguments)
        run.graphs.append(counters["stats"]["unique_graphs"])
        return result

    traced = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        bw_compiler=run.note_backward,
        partition_fn=min_cut_rematerialization_partition,  # as Inductor does
    )
    with (
        mock.patch.object(compiler, "BACKEND", "inductor" if generate_code else traced),
        mock.patch.object(loop, "_train_step", counting_step),
    ):
        run.folder = treadle.train(recipe, ["train.compile=true"]).folder
    return run


def recompute(mode):
    return {"train": {"recompute": mode}}


@pytest.mark.parametrize(
    ("family", "sections", "graphs"),
    [
        pytest.param("llama", recompute("selective"), 4, id="selective"),
        pytest.param("qwen3", recompute("full") | {"parallel": {"offload_activations": True}}, 4, id="offload"),
        pytest.param("gemma2", {}, 4, id="windows"),
        # Five graphs, and five more for the pass without gradients that counts the picks.
        pytest.param("qwen3_moe", recompute("selective") | {"moe": {"counts": "exact"}}, 10, id="moe"),
        pytest.param("falcon_h1", recompute("selective"), 5, id="hybrid", marks=pytest.mark.extended),
        pytest.param("llama", recompute("tiled"), 0, id="tiled"),
    ],
)
def test_blocks_equal_the_stock_model_and_are_compiled_once(family, sections, graphs, make_recipe, tiny_model, steps):
    run = train_compiled(make_recipe(family, **sections))
    expected = plain.train(plain.load(tiny_model(family)), steps, "moe" in sections)
    plain.assert_same(plain.history(run.folder), expected)
    assert len({row["tokens"] for row in plain.metrics(run.folder)}) == 3
    assert run.graphs == [graphs] * 3  # for all the layers and pack lengths together


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "mode"),
    [("gemma4_text", "full"), ("gemma4_text", "selective"), ("gemma3n_text", "none"), ("llama4_text", "full")],
)
def test_layers_of_several_kinds_equal_the_stock_model(family, mode, make_recipe, tiny_model, steps):
    """Shared keys and values pass from one compiled layer to another, and so does their gradient."""
    run = train_compiled(make_recipe(family, **recompute(mode)))
    plain.assert_same(plain.history(run.folder), plain.train(plain.load(tiny_model(family)), steps))
    assert run.graphs[1] == run.graphs[2] > 0


@pytest.mark.parametrize(
    "sections",
    [
        pytest.param(LORA | recompute("full"), id="lora"),
        pytest.param(QLORA | recompute("none"), id="qlora"),
        pytest.param(QLORA | recompute("selective"), id="qlora-selective"),
    ],
)
def test_compiled_adapters_equal_eager_ones(sections, make_recipe):
    run = train_compiled(make_recipe(**sections))
    plain.assert_same(plain.history(run.folder), plain.history(treadle.train(make_recipe(**sections)).folder))
    assert run.graphs == [7] * 3  # the first layer's input takes no gradient, so it has three graphs of its own
    # Only activations are saved, and no dequantised weight.
    assert SLOW or all(0 in shape or 4 in shape for shape in run.saved)


def test_compiled_selective_recomputation_saves_less_and_repeats_no_matmul(make_recipe):
    def measure(mode):
        run = train_compiled(make_recipe(train={"recompute": mode, "steps": 1}), generate_code=False)
        return sum(shape[-1] for shape in run.saved if 0 in shape), run.backward_matmuls

    (usual_width, usual_matmuls), (width, matmuls) = map(measure, ["none", "selective"])
    assert matmuls == usual_matmuls == 2 * 7
    assert width < 0.7 * usual_width


def test_a_compiled_norm_with_an_fp32_weight_returns_the_compute_dtype(make_recipe, monkeypatch):
    """Otherwise queries and keys would be in fp32, and so would a residual stream to which a norm's output is added."""
    monkeypatch.setattr(compiler, "BACKEND", "eager")
    with treadle.Trainer(make_recipe("qwen2", train={"precision": "bf16"})) as trainer:
        norm = trainer.policy.model.network.model.model.norm
        x = torch.randn(1, 5, 64, dtype=torch.bfloat16)
        torch.testing.assert_close(compiler.compiled(norm.forward, fullgraph=True)(x), norm(x))


@pytest.mark.extended
def test_compiled_bf16_weights_are_close_to_eager_ones(make_recipe):
    train = {"precision": "bf16", "weights": "bf16", "recompute": "selective"}
    run = train_compiled(make_recipe("qwen3", train=train))
    eager = treadle.train(make_recipe("qwen3", train=train))
    assert run.graphs == [4] * 3
    for found, expected in zip(plain.metrics(run.folder), eager.metrics, strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)


@pytest.mark.extended
def test_compiled_blocks_can_turn_to_tiles_between_steps(make_recipe, tiny_model, steps, monkeypatch):
    """A step that runs out of memory does that."""
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "BACKEND", "inductor" if SLOW else "aot_eager")
    monkeypatch.setattr(tiler, "TILE_TOKENS", 16)
    found = []
    with treadle.Trainer(make_recipe(train={"compile": True, "recompute": "full"})) as trainer:
        for mode, rows in zip(("full", "tiled", "full"), steps, strict=True):
            trainer.policy.model.checkpointing.mode = mode
            found.append(trainer.forward_backward(rows) | trainer.optim_step())
    expected = plain.train(plain.load(tiny_model()), steps)
    assert [step["loss"] for step in found] == pytest.approx(expected.losses, rel=1e-5)
    assert [step["grad_norm"] for step in found] == pytest.approx(expected.norms, rel=1e-4)


def compiled_folder(recipe):
    return train_compiled(recipe).folder


@pytest.mark.parametrize("layout", ["replicate", "shard", "tensor", "sequence", "pipeline"])
def test_compiled_adapters_on_two_ranks(layout, make_recipe):
    recipe = make_recipe(**LORA, **recompute("selective"), parallel={layout: 2})
    folder, _ = ranks.run(2, ranks.call, __file__, "compiled_folder", recipe, timeout=600)
    plain.assert_same(plain.history(folder), plain.history(treadle.train(make_recipe(**LORA)).folder))


@pytest.fixture
def broken_compiler(monkeypatch):
    """It compiles the first graph of a layer, and fails on the second one's backward pass."""
    backward = mock.Mock(side_effect=[None, *[RuntimeError("no such instruction")] * 9])
    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        bw_compiler=lambda graph, inputs: backward() or make_boxed_func(graph),
    )
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "BACKEND", backend)


def test_auto_goes_on_uncompiled_after_a_failure(broken_compiler, make_recipe, tiny_model, steps, monkeypatch):
    monkeypatch.setattr(build, "choose_compilation", lambda *_: CompileChoice(True))  # as on a GPU
    with pytest.warns(UserWarning, match="goes on uncompiled, because compiling failed: no such instruction"):
        run = treadle.train(make_recipe(**recompute("full")))
    plain.assert_same(plain.history(run.folder), plain.train(plain.load(tiny_model()), steps))


def test_compilation_that_was_asked_for_never_falls_back(broken_compiler, make_recipe):
    with pytest.raises(Exception, match="no such instruction"):
        treadle.train(make_recipe(train={"compile": True}))


@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_self_test_finds_wrong_code(factor, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "BACKEND", lambda graph, inputs: lambda *x: [y * factor for y in graph(*x)])
    assert (block_compile.self_test(torch.device("cpu"), torch.bfloat16) is None) == (factor == 1)


@pytest.mark.gpu
def test_the_self_test_passes_on_a_gpu():
    assert block_compile.self_test(torch.device("cuda"), torch.bfloat16) is None


@pytest.mark.gpu
@pytest.mark.parametrize("sections", [{}, LORA, QLORA], ids=["full", "lora", "qlora"])
def test_generated_code_on_a_gpu(sections, make_recipe):
    train = {"device": "cuda", "precision": "bf16", "recompute": "selective"}
    run = train_compiled(make_recipe(train=train, **sections), generate_code=True)
    eager = treadle.train(make_recipe(train=train, **sections))
    assert run.graphs[0] == run.graphs[-1] > 0
    for found, expected in zip(plain.metrics(run.folder), plain.metrics(eager.folder), strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.02)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)
