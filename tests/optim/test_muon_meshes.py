"""`treadle.Muon` on DTensors, on 8 real ranks: given the same gradients, it gives the sequential step's very bits.

One set of ranks runs every case, and each case is then reported as a test.
"""

import copy
import functools
import itertools
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

import ranks
import tiny
import treadle
from treadle.optim.muon.blocks import MatrixBlocks
from treadle.optim.muon.iteration import NewtonSchulz
from treadle.optim.muon.plan import Matrix, make_plan, volume
from treadle.parallel.launch.cluster import find_place, process_group
from treadle.recipe.sections.hardware import ParallelSettings

MESHES = [(8, 1, 1), (1, 8, 1), (2, 4, 1), (1, 1, 8), (1, 4, 2), (2, 2, 2)]  # replicate, shard, tensor
# Four heads of 12 on 8 ranks: shards end inside heads. 18 rows give 3, 3, 3, 3, 3, 3, 0 and 0.
SMALL = {"hidden_size": 48, "intermediate_size": 18, "num_key_value_heads": 4}
DEEP = {"num_hidden_layers": 8, "attention_bias": False, "mlp_bias": False}  # each rank can get one of each matrix
THRESHOLD = 100

mesh_of = functools.cache(functools.partial(init_device_mesh, "cpu"))


def sharded(whole, sizes, stages=1):
    mesh = mesh_of((stages, *sizes), mesh_dim_names=("stage", "replicate", "shard", "tensor"))
    model = copy.deepcopy(whole)
    for layer in model.model.layers:
        for name, module in list(layer.named_modules()) if sizes[2] > 1 else ():
            if isinstance(module, nn.Linear):
                style = RowwiseParallel if name.endswith(("o_proj", "down_proj")) else ColwiseParallel
                parallelize_module(module, mesh["tensor"], style(), src_data_rank=None)
    if sizes[0] * sizes[1] > 1:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["replicate", "shard"] if sizes[0] > 1 else mesh["shard"])
    return model


def piece(whole, like):
    """Of a tensor that every rank has. FSDP's cut of a tensor-parallel piece comes second."""
    if not isinstance(like, DTensor):
        return whole.clone()
    mesh, cuts = like.device_mesh, list(enumerate(like.placements))
    for axis, cut in sorted(cuts, key=lambda pair: "Strided" in type(pair[1]).__name__):
        if hasattr(cut, "dim"):
            chunks = [*whole.chunk(mesh.size(axis), cut.dim), *[whole.narrow(cut.dim, 0, 0)] * mesh.size(axis)]
            whole = chunks[mesh.get_local_rank(axis)]
    return DTensor.from_local(whole.contiguous().clone(), mesh, like.placements, shape=like.shape, stride=like.stride())


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Pair:
    """A whole model and its sharded copy, each with its optimizer."""

    def __init__(self, whole, model, dtype=torch.float32, qk_clip=None, **options):
        self.whole, self.model, self.clips = whole, model, bool(qk_clip)
        self.sequential = treadle.Muon(whole, lr=0.02, dtype=dtype, qk_clip=qk_clip)
        self.parallel = treadle.Muon(model, lr=0.02, dtype=dtype, qk_clip=qk_clip, **options)

    def pairs(self):
        return zip(self.whole.named_parameters(), self.model.parameters(), strict=True)

    def run(self, steps=range(3)):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            for (name, weight), shard in self.pairs():
                weight.grad = torch.randn(weight.shape, generator=generator) * ("layers.1.self_attn.v" not in name)
                shard.grad = piece(weight.grad, shard)
                if step == 1 and "layers.0.self_attn" in name:
                    weight.grad = shard.grad = None
            logits = None
            if self.clips:  # each rank has seen its own
                logits = 0.58 * THRESHOLD * torch.randn(8, len(self.whole.model.layers), 4, generator=generator)
                logits = logits.abs()
            self.sequential.step(max_logits=logits.amax(0) if self.clips else None)
            self.parallel.step(max_logits=logits[dist.get_rank()] if self.clips else None)
            if self.clips:
                assert 0 < self.parallel.clipped_heads == self.sequential.clipped_heads < logits[0].numel()
        for (name, weight), shard in self.pairs():
            ours, theirs = ({"weight": w, **o.state[w]} for w, o in ((shard, self.parallel), (weight, self.sequential)))
            for key in {"weight", "momentum_buffer", "exp_avg", "exp_avg_sq"} & set(theirs):
                # torch's fused AdamW rounds the last few elements of a tensor in another way than the rest.
                limit = 0 if "momentum_buffer" in theirs else 2 * torch.finfo().eps * theirs[key].abs().max()
                assert getattr(ours[key], "placements", None) == getattr(shard, "placements", None)
                assert ((local(ours[key]) - local(piece(theirs[key], shard))).abs() <= limit).all(), (name, key)


