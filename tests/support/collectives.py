"""Each rank's collectives in a `Trainer` step, on torch's fake process group, and a check that the ranks' agree.

The ranks run one after another in this process. Python objects and integers reach their receivers through a mailbox,
so a rank gets the true values of those that ran before it, and its own in place of the others'. In a second pass all
are true. Floating-point values are zeros.
"""

import contextlib
import gc
import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

import treadle
from treadle.data.sample import Sample
from treadle.data.sources.source import Step
from treadle.models.moe import experts_of
from treadle.objectives.build import objective_of
from treadle.parallel.mesh import Mesh
from treadle.reporting.display import Display
from treadle.training.build import build_policy
from treadle.training.inputs.run_inputs import RunInputs

# c10d's operators, which every function of torch.distributed ends in. Any other is recorded under its own name.
KINDS = {
    "allreduce_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "alltoall_base_": "all_to_all",
    "broadcast_": "broadcast",
    "recv_": "recv",
}


@dataclass(frozen=True)
class Group:
    name: str  # torch numbers the groups as they are made, so all members must have made them in the same order
    purpose: str
    ranks: tuple

    @classmethod
    def of(cls, group):
        purpose = "world" if group.group_desc == "default_pg" else group.group_desc
        return cls(group.group_name, purpose, tuple(dist.get_process_group_ranks(group)))


@dataclass(frozen=True)
class Call:
    """One rank's call of a collective, or its send or receive."""

    group: Group
    kind: str
    dtype: torch.dtype | None = None  # None for Python objects
    size: int = 0  # bytes of the whole buffer: an all-gather's output, and any other's input
    sent: tuple = ()  # of an all-to-all, the bytes for each member
    received: tuple = ()
    peer: int | None = None  # of a send or a receive
    batch: int | None = None  # sends and receives with the same number are started together


@contextlib.contextmanager
def recording(after=lambda call, arguments: None):
    """Yield the list of this rank's calls. They are seen in torch's dispatcher, so FSDP's and DTensor's are too."""
    calls = []
    batches = itertools.count()
    open_batch = []
    run_batch = dist.batch_isend_irecv

    def run(operator, *args, **kwargs):
        arguments = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        kind = KINDS.get(operator._opname, operator._opname)
        batch = (open_batch[0] if open_batch else next(batches)) if kind in ("send", "recv") else None
        calls.append(_call(kind, arguments, batch))
        given = arguments
        if kind == "all_to_all" and dist.get_backend() == "fake":  # it copies the input out, so it needs enough
            like_output = torch.zeros_like(arguments["output"])
            given = arguments | {"input": like_output, "input_split_sizes": arguments["output_split_sizes"]}
        result = operator._op_dk(torch.DispatchKey.CPU, **given)
        after(calls[-1], arguments)
        return result

    def batch_isend_irecv(transfers):
        open_batch.append(next(batches))
        works = run_batch(transfers)
        open_batch.clear()
        return works

    with (
        torch.library._scoped_library("c10d", "IMPL") as library,
        mock.patch.object(dist, "batch_isend_irecv", batch_isend_irecv),
    ):
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and "." not in name:
                operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                # Every call passes this key, which otherwise has no kernel for these operators.
                library.impl(name, lambda *a, _operator=operator, **k: run(_operator, *a, **k), "BackendSelect")
        yield calls


def _buffers(arguments, prefix):
    return tree_leaves([value for name, value in arguments.items() if name.startswith(prefix) and "split" not in name])


def _call(kind, arguments, batch):
    group = Group.of(dist.ProcessGroup.unbox(arguments["process_group"]))
    tensors = _buffers(arguments, "output" if kind == "all_gather" else ("input", "tensor"))
    details = {}
    if kind == "all_to_all":
        details["sent"] = _parts(arguments["input"], arguments["input_split_sizes"], len(group.ranks))
        details["received"] = _parts(arguments["output"], arguments["output_split_sizes"], len(group.ranks))
    elif kind in ("send", "recv"):
        details = {"peer": group.ranks[arguments["dst" if kind == "send" else "src"]], "batch": batch}
    return Call(group, kind, tensors[0].dtype, sum(tensor.nbytes for tensor in tensors), **details)


def _parts(tensor, rows, count):
    return tuple(part.nbytes for part in (tensor.split(rows) if rows else tensor.tensor_split(count)))


def even_routing(rank, tokens, k, experts):
    return torch.arange(tokens * k).view(tokens, k) % experts


def trace(recipe, world, lengths, routing=even_routing, passes=1):
    """Take one step on samples of these lengths, as each of `world` ranks. Return each rank's calls.

    `routing(rank, tokens, k, experts)` replaces an MoE model's picks. Its `rank` is the same for tensor-parallel ranks.
    """
    recipe = treadle.load_recipe(recipe)
    inputs = RunInputs.read(recipe)
    tokens = [np.full(length, 3 + number % 250) for number, length in enumerate(lengths)]
    step = Step([Sample.from_labels(ids, np.ones(len(ids))) for ids in tokens], position=None)
    mailbox = defaultdict(dict)
    for last in [False] * (passes - 1) + [True]:  # Muon's update needs the true places of the other ranks' shards
        traces = [_trace_rank(recipe, inputs, step, routing, rank, world, mailbox, last) for rank in range(world)]
    gc.collect()
    return traces


