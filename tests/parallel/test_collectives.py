"""Every rank's collectives in a step, at 8 and 64 ranks: they match, cannot deadlock, and have the right bytes."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

import collectives
import ranks
from collectives import Deadlock, Mismatch, replay
from treadle.parallel import expert, pipeline
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.launch.cluster import find_place, process_group
from treadle.parallel.mesh import Mesh, MeshSizes
from treadle.planning import traffic
from treadle.recipe.sections.hardware import ParallelSettings

# The tiny Qwen3 models.
HIDDEN = 64
HEAD = 16
HEADS = 4
KV_HEADS = 2
MLP = 96
VOCABULARY = 259
EXPERTS = 8
EXPERT_MLP = 32
TOP_K = 2

TOKENS = 16  # in each pack, which is one sample
BF16 = torch.bfloat16
FP32 = torch.float32


@dataclass(frozen=True)
class Case:
    """A model and its layout. Compute is in bf16, and gradients are reduced in fp32."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    sequence: int = 1
    expert: int = 1
    pipeline: int = 1
    moe: bool = False
    tied: bool = False
    lean: bool = False  # FSDP frees the weights after each use, and reduces after each pack
    recompute: str = "none"
    layers: int = 2
    packs: int = 2

    def __str__(self):
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return "-".join(f"{name}={getattr(self, name)}" for name in changed)

    @property
    def sizes(self):
        return MeshSizes(self.replicate, self.shard, self.tensor, self.sequence, self.expert, self.pipeline)

    @property
    def world(self):
        return self.replicate * self.shard * self.tensor * self.sequence * self.pipeline


def extended(**layout):
    return pytest.param(Case(**layout), marks=pytest.mark.extended)


CASES = [
    Case(shard=8, lean=True, recompute="full"),
    Case(replicate=2, shard=2, tensor=2, lean=True, recompute="full"),
    Case(sequence=2, pipeline=4, tied=True, lean=True, layers=4, packs=5),
    Case(shard=2, sequence=2, tensor=2, expert=2, moe=True, lean=True, recompute="selective"),
    Case(replicate=2, shard=4, sequence=2, tensor=2, expert=2, pipeline=2, moe=True),
    extended(replicate=8),
    extended(shard=2, sequence=4, recompute="full"),
    extended(replicate=4, shard=2, expert=8, moe=True, lean=True, recompute="full"),
    extended(shard=4, tensor=2, moe=True, recompute="full"),
    extended(shard=4, pipeline=2, expert=2, moe=True, lean=True, recompute="full", layers=4, packs=3),
    extended(shard=64),
    extended(replicate=8, shard=8, lean=True),
    extended(replicate=2, shard=4, tensor=2, pipeline=4, tied=True, lean=True, recompute="full", layers=4, packs=5),
    extended(replicate=2, shard=8, sequence=4, recompute="selective"),
    extended(shard=64, expert=8, moe=True, lean=True, recompute="full"),
]


@pytest.fixture
def traced(make_recipe, tiny_model, baselines):
    """Return each rank's calls in a step of a case. Those of a plain step are kept for the other tests."""

    def trace(case, lengths=None, sections=None, **options):
        model = tiny_model(
            "qwen3_moe" if case.moe else "qwen3", num_hidden_layers=case.layers, tie_word_embeddings=case.tied
        )
        memory = {"reshard_after_forward": case.lean, "reduce_every": "pack" if case.lean else "step"}
        recipe = make_recipe(
            model,
            parallel=vars(case.sizes) | memory,
            batch={"micro_tokens": TOKENS},
            train={"precision": "bf16", "recompute": case.recompute},
            **(sections or {}),
        )
        if lengths:
            return collectives.trace(recipe, case.world, lengths, **options)
        if case not in baselines:
            baselines[case] = collectives.trace(recipe, case.world, [TOKENS] * case.replicate * case.shard * case.packs)
        return baselines[case]

    return trace


