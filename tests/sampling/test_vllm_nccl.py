"""Whole weights over vLLM's NCCL transfer, against stand-ins for its package and its servers."""

import functools
import importlib.metadata
import socket
import sys
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import plain
import plain_grpo
import ranks
import treadle
import vllm_nccl
from standin import Standin
from treadle.rl import producer
from treadle.sampling.vllm.server import servers_at
from treadle.sampling.vllm.transfer import nccl, nccl_group, nccl_support
from vllm_nccl import Workers

pytestmark = pytest.mark.llama_layers(2)

GAP = "sampling/sampling_logp_difference/max"
UPDATE, RELOAD, JOIN = "/update_weights", "/collective_rpc", "/init_weight_transfer_engine"


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr(producer, "BACK_OFF", 0.01)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def version():
    return "0.32.0"


@pytest.fixture
def communicators(version):
    with vllm_nccl.installed(version) as made:
        yield made


@pytest.fixture
def servers(tiny_model):
    with Standin(tiny_model(), workers=Workers(2, 2)) as first, Standin(tiny_model(), workers=Workers()) as second:
        yield first, second


def settings(*servers, **more):
    return {"url": [server.url for server in servers], "chunk_mb": 0.1, **more}


def sent_to(server):
    return {name: tensor for chunk in server.sent for name, tensor in chunk.items()}


def train_with_vllm(recipe):
    with vllm_nccl.installed():
        treadle.train(recipe)


@pytest.mark.parametrize(("version", "mode"), [("0.32.0", "full"), ("0.36.0", "merged")])
def test_every_worker_of_every_server_follows_the_trainer(version, mode, servers, make_rl, capsys):
    together = threading.Barrier(2, timeout=30)  # sent in turn, the first would wait in vain
    for server in servers:
        server.workers.version = version
        server.faults = lambda route, _: together.wait() and None if route == UPDATE else None
    merged = {"lora": {"rank": 4}, "sampler": settings(*servers, adapters=False)}
    with vllm_nccl.installed(version) as communicators:
        result = treadle.train(make_rl(**(merged if mode == "merged" else {"sampler": settings(*servers)})))
    assert max(row[GAP] for row in result.metrics) < 1e-4
    assert "weights go over NCCL, in a group for each server; workers: 5" in capsys.readouterr().out
    for server in servers:
        assert (server.count(RELOAD), server.count(JOIN), server.workers.connections) == (0, 1, [])
        (tied,) = [chunk for chunk in server.sent if "lm_head.weight" in chunk]
        assert tied.keys() == {"lm_head.weight", "model.embed_tokens.weight"}  # together, though above the limit
        sizes = [sum(tensor.nbytes for tensor in chunk.values()) for chunk in server.sent if chunk is not tied]
        assert (len(sizes) > 2, max(sizes) <= 0.1 * 2**20) == (True, True)
    assert [communicator.aborted.is_set() for communicator in communicators] == [True, True]


def test_sharded_weights_are_gathered_between_the_broadcasts(servers, make_rl):
    """A broken transfer leaves no rank waiting."""
    first, second = servers
    second.faults = lambda route, _: 500 if route == UPDATE and second.count(UPDATE) == 2 else None
    recipe = make_rl(sampler=settings(first, second, transfer="nccl"))
    assert ranks.run(2, ranks.call, __file__, "train_with_vllm", recipe) == [None, None]
    rows = plain.metrics(recipe["output"]["dir"])
    assert (max(row[GAP] for row in rows) < 1e-4, second.count(JOIN)) == (True, 2)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_5_vl"])
def test_experts_and_frozen_towers_go_under_their_stored_names(family, communicators, make_rl, tiny_model):
    with Standin(script=plain_grpo.script, workers=Workers()) as server:
        treadle.train(make_rl(family, sampler=settings(server, transfer="nccl"), train={"steps": 1}))
    stored = load_file(tiny_model(family) / "model.safetensors")
    torch.testing.assert_close(sent_to(server), stored, rtol=0, atol=0)