@functools.cache
def built(family, sizes, stages, **changes):
    """A whole model and two copies, one of them sharded. Sharding takes as long as a case, so the cases share them."""
    first = tiny.build(family, **changes)
    return first, copy.deepcopy(first), sharded(first, sizes, stages)


def whole_and_sharded(family, sizes, stages=1, **changes):
    """A whole model and its sharded copy, with their first weights."""
    first, whole, model = built(family, sizes, stages, **changes)
    for value, weight, shard in zip(first.parameters(), whole.parameters(), model.parameters(), strict=True):
        with torch.no_grad():
            weight.copy_(value)
            local(shard).copy_(local(piece(value, shard)))
    return whole, model


def dense(sizes, family="llama", stages=1, **options):
    changes = SMALL | ({"intermediate_size": 40} if sizes[2] > 1 else {})
    if family == "llama" and "chunk_size" not in options:  # only the cases of chunk sizes need many matrices
        changes["num_hidden_layers"] = 2
    Pair(*whole_and_sharded(family, sizes, stages, **changes), **options).run()


def experts(family, shape, placements):
    whole, mesh = tiny.build(family), mesh_of(shape)
    model = copy.deepcopy(whole)
    for module, (name, weight) in [(m, p) for m in model.modules() for p in m.named_parameters(recurse=False)]:
        if weight.ndim == 3:
            setattr(
                module, name, nn.Parameter(distribute_tensor(weight.detach(), mesh, placements, src_data_rank=None))
            )
    calls, exchange = [], dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *given, **more: calls.append(1) or exchange(*given, **more))
        Pair(whole, model).run()
    assert bool(calls) == (placements != [Shard(0)])  # whole experts need no other rank


