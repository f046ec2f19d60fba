"""The vLLM client against a stand-in. `scripts/test-vllm.sh` tries a real server."""

import concurrent.futures
import json
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import plain
import plain_grpo
import ranks
import treadle
from standin import Standin
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.load import load_recipe
from treadle.rl import producer
from treadle.sampling.sampler import Request, SamplingParams
from treadle.sampling.vllm.client import VllmSampler

pytestmark = pytest.mark.llama_layers(2)

GAP = "sampling/sampling_logp_difference/max"
SAMPLE, RELOAD = "/v1/completions", "/collective_rpc"


@pytest.fixture(autouse=True)
def no_back_off():
    with mock.patch.object(producer, "BACK_OFF", 0.01):
        yield


def train_without_back_off(recipe):
    producer.BACK_OFF = 0.01
    return treadle.train(recipe)


@pytest.fixture
def server(tiny_model):
    with Standin(tiny_model()) as standin:
        yield standin


def failing(server, route, *faults):
    """The calls of a route meet these faults in turn. A function is called, and gives the fault."""
    waiting = list(faults)

    def fault(called, body):
        found = waiting.pop(0) if called == route and waiting else None
        return found() if callable(found) else found

    server.faults = fault


@pytest.mark.parametrize("mode", ["full", "adapter", "merged"])
def test_the_server_follows_the_trainer(mode, server, make_rl):
    lora = {"rank": 4, **({"dora": True, "modules_to_save": ["norm"]} if mode == "merged" else {})}
    sampler = {"url": server.url + "/v1", "chunk_mb": 0.1, "adapters": mode != "merged"}
    recipe = make_rl(objective={"temperature": 0.8}, sampler=sampler, **({} if mode == "full" else {"lora": lora}))
    result = treadle.train(recipe)
    assert max(row[GAP] for row in result.metrics) < 1e-4
    names = [name for part in server.sent for name in part]
    if mode == "adapter":
        assert (server.count(RELOAD), all("lora_" in name for name in names), list(server.models)) == (
            0,
            True,
            ["policy"],
        )
    else:
        assert ("lm_head.weight" in names, len(server.sent) > 4, server.count(RELOAD)) == (True, True, 3)
        assert all(sum(tensor.nbytes for tensor in part.values()) <= 0.1 * 2**20 for part in server.sent)
    assert not list(result.folder.glob(".treadle-*"))


def test_experts_go_under_their_stored_names(make_rl, tiny_model):
    with Standin(script=plain_grpo.script) as server:
        treadle.train(make_rl("qwen3_moe", sampler={"url": server.url}, train={"steps": 1}))
    sent = {name: tensor for part in server.sent for name, tensor in part.items()}
    torch.testing.assert_close(sent, load_file(tiny_model("qwen3_moe") / "model.safetensors"), rtol=0, atol=0)


def test_a_request_brings_its_settings_streams_its_tokens_and_can_be_cancelled(server, make_rl, tmp_path):
    recipe = load_recipe(make_rl(sampler={"url": server.url}))
    sampler = VllmSampler(recipe, SourceModel.open(recipe.model), tmp_path, SamplingParams(), 20, torch.device("cpu"))
    streamed = []
    server.processed = False
    params = SamplingParams(top_k=7)
    request = Request([5, 6], 4, 0, 1, params, [1], on_tokens=lambda _, part: streamed.append(list(part.tokens)))
    (completion,) = sampler.submit(request).result()
    assert streamed == [completion.tokens[:end] for end in (1, 2, 3, 4)]
    assert [server.calls[-1][1][key] for key in ("temperature", "top_k", "stop_token_ids")] == [1, 7, [1]]

    streamed.clear()
    server.running.clear()
    future = sampler.submit(request)
    assert future.cancel()
    server.running.set()
    assert (concurrent.futures.wait([future], 30).done, streamed) == ({future}, [])
    sampler.close()


def test_failed_requests_are_tried_again_with_other_seeds(server, make_rl):
    failing(server, SAMPLE, 500, "cut", "garbage")
    rows = treadle.train(make_rl(sampler={"url": server.url}, batch={"rows": 1})).metrics
    assert [(row["pipeline/retries"], row["pipeline/restarts"]) for row in rows] == [(3, 0), (0, 0), (0, 0)]
    assert len({body["seed"] for route, body in server.calls if route == SAMPLE}) == 6


@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
@pytest.mark.parametrize("fault", ["drop", "hang"])
def test_a_server_that_restarts_gets_the_weights_again(fault, sections, server, make_rl):
    failing(server, SAMPLE, None, lambda: server.restart() or fault)
    rows = treadle.train(make_rl(sampler={"url": server.url, "timeout": 2}, batch={"rows": 1}, **sections)).metrics
    assert [row["pipeline/restarts"] for row in rows] == [0, 1, 0]
    assert max(row[GAP] for row in rows) < 1e-4