@pytest.mark.parametrize("version", vllm_nccl.ALIGNMENT)
def test_any_dtypes_and_strides_arrive_to_the_bit(version):
    tensors = {
        "codes": torch.randn(3, 3).to(torch.float8_e4m3fn),
        "odd": torch.randn(5).bfloat16(),
        "scale": torch.tensor(0.5),
        "transposed": torch.randn(3, 4).T,
        "indices": torch.arange(3),
    }
    with vllm_nccl.installed(version), Standin(workers=Workers(version=version)) as server:
        transfer = nccl.NcclTransfer(servers_at([server.url], 30), torch.device("cpu"), 2**20, forced=False)
        transfer.send([{name: tensor} for name, tensor in tensors.items()], "label")
        transfer.close()
    torch.testing.assert_close(sent_to(server), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["refusal", "restart", "hang", "worker error"])
def test_a_transfer_that_breaks_half_way_is_repeated_before_that_server_resumes(fault, communicators, servers, make_rl):
    first, second = servers

    def break_the_second_transfer(route, _):
        if route != UPDATE or second.count(JOIN) > 1 or second.count("/resume") != 1 or len(second.workers.chunks) != 2:
            return None
        if fault == "restart":
            second.restart()
        if fault == "worker error":
            second.workers.active = False
        return {"refusal": 502, "restart": "drop", "hang": "hang", "worker error": 500}[fault]

    second.faults = break_the_second_transfer
    rows = treadle.train(make_rl(sampler=settings(first, second, timeout=3 if fault == "hang" else 60))).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 1, 0]
    assert max(row[GAP] for row in rows) < 1e-4
    assert [(server.count(JOIN), server.count("/resume")) for server in servers] == [(1, 4), (2, 3)]
    assert all(communicator.aborted.is_set() for communicator in communicators)


def test_a_server_that_restarts_between_transfers_joins_a_new_group(communicators, servers, make_rl):
    first, second = servers
    second.faults = lambda route, _: second.restart() if route == "/health" and second.count(route) == 2 else None
    rows = treadle.train(make_rl(sampler=settings(first, second))).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 0, 0]
    assert (max(row[GAP] for row in rows) < 1e-4, first.count(JOIN), second.count(JOIN)) == (True, 1, 2)


@pytest.mark.parametrize(("transfer", "version"), [("nccl", "0.32.0"), ("nccl", "0.36.0"), ("folder", "0.32.0")])
def test_a_run_resumes_on_a_server_that_its_crash_left_in_an_update(transfer, version, servers, make_rl, communicators):
    server = servers[1]
    server.workers.version = version
    recipe = make_rl(objective={"temperature": 0.8}, sampler=settings(server))

    def crash_in_the_second_transfer(*arguments):
        if server.count("/start_weight_update") == 2:
            raise treadle.TreadleError("the trainer's own failure")
        return nccl_group.pack(*arguments)

    with (
        mock.patch.object(nccl, "pack", crash_in_the_second_transfer),
        pytest.raises(treadle.TreadleError, match="own"),
    ):
        treadle.train(recipe)
    assert (server.running.is_set(), server.workers.active) == (False, True)
    rows = treadle.train(recipe, [f"sampler.transfer={transfer}"]).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 0, 0]
    assert max(row[GAP] for row in rows) < 1e-4


def _no_package(stack, server):
    stack.enter_context(mock.patch("importlib.metadata.version", functools.partial(_without, "vllm")))


def _without(missing, name, version=importlib.metadata.version):
    return version("not-installed" if name == missing else name)


