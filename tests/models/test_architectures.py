"""The tables of docs/models.md, and the families whose attention or positions need an adapter."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import families
import tiny
import tiny_any
from treadle.kernels.alibi import with_alibi
from treadle.models.probe import probe

sweep = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/architectures.py")))
pinned = pytest.mark.skipif(tiny.OLDEST, reason="the tables are those of the pinned transformers")


@pinned
def test_the_tables_are_up_to_date():
    """If this fails, run scripts/architectures.py with `--tables`, or with the types that are missing."""
    outcomes = sweep.documented()
    assert outcomes.keys() == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    assert sweep.FAILED not in {outcome.status for outcome in outcomes.values()}
    assert sweep.table(outcomes) in sweep.PAGE.read_text()
    assert families.table() in sweep.PAGE.read_text()


@pinned
@pytest.mark.parametrize("kind", ["bart", "roberta", "gpt_neo", "mpt", "roformer", "xglm", "doge"])
def test_a_row_of_the_support_table_is_true(kind, tmp_path):
    found = sweep.outcome_of(kind, tmp_path, two_ranks=False)
    documented = sweep.documented()[kind]
    assert (found.training, found.sampler) == (documented.training, documented.sampler)


@pinned
def test_layers_that_share_weights_train_on_two_ranks(tmp_path):
    assert sweep.outcome_of("zamba2", tmp_path).sequence == "yes"


@pinned
@pytest.mark.parametrize("kind", ["lfm3", "jamba", "ergo", "bailing_hybrid"])
def test_a_tiny_model_has_every_kind_of_module_that_the_large_one_has(kind):
    with torch.device("meta"):
        large = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind))
    assert set(map(type, large.modules())) == set(map(type, tiny_any.build(kind).modules()))


def test_the_sweep_notices_a_fault_that_the_probe_is_too_short_for(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.models.families.own_attention.with_alibi", _alibi_up_to_12)
    with pytest.raises(AssertionError, match="the loss differs"):
        sweep.outcome_of("bloom", tmp_path, two_ranks=False)


def _alibi_up_to_12(query, key, positions, scale):
    return with_alibi(query, key, positions.clamp(max=12), scale)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),
        ("roberta", {"pad_token_id": 2, "eos_token_id": 2}),
        ("rembert", {"is_decoder": False}),
    ],
    ids=str,
)
def test_a_variant_that_an_adapter_cannot_express_is_not_packed(kind, changes):
    config = tiny_any.config_of(kind)
    config.update(changes)
    assert probe(config, False, 40, torch.device("cpu")).unpackable


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("heads", [8, 12])
def test_alibi_stays_exact_in_16_bits_at_far_positions(heads, dtype):
    positions = torch.tensor([0, 255, 256, 30_001, 30_002, 65_535])
    zeros = torch.zeros(1, heads, len(positions), 8, dtype=dtype)
    query, key = with_alibi(zeros, zeros, positions, scale=128**-0.5)
    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float64)[:, :, 1:]
    found = query.double() @ key.double().mT * 128**-0.5
    torch.testing.assert_close(found[0], slopes * (positions - positions[:, None]), rtol=2e-5, atol=1e-6)