def test_after_a_broken_transfer_the_server_stays_paused_until_a_whole_one(server, make_rl):
    failing(server, RELOAD, None, lambda: setattr(server, "mixed", True) or 500)
    recipe = make_rl(sampler={"url": server.url, "chunk_mb": 0.1})
    ranks.train(2, recipe)
    routes = [route.strip("/")[:5] for route, _ in server.calls if route.startswith(("/pause", "/resume", RELOAD))]
    assert routes[3:9] == ["pause", "colle", "pause", "colle", "colle", "resum"]
    assert max(row[GAP] for row in plain.metrics(recipe["output"]["dir"])) < 1e-4


@pytest.mark.parametrize(
    ("fault", "message"),
    [(500, "failed 4 times.*answered 500"), ("drop", "lost 4 times"), ("hang", "lost 4 times.*silent")],
)
def test_a_hopeless_server_ends_the_run_on_every_rank(fault, message, server, make_rl):
    failing(server, SAMPLE, *[fault] * 99)
    recipe = make_rl(sampler={"url": server.url, "timeout": 0.5 if fault == "hang" else 30}, batch={"rows": 1})
    with pytest.raises(treadle.TreadleError, match=message) as error:
        treadle.train(recipe)
    assert error.value.status == 1
    if fault == "drop":
        errors = ranks.run(2, ranks.call, __file__, "train_without_back_off", recipe)
        assert list(map(str, errors)) == [str(error.value)] * 2


def test_a_server_that_ignores_the_new_weights_is_refused(server, make_rl):
    server.models["policy"].load_state_dict = lambda *arguments, **options: None
    recipe = make_rl(objective={"max_staleness": 1}, sampler={"url": server.url}, train={"steps": 4})
    with pytest.raises(treadle.InputError, match=r"^sampler\.url: .*does not follow the trainer's weights"):
        treadle.train(recipe)
    server.restart()
    assert len(treadle.train(recipe).metrics) == 4


def changed_copy(folder, to, scale, dtype=torch.float32):
    """The model with noise on its matrices, as after tuning."""
    shutil.copytree(folder, to)
    torch.manual_seed(1)
    tensors = load_file(to / "model.safetensors")
    changed = {name: (t + scale * torch.randn_like(t) * (t.ndim == 2)).to(dtype) for name, t in tensors.items()}
    save_file(changed, to / "model.safetensors", {"format": "pt"})
    return to


@pytest.mark.parametrize(
    ("scale", "is_readable", "sign"), [(0.03, False, "log-probabilities differ"), (1e-4, True, "weight differs")]
)
def test_a_server_with_another_base_model_is_refused(scale, is_readable, sign, make_rl, tiny_model, tmp_path):
    other = changed_copy(tiny_model(), tmp_path / "other", scale)
    recipe = make_rl(lora={"rank": 4}, train={"steps": 1})
    name = recipe["model"]["name"]
    message = rf"^sampler\.url: 127\.0\.0\.1:\d+ does not serve this recipe's model.*{sign}.*`vllm serve {name}`"
    with (
        Standin(other, **({"root": other} if is_readable else {})) as server,
        pytest.raises(treadle.InputError, match=message),
    ):
        treadle.train(recipe, [f"sampler.url={server.url}"])
    assert server.count(SAMPLE) == 0

    same = changed_copy(tiny_model(), tmp_path / "same", 0, torch.bfloat16)
    with Standin(same, root=same) as server:
        assert len(treadle.train(recipe, [f"sampler.url={server.url}"]).metrics) == 1


def test_so_is_one_with_another_config_though_it_gets_every_weight(make_rl, tiny_model):
    recipe = make_rl(train={"steps": 1})
    with Standin(tiny_model(rope_theta=2.0)) as server:
        recipe["sampler"] = {"url": server.url}
        errors = ranks.run(2, treadle.train, recipe)
        assert all("does not serve this recipe's model" in str(error) for error in errors)
        assert len(treadle.train(recipe, ["sampler.max_logprob_gap=5"]).metrics) == 1


def test_the_weights_go_through_a_new_folder_which_alone_is_deleted(server, make_rl, tmp_path):
    (mine := tmp_path / "weights" / ".treadle-weights-mine").mkdir(parents=True)
    treadle.train(make_rl(sampler={"url": server.url, "weights_dir": str(mine.parent)}, train={"steps": 1}))
    (sent,) = [Path(body["kwargs"]["weights_path"]) for route, body in server.calls if route == RELOAD]
    assert sent.parent.name.startswith(".treadle-weights-")
    assert list(mine.parent.iterdir()) == [mine]


