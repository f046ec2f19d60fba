"""What `train.compile: auto` chooses, on the fake GPU. Nothing is compiled here."""

import warnings
from unittest import mock

import pytest

import fake_gpu
import treadle
from fake_gpu import training
from treadle.models.replacements import block_compile
from treadle.parallel import parallelize
from treadle.training import description

LONG = {"steps": 100_000, "recompute": "selective"}
LORA = {"lora": {"rank": 16}}


def choose(recipe, self_test_failure):
    """Return the choice that is printed, how the layers were then compiled, and the warnings."""
    with (
        mock.patch.object(block_compile, "self_test", return_value=self_test_failure),
        mock.patch.object(parallelize, "compile_layers", return_value={}) as compile_layers,
        mock.patch.object(description, "describe_compilation") as describe,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with training.open_trainer(recipe):
            calls = [call.kwargs for call in compile_layers.call_args_list]
            return describe.call_args.args[1], calls, [str(warning.message) for warning in caught]


@pytest.fixture
def choice_for(tmp_path):
    def choice(train, sections=None, self_test_failure=None):
        model = fake_gpu.model_folder(tmp_path, "llama-8b", num_hidden_layers=2)
        recipe = {"model": {"name": model}, "data": {"max_length": 4096}, "batch": {"rows": 8}, "train": train}
        return fake_gpu.call(choose, recipe | (sections or {}), self_test_failure)

    return choice


@pytest.mark.parametrize(
    ("train", "sections", "reason"),
    [
        pytest.param(LONG, {}, None, id="long"),
        pytest.param(LONG | {"steps": 100}, {}, "over 20 minutes", id="short"),
        pytest.param(LONG | {"recompute": "full"}, {}, "last matmul", id="full"),
        pytest.param(LONG | {"recompute": "full"}, {"lora": {"quantize": "nf4"}}, None, id="qlora"),
        pytest.param(LONG | {"recompute": "tiled"}, LORA, "tiled", id="tiled"),
        pytest.param(LONG, LORA | {"objective": {"name": "dpo"}}, "round differently", id="dpo"),
        pytest.param(LONG, {"kernels": {"swiglu": "fused"}}, "kernels.swiglu", id="named"),
    ],
)
def test_auto_compiles_where_it_pays(train, sections, reason, choice_for):
    choice, calls, _ = choice_for(train, sections)
    assert choice.enabled == (reason is None)
    assert calls == [{"required": False}] * choice.enabled
    assert reason is None or reason in choice.reason


def test_a_failed_self_test_is_a_warning_for_auto_and_an_error_for_true(choice_for):
    choice, calls, caught = choice_for(LONG, self_test_failure="it differs")
    assert not choice.enabled
    assert not calls
    assert "train.compile: the run is not compiled, because it differs" in caught
    with pytest.raises(treadle.TreadleError, match=r"because it differs; set train\.compile: false"):
        choice_for(LONG | {"compile": True}, self_test_failure="it differs")