OBSTACLES = {
    "not on a CUDA device": lambda stack, _: stack.enter_context(
        mock.patch.object(nccl_support, "DEVICE_TYPE", "cuda")
    ),
    "pip install vllm==0.32.0": _no_package,
    "cannot be imported": lambda *_: sys.modules.update({"vllm.distributed.utils": object()}),
    "without --weight-transfer-config": lambda _, server: setattr(server, "workers", None),
    "runs vLLM 0.36.0, and the trainer has 0.32.0": lambda _, server: setattr(server.workers, "version", "0.36.0"),
    "answered 500": lambda _, server: setattr(server, "faults", lambda route, _: 500 if route == JOIN else None),
    "VLLM_DISABLE_PYNCCL": lambda stack, _: stack.enter_context(
        mock.patch.object(vllm_nccl.PyNcclCommunicator, "disabled", True)
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_nccl_cannot_run_it_is_passed_over_or_refused_with_the_reason(reason, communicators, make_rl, capsys):
    with ExitStack() as stack:
        good, bad = (stack.enter_context(Standin(script=plain_grpo.script, workers=Workers())) for _ in range(2))
        OBSTACLES[reason](stack, bad)
        recipe = make_rl(sampler=settings(good, bad), train={"steps": 1})
        with pytest.raises(treadle.InputError, match=f"^sampler.transfer: nccl cannot run, since .*{reason}"):
            treadle.train(recipe, ["sampler.transfer=nccl"])
        treadle.train(recipe)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "through a folder, since" in line]
    assert (reason in line, good.count(RELOAD), bad.count(RELOAD), good.count(UPDATE)) == (True, 1, 1, 0)


@pytest.mark.parametrize(
    ("trainer", "gpus", "transfer", "route"),
    [
        (None, "1,0", "auto", RELOAD),
        ("2,3", "1,3,2", "auto", UPDATE),
        (None, "0,1", "nccl", UPDATE),
        (None, "6,7", "folder", RELOAD),
    ],
)
def test_the_folder_serves_a_server_on_the_trainers_gpu_unless_nccl_is_asked_for(
    trainer, gpus, transfer, route, communicators, make_rl, monkeypatch
):
    if trainer:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", trainer)
    with Standin(script=plain_grpo.script, workers=Workers(2, gpus=gpus)) as server:
        treadle.train(make_rl(sampler=settings(server, transfer=transfer), train={"steps": 1}))
    assert {called for called, _ in server.calls} & {RELOAD, UPDATE} == {route}


def test_a_rendezvous_that_no_worker_joins_says_so_and_frees_its_port(communicators):
    group = object.__new__(nccl_group.NcclGroup)
    group.server, group.workers = servers_at(["http://127.0.0.1:1"], 0.1)[0], 2
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    with pytest.raises(RuntimeError, match="1/3 clients joined"):
        group._join(listener)
    socket.create_server(address).close()


def test_device_ids_decide_where_a_server_is(communicators, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")

    def check(visible, device_ids):
        with Standin(workers=Workers(2, gpus=visible, device_ids=device_ids)) as server:
            nccl_support.check_server(servers_at([server.url], 30)[0], torch.device("cpu"), forced=False)

    check("0,1,2,3", [2, 3])
    with pytest.raises(nccl_support.NcclUnavailable, match="the trainer's own GPU"):
        check("2,3,1", [3, 1])


def test_an_adapter_cannot_be_forced_over_nccl(servers, make_rl):
    with pytest.raises(treadle.InputError, match=r"^sampler\.transfer: .*sampler\.adapters: false"):
        treadle.train(make_rl(lora={"rank": 4}, sampler=settings(*servers, transfer="nccl")))


@pytest.mark.gpu
def test_weights_on_a_gpu_are_packed_and_sent_on_cuda_streams(servers, make_rl):
    """NCCL wants two GPUs, so here sockets still carry the bytes. `test_real_vllm.py` has the real transfer."""
    recipe = make_rl(sampler=settings(*servers, transfer="nccl"), train={"device": "cuda"}, parallel={"processes": 1})
    with vllm_nccl.installed(device="cuda"):
        assert max(row[GAP] for row in treadle.train(recipe).metrics) < 1e-3