def test_unusable_log_probabilities_are_counted_and_still_trained(make_rl):
    def script(prompt, seed, most):
        return [7 + seed % 50, 8, 9, 2], [None, -9999.0, -5.0, -5.0]

    with Standin(script=script) as server:
        (row,) = treadle.train(make_rl(sampler={"url": server.url}, train={"steps": 1})).metrics
    assert (row["pipeline/nan_logprobs"], row["trained_tokens"], row["grad_norm"] > 0, row[GAP] < 5) == (
        12,
        24,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("served", "objective", "message", "advised"),
    [
        ({"processed": False}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs", {"processed": True}),
        ({"processed": True}, {"top_p": 0.9}, r"objective\.top_p: .*raw_logprobs", {"processed": False}),
        ({"context": 12}, {}, "--max-model-len 20", {"context": 20}),
    ],
)
def test_a_server_that_would_mislead_is_refused(served, objective, message, advised, make_rl):
    recipe = make_rl(objective=objective, train={"steps": 1})
    with Standin(script=plain_grpo.script, **served) as server, pytest.raises(treadle.InputError, match=message):
        treadle.train(recipe, [f"sampler.url={server.url}"])
    with Standin(script=plain_grpo.script, **advised) as server:
        assert len(treadle.train(recipe, [f"sampler.url={server.url}"]).metrics) == 1


def test_a_server_with_a_tied_head_is_refused_once_an_adapter_has_untied_it(make_rl, make_recipe, tiny_model):
    adapter = treadle.train(make_recipe("llama", lora={"targets": ["lm_head"]}, train={"steps": 1})).model
    with Standin(root=tiny_model("llama")) as server, pytest.raises(treadle.InputError, match="head tied to its"):
        treadle.train(make_rl(adapter, sampler={"url": server.url}))


def test_a_missing_server_or_route_is_named(server, make_rl):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(treadle.InputError, match=r"sampler\.url: no usable vLLM server"):
            treadle.train(make_rl(sampler={"url": f"http://127.0.0.1:{unheard.getsockname()[1]}"}))
    failing(server, "/is_paused", 404)
    recipe = make_rl(sampler={"url": server.url}, train={"steps": 1})
    with pytest.raises(treadle.InputError, match="VLLM_SERVER_DEV_MODE=1"):
        treadle.train(recipe)
    assert len(treadle.train(recipe).metrics) == 1  # now it has the route


def widened(tensors, name):
    scales = tensors[name + "_scale_inv"].repeat_interleave(32, 0).repeat_interleave(40, 1)
    return tensors[name].float() * scales[: tensors[name].shape[0], : tensors[name].shape[1]]


def test_an_fp8_base_is_scaled_before_anything_is_added_to_it(make_rl, tiny_model, tmp_path):
    """Its blocks do not divide the matrices."""
    low, wide = (shutil.copytree(tiny_model("qwen2"), tmp_path / name) for name in ("low", "wide"))
    tensors = load_file(low / "model.safetensors")
    names = [name for name in tensors if name.endswith("proj.weight")]
    for name in names:
        blocks = -(-tensors[name].shape[0] // 32), -(-tensors[name].shape[1] // 40)
        tensors[name + "_scale_inv"] = torch.linspace(0.005, 0.02, blocks[0] * blocks[1]).view(blocks)
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, low / "model.safetensors")
    save_file(
        {n: widened(tensors, n) if n in names else t for n, t in tensors.items() if "_inv" not in n},
        wide / "model.safetensors",
    )
    quantised = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 40]}}
    (low / "config.json").write_text(json.dumps(json.loads((low / "config.json").read_text()) | quantised))

    found = []
    for folder in (low, wide):
        with Standin(script=plain_grpo.script) as server:
            result = treadle.train(make_rl(folder, sampler={"url": server.url, "adapters": False}, lora={"rank": 4}))
        merged = plain.load(treadle.export(result.folder, folder / "merged", merge=True, dtype="fp32")).state_dict()
        found.append((result.metrics[-1]["grad_norm"], merged, {n: t for part in server.sent for n, t in part.items()}))
    (norm, merged, sent), (expected_norm, expected_merged, expected_sent) = found
    assert norm == expected_norm
    torch.testing.assert_close(merged, expected_merged)
    assert sent[names[0]].dtype == torch.float8_e4m3fn  # as a server that has loaded this model expects it
    plain.assert_close(
        {name: widened(sent, name) for name in names}, {name: expected_sent[name] for name in names}, 2**-4
    )