def _trace_rank(recipe, inputs, step, routing, rank, world, mailbox, updates):
    # An objective keeps its reference's head, which belongs to one rank.
    inputs = replace(inputs, data=replace(inputs.data, objective=objective_of(recipe.objective)))
    with _fake_rank(rank, world, mailbox) as calls:
        mesh = Mesh(recipe.parallel, torch.device("cpu"))
        policy = build_policy(recipe, inputs, mesh, 2**34, Display(speaks=False))
        with torch.no_grad():
            for shard in policy.model.shards:
                shard.local.zero_()
        experts = policy.model.network.routing.experts

        def route(stack, args):
            hidden, picks, weights = args
            return hidden, routing(rank // mesh.tensor.size, *picks.shape, experts), weights

        for stack in experts_of(policy.model.network).values():
            stack.register_forward_pre_hook(route)
        trainer = treadle.Trainer.of(policy)
        calls.clear()
        trainer.forward_backward(trainer.pack(step))
        if updates:
            metrics = trainer.optim_step()
            assert "skipped" not in metrics
        return calls


@contextlib.contextmanager
def _fake_rank(rank, world, mailbox):
    """Be one rank on the fake process group, and yield the list of its calls."""
    numbers = Counter()

    def exchange(group, value):
        """Post a value, and return the members' values of the same call."""
        numbers[group] += 1
        posted = mailbox[group, numbers[group]]
        posted[rank] = value
        return [posted.get(member, value) for member in group.ranks]

    def fill_outputs(call, arguments):
        if call.kind == "all_to_all" and not call.dtype.is_floating_point:
            own = call.group.ranks.index(rank)
            parts = exchange(call.group, arguments["input"].clone().tensor_split(len(call.group.ranks)))
            arguments["output"].copy_(torch.cat([sent[own] for sent in parts]))
        else:
            for tensor in _buffers(arguments, "tensor" if call.kind == "recv" else "output"):
                tensor.data.zero_()

    def all_gather_object(values, value, group):
        calls.append(Call(Group.of(group), "all_gather_object"))
        values[:] = exchange(Group.of(group), value)

    def broadcast_value(value, group):
        calls.append(Call(Group.of(group), "broadcast_object_list"))
        return exchange(Group.of(group), value)[0]

    new_group = dist.distributed_c10d.new_group

    def new_fake_group(ranks=None, timeout=None, backend=None, *args, **kwargs):  # gloo would wait for its peers
        return new_group(ranks, timeout, None, *args, **kwargs)

    _clear_sharding_prop_cache()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        with (
            recording(fill_outputs) as calls,
            mock.patch.object(dist.distributed_c10d, "new_group", new_fake_group),
            mock.patch.object(dist, "all_gather_object", all_gather_object),
            mock.patch("treadle.parallel.mesh.broadcast_value", broadcast_value),
        ):
            yield calls
    finally:
        dist.destroy_process_group()


class Mismatch(AssertionError):
    """The members of a group make different calls."""


class Deadlock(AssertionError):
    """Some ranks wait for each other."""


def replay(traces):
    """Play the ranks' calls together, and raise `Mismatch` or `Deadlock` unless all of them finish.

    It takes the strictest case: every call blocks its rank until its peers make it too, whatever its stream, and a
    send has no buffer.
    """
    queues = [deque(_batched(calls)) for calls in traces]  # each item has the calls that a rank waits for together
    while any(queues):
        progress = [_finish_first(queues, rank) for rank in range(len(queues)) if queues[rank]]
        if not any(progress):
            waits = {rank: queue[0] for rank, queue in enumerate(queues) if queue}
            raise Deadlock(f"{len(waits)} ranks wait, among them: {dict(itertools.islice(waits.items(), 2))}")


def _batched(calls):
    for batch, same in itertools.groupby(calls, lambda call: call.batch):
        together = list(same)
        yield from ([call] for call in together) if batch is None else [together]


def _finish_first(queues, rank):
    """Finish a call that this rank waits for, if its peers wait for it too. Return whether there was one."""
    for call in queues[rank][0]:
        members = call.group.ranks if call.peer is None else (rank, call.peer)
        found = {member: _counterpart(queues[member], call, rank) if member != rank else call for member in members}
        if all(found.values()):
            _check_match(found)
            for member, theirs in found.items():
                queues[member][0].remove(theirs)
                if not queues[member][0]:
                    queues[member].popleft()
            return True
    return False


def _counterpart(queue, call, rank):
    for other in queue[0] if queue else ():
        both_collectives = call.peer is None and other.peer is None
        opposite_transfers = call.peer is not None and other.peer == rank and other.kind != call.kind
        if other.group == call.group and (both_collectives or opposite_transfers):
            return other
    return None


def _check_match(calls_by_rank):
    calls = list(calls_by_rank.values())
    if all(call.kind == "all_to_all" for call in calls):  # what i sends to j is what j receives from i
        same_sizes = [call.sent for call in calls] == list(zip(*(call.received for call in calls), strict=True))
    else:
        same_sizes = len({call.size for call in calls}) == 1
    same_kind = calls[0].peer is not None or len({call.kind for call in calls}) == 1
    if not (same_kind and same_sizes and len({call.dtype for call in calls}) == 1):
        raise Mismatch(calls_by_rank)
