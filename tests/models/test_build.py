"""`build_model`: what each field of the spec does, on the meta device."""

import pytest
import torch

from treadle.models.build import ModelSpec, build_model
from treadle.models.probe import probe
from treadle.models.stock import stored_names
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.models.weights.storage import TensorEntry
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.verification import oracle

CPU = torch.device("cpu")


@pytest.fixture
def source(tiny_model):
    return SourceModel.open(ModelSettings(name=str(tiny_model("qwen3")))).prepared((), FrozenBase(quantize=True))


def build(source, **fields):
    traits = probe(source.config, False, 32, CPU)
    return build_model(ModelSpec(source, traits, CPU, torch.bfloat16, **fields))


def test_building_reads_no_weight_and_leaves_the_shared_skeleton_alone(source, monkeypatch):
    before = str(source.architecture)
    monkeypatch.setattr(TensorEntry, "read", lambda *_: pytest.fail("a weight was read"))
    built = build(source, lora=LoraSettings(rank=2), prune_last_layer=True)
    assert all(weight.is_meta for weight in built.model.parameters())
    assert str(built.model) != before
    assert str(source.architecture) == before
    assert all(weight.requires_grad for weight in source.architecture.parameters())


def test_a_frozen_model_has_the_trained_ones_tensors_in_the_compute_dtype(source):
    trained = build(source, lora=LoraSettings(rank=2))
    frozen = build(source, lora=LoraSettings(rank=2), frozen=True)
    assert stored_names(frozen.model) == stored_names(trained.model)
    assert frozen.trained_names == trained.trained_names
    assert {name.split(".")[-2] for name in frozen.trained_names} == {"lora_A", "lora_B"}
    assert {weight.dtype for weight in trained.model.parameters() if weight.requires_grad} == {torch.float32}
    assert {weight.dtype for weight in frozen.model.parameters() if weight.ndim > 1} == {torch.bfloat16, torch.uint8}
    assert not any(weight.requires_grad for weight in frozen.model.parameters())


def test_nf4_weights_are_packed_also_when_the_model_is_loaded_whole(source):
    name = min(source.packed)
    stored = source.load_whole(torch.bfloat16).get_parameter(name)
    assert build(source, frozen=True).model.get_parameter(name).nbytes == stored.numel() * 4.25 / 8
    layer = build(source, load_weights=True).model.get_submodule(name.removesuffix(".weight"))
    assert layer.weight.nbytes == stored.numel() * 4.25 / 8
    loaded = layer(torch.eye(stored.shape[1])).T
    assert 0.01 < (loaded - stored).norm() / stored.norm() < 0.15  # NF4's rounding


def test_a_model_that_is_loaded_whole_takes_no_kernels_from_the_hub(source):
    assert not source.load_whole(torch.bfloat16).use_kernels
    assert not oracle.load(source.folder, source.folder, trust_remote_code=False).use_kernels
