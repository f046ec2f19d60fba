"""What `plan` assumes of a card, against what a run's own checks find on a GPU of that compute capability."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from planned import estimator_of, workload_of
from treadle.api.plan_cluster import ClusterOptions
from treadle.kernels import attention_choice, slots
from treadle.models.replacements import fp8
from treadle.parallel import devices
from treadle.parallel.cards import CARDS
from treadle.planning.card_support import attention_kinds
from treadle.planning.cluster import local_card
from treadle.planning.memory_plan import fastest_fit
from treadle.reporting.display import Display
from treadle.runtime.errors import InputError
from treadle.training.description import describe_memory

CUDA = torch.device("cuda")
ROWS = [{"input_ids": list(range(3, 19))}]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_a_card_has_fp8_if_a_run_accepts_it(card, monkeypatch):
    monkeypatch.setattr(fp8, "require", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card.capability)
    if card.has_fp8:
        fp8.check_device(CUDA)
    else:
        with pytest.raises(InputError):
            fp8.check_device(CUDA)


def test_a_card_that_the_table_lacks_has_its_own_capability(monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda _: "NVIDIA GeForce RTX 2080 Ti")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not local_card(CUDA).has_bf16


@pytest.mark.parametrize(
    ("model", "gpu", "precision", "backend", "kind"),
    [
        ("llama", "a100", "auto", "varlen", "flash"),
        ("llama", "a100", "fp32", "sdpa", "sdpa"),
        ("llama", "t4", "auto", "sdpa", "sdpa"),
        ("llama", "v100", "fp16", "sdpa", "sdpa"),
        ("llama", "t4", "bf16", "sdpa", "eager"),
        ("gpt_oss", "t4", "fp16", "reference", "eager"),
    ],
)
def test_attention_is_of_the_kind_that_a_run_picks(model, gpu, precision, backend, kind, make_recipe, monkeypatch):
    workload = workload_of(make_recipe(model, rows=ROWS, train={"precision": precision}), ClusterOptions(gpu=gpu))
    assert list(attention_kinds(workload).values()) == [kind]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: workload.cluster.card.capability)
    monkeypatch.setattr(slots, "_is_installed", lambda module: module in ("torch", "triton"))
    reasons = attention_choice.unsupported_reasons(workload.traits.calls, CUDA, workload.dtype)
    assert next(name for name, reason in reasons.items() if not isinstance(reason, str)) == backend


def test_emulated_bf16_is_slow_and_keeps_the_scores(make_recipe):
    def planned(**train):
        recipe = make_recipe(rows=[{"input_ids": [3] * 256}], train=train | {"recompute": "none"}, batch={"rows": 1})
        estimator = estimator_of(recipe, ClusterOptions(gpu="t4"))
        return fastest_fit(estimator).time.parts["compute"], estimator.fake_model.saved_per_token("none")

    native_seconds, native_bytes = planned(precision="fp16")
    emulated_seconds, emulated_bytes = planned(precision="auto", weights="bf16")
    assert emulated_seconds > 2 * native_seconds
    assert emulated_bytes > native_bytes + 4 * 256


def test_a_run_warns_at_its_start_of_emulation_and_of_a_small_host(make_recipe, capsys):
    recipe = make_recipe(rows=ROWS, train={"precision": "bf16", "recompute": "none"})
    estimator = estimator_of(recipe, ClusterOptions(gpu="t4"))
    cluster = replace(estimator.workload.cluster, host_memory=fastest_fit(estimator).host.total - 1)
    workload = replace(estimator.workload, cluster=cluster)
    mesh = SimpleNamespace(dense=None, world=1)
    describe_memory(Display(speaks=True), workload, fastest_fit(estimator.on(workload)), mesh)
    out = capsys.readouterr().out
    assert "warning: this GPU has no bf16" in out
    assert "warning: the host has no room for a copy of a checkpoint" in out