def fewer_matrices_than_ranks():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(7, 18), nn.Linear(18, 3))
    Pair(whole, fully_shard(copy.deepcopy(whole), mesh=mesh_of((8,)))).run()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(first, second, folder):
    whole = tiny.build("llama", **SMALL | {"intermediate_size": 40, "num_hidden_layers": 1})
    fresh, pair = copy.deepcopy(whole), Pair(whole, sharded(whole, first))
    pair.run(range(2))
    dcp.save(state_of(pair.model, pair.parallel), checkpoint_id=folder)
    pair.model = sharded(fresh, second)
    pair.parallel, other = (treadle.Muon(pair.model, dtype=torch.float32, coefficients=c) for c in ("tuned", "polar"))

    def load(optimizer):
        dcp.load(state := state_of(pair.model, optimizer), checkpoint_id=folder)
        set_state_dict(pair.model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    with pytest.raises(ValueError, match="was saved with"):
        load(other)
    load(pair.parallel)
    pair.run(range(2, 4))


def flops_of_a_step(model, share_replicas=True):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer = treadle.Muon(model, dtype=torch.float32, share_replicas=share_replicas)
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


@functools.cache
def sequential_flops():
    """Rank 0 counts them for all."""
    flops = [flops_of_a_step(tiny.build("llama", **DEEP)) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(flops)
    return flops[0]


def work_is_shared(sizes, share_replicas, times):
    _, model = whole_and_sharded("llama", sizes, **DEEP)
    assert 0.9 * times / 8 <= flops_of_a_step(model, share_replicas) / sequential_flops() <= 1.1 * times / 8


def partial_is_refused():
    weight = DTensor.from_local(torch.ones(4, 4), mesh_of((8,)), [Partial()])
    with pytest.raises(ValueError, match="Partial"):
        treadle.Muon([nn.Parameter(weight)])


def cases(folder):
    def case(work, *arguments, **options):
        shown = [*(a for a in arguments if not isinstance(a, str) or "/" not in a), *options.items()]
        return f"{work.__name__} {' '.join(map(str, shown))}", lambda: work(*arguments, **options)

    return dict(
        [
            *(case(dense, sizes, qk_clip=clip) for sizes in MESHES for clip in (None, THRESHOLD)),
            *(case(dense, sizes, dtype=torch.bfloat16, qk_clip=THRESHOLD) for sizes in MESHES[2::3]),
            *(case(dense, MESHES[2], chunk_size=size, warmup_step=w) for size in (1, None, 99) for w in (1, 5)),
            *(case(dense, sizes, share_replicas=False) for sizes in MESHES[2::3]),
            *(case(dense, (1, 4, 2), family, qk_clip=THRESHOLD) for family in ("phi3", "deepseek_v3")),
            case(dense, (1, 2, 2), stages=2),
            case(experts, "qwen3_moe", (8,), [Shard(0)]),
            case(experts, "mixtral", (8,), [Shard(0)]),
            case(experts, "qwen3_moe", (4, 2), [Shard(1), Shard(0)]),
            case(experts, "gpt_oss", (4, 2), [Shard(2), Shard(0)]),
            case(experts, "qwen3_moe", (2, 4), [Replicate(), Shard(0)]),
            case(fewer_matrices_than_ranks),
            case(resume, (1, 8, 1), (1, 8, 1), f"{folder}/same"),
            case(resume, (1, 4, 2), (2, 4, 1), f"{folder}/other"),
            case(work_is_shared, (1, 8, 1), True, 1),
            case(work_is_shared, (4, 2, 1), True, 1),
            case(work_is_shared, (4, 2, 1), False, 4),
            case(partial_is_refused),
        ]
    )


def run_cases(folder):
    failures = {}
    with process_group(find_place(), "gloo", ParallelSettings(timeout=60)):
        for name, work in cases(folder).items():
            try:
                work()
                failures[name] = None
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return ranks.run(8, ranks.call, __file__, "run_cases", tmp_path_factory.mktemp("checkpoints"), timeout=300)


@pytest.mark.parametrize("name", cases(""))
def test_on_eight_ranks(name, failures):
    for rank, found in enumerate(failures):
        assert found[name] is None, f"rank {rank}: {found[name]}"


@pytest.mark.parametrize("chunk_size", [3, 8, 32])
def test_the_plan_for_a_real_model_is_even_and_bounds_each_ranks_memory(chunk_size):
    shapes = [(576, 576)] * 2 + [(192, 576)] * 2 + [(1536, 576)] * 2 + [(576, 1536)]
    matrices = [
        Matrix(
            f"{layer}.{i}",
            (m, n),
            MatrixBlocks(),
            tuple((range(r * m // 8, (r + 1) * m // 8), range(n)) for r in range(8)),
        )
        for layer, (i, (m, n)) in itertools.product(range(30), enumerate(shapes))
    ]
    cost = NewtonSchulz.of("tuned", torch.float32, torch.device("cpu")).cost
    plan, again = (make_plan(given, cost, chunk_size, True) for given in (matrices, matrices[::-1]))
    tasks = list(itertools.chain(*plan.chunks))
    assert [(t.matrix, t.owner) for t in tasks] == [(t.matrix, t.owner) for t in itertools.chain(*again.chunks)]
    assert sorted(task.matrix.name for task in tasks) == sorted(matrix.name for matrix in matrices)
    loads = [sum(cost(*task.matrix.shape) for task in tasks if task.owner == rank) for rank in range(8)]
    assert max(loads) <= 1.01 * sum(loads) / 8
    for chunk, rank in itertools.product(plan.chunks, range(8)):
        assert len(chunk) <= chunk_size
        assert sum(volume(task.box) for task in chunk if task.owner == rank) <= max(1, chunk_size // 8) * 576 * 1536