class Formulas:
    """The bytes of one rank's collectives, worked out from the model's dimensions and the definition of each layout."""

    def __init__(self, case, rank):
        self.case = case
        self.tensor_index = rank % case.tensor
        self.sequence_index = rank // case.tensor % case.sequence
        self.shards = case.shard * case.sequence
        self.shard_index = rank // case.tensor % self.shards
        self.expert_shards = self.shards // math.gcd(self.shards, case.expert)
        self.expert_replicas = case.replicate * self.shards // (case.expert * self.expert_shards)
        stage = rank * case.pipeline // case.world
        self.first_stage = stage == 0
        self.last_stage = stage == case.pipeline - 1
        self.layers = case.layers // case.pipeline
        self.tokens = TOKENS // case.sequence
        self.hidden = self.tokens * HIDDEN * 2  # bytes of a pack's hidden states
        self.words = len(range(self.tensor_index, VOCABULARY, case.tensor))

    def root_weights(self):
        """Return the elements outside the layers, as FSDP pads them. So do the next two."""
        tables = self.first_stage + self.last_stage
        shapes = [(self.words, HIDDEN)] * min(tables, 1 if self.case.tied else 2) + [(HIDDEN,)] * self.last_stage
        return padded(shapes, self.shards)

    def layer_weights(self):
        case = self.case
        queries = HEADS * HEAD // case.tensor
        keys = KV_HEADS * HEAD // case.tensor
        shapes = [(queries, HIDDEN), (keys, HIDDEN), (keys, HIDDEN), (HIDDEN, queries)]
        shapes += [(HEAD,), (HEAD,), (HIDDEN,), (HIDDEN,)]
        if case.moe:
            shapes += [(EXPERTS, HIDDEN)]
        else:
            shapes += [(MLP // case.tensor, HIDDEN)] * 2 + [(HIDDEN, MLP // case.tensor)]
        experts = self._experts() if case.expert == 1 else 0
        return self.layers * padded(shapes, self.shards) + experts

    def expert_weights(self):
        return self._experts() if self.case.expert > 1 else 0

    def _experts(self):
        case = self.case
        return case.moe * self.layers * EXPERTS // (case.expert * case.tensor) * 3 * EXPERT_MLP * HIDDEN

    def attention(self):
        """Return the bytes of a token's query, key, value and output in one layer. Each rank needs a key-value head."""
        case = self.case
        return 2 * (HEADS // case.tensor + max(KV_HEADS // case.tensor, case.sequence)) * HEAD * 2

    def totals(self):
        """Return the bytes by (the group's purpose, its size, the kind of call, the dtype)."""
        totals = Counter()
        for purpose, size, kind, dtype, count in (*self._fsdp(), *self._activations(), *self._once_a_step()):
            if size > 1 and count:
                totals[purpose, size, kind, dtype] += count
        return totals

    def _fsdp(self):
        case = self.case
        once_or_each_pack = case.packs if case.lean else 1
        for root, layers, shards, replicas in (
            (self.root_weights(), self.layer_weights(), self.shards, case.replicate),
            (0, self.expert_weights(), self.expert_shards, self.expert_replicas),
        ):
            gathered = root + layers * (2 if case.lean else 1)  # the root stays whole for the backward pass
            yield "shard", shards, "all_gather", BF16, 2 * gathered * once_or_each_pack
            yield "shard", shards, "reduce_scatter", FP32, 4 * (root + layers) * once_or_each_pack
            yield "replicate", replicas, "all_reduce", FP32, 4 * (root + layers) // shards

    def _activations(self):
        case = self.case
        runs = self.layers * case.packs
        repeats = case.recompute == "full"
        targets = self.last_stage * case.packs * (self.tokens - (self.sequence_index == case.sequence - 1))

        # Attention and the MLP have one in each direction. Recomputation ends before the MLP's.
        yield "tensor", case.tensor, "all_reduce", BF16, runs * (4 + repeats) * self.hidden
        yield "tensor", case.tensor, "all_reduce", BF16, case.moe * runs * self.tokens * TOP_K * 2  # routing weights
        yield "tensor", case.tensor, "all_reduce", BF16, self.first_stage * case.packs * self.hidden  # the embedding
        yield "tensor", case.tensor, "all_reduce", BF16, targets * HIDDEN * 2  # the head's input gradient
        yield "tensor", case.tensor, "all_reduce", FP32, targets * case.tensor * 5 * 4  # the head's statistics

        yield "sequence", case.sequence, "all_to_all", BF16, runs * (2 + repeats) * self.tokens * self.attention()
        yield "sequence", case.sequence, "all_reduce", FP32, self.last_stage * case.packs * 4  # the loss

        # There and back, for the picks of this tensor-parallel rank's experts.
        yield "expert", case.expert, "all_to_all", BF16, runs * (2 + repeats) * 2 * TOP_K * self.hidden // case.tensor
        yield "expert", case.expert, "all_to_all", torch.int32, runs * (1 + repeats) * EXPERTS // case.tensor * 4

        neighbours = 2 - self.first_stage - self.last_stage
        yield "pipeline", case.pipeline, "send", BF16, neighbours * case.packs * self.hidden
        yield "pipeline", case.pipeline, "recv", BF16, neighbours * case.packs * self.hidden

    def _once_a_step(self):
        case = self.case
        yield "tensor", case.tensor, "all_reduce", FP32, self.layers * 2 * self._own_rows(HEAD) * 4  # the heads' norms
        if case.tied and self.first_stage != self.last_stage:
            yield "ends", 2, "all_reduce", FP32, self._own_rows(self.words) * HIDDEN * 4
        yield "world", case.world, "all_reduce", FP32, (2 + case.moe) * 4  # the gradient's norm and the loss's terms
        yield "world", case.world, "all_reduce", torch.int64, case.moe * case.layers * EXPERTS * 8

    def _own_rows(self, rows):
        each = math.ceil(rows / self.shards)
        return len(range(rows)[self.shard_index * each :][:each])


def padded(shapes, shards):
    return sum(math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in shapes)


def totals_of(calls):
    totals = Counter()
    for call in calls:
        totals[call.group.purpose, len(call.group.ranks), call.kind, call.dtype] += call.size
    return +totals


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_ranks_calls_match_and_have_the_bytes_of_the_formulas(case, traced):
    traces = traced(case)
    replay(traces)
    for rank, calls in enumerate(traces):
        assert totals_of(calls) == Formulas(case, rank).totals(), f"rank {rank}"
        assert sum(call.dtype is None for call in calls) == 1  # the metrics, between the hosts


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_planners_traffic_is_that_of_the_traces(case, traced):
    groups = traffic.groups_of(case.sizes)
    for rank, calls in enumerate(traced(case)):
        own = Formulas(case, rank)
        payloads = traffic.Payloads(
            root_weights=2 * own.root_weights(),
            layer_weights=2 * own.layer_weights(),
            expert_weights=2 * own.expert_weights(),
            dense_gradients=4 * (own.root_weights() + own.layer_weights()),
            expert_gradients=4 * own.expert_weights(),
            hidden=2 * HIDDEN,
            attention=own.layers * own.attention(),
            layers=own.layers,
            moe_layers=own.layers * case.moe,
            top_k=TOP_K,
        )
        policy = FsdpPolicy(reshard=case.lean, reduce_each_pack=case.lean)
        planned = Counter()
        for (axis, kind), size in traffic.step_traffic(
            payloads, case.sizes, policy, case.packs, TOKENS, repeats_forward=case.recompute == "full"
        ).items():
            planned[axis.removeprefix("expert_"), groups[axis].size, groups[axis].stride, kind] += size
        found = Counter()
        for call in calls:
            members = call.group.ranks
            if len(members) > 1 and (call.dtype == BF16 or call.group.purpose in ("shard", "replicate")):
                found[call.group.purpose, len(members), members[1] - members[0], call.kind] += call.size

        # It plans for a stage with the embedding, the head and two neighbours.
        sends = ("pipeline", case.pipeline, case.world // case.pipeline, "send")
        all_reduces = ("tensor", case.tensor, 1, "all_reduce")
        ends = own.first_stage + own.last_stage
        found.pop((*sends[:3], "recv"), None)
        if case.pipeline > 1:
            found[sends] += ends * case.packs * own.hidden
        if case.tensor > 1:  # it leaves out the routing weights, and takes every token for a target
            found[all_reduces] += (2 - ends) * case.packs * own.hidden
            assert planned.pop(all_reduces) == pytest.approx(found.pop(all_reduces), rel=0.02)
        assert planned == found, f"rank {rank}"


def uneven_routing(rank, tokens, k, experts):
    """Send each rank's tokens to experts of its own choice, and none to the last two."""
    return torch.rand(tokens, experts - 2, generator=torch.Generator().manual_seed(rank)).topk(k).indices


EXPERTS_ON_8 = Case(shard=4, expert=4, pipeline=2, moe=True)
UNEVEN = [15, 3, 9, 40, 2]  # one is longer than a pack, and most packs only fill in


@pytest.mark.parametrize(
    ("case", "sections"),
    [
        (EXPERTS_ON_8, {"optimizer": {"name": "muon", "qk_clip": 9}}),
        *(
            pytest.param(case, sections, marks=pytest.mark.extended)
            for case, sections in [
                (Case(shard=2, sequence=2, tensor=2, lean=True, recompute="tiled"), {"lora": {"rank": 3}}),
                (Case(replicate=2, tensor=2, pipeline=2, tied=True), {"objective": {"name": "asft"}}),
                (Case(shard=4, expert=4, tensor=2, moe=True, lean=True, recompute="tiled", layers=1), {}),
                (Case(shard=4, tensor=2, expert=2, moe=True, lean=True), {"moe": {"counts": "exact"}}),
                (Case(replicate=2, shard=8, sequence=2, expert=4, pipeline=2, moe=True), {"lora": {"rank": 3}}),
            ]
        ),
    ],
    ids=str,
)
def test_the_calls_match_with_uneven_packs_and_routing(case, sections, traced):
    traces = traced(case, UNEVEN, sections, routing=uneven_routing, passes=2)
    replay(traces)
    assert not case.moe or any(call.sent != call.received for call in traces[0])


PREFETCHING = CASES[3]


def test_all_to_alls_do_not_share_a_group_with_fsdp(traced):
    for case in (PREFETCHING, Case(shard=2, expert=2, moe=True, layers=1, packs=1), Case(sequence=2, layers=1)):
        calls = traced(case)[0]
        all_to_all_groups = {call.group.name for call in calls if call.kind == "all_to_all"}
        assert all_to_all_groups
        assert all_to_all_groups.isdisjoint(call.group.name for call in calls if call.kind == "all_gather")


def test_an_moe_layer_starts_the_next_layers_all_gathers_before_its_all_to_alls(traced):
    calls = [call for call in traced(PREFETCHING)[0] if call.kind == "all_gather" or call.group.purpose == "expert"]
    order = "".join("g" if call.kind == "all_gather" else "a" for call in calls)
    forward = "g" + "gg" + "gg" + "aaa" + "aaa"  # the root, then both units of layer 0, and of layer 1 ahead of time
    backward = "gg" + "gg" + "aa" + "aa"
    assert order == (forward + backward) * PREFETCHING.packs


def with_change(traces, rank, change):
    return [change(list(calls)) if index == rank else calls for index, calls in enumerate(traces)]


@pytest.mark.parametrize("change", [{"size": 8}, {"dtype": torch.float16}, {"kind": "all_reduce"}], ids=str)
def test_one_ranks_different_call_is_caught(change, traced):
    def changed(calls):
        index = next(index for index, call in enumerate(calls) if call.kind == "reduce_scatter")
        calls[index] = dataclasses.replace(calls[index], **change)
        return calls

    with pytest.raises(Mismatch):
        replay(with_change(traced(PREFETCHING), 5, changed))


def test_a_missing_call_and_two_groups_in_another_order_are_caught(traced):
    def swapped(calls):  # its tensor-parallel peer then waits for it in one group, and it for that peer in the other
        index = next(index for index, call in enumerate(calls) if call.group.purpose == "world")
        calls[index - 1 : index + 1] = calls[index], calls[index - 1]
        return calls

    for change in (swapped, lambda calls: calls[:-1]):
        with pytest.raises(Deadlock):
            replay(with_change(traced(PREFETCHING), 5, change))


def test_a_pipeline_that_sends_before_it_receives_is_caught(traced, monkeypatch):
    together = pipeline._run_transfers
    monkeypatch.setattr(pipeline, "_run_transfers", lambda transfers: [together([one]) for one in transfers])
    with pytest.raises(Deadlock):
        replay(traced(Case(pipeline=2), [TOKENS] * 3))


def test_experts_that_expect_what_they_send_are_caught(traced, monkeypatch):
    exchange = expert.all_to_all
    monkeypatch.setattr(expert, "all_to_all", lambda x, axis, *sizes: exchange(x, axis, *sizes) if sizes else x)
    with pytest.raises(Mismatch):
        replay(traced(Case(shard=2, expert=2, moe=True, layers=1), [TOKENS] * 2, routing=uneven_routing))


def bytes_of_on_rank0(size):
    with process_group(find_place(), "gloo", ParallelSettings()):
        mesh = Mesh(ParallelSettings(), torch.device("cpu"))
        with collectives.recording() as calls:
            assert mesh.on_rank0(lambda: b"x" * size) == b"x" * size
    return sum(call.size for call in calls)


def test_a_rank_holds_one_copy_of_rank_0s_result():
    for size in ranks.run(4, ranks.call, __file__, "bytes_of_on_rank0", 100_000, reuse=True):
        assert 100_000 < size < 101_000
